"""The norm and its gradient in differentiable ATen calls, shared by the portable formulas."""

from typing import NamedTuple

import torch
from torch import Tensor

from .checks import accumulation_dtype


class Normalized(NamedTuple):
    """The statistics keep the last dimension, with size 1."""

    values: Tensor
    mean: Tensor
    var: Tensor
    inverse_deviation: Tensor


def widen(tensor: Tensor) -> Tensor:
    return tensor.to(accumulation_dtype(tensor.dtype))


def normalize(source: Tensor, eps: float, centered: bool = True) -> Normalized:
    """Over the last dimension."""
    distance = widen(source)
    mean = distance.detach().mean(-1, keepdim=True)
    if centered:
        # Centring twice removes the rounding of a large mean; any constant may be the first.
        distance = distance - mean
        offset = distance.mean(-1, keepdim=True)
        distance, mean = distance - offset, mean + offset.detach()
    var = (distance * distance).mean(-1, keepdim=True)
    inverse_deviation = torch.rsqrt(var + eps)
    return Normalized(distance * inverse_deviation, mean, var.detach(), inverse_deviation)


def normalize_backward(d_values: Tensor, norm: Normalized, centered: bool = True) -> Tensor:
    along = norm.values * (d_values * norm.values).mean(-1, keepdim=True)
    if centered:
        d_values = d_values - d_values.mean(-1, keepdim=True)
    return (d_values - along) * norm.inverse_deviation


def affine(values: Tensor, weight: Tensor | None, bias: Tensor | None) -> Tensor:
    if weight is not None:
        values = values * widen(weight)
    return values if bias is None else values + widen(bias)


def empty_gradient(like: Tensor, wanted: int) -> Tensor:
    return like.new_empty(like.shape if wanted else 0)


def empty_parameter_gradient(
    parameter: Tensor | None, like: Tensor, wanted: int, own_dtype: bool
) -> Tensor:
    if parameter is None:
        return like.new_empty(0, dtype=accumulation_dtype(like.dtype))
    dtype = parameter.dtype if own_dtype else accumulation_dtype(like.dtype)
    return like.new_empty(parameter.shape if wanted else 0, dtype=dtype)


def shaped_as(values: Tensor, like: Tensor) -> Tensor:
    """`values` as the kernel would return them: contiguous, in the shape and dtype of `like`."""
    return values.reshape(like.shape).to(like.dtype).contiguous()
