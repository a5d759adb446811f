"""The cases of `norm_multiply_dropout`."""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor
from torch.nn import functional

from ..._core.benchmark import (
    HOST_CASE,
    Benchmark,
    Case,
    Dropout,
    Problem,
    Work,
    cancellation_in_rows,
)
from . import norm_multiply_dropout

_RATIO = 0.1


def _dropout(values: Tensor) -> Tensor:
    return functional.dropout(values, _RATIO)


def _formula(
    x: Tensor,
    u: Tensor,
    weight: Tensor,
    bias: Tensor,
    dropout: Callable[[Tensor], Tensor] = _dropout,
    concat: bool = False,
) -> Tensor:
    y = u * functional.layer_norm(x, x.shape[-1:], weight, bias)
    return dropout(torch.cat([u, x, y], -1) if concat else y)


def _build(case: Case) -> Problem:
    rows, width = case.shape
    x = case.leaf(*case.shape)
    if case.variant == "sliced-u":
        # Detaching keeps the strides and leaves the slice's own backward out of the timing.
        u = case.leaf(rows, 4 * width)[:, :width].detach().requires_grad_()
    else:
        u = case.leaf(*case.shape)
    concat = case.variant == "concat"
    y_bytes = (3 if concat else 1) * x.nbytes
    fused = partial(norm_multiply_dropout, dropout_ratio=_RATIO, concat_u=concat, concat_x=concat)

    def kept(seed: Tensor) -> Tensor:
        # A constant row normalises to its bias, so only dropout can make a zero.
        ones = torch.ones_like(x)
        return fused(ones, ones, ones[0], ones[0], seed=seed) != 0

    return Problem(
        inputs={"x": x, "u": u, "weight": case.leaf(width), "bias": case.leaf(width)},
        row_inputs=("x", "u"),
        fusegrad=fused,
        formula=partial(_formula, concat=concat),
        forward=Work(2 * x.nbytes + y_bytes),  # x, u; y
        backward=Work(y_bytes + 4 * x.nbytes),  # d_y, x, u; d_x, d_u
        dropout=Dropout(_RATIO, kept),
        absolute_tolerance=cancellation_in_rows(width),
    )


_SHAPES = (
    (262_144, 512),
    (131_072, 1024),
    (524_288, 256),
    (32_768, 4096),
    (1_048_576, 64),
    (1_048_576, 50),
)
_GPU_CASES = (
    *map(Case, _SHAPES),
    Case(_SHAPES[0], torch.float32),
    Case(_SHAPES[0], variant="sliced-u"),
    Case(_SHAPES[0], variant="concat"),
    Case((8192, 512)),
    Case((64, 512), variant="wall", wall_time=True),
)
_CPU_CASES = (Case((8192, 512)), Case((8192, 512), torch.float32), HOST_CASE)

BENCHMARKS = [Benchmark("norm_multiply_dropout", _build, _GPU_CASES, _CPU_CASES, is_norm=True)]
