"""The norm in differentiable ATen calls, shared by the portable formulas."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from ..._core.dtypes import widen


class Normalized(NamedTuple):
    """The statistics keep the last dimension, with size 1."""

    values: Tensor
    mean: Tensor
    var: Tensor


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
    return Normalized(distance * factor, mean, var)


def affine(values: Tensor, weight: Tensor | None, bias: Tensor | None) -> Tensor:
    if weight is not None:
        values = values * widen(weight)
    return values if bias is None else values + widen(bias)
