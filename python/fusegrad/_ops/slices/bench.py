"""The cases of `slice_backward` and `slices`. A case's shape is that of the whole tensor."""

from functools import partial

import torch

from ..._core.benchmark import Benchmark, Case, Problem, Work
from . import slice_backward, slices


def _one_range(case: Case) -> slice:
    width = case.shape[-1]
    quarter = slice(width // 4, max(width // 2, 1))
    variants = {"": quarter, "shifted by 1": slice(width > 1, None), "step 2": slice(0, None, 2)}
    return variants[case.variant]


def _slice_backward(case: Case) -> Problem:
    *leading, width = case.shape
    bounds = _one_range(case).indices(width)
    grad = case.leaf(*leading, len(range(*bounds)))
    # The check hands the formula a few rows at a time.
    return Problem(
        inputs={"grad": grad},
        row_inputs=("grad",),
        fusegrad=lambda grad: slice_backward(grad, case.shape, -1, *bounds),
        formula=lambda grad: torch.ops.aten.slice_backward(
            grad, (*grad.shape[:-1], width), -1, *bounds
        ),
        forward=Work(grad.nbytes + grad[..., 0].nbytes * width),  # grad; the result
        backward=None,
    )


def _four_ranges(case: Case) -> list[slice]:
    """Fewer where the width is too small to give each a column."""
    width = case.shape[-1]
    edges = [width * eighth // 8 for eighth in range(9)]
    if case.variant == "odd edges":
        edges[1:-1] = [edge | 1 for edge in edges[1:-1]]
    firsts, length = ((0, 2, 4, 5), 3) if case.variant == "overlapping" else ((0, 2, 4, 6), 2)
    ranges = [slice(edges[first], edges[first + length]) for first in firsts]
    return [each for each in ranges if range(width)[each]]


def _slices(case: Case) -> Problem:
    x, ranges = case.leaf(*case.shape), _four_ranges(case)
    return Problem(
        inputs={"x": x},
        row_inputs=("x",),
        fusegrad=partial(slices, dim=-1, ranges=ranges),
        formula=lambda x: tuple(x[..., each] for each in ranges),
        forward=None,
        backward=Work(sum(x[..., each].nbytes for each in ranges) + x.nbytes),  # d_views; d_x
    )


def _gpu_cases(*variants: str) -> tuple[Case, ...]:
    return tuple(Case((131_072, 2048), variant=variant) for variant in ("", *variants))


_CPU_CASES = (Case((8192, 512)),)

BENCHMARKS = [
    Benchmark("slice_backward", _slice_backward, _gpu_cases("shifted by 1", "step 2"), _CPU_CASES),
    Benchmark("slices", _slices, _gpu_cases("overlapping", "odd edges"), _CPU_CASES),
]
