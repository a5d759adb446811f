"""Checks one case, then times fusegrad and its peers on it."""

import importlib.util
from collections.abc import Collection, Sequence
from functools import partial

import torch
from torch import Tensor

from ._check import check
from ._model import Case, Function, Operator, Problem
from ._report import Result
from ._timing import Call, device_time_us, wall_times_us

PEERS = ("eager", "compile", "liger")

# These calls take a fraction of a millisecond, and the host's clock is noisy.
_GPU_WALL_REPEATS = 200


def measure(
    operator: Operator,
    case: Case,
    device: torch.device,
    copy_rate: float,
    peers: Collection[str] = (),
    seconds: float = 10.0,
) -> Result:
    """Failures end up in the result, so that one case cannot lose the others' figures."""
    result = Result(
        operator=operator.name,
        case=case.name,
        shape=list(case.shape),
        dtype=case.dtype_name,
        error=None,
        floor_us={},
        time_us={},
        percent={},
        recorded=[],
        failed_peers={},
        verdicts={},
    )
    try:
        problem = operator.build(case, device)
        d_outputs = check(problem)
        forward, backward = (
            work.floor_us(copy_rate) for work in (problem.forward, problem.backward)
        )
        names = ["fusegrad", *_available(peers, problem, device)]
        if device.type == "cuda" and not case.wall_time:
            result["floor_us"] = {"forward": forward, "backward": backward}
            _time_each_way(names, problem, d_outputs, result)
        else:
            result["floor_us"] = {"both": forward + backward}
            _time_together(names, problem, d_outputs, result, seconds)
        result["time_us"].update({name: dict(times) for name, times in case.recorded.items()})
        result["recorded"] = list(case.recorded)
    except Exception as error:
        result["error"] = _summary(error)
    result["percent"] = {
        name: {phase: 100 * result["floor_us"][phase] / time for phase, time in times.items()}
        for name, times in result["time_us"].items()
    }
    return result


def _available(peers: Collection[str], problem: Problem, device: torch.device) -> list[str]:
    has_liger = problem.liger and device.type == "cuda" and importlib.util.find_spec("liger_kernel")
    return [peer for peer in PEERS if peer in peers and (peer != "liger" or has_liger)]


def _contender(name: str, problem: Problem) -> Function:
    if name == "fusegrad":
        return problem.fusegrad
    if name == "liger" and problem.liger:
        return problem.liger
    if name == "eager":
        return problem.formula
    # Earlier cases would count towards the recompile limit, past which a function runs eagerly.
    torch.compiler.reset()
    return torch.compile(problem.formula, fullgraph=True, dynamic=False)


def _time_each_way(
    names: Sequence[str], problem: Problem, d_outputs: list[Tensor], result: Result
) -> None:
    # Imported here because a CPU run need not pay for it.
    from torch._functorch import config

    # A compiled backward overwrites donated buffers, so it could not run twice on one graph.
    # The setting can be local to a thread, so backward has to stay on this one.
    with config.patch(donated_buffer=False), torch.autograd.set_multithreading_enabled(False):
        for name in names:
            try:
                function = _contender(name, problem)
                result["time_us"][name] = _device_times(function, problem, d_outputs)
            except Exception as error:
                if name == "fusegrad":
                    raise
                result["failed_peers"][name] = _summary(error)


def _device_times(
    function: Function, problem: Problem, d_outputs: list[Tensor]
) -> dict[str, float]:
    forward = partial(function, *problem.inputs.values())
    leaves = list(problem.leaves.values())
    backward = partial(torch.autograd.grad, forward(), leaves, d_outputs, retain_graph=True)
    return {"forward": device_time_us(forward), "backward": device_time_us(backward)}


def _time_together(
    names: Sequence[str], problem: Problem, d_outputs: list[Tensor], result: Result, seconds: float
) -> None:
    inputs, leaves = list(problem.inputs.values()), list(problem.leaves.values())

    def step(function: Function) -> None:
        torch.autograd.grad(function(*inputs), leaves, d_outputs)

    steps: dict[str, Call] = {}
    for name in names:
        try:
            function = _contender(name, problem)
            step(function)
            steps[name] = partial(step, function)
        except Exception as error:
            if name == "fusegrad":
                raise
            result["failed_peers"][name] = _summary(error)
    device = d_outputs[0].device
    repeats = _GPU_WALL_REPEATS if device.type == "cuda" else 20
    for name, time in wall_times_us(steps, device, repeats, seconds).items():
        result["time_us"][name] = {"both": time}


def _summary(error: Exception) -> str:
    first_paragraph = str(error).strip().partition("\n\n")[0]
    return f"{type(error).__name__}: {' '.join(first_paragraph.split())}"[:300]
