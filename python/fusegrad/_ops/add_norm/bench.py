"""The cases of `add_norm`."""

from functools import partial

from torch import Tensor
from torch.nn import functional

from ..._core.benchmark import Benchmark, Case, Problem, Work, cancellation_in_rows
from ..layer_norm.bench import EPS, LIGER_RMS_OPTIONS
from . import add_norm


def _liger(x: Tensor, residual: Tensor, weight: Tensor) -> tuple[Tensor, Tensor]:
    from liger_kernel.ops.fused_add_rms_norm import LigerFusedAddRMSNormFunction

    return LigerFusedAddRMSNormFunction.apply(x, residual, weight, *LIGER_RMS_OPTIONS)


def _formula(x: Tensor, residual: Tensor, weight: Tensor) -> tuple[Tensor, Tensor]:
    total = x + residual
    return functional.rms_norm(total, total.shape[-1:], weight, EPS), total


def _build(case: Case) -> Problem:
    x, row = case.leaf(*case.shape), case.shape[-1:]
    return Problem(
        inputs={"x": x, "residual": case.leaf(*case.shape), "weight": case.leaf(*row)},
        row_inputs=("x", "residual"),
        fusegrad=partial(add_norm, eps=EPS, kind="rms"),
        formula=_formula,
        peers={"liger": _liger},
        forward=Work(4 * x.nbytes),  # x, residual; y, total
        backward=Work(4 * x.nbytes),  # d_y, d_total, total; one gradient for both inputs
        absolute_tolerance=cancellation_in_rows(row[0]),
    )


BENCHMARKS = [
    Benchmark(
        "add_norm",
        _build,
        (Case((32_768, 4096), variant="rms"),),
        (Case((8192, 512)),),
        is_norm=True,
    )
]
