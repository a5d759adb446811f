"""Checks one case, then times fusegrad and its peers on it."""

import importlib.util
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from functools import partial

import torch
from torch import Tensor

from .._core.benchmark import Benchmark, Case, Function, Problem
from .._core.declaration import as_list
from .._core.dtypes import dtype_name
from ._check import check
from ._layer_time import layer_times_us
from ._report import Result
from ._timing import Call, device_time_us, wall_times_us

PEERS = ("eager", "compile", "liger", "cce", "chunked", "einsum", "cudnn")
# These peers run only on a GPU, and come in a package of their own.
_PACKAGES = {"liger": "liger_kernel", "cce": "cut_cross_entropy"}

# These calls may take a fraction of a millisecond, and the host's clock is noisy.
_GPU_WALL_REPEATS = 200
_GPU_WALL_SECONDS = 2.0


def measure(
    operator: Benchmark,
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
        dtype=dtype_name(case.dtype),
        error=None,
        floor_us={},
        time_us={},
        percent={},
        recorded=[],
        failed_peers={},
        verdicts={},
        wall_time=device.type != "cuda" or case.wall_time,
        peak_bytes={},
        flops={},
    )
    try:
        problem = operator.build(case, device)
        d_outputs = check(problem)
        floors = {phase: work.floor_us(copy_rate) for phase, work in problem.work.items()}
        flops = {phase: work.flops for phase, work in problem.work.items()}
        if result["wall_time"] and len(floors) == 2:
            floors, flops = {"both": sum(floors.values())}, {"both": sum(flops.values())}
        result["floor_us"], result["flops"] = floors, flops if operator.sweep else {}
        chosen = _chosen(peers if case.with_peers else (), problem, device)
        if missing := [peer for peer in chosen if not _is_installed(peer)]:
            result["missing_peers"] = missing
        names = ["fusegrad", *filter(_is_installed, chosen)]
        with _tf32() if case.tf32 and device.type == "cuda" else nullcontext():
            if case.per_layer:
                result["time_us"] = layer_times_us(
                    problem, d_outputs, case.per_layer, "eager" in names, seconds
                )
            elif result["wall_time"]:
                _time_on_the_host(names, case, problem, d_outputs, result, seconds)
            else:
                _time_on_the_device(names, case, problem, d_outputs, result)
    except Exception as error:
        result["error"] = _summary(error)
    result["percent"] = {
        name: {phase: 100 * result["floor_us"][phase] / time for phase, time in times.items()}
        for name, times in result["time_us"].items()
    }
    return result


def _is_installed(peer: str) -> bool:
    if peer == "chunked":
        return hasattr(torch.nn, "LinearCrossEntropyOptions")
    return peer not in _PACKAGES or importlib.util.find_spec(_PACKAGES[peer]) is not None


def _chosen(peers: Collection[str], problem: Problem, device: torch.device) -> list[str]:
    offered = {"eager", "compile", *problem.peers}
    if device.type != "cuda":
        offered.difference_update(_PACKAGES)
    return [peer for peer in dict.fromkeys((*PEERS, *peers)) if peer in peers and peer in offered]


def _contender(name: str, problem: Problem) -> Function:
    if name != "compile":
        return {"fusegrad": problem.fusegrad, "eager": problem.formula, **problem.peers}[name]
    # Earlier cases would count towards the recompile limit, past which a function runs eagerly.
    torch.compiler.reset()
    return torch.compile(problem.formula, fullgraph=True, dynamic=False)


@contextmanager
def _tf32() -> Iterator[None]:
    before = torch.get_float32_matmul_precision()
    torch.set_float32_matmul_precision("high")
    try:
        yield
    finally:
        torch.set_float32_matmul_precision(before)


@contextmanager
def _repeatable_backward() -> Iterator[None]:
    # Imported here because most CPU runs need not pay for it.
    from torch._functorch import config

    # A compiled backward overwrites donated buffers, so it could not run twice on one graph.
    # The setting can be local to a thread, so backward has to stay on this one.
    with config.patch(donated_buffer=False), torch.autograd.set_multithreading_enabled(False):
        yield


def _call(
    phase: str, name: str, function: Function, problem: Problem, d_outputs: list[Tensor]
) -> Call:
    if problem.of_peers and name in ("eager", "compile", *problem.of_peers.peers):
        problem = problem.of_peers
        d_outputs = [torch.randn_like(t) for t in as_list(function(*problem.inputs.values()))]
    forward = partial(function, *problem.inputs.values())
    leaves = list(problem.leaves.values())
    if phase == "forward":
        return forward
    if name == "einsum":
        # Its output may be permuted, and the layers after it would return a gradient to match.
        pairs = zip(as_list(forward()), d_outputs, strict=True)
        d_outputs = [torch.empty_like(output).copy_(gradient) for output, gradient in pairs]
    if phase == "backward":
        return partial(torch.autograd.grad, forward(), leaves, d_outputs, retain_graph=True)
    return lambda: torch.autograd.grad(forward(), leaves, d_outputs)


def _for_each(
    names: Sequence[str], problem: Problem, result: Result, use: Callable[[str, Function], None]
) -> None:
    """A peer that fails is noted and passed over."""
    for name in names:
        try:
            use(name, _contender(name, problem))
        except Exception as error:
            if name == "fusegrad":
                raise
            result["failed_peers"][name] = _summary(error)


def _time_on_the_device(
    names: Sequence[str], case: Case, problem: Problem, d_outputs: list[Tensor], result: Result
) -> None:
    def time(name: str, function: Function) -> None:
        calls = {phase: _call(phase, name, function, problem, d_outputs) for phase in problem.work}
        result["time_us"][name] = {
            phase: device_time_us(call, case.repeats) for phase, call in calls.items()
        }

    with _repeatable_backward():
        _for_each(names, problem, result, time)


def _time_on_the_host(
    names: Sequence[str],
    case: Case,
    problem: Problem,
    d_outputs: list[Tensor],
    result: Result,
    seconds: float,
) -> None:
    (phase,), device = result["floor_us"], d_outputs[0].device
    on_gpu = device.type == "cuda"
    calls: dict[str, Call] = {}

    def warm_up(name: str, function: Function) -> None:
        call = _call(phase, name, function, problem, d_outputs)
        call()
        if on_gpu and case.with_memory:
            inputs = sum(tensor.nbytes for tensor in problem.inputs.values()) * case.counts_inputs
            result["peak_bytes"][name] = inputs + _gpu_memory_growth(call)
        calls[name] = call

    limits = (_GPU_WALL_REPEATS, _GPU_WALL_SECONDS) if on_gpu else (20, seconds)
    with _repeatable_backward() if phase == "backward" and "compile" in names else nullcontext():
        _for_each(names, problem, result, warm_up)
        for name, time in wall_times_us(calls, device, *limits).items():
            result["time_us"][name] = {phase: time}


def _gpu_memory_growth(call: Call) -> int:
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    call()
    return torch.cuda.max_memory_allocated() - before


def _summary(error: Exception) -> str:
    first_paragraph = str(error).strip().partition("\n\n")[0]
    return f"{type(error).__name__}: {' '.join(first_paragraph.split())}"[:300]
