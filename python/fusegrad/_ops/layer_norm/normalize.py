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


def half_distances(
    source: Tensor, dims: Sequence[int], centered: bool = True
) -> tuple[Tensor, Tensor]:
    """`(source - pivot) / 2`, which cannot overflow, and the pivot, which counts as a constant.

    The pivot is the float nearest the mean, or zero.
    """
    half = widen(source) * 0.5
    pivot = half.new_zeros(())
    if centered:
        pivot = _mean(half.detach(), dims)
        pivot = pivot + _mean(half.detach() - pivot, dims)
    return half - pivot, 2 * pivot


def rough_distances(source: Tensor, centered: bool) -> tuple[Tensor, Tensor, Tensor]:
    """`(source - pivot) / unit` along rows, the pivot, and the unit: 1 unless they are large."""
    distance, pivot = half_distances(source, (-1,), centered)
    unit = (_mean(distance.detach().abs(), (-1,)) * 2.0**-15).clamp(min=1)
    return distance / (0.5 * unit), pivot, unit


def normalize(source: Tensor, eps: float, centered: bool = True) -> Normalized:
    """Over the last dimension."""
    distance, mean, unit = rough_distances(source, centered)
    if centered:
        # Centring again removes the rounding of a large mean.
        offset = distance.mean(-1, keepdim=True)
        distance, mean = distance - offset, mean + offset.detach() * unit
    spread = (distance * distance).mean(-1, keepdim=True)
    var = spread.detach() * unit * unit
    # As in the kernels, a variance that overflows is saved as minus its square root.
    var = torch.where(var.isinf(), -spread.detach().sqrt() * unit, var)
    # Not by `rsqrt`, whose derivative cubes it and overflows for a small spread.
    return Normalized(distance / (spread + eps / unit / unit).sqrt(), mean, var)


def affine(values: Tensor, weight: Tensor | None, bias: Tensor | None) -> Tensor:
    if weight is not None:
        values = values * widen(weight)
    return values if bias is None else values + widen(bias)
