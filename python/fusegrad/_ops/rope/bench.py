"""The cases of `rope`, on the transposed views that an attention layer makes."""

import torch
from torch import Tensor

from ..._core.benchmark import Benchmark, Case, Problem, Work
from . import rope
from .tables import quarter_turn


def _liger(q: Tensor, k: Tensor, cos: Tensor, sin: Tensor) -> tuple[Tensor, Tensor]:
    """It overwrites its inputs both ways, and keeps their dtype."""
    from liger_kernel.ops.rope import LigerRopeFunction

    return LigerRopeFunction.apply(q, k, cos, sin)


def _formula(q: Tensor, k: Tensor, cos: Tensor, sin: Tensor) -> tuple[Tensor, ...]:
    return tuple(x * cos[:, None] + quarter_turn(x) * sin[:, None] for x in (q, k))


def _build(case: Case) -> Problem:
    batch, length, *heads, channels = case.shape
    q, k = (
        case.leaf(batch, length, count, channels).transpose(1, 2).detach().requires_grad_()
        for count in heads
    )
    dtype = torch.float32 if case.variant == "float32 tables" else case.dtype
    angles = torch.arange(length)[:, None] * torch.logspace(0, -4, channels // 2).repeat(2)
    cos, sin = angles.cos().to(dtype)[None], angles.sin().to(dtype)[None]
    work = Work((q.numel() + k.numel()) * (q.itemsize + cos.itemsize))  # q, k; their results
    return Problem(
        inputs={"q": q, "k": k, "cos": cos, "sin": sin},
        row_inputs=("q", "k"),
        fusegrad=rope,
        formula=_formula,
        peers={"liger": _liger} if dtype == case.dtype else {},
        forward=work,
        backward=work,
    )


_GPU_CASES = (
    Case((8, 4096, 32, 8, 128)),
    Case((32, 2048, 14, 2, 64)),
    Case((8, 4096, 32, 8, 128), variant="float32 tables"),
)
_CPU_CASES = (Case((4, 512, 16, 4, 64), torch.float32),)
_SIZES = ("BATCH", "LENGTH", "HEADS", "KEY_HEADS", "CHANNELS")
BENCHMARKS = [Benchmark("rope", _build, _GPU_CASES, _CPU_CASES, _SIZES)]
