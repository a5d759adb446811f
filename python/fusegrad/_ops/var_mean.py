"""The variance and mean over any dimensions."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from .casts import shaped_as, widen
from .checks import Check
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


def _centered(input: Tensor, reduced: list[int]) -> tuple[Tensor, Tensor]:
    """The distances from the mean, and the mean. Centring twice removes a large mean's rounding."""
    pivot = widen(input).detach().mean(reduced, keepdim=True)
    distance = widen(input) - pivot
    offset = _total(distance, reduced) / _counts(input, reduced, 0)[0]
    return distance - offset, pivot + offset


def _counts(input: Tensor, reduced: list[int], correction: float) -> tuple[int, float]:
    count = math.prod([input.shape[dim] for dim in reduced])
    return count, max(count - correction, 0) if count > 0 else 0


def _forward_formula(*arguments: Any) -> tuple[Tensor, ...]:
    input, dims, correction, _ = arguments
    like, _ = _fake_forward(*arguments)
    reduced = reduced_dims(input, dims)
    distance, mean = _centered(input, reduced)
    var = _total(distance * distance, reduced) / _counts(input, reduced, correction)[1]
    return shaped_as(var, like), shaped_as(mean, like)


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
    distance, mean = _centered(input, reduced)
    gradient = torch.zeros_like(distance)
    if d_mean is not None:
        gradient = gradient + widen(d_mean).reshape(mean.shape) / count
    if d_var is not None:
        gradient = gradient + distance * (2 * widen(d_var).reshape(mean.shape) / divisor)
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


def var_mean(
    input: Tensor,
    dim: int | Sequence[int] | None = None,
    *,
    correction: float | None = 1,
    keepdim: bool = False,
) -> tuple[Tensor, Tensor]:
    """As `torch.var_mean`: the variance and the mean over `dim`, or over all dimensions."""
    dims = () if dim is None else dim if isinstance(dim, Sequence) else (dim,)
    return _forward(input, dims, 1.0 if correction is None else float(correction), keepdim)
