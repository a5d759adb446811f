"""The cases of `embedding`."""

import math
from dataclasses import replace

import torch
from torch import Tensor
from torch.nn import functional

from ..._core.benchmark import Benchmark, Case, Problem, Work
from . import embedding

_SKEWS = ("uniform", "zipf", "equal")
_ZIPF_EXPONENT = 1.05


def skewed_ids(skew: str, rows: int, count: int) -> Tensor:
    if skew == "uniform":
        return torch.randint(rows, (count,))
    if skew == "equal":
        return torch.full((count,), rows // 2)
    odds = torch.arange(1, rows + 1, dtype=torch.float64) ** -_ZIPF_EXPONENT
    draws = torch.rand(count, dtype=torch.float64) * odds.sum()
    ranks = torch.searchsorted(odds.cumsum(0), draws).clamp(max=rows - 1)
    # The popular rows lie anywhere in the table.
    return torch.randperm(rows)[ranks]


def _build(case: Case) -> Problem:
    rows, width, count = case.shape
    ids = skewed_ids(case.variant, rows, count)
    weight = case.leaf(rows, width)
    row_bytes = width * weight.itemsize
    forward = Work(ids.nbytes + (len(ids.unique()) + count) * row_bytes)  # ids, rows named; y
    return Problem(
        inputs={"ids": ids, "weight": weight},
        row_inputs=("ids",),
        fusegrad=embedding,
        formula=lambda ids, weight: functional.embedding(ids, weight),
        # A CPU's wall times would add the two up, and backward is the one that matters.
        forward=forward if weight.is_cuda else None,
        backward=Work(ids.nbytes + count * row_bytes + weight.nbytes),  # ids, d_y; d_weight
        # One row may sum all the ids' gradients, to nearly nothing, in a table of zeros.
        absolute_tolerance=8 * case.sum_eps * math.sqrt(int(ids.bincount().max())),
    )


# Rows, width and ids.
_TABLES = {
    (1_000_000, 128, 2**20): torch.float32,
    (131_072, 256, 2**20): torch.bfloat16,
    (4000, 64, 3_300_000): torch.float32,
    (50_257, 768, 65_536): torch.bfloat16,
    (50_257, 768, 2048): torch.bfloat16,
    (129, 1, 5_120_000): torch.float32,
}
_GPU_CASES = tuple(Case(shape, dtype, skew) for shape, dtype in _TABLES.items() for skew in _SKEWS)
_CPU_CASES = tuple(
    replace(case, shape=(*case.shape[:2], case.shape[2] // 10), slow=case.shape[0] > 4000)
    for case in _GPU_CASES
)

BENCHMARKS = [
    Benchmark("embedding", _build, _GPU_CASES, _CPU_CASES, ("ROWS", "WIDTH", "IDS"), _SKEWS)
]
