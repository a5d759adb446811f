"""The cases of `gated`."""

from functools import partial

import torch
from torch import Tensor

from ..._core.benchmark import Benchmark, Case, Problem, Work
from . import ACTIVATIONS, activate, gated


def _liger_silu(gate: Tensor, up: Tensor) -> Tensor:
    from liger_kernel.ops.swiglu import LigerSiLUMulFunction

    return LigerSiLUMulFunction.apply(gate, up)


def _liger_gelu_tanh(gate: Tensor, up: Tensor) -> Tensor:
    from liger_kernel.ops.geglu import LigerGELUMulFunction

    return LigerGELUMulFunction.apply(gate, up)


# Their backward overwrites its inputs, which changes later repeats' values but not their time.
_LIGER = {"silu": {"liger": _liger_silu}, "gelu_tanh": {"liger": _liger_gelu_tanh}}


def _build(case: Case) -> Problem:
    activation, _, halves = case.variant.partition(" ")
    if halves:
        both = case.leaf(*case.shape[:-1], 2 * case.shape[-1])
        gate, up = (each.detach().requires_grad_() for each in both.chunk(2, -1))
    else:
        gate, up = case.leaf(*case.shape), case.leaf(*case.shape)
    return Problem(
        inputs={"gate": gate, "up": up},
        row_inputs=("gate", "up"),
        fusegrad=partial(gated, activation=activation),
        formula=lambda gate, up: activate(gate, activation) * up,
        peers=_LIGER.get(activation, {}),
        forward=Work(3 * gate.nbytes),  # gate, up; out
        backward=Work(5 * gate.nbytes),  # d_out, gate, up; d_gate, d_up
    )


_GPU_CASES = (
    *(Case((8192, 14_336), variant=each) for each in ACTIVATIONS),
    Case((16_384, 8192), variant="silu halves"),
)
_CPU_CASES = (Case((2048, 2048), torch.float32, "silu"),)
BENCHMARKS = [Benchmark("gated", _build, _GPU_CASES, _CPU_CASES, variants=ACTIVATIONS)]
