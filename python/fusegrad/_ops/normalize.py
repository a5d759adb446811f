"""The norm and its gradient in differentiable ATen calls, shared by the portable formulas."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from .casts import shaped_as, widen
from .checks import accumulation_dtype, is_known


class Normalized(NamedTuple):
    """The statistics keep the last dimension, with size 1."""

    values: Tensor
    mean: Tensor
    var: Tensor
    inverse_deviation: Tensor


def _mean(values: Tensor, dims: Sequence[int]) -> Tensor:
    """Divides first, so that the sum cannot overflow."""
    return (values / math.prod([values.shape[dim] for dim in dims])).sum([*dims], keepdim=True)


def rough_distances(
    source: Tensor, dims: Sequence[int], centered: bool = True
) -> tuple[Tensor, Tensor, Tensor]:
    """`(source - pivot) / unit`, then the pivot and the unit, which count as constants.

    The pivot is the float nearest the mean, or zero. The unit is 1 unless the distances are large.
    """
    # No two halves are further apart than the largest float.
    half = widen(source) * 0.5
    pivot = half.new_zeros(())
    if centered:
        pivot = _mean(half.detach(), dims)
        pivot = pivot + _mean(half.detach() - pivot, dims)
    distance = half - pivot
    unit = (_mean(distance.detach().abs(), dims) * 2.0**-15).clamp(min=1)
    return distance / (0.5 * unit), 2 * pivot, unit


def normalize(source: Tensor, eps: float, centered: bool = True) -> Normalized:
    """Over the last dimension."""
    distance, mean, unit = rough_distances(source, (-1,), centered)
    if centered:
        # Centring again removes the rounding of a large mean.
        offset = distance.mean(-1, keepdim=True)
        distance, mean = distance - offset, mean + offset.detach() * unit
    spread = (distance * distance).mean(-1, keepdim=True)
    factor = torch.rsqrt(spread + eps / unit / unit)
    var = spread.detach() * unit * unit
    # As in the kernels, a variance that overflows is saved as minus its square root.
    var = torch.where(var.isinf(), -spread.detach().sqrt() * unit, var)
    return Normalized(distance * factor, mean, var, factor / unit)


def normalize_backward(d_values: Tensor, norm: Normalized, centered: bool = True) -> Tensor:
    along = norm.values * (d_values * norm.values).mean(-1, keepdim=True)
    if centered:
        d_values = d_values - d_values.mean(-1, keepdim=True)
    return (d_values - along) * norm.inverse_deviation


def affine(values: Tensor, weight: Tensor | None, bias: Tensor | None) -> Tensor:
    if weight is not None:
        values = values * widen(weight)
    return values if bias is None else values + widen(bias)


def empty_statistics(like: Tensor, shape: Sequence[int], rms: bool) -> tuple[Tensor, Tensor]:
    wide = accumulation_dtype(like.dtype)
    return like.new_empty([0] if rms else shape, dtype=wide), like.new_empty(shape, dtype=wide)


def statistics_as(norm: Normalized, mean: Tensor, var: Tensor, rms: bool) -> tuple[Tensor, Tensor]:
    return mean if rms else shaped_as(norm.mean, mean), shaped_as(norm.var, var)


def parameter_gradients(
    d_normed: Tensor, norm: Normalized, d_weight: Tensor, d_bias: Tensor
) -> tuple[Tensor, Tensor]:
    """Fills in those of the two that are not empty; each has a value per column."""
    columns = d_normed.shape[-1:]
    if not is_known(d_weight.numel() == 0):
        d_weight = shaped_as((d_normed * norm.values).sum_to_size(columns), d_weight)
    if not is_known(d_bias.numel() == 0):
        d_bias = shaped_as(d_normed.sum_to_size(columns), d_bias)
    return d_weight, d_bias


def empty_parameter_gradient(
    parameter: Tensor | None, like: Tensor, wanted: int, own_dtype: bool
) -> Tensor:
    if parameter is None:
        return like.new_empty(0, dtype=accumulation_dtype(like.dtype))
    dtype = parameter.dtype if own_dtype else accumulation_dtype(like.dtype)
    return like.new_empty(parameter.shape if wanted else 0, dtype=dtype)
