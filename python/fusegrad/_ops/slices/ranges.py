"""A slice's bounds: their defaults, the shape that they select, and ATen's calls on them."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from ..._core.checks import Check
from ..._core.symbolic import greater, is_known

_slice = torch.ops.aten.slice.Tensor
_pad = torch.ops.aten.slice_backward.default

LARGEST = 2**63 - 1

# A slice's start, end and step.
Range = tuple[int, int, int]


def whole_range(check: Check, start: Any, end: Any, step: Any) -> Range:
    """Fills in the defaults, and brings Python's unbounded integers within 64 bits."""
    start = 0 if start is None else check.integer("start", start)
    end = LARGEST if end is None else check.integer("end", end)
    step = 1 if step is None else check.integer("step", step)
    if step <= 0:
        raise check.error(f"step must be positive, but is {step}")
    return _saturated(start), _saturated(end), _saturated(step)


def _saturated(value: int) -> int:
    return LARGEST if value > LARGEST else -LARGEST if value < -LARGEST else value


def _for_aten(size: int, start: int, end: int, step: int) -> Range:
    """ATen overflows on a huge step, which selects what any step past the size does."""
    return start, end, step if step < 2**31 else min(step, size + 1)


def view(input: Tensor, dim: int, *bounds: int) -> Tensor:
    return _slice(input, dim, *_for_aten(input.shape[dim], *bounds))


def padded(grad: Tensor, sizes: Sequence[int], dim: int, *bounds: int) -> Tensor:
    return _pad(grad, sizes, dim, *_for_aten(sizes[dim], *bounds))


def check_dim(check: Check, name: str, sizes: Sequence[int], dim: int) -> None:
    rank = len(sizes)
    if rank == 0:
        raise check.error(f"{name} must have at least one dimension, but is []")
    check.dim(dim, rank)


def sliced_shape(check: Check, sizes: Sequence[int], dim: int, *bounds: Any) -> list[int]:
    """Uses no comparison with the sliced size, which would tie a compiled graph to one side."""
    if any(is_known(size < 0) for size in sizes):
        raise check.error(f"input_sizes must not be negative, but is {list(sizes)}")
    check_dim(check, "input_sizes", sizes, dim)
    start, end, step = whole_range(check, *bounds)
    least = min if is_dynamo_compiling() else torch.sym_min
    shape: list[Any] = list(sizes)
    size = sizes[dim]

    def clamped(bound: int) -> Any:
        if bound == LARGEST:
            return size
        return greater(bound + size, 0) if bound < 0 else least(bound, size)

    shape[dim] = (greater(clamped(end) - clamped(start), 0) + step - 1) // step
    return shape
