"""Products of random large shapes, the same in every run."""

import itertools
import math
import random
from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

import torch

from ..._core.benchmark import Case
from .cases import ProductCase


class _Machine(NamedTuple):
    """Rough rates, which only size the cases."""

    bytes_per_second: float
    flops_per_second: dict[str, float]
    forward_seconds: tuple[float, float]
    # PyTorch expands a broadcast operand, and so does the check, in float64.
    most_expanded_elements: int
    repeats: int


_GPU = _Machine(3e12, {"bfloat16": 6e14, "tf32": 3e14, "float32": 4e13}, (1e-4, 3e-4), 2**29, 9)
_CPU = _Machine(1e10, {"bfloat16": 2e10, "float32": 1e11}, (3e-3, 8e-3), 2**25, 20)

# The rank of the second operand may instead say that it is a weight, with or without a bias.
_Ranks = tuple[int, int | str]
_MATMULS: list[_Ranks] = list(itertools.product(range(1, 5), range(1, 5)))
_LAYERS: list[_Ranks] = [(2, "bias"), (3, "weight"), (3, "bias"), (2, "weight")]


def _family(ranks: _Ranks, kind: str, draw: random.Random) -> Callable[[float], ProductCase]:
    """Draws everything about a case but its scale, of which each size is some power."""
    a_rank, second = ranks
    b_rank = second if isinstance(second, int) else 2
    batch_powers = [draw.uniform(0.15, 0.6) for _ in range(max(a_rank, b_rank) - 2)]
    matrix_powers = [draw.uniform(0.35, 1) for _ in range(3)]
    ragged = [draw.random() < 0.2 for _ in range(3)]
    # Of an axis that both operands have, either may hold a single element.
    single = [
        draw.choice(["", "", "a", "b"]) if depth <= min(a_rank, b_rank) - 2 else ""
        for depth in range(len(batch_powers), 0, -1)
    ]
    template = ProductCase(
        (),
        torch.bfloat16 if kind == "bfloat16" else torch.float32,
        tf32=kind == "tf32",
        linear=isinstance(second, str),
        bias=second == "bias",
        transposed=(a_rank > 1 and draw.random() < 0.3, b_rank > 1 and draw.random() < 0.3),
    )

    def at(scale: float) -> ProductCase:
        def shape(name: str, rank: int, *matrix: int) -> tuple[int, ...]:
            axes = zip(batch_powers, single, strict=True)
            batch = [1 if which == name else math.ceil(scale**power) for power, which in axes]
            return (k,) if rank == 1 else (*batch, *matrix)[-rank:]

        m, k, n = (
            int(scale**power) | 1 if odd else 8 * math.ceil(scale**power / 8)
            for power, odd in zip(matrix_powers, ragged, strict=True)
        )
        other = (n, k) if template.linear else shape("b", b_rank, k, n)
        return replace(template, shape=shape("a", a_rank, m, k), other=other)

    return at


def _expanded_elements(case: ProductCase) -> int:
    if len(case.other) <= 2:
        return 0
    matrices = math.prod(case.result[: max(len(case.shape), len(case.other)) - 2])
    return matrices * (math.prod(case.shape[-2:]) + math.prod(case.other[-2:]))


def _case(ranks: _Ranks, kind: str, machine: _Machine, draw: random.Random) -> ProductCase:
    while True:
        at, seconds = _family(ranks, kind, draw), draw.uniform(*machine.forward_seconds)
        low, high = 1.0, 100.0  # of the scale's logarithm
        for _ in range(12):
            middle = (low + high) / 2
            work = at(2**middle).forward
            needed = max(
                work.bytes / machine.bytes_per_second, work.flops / machine.flops_per_second[kind]
            )
            low, high = (middle, high) if needed < seconds else (low, middle)
        case = at(2**high)
        if _expanded_elements(case) <= machine.most_expanded_elements:
            return replace(case, repeats=machine.repeats)


def _cases(machine: _Machine, *rounds: tuple[str, ...]) -> tuple[Case, ...]:
    """Each round takes every pair of ranks once, and its kinds of arithmetic in turn."""
    draw = random.Random(0)
    return tuple(
        _case(ranks, kind, machine, draw)
        for kinds in rounds
        for ranks, kind in zip(_MATMULS + _LAYERS, itertools.cycle(kinds))
    )


GPU_SWEEP = _cases(_GPU, ("bfloat16",), ("bfloat16",), ("float32", "float32", "tf32"))
CPU_SWEEP = _cases(_CPU, ("float32", "bfloat16", "float32"))
