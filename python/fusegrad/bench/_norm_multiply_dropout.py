"""The cases of `norm_multiply_dropout`."""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor
from torch.nn import functional

import fusegrad

from ._model import (
    Case,
    Dropout,
    Near,
    Operator,
    Percent,
    Problem,
    Speedup,
    Work,
    cancellation_in_rows,
    random_leaf,
)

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


def _build(case: Case, device: torch.device) -> Problem:
    rows, width = case.shape
    leaf = partial(random_leaf, dtype=case.dtype, device=device)
    x = leaf(case.shape)
    if case.variant == "sliced-u":
        # Detaching keeps the strides and leaves the slice's own backward out of the timing.
        u = leaf((rows, 4 * width))[:, :width].detach().requires_grad_()
    else:
        u = leaf(case.shape)
    concat = case.variant == "concat"
    y_bytes = (3 if concat else 1) * x.nbytes
    fused = partial(
        fusegrad.norm_multiply_dropout, dropout_ratio=_RATIO, concat_u=concat, concat_x=concat
    )

    def kept(seed: Tensor) -> Tensor:
        # A constant row normalises to its bias, so only dropout can make a zero.
        ones = torch.ones_like(x)
        return fused(ones, ones, ones[0], ones[0], seed=seed) != 0

    return Problem(
        inputs={"x": x, "u": u, "weight": leaf((width,)), "bias": leaf((width,))},
        row_inputs=("x", "u"),
        fusegrad=fused,
        formula=partial(_formula, concat=concat),
        forward=Work(2 * x.nbytes + y_bytes),  # x, u; y
        backward=Work(y_bytes + 4 * x.nbytes),  # d_y, x, u; d_x, d_u
        dropout=Dropout(_RATIO, kept),
        absolute_tolerance=cancellation_in_rows(width),
    )


_HEADLINE = Case((262_144, 512), Percent(95, 90))
# The Triton kernels of Meta's generative-recommenders, which are not packaged.
_META = {"meta": {"forward": 22.0, "backward": 34.0}}

NORM_MULTIPLY_DROPOUT = Operator(
    "norm_multiply_dropout",
    _build,
    gpu_cases=(
        _HEADLINE,
        Case((131_072, 1024), Percent(95, 90)),
        Case((524_288, 256), Percent(95, 90)),
        Case((32_768, 4096), Percent(95, 85)),
        Case((1_048_576, 64), Percent(90, 85)),
        Case((1_048_576, 50), Percent(70, 75)),
        Case((262_144, 512), Percent(98, 92), torch.float32),
        Case((262_144, 512), Near(_HEADLINE.name, points=3), variant="sliced-u"),
        Case((262_144, 512), Percent(88, 88), variant="concat"),
        Case((8192, 512), Speedup(1.3), recorded=_META),
        Case((64, 512), Speedup(1 / 1.15, peers=("eager",)), variant="wall", wall_time=True),
    ),
    cpu_cases=(
        Case((8192, 512), Speedup(4)),
        Case((8192, 512), Speedup(4), torch.float32),
    ),
)
