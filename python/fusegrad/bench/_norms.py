"""The cases of `layer_norm`, `rms_norm`, `add_norm` and `var_mean`."""

from functools import partial

import torch
from torch import Tensor
from torch.nn import functional

import fusegrad

from ._model import (
    Case,
    Operator,
    Percent,
    Problem,
    Speedup,
    Work,
    cancellation_in_rows,
    random_leaf,
)

_EPS = 1e-5


def _liger_layer_norm(x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    from liger_kernel.ops.layer_norm import LigerLayerNormFunction

    return LigerLayerNormFunction.apply(x, weight, bias, _EPS)


# After eps: no weight offset, the default casting, and a backward that leaves d_y intact, since
# every repeat reads it.
_LIGER_RMS_OPTIONS = (_EPS, 0.0, "llama", False)


def _liger_rms_norm(x: Tensor, weight: Tensor) -> Tensor:
    from liger_kernel.ops.rms_norm import LigerRMSNormFunction

    return LigerRMSNormFunction.apply(x, weight, *_LIGER_RMS_OPTIONS)


def _liger_add_norm(x: Tensor, residual: Tensor, weight: Tensor) -> tuple[Tensor, Tensor]:
    from liger_kernel.ops.fused_add_rms_norm import LigerFusedAddRMSNormFunction

    return LigerFusedAddRMSNormFunction.apply(x, residual, weight, *_LIGER_RMS_OPTIONS)


def _layer_norm(case: Case, device: torch.device) -> Problem:
    leaf = partial(random_leaf, dtype=case.dtype, device=device)
    x, row = leaf(case.shape), case.shape[-1:]
    return Problem(
        inputs={"x": x, "weight": leaf(row), "bias": leaf(row)},
        row_inputs=("x",),
        fusegrad=lambda x, weight, bias: fusegrad.layer_norm(x, row, weight, bias, _EPS),
        formula=lambda x, weight, bias: functional.layer_norm(x, row, weight, bias, _EPS),
        liger=_liger_layer_norm,
        forward=Work(2 * x.nbytes),  # x; y
        backward=Work(3 * x.nbytes),  # d_y, x; d_x
        absolute_tolerance=cancellation_in_rows(row[0]),
    )


def _rms_norm(case: Case, device: torch.device) -> Problem:
    leaf = partial(random_leaf, dtype=case.dtype, device=device)
    x, row = leaf(case.shape), case.shape[-1:]
    return Problem(
        inputs={"x": x, "weight": leaf(row)},
        row_inputs=("x",),
        fusegrad=lambda x, weight: fusegrad.rms_norm(x, row, weight, _EPS),
        formula=lambda x, weight: functional.rms_norm(x, row, weight, _EPS),
        liger=_liger_rms_norm,
        forward=Work(2 * x.nbytes),  # x; y
        backward=Work(3 * x.nbytes),  # d_y, x; d_x
        absolute_tolerance=cancellation_in_rows(row[0]),
    )


def _add_norm_formula(x: Tensor, residual: Tensor, weight: Tensor) -> tuple[Tensor, Tensor]:
    total = x + residual
    return functional.rms_norm(total, total.shape[-1:], weight, _EPS), total


def _add_norm(case: Case, device: torch.device) -> Problem:
    leaf = partial(random_leaf, dtype=case.dtype, device=device)
    x, row = leaf(case.shape), case.shape[-1:]
    return Problem(
        inputs={"x": x, "residual": leaf(case.shape), "weight": leaf(row)},
        row_inputs=("x", "residual"),
        fusegrad=partial(fusegrad.add_norm, eps=_EPS, kind="rms"),
        formula=_add_norm_formula,
        liger=_liger_add_norm,
        forward=Work(4 * x.nbytes),  # x, residual; y, total
        backward=Work(4 * x.nbytes),  # d_y, d_total, total; one gradient for both inputs
        absolute_tolerance=cancellation_in_rows(row[0]),
    )


def _var_mean(case: Case, device: torch.device) -> Problem:
    x = random_leaf(case.shape, case.dtype, device)
    return Problem(
        inputs={"x": x},
        row_inputs=("x",),
        fusegrad=lambda x: fusegrad.var_mean(x, -1),
        formula=lambda x: torch.var_mean(x, -1),
        forward=Work(x.nbytes),  # x
        backward=Work(2 * x.nbytes),  # x; d_x
    )


def _norm_cases(*backward_percents: float) -> tuple[Case, ...]:
    shapes = ((1_048_576, 128), (131_072, 768), (32_768, 4096), (8192, 16_384), (1024, 131_072))
    targets = map(Percent, (97, 97, 97, 97, 85), backward_percents)
    return tuple(Case(shape, target) for shape, target in zip(shapes, targets, strict=True))


_CPU_CASES = (Case((8192, 512), Speedup(1.1)), Case((8192, 512), Speedup(1.1), torch.float32))
_CPU_CASE_WITHOUT_TARGET = (Case((8192, 512)),)

NORMS = (
    Operator("layer_norm", _layer_norm, _norm_cases(90, 90, 90, 82, 65), _CPU_CASES),
    Operator("rms_norm", _rms_norm, _norm_cases(92, 92, 92, 85, 70), _CPU_CASES),
    Operator(
        "add_norm",
        _add_norm,
        (Case((32_768, 4096), Percent(97, 92), variant="rms"),),
        _CPU_CASE_WITHOUT_TARGET,
    ),
    Operator(
        "var_mean",
        _var_mean,
        tuple(
            Case(shape, Percent(forward=85))
            for shape in ((131_072, 1024), (2_097_152, 32), (64, 2_097_152))
        ),
        _CPU_CASE_WITHOUT_TARGET,
    ),
)
