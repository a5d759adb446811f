"""Dropout, residual and norm in one pass."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from .._torch_private import any_autocast_enabled
from .casts import beside, empty_gradient, shaped_as, widen
from .checks import FLOATS, Check
from .dropout import apply_mask, draw_mask, empty_mask, with_seed
from .normalize import (
    affine,
    empty_parameter_gradient,
    empty_statistics,
    normalize,
    normalize_backward,
    parameter_gradients,
    statistics_as,
)
from .operator import Node, Operator, records_gradients

_check = Check("add_norm")
_ARGUMENTS = (
    "residual, Tensor? weight, Tensor? bias, float eps=1e-05, float dropout_ratio=0., "
    "Tensor? seed=None, bool rms=False"
)


def _fake_forward(*arguments: Any) -> tuple[Tensor, ...]:
    x, residual, weight, bias, eps, ratio, seed, rms = arguments
    _check.has_columns("x", x)
    _check.shape("residual", residual, x.shape)
    _check.parameter("residual", residual, x)
    *leading, width = x.shape
    _check.parameters(weight, bias, x, [width])
    _check.eps(eps)
    _check.dropout_ratio(ratio)
    _check.seed(seed, x)
    return (
        x.new_empty(x.shape),
        residual.new_empty(x.shape),
        *empty_statistics(x, leading, rms),
        empty_mask(x, math.prod(leading), width, ratio),
    )


def _forward_formula(*arguments: Any) -> tuple[Tensor, ...]:
    x, residual, weight, bias, eps, ratio, seed, rms = arguments
    y, total, mean, var, _ = _fake_forward(*arguments)
    mask = draw_mask(x, ratio, seed)
    exact = apply_mask(widen(x), mask, ratio) + widen(residual)
    total = shaped_as(exact, total)
    if total.dtype != exact.dtype:
        # The norm is of the rounded total, but its gradient is not rounded on the way back.
        exact = exact + (widen(total) - exact).detach()
    norm = normalize(exact, eps, not rms)
    y = shaped_as(affine(norm.values, weight, bias), y)
    return y, total, *statistics_as(norm, mean, var, rms), mask


def compute_apart_and_copy(*arguments: Any, compute: Callable[..., Any] | None = None) -> Tensor:
    """In place, but with a total of its own for backward, which later writes cannot disturb."""
    y, total, *_ = (compute or _forward)(*arguments)
    _check.distinct_elements("residual", arguments[1])
    arguments[1].copy_(total)
    return y


def _fake_backward(d_y: Tensor, d_total: Tensor | None, *arguments: Any) -> tuple[Tensor, ...]:
    total, weight, bias, mean, var, mask, eps, ratio, rms, wanted, own_dtypes = arguments
    _, _, *saved = _fake_forward(d_y, total, weight, bias, eps, ratio, None, rms)
    _check.all_match({"mean": mean, "var": var, "mask": mask}, saved)
    if d_total is not None:
        _check.matches("d_total", d_total, total)
    return (
        empty_gradient(d_y, wanted & 1),
        empty_gradient(total, wanted & 2),
        empty_parameter_gradient(weight, d_y, wanted & 4, own_dtypes),
        empty_parameter_gradient(bias, d_y, wanted & 8, own_dtypes),
    )


def _backward_formula(d_y: Tensor, d_total: Tensor | None, *arguments: Any) -> tuple[Tensor, ...]:
    """Takes the statistics afresh from the total, so that it can be differentiated."""
    d_x, d_residual, d_weight, d_bias = _fake_backward(d_y, d_total, *arguments)
    total, weight, _, _, _, mask, eps, ratio, rms, wanted, _ = arguments
    norm, d_normed = normalize(total, eps, not rms), widen(d_y)
    if wanted & 3:
        d_sum = normalize_backward(affine(d_normed, weight, None), norm, not rms)
        d_sum = d_sum if d_total is None else d_sum + widen(d_total)
        if wanted & 1:
            d_x = shaped_as(apply_mask(d_sum, mask, ratio), d_x)
        if wanted & 2:
            # The outputs of an operator may not share memory.
            d_residual = shaped_as(d_sum.clone() if wanted & 1 else d_sum, d_residual)
    return d_x, d_residual, *parameter_gradients(d_normed, norm, d_weight, d_bias)


class AddNorm(Node):
    inputs = 4

    @staticmethod
    def forward(ctx: Any, *arguments: Any) -> tuple[Tensor, Tensor]:
        x, _, weight, bias, ((eps, ratio, _, rms), (y, total, mean, var, mask)) = arguments
        ctx.save_for_backward(total, weight, bias, mean, var, mask)
        if not any(ctx.needs_input_grad[:2]):
            ctx.mark_non_differentiable(total)
        ctx.set_materialize_grads(False)
        ctx.options, ctx.x_dtype = (eps, ratio, rms), x.dtype
        return y, total

    @staticmethod
    def backward(ctx: Any, d_y: Tensor | None, d_total: Tensor | None) -> tuple[Tensor | None, ...]:
        ratio, needs, saved = ctx.options[1], ctx.needs_input_grad, ctx.saved_tensors
        if d_y is None:
            d_x = d_total if needs[0] else None
            if d_x is not None and ratio > 0:
                d_x = apply_mask(widen(d_x), saved[-1], ratio).to(ctx.x_dtype)
            return d_x, d_total if needs[1] else None, None, None, None
        # When the two gradients are equal, one tensor serves as both.
        shared = needs[0] and needs[1] and ratio == 0 and saved[0].dtype == ctx.x_dtype
        needs = (False, *needs[1:]) if shared else needs
        gradients = _backward.gradients(needs, d_y, d_total, *saved, *ctx.options)
        return gradients[shared], *gradients[1:]


_forward = Operator(
    f"add_norm_forward(Tensor x, Tensor {_ARGUMENTS}) "
    "-> (Tensor y, Tensor total, Tensor mean, Tensor var, Tensor mask)",
    fake=_fake_forward,
    formula=_forward_formula,
    node=AddNorm,
    trace=with_seed,
)
_inplace = Operator(
    f"add_norm_inplace(Tensor x, Tensor(a!) {_ARGUMENTS}) -> Tensor",
    fake=lambda *arguments: _fake_forward(*arguments)[0],
    formula=lambda *arguments: compute_apart_and_copy(*arguments, compute=_forward_formula),
    differentiate=compute_apart_and_copy,
    trace=with_seed,
)
_backward = Operator(
    "add_norm_backward(Tensor d_y, Tensor? d_total, Tensor total, Tensor? weight, Tensor? bias, "
    "Tensor mean, Tensor var, Tensor mask, float eps=1e-05, float dropout_ratio=0., "
    "bool rms=False, int wanted=15, bool parameter_dtypes=False) "
    "-> (Tensor d_x, Tensor d_residual, Tensor d_weight, Tensor d_bias)",
    fake=_fake_backward,
    formula=_backward_formula,
)


def add_norm(
    x: Tensor,
    residual: Tensor,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
    dropout_ratio: float = 0.0,
    *,
    training: bool = True,
    seed: Tensor | None = None,
    kind: str = "layer",
    inplace: bool = False,
) -> tuple[Tensor, Tensor]:
    """`(norm(total), total)` with `total = dropout(x) + residual`, over the last dimension.

    `kind` is "layer" or "rms". The norm has the dtype of `x`, and `total` that of `residual`,
    which may be float32 beside a 16-bit `x`. With `inplace`, `total` is written into `residual`.
    """
    if kind not in ("layer", "rms"):
        raise _check.error(f"kind must be 'layer' or 'rms', but is {kind!r}")
    if not training:
        _check.dropout_ratio(dropout_ratio)
        dropout_ratio = 0.0
    if not (isinstance(x, Tensor) and isinstance(residual, Tensor)):
        _check.tensors(x=x, residual=residual)
    if any_autocast_enabled() and x.dtype in FLOATS:
        _check.storages(residual=residual, weight=weight, bias=bias)
        weight, bias = beside(weight, x.dtype), beside(bias, x.dtype)
        residual = residual if inplace else beside(residual, x.dtype)
    arguments = (x, residual, weight, bias, eps, dropout_ratio, seed, kind == "rms")
    if not inplace:
        return _forward(*arguments)[:2]
    # A tracer must see a write that has a gradient as the copy that it is.
    if torch.compiler.is_compiling() and records_gradients(arguments):
        return compute_apart_and_copy(*arguments), residual
    return _inplace(*arguments), residual
