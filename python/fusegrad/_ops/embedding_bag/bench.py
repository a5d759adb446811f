"""The cases of `embedding_bag`."""

import math
from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor
from torch.nn import functional

from ..._core.benchmark import Benchmark, Case, Problem, Work
from ..embedding.bench import skewed_ids
from . import embedding_bag

_SKEWS = ("uniform", "zipf")
# Each has uniform ids.
_OTHERS = ("ragged", "mean", "max", "weighted")


def _offsets(bags: int, length: int, is_ragged: bool) -> Tensor:
    """Ragged bags have Zipf's sizes, so one of them holds some percent of all the ids."""
    if not is_ragged:
        return torch.arange(bags) * length
    shares = 1 / (1 + torch.randperm(bags).double())
    return ((shares.cumsum(0) - shares) / shares.sum() * bags * length).long()


def _build(case: Case) -> Problem:
    (rows, width, bags, length), words = case.shape, case.variant.split(", ")
    ids = skewed_ids("zipf" if "zipf" in words else "uniform", rows, bags * length)
    weight, offsets = case.leaf(rows, width), _offsets(bags, length, "ragged" in words)
    inputs = {"ids": ids, "weight": weight, "offsets": offsets}
    row_bytes = width * weight.itemsize
    named = len(ids.unique()) * row_bytes
    forward = ids.nbytes + offsets.nbytes + named + bags * row_bytes  # rows named; y
    backward = ids.nbytes + offsets.nbytes + bags * row_bytes + weight.nbytes  # d_y; d_weight
    if "weighted" in words:
        inputs["factors"] = factors = case.leaf(len(ids))
        forward, backward = forward + factors.nbytes, backward + 2 * factors.nbytes + named
    mode = next((each for each in ("mean", "max") if each in words), "sum")

    def pooled(function: Callable[..., Tensor], *tensors: Tensor) -> Tensor:
        factors = tensors[3] if len(tensors) > 3 else None
        return function(*tensors[:3], mode=mode, per_sample_weights=factors)

    return Problem(
        inputs=inputs,
        row_inputs=(),
        fusegrad=partial(pooled, embedding_bag),
        formula=partial(pooled, functional.embedding_bag),
        # A CPU's wall times would add the two up.
        forward=None if "backward" in words else Work(forward),
        backward=None if "forward" in words else Work(backward),
        # One row or bag may sum most of the terms, to nearly nothing.
        absolute_tolerance=8 * case.sum_eps * math.sqrt(len(ids)),
    )


_GPU_CASES = tuple(
    Case((1_000_000, width, 65_536, 20), torch.float32, variant)
    for width, variants in ((128, _SKEWS + _OTHERS), (32, _SKEWS))
    for variant in variants
)
_CPU_CASES = tuple(
    Case((100_000, width, 6554, 20), torch.float32, f"{skew}, {phase}", slow=True)
    for width in (128, 32)
    for skew in _SKEWS
    for phase in ("forward", "backward")
)
_SIZES = ("ROWS", "WIDTH", "BAGS", "LENGTH")

BENCHMARKS = [Benchmark("embedding_bag", _build, _GPU_CASES, _CPU_CASES, _SIZES, _SKEWS + _OTHERS)]
