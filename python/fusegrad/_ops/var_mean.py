"""The variance and mean over any dimensions."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from .aliases import aliases
from .casts import shaped_as, widen
from .checks import Check, is_known
from .normalize import rough_distances
from .operator import Node, Operator

_check = Check("var_mean")
_OPTIONS = "int[] dims, float correction=1., bool keepdim=False"


def reduced_dims(input: Tensor, dims: Sequence[int]) -> list[int]:
    limit = max(input.dim(), 1)
    for dim in dims:
        if not -limit <= dim < limit:
            raise _check.error(f"dim must be in [{-limit}, {limit - 1}], but is {dim}")
    reduced = {dim % limit for dim in dims}
    if len(reduced) != len(dims):
        raise _check.error(f"dim must name each dimension once, but is {list(dims)}")
    return [dim for dim in range(input.dim()) if dim in reduced or not dims]


def _fake_forward(
    input: Tensor, dims: Sequence[int], _: float, keepdim: bool
) -> tuple[Tensor, ...]:
    _check.floating("input", input)
    reduced = reduced_dims(input, dims)
    sizes = [
        1 if dim in reduced else size
        for dim, size in enumerate(input.shape)
        if keepdim or dim not in reduced
    ]
    return input.new_empty(sizes), input.new_empty(sizes)


def _total(values: Tensor, reduced: list[int]) -> Tensor:
    """Over several dimensions at once, ATen may keep one running sum, whose error grows."""
    for dim in reduced:
        values = values.sum(dim, keepdim=True)
    return values


def _centered(input: Tensor, reduced: list[int]) -> tuple[Tensor, Tensor, Tensor]:
    """The distances from the mean, their unit, and the mean."""
    distance, pivot, unit = rough_distances(input, reduced)
    # Centring again removes the rounding of a large mean.
    offset = _total(distance, reduced) / _counts(input, reduced, 0)[0]
    return distance - offset, unit, pivot + offset * unit


def _counts(input: Tensor, reduced: list[int], correction: float) -> tuple[int, Any]:
    count = math.prod([input.shape[dim] for dim in reduced])
    return count, 0 if is_known(count == 0) else torch.sym_max(count - correction, 0)


def _forward_formula(*arguments: Any) -> tuple[Tensor, ...]:
    input, dims, correction, _ = arguments
    like, _ = _fake_forward(*arguments)
    reduced = reduced_dims(input, dims)
    distance, unit, mean = _centered(input, reduced)
    var = _total(distance * distance, reduced) / _counts(input, reduced, correction)[1]
    return shaped_as(var * unit * unit, like), shaped_as(mean, like)


def _fake_backward(input: Tensor, *arguments: Any) -> Tensor:
    d_var, d_mean, *options = arguments
    like, _ = _fake_forward(input, *options)
    for name, gradient in (("d_var", d_var), ("d_mean", d_mean)):
        if gradient is not None:
            _check.matches(name, gradient, like)
    return torch.empty_like(input)


def _backward_formula(input: Tensor, *arguments: Any) -> Tensor:
    d_var, d_mean, dims, correction, _ = arguments
    _fake_backward(input, *arguments)
    reduced = reduced_dims(input, dims)
    count, divisor = _counts(input, reduced, correction)
    distance, unit, mean = _centered(input, reduced)
    gradient = torch.zeros_like(distance)
    if d_mean is not None:
        gradient = gradient + widen(d_mean).reshape(mean.shape) / count
    if d_var is not None:
        gradient = gradient + distance * (2 * widen(d_var).reshape(mean.shape) / divisor * unit)
    return gradient.to(input.dtype)


class VarMean(Node):
    inputs = 1

    @staticmethod
    def forward(ctx: Any, *arguments: Any) -> tuple[Tensor, ...]:
        input, (ctx.options, outputs) = arguments
        ctx.save_for_backward(input)
        ctx.set_materialize_grads(False)
        return outputs

    @staticmethod
    def backward(ctx: Any, *incoming: Tensor | None) -> tuple[Tensor | None, None]:
        if all(gradient is None for gradient in incoming):
            return None, None
        return _backward(*ctx.saved_tensors, *incoming, *ctx.options), None


_forward = Operator(
    f"var_mean_forward(Tensor input, {_OPTIONS}) -> (Tensor var, Tensor mean)",
    fake=_fake_forward,
    formula=_forward_formula,
    node=VarMean,
)
_backward = Operator(
    f"var_mean_backward(Tensor input, Tensor? d_var, Tensor? d_mean, {_OPTIONS}) -> Tensor",
    fake=_fake_backward,
    formula=_backward_formula,
)


@aliases(axis="dim", keepdims="keepdim")
def var_mean(
    input: Tensor,
    dim: int | Sequence[int] | None = None,
    unbiased: bool | None = None,
    keepdim: bool = False,
    *,
    correction: float | None = None,
) -> tuple[Tensor, Tensor]:
    """As `torch.var_mean`: the variance and the mean over `dim`, or over all dimensions.

    `correction` defaults to 1. `unbiased`, which may also stand in place of `dim`, makes it 1 or 0.
    """
    if isinstance(dim, bool) and unbiased is None:
        dim, unbiased = None, dim
    if unbiased is not None and not isinstance(unbiased, bool):
        raise _check.error(f"unbiased must be a bool, but is {type(unbiased).__name__}")
    if unbiased is not None and correction is not None:
        raise _check.error("only one of unbiased and correction must be given, but both are")
    dims = () if dim is None else dim if isinstance(dim, Sequence) else (dim,)
    if any(isinstance(each, bool) for each in dims):
        raise _check.error(f"dim must be an integer or a sequence of them, but is {dim}")
    if correction is None:
        correction = 0 if unbiased is False else 1
    return _forward(input, dims, float(correction), keepdim)
