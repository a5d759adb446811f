"""Dot products of queries with table rows, without gathering those rows."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from .casts import autocasts, empty_gradient, shaped_as, widen
from .checks import AUTOCAST_DTYPES, HALVES, Check, accumulation_dtype
from .embedding import embedding_dense_backward
from .ids import (
    check_ids,
    check_padding,
    check_range,
    gather,
    is_concrete,
    occurrences,
    padding_row,
)
from .normalize import rough_distances
from .operator import Node, Operator

_check = Check("embedding_dot")
_OPTIONS = "bool normalize=False, float eps=1e-06, SymInt padding_idx=-1"
# How much the portable formula gathers at once.
_CHUNK_ELEMENTS = 2**22


def check_factors(check: Check, queries: Tensor, weight: Tensor, padding_idx: int) -> None:
    check.floating("queries", queries)
    check.dimensions("queries", queries, 2)
    check.dimensions("weight", weight, 2)
    check.device("weight", weight, queries)
    check.shape("weight", weight, (weight.shape[0], queries.shape[1]))
    check.dtype("weight", weight, queries.dtype, queries.dtype)
    check_padding(check, padding_idx, weight.shape[0])


def check_candidates(check: Check, name: str, ids: Tensor, queries: Tensor) -> None:
    check_ids(check, name, ids, queries)
    check.dimensions(name, ids, 2)
    check.shape(name, ids, (queries.shape[0], ids.shape[1]))


def empty_scales(queries: Tensor, ids: Tensor, normalize: bool) -> Tensor:
    return queries.new_empty(ids.shape if normalize else 0, dtype=accumulation_dtype(queries.dtype))


def empty_gradients(queries: Tensor, weight: Tensor, wanted: int) -> tuple[Tensor, Tensor]:
    return empty_gradient(queries, wanted & 1), empty_gradient(weight, wanted & 2)


def _fake_forward(
    queries: Tensor, weight: Tensor, indices: Tensor, *options: Any
) -> tuple[Tensor, Tensor]:
    normalize, eps, padding_idx, wide = options
    check_factors(_check, queries, weight, padding_idx)
    check_candidates(_check, "indices", indices, queries)
    _check.eps(eps)
    dtype = accumulation_dtype(queries.dtype) if wide else queries.dtype
    return queries.new_empty(indices.shape, dtype=dtype), empty_scales(queries, indices, normalize)


def _inverse_lengths(rows: Tensor, eps: float) -> tuple[Tensor, Tensor]:
    """`1 / max(‖row‖, eps)`, and whether that is the row's length. Both keep the last dimension."""
    shrunk, _, unit = rough_distances(rows, (-1,), centered=False)
    squares = (shrunk * shrunk).sum(-1, keepdim=True)
    short = squares.detach().sqrt() * unit <= eps
    # The root must not see a zero: its infinite slope would pass through the mask as NaN.
    inverse = 1 / squares.masked_fill(short, 1).sqrt() / unit
    return inverse.masked_fill(short, 1 / eps if eps > 0 else math.inf), ~short


def _forward_formula(
    queries: Tensor, weight: Tensor, indices: Tensor, *options: Any
) -> tuple[Tensor, Tensor]:
    normalize, eps, padding_idx, _ = options
    like, no_scales = _fake_forward(queries, weight, indices, *options)
    check_range(_check, "indices", indices, weight.shape[0])
    table = widen(weight)

    def dots_and_scales(queries: Tensor, table: Tensor, indices: Tensor) -> tuple[Tensor, Tensor]:
        rows = gather(table, indices, padding_idx)
        # Not a matrix product, which autocast and TF32 would round.
        dots = (rows * widen(queries)[:, None]).sum(-1)
        if not normalize:
            return dots, no_scales
        scales = _inverse_lengths(rows, eps)[0].squeeze(-1)
        return dots * scales, scales.detach()

    # Every chunk's backward makes a whole table, so a chunk is never smaller than that.
    budget = max(_CHUNK_ELEMENTS, table.numel()) if is_concrete(indices) else None
    if budget is None or indices.numel() * table.shape[1] <= budget:
        dots, scales = dots_and_scales(queries, table, indices)
    else:
        step = max(budget // (indices.shape[1] * table.shape[1]), 1)
        parts = [
            checkpoint(
                dots_and_scales, some, table, ids, use_reentrant=False, preserve_rng_state=False
            )
            for some, ids in zip(queries.split(step), indices.split(step), strict=True)
        ]
        dots, scales = map(torch.cat, zip(*parts, strict=True))
    return shaped_as(dots, like), scales.contiguous()


def _fake_backward(d_out: Tensor, *arguments: Any) -> tuple[Tensor, Tensor]:
    queries, weight, indices, scales, *options, wanted = arguments
    dots, like_scales = _fake_forward(queries, weight, indices, *options, False)
    _check.shape("d_out", d_out, dots.shape)
    _check.parameter("d_out", d_out, queries)
    _check.matches("scales", scales, like_scales)
    return empty_gradients(queries, weight, wanted)


def _normalized_backward(d_out: Tensor, *arguments: Any) -> tuple[Tensor, Tensor]:
    """The plain backward on a table of unit rows, then that of the rows' scaling."""
    d_queries, d_weight = _fake_backward(d_out, *arguments)
    queries, weight, indices, _, _, eps, padding_idx, wanted = arguments
    check_range(_check, "indices", indices, weight.shape[0])
    # Whatever a row holds that no id names, its gradient is zero.
    table = widen(weight).masked_fill(occurrences(indices, weight.shape[0]) == 0, 1)
    inverse, is_length = _inverse_lengths(table, eps)
    unit, no_scales = table * inverse, empty_scales(queries, indices, False)
    wide_d_queries, d_unit = dot_backward(
        widen(d_out), widen(queries), unit, indices, no_scales, False, eps, padding_idx, wanted
    )
    if wanted & 2:
        along = (d_unit * unit).sum(-1, keepdim=True) * is_length
        d_weight = shaped_as((d_unit - along * unit) * inverse, d_weight)
    return shaped_as(wide_d_queries, d_queries), d_weight


def _backward_formula(d_out: Tensor, *arguments: Any) -> tuple[Tensor, Tensor]:
    queries, weight, indices, _, normalize, _, padding_idx, wanted = arguments
    if normalize:
        return _normalized_backward(d_out, *arguments)
    d_queries, d_weight = _fake_backward(d_out, *arguments)
    check_range(_check, "indices", indices, weight.shape[0])
    factors = widen(d_out)[..., None]
    if wanted & 1:
        rows = gather(widen(weight), indices, padding_idx)
        d_queries = shaped_as((factors * rows).sum(1), d_queries)
    if wanted & 2:
        terms = factors * widen(queries)[:, None]
        sums = embedding_dense_backward(terms, indices, weight.shape[0], padding_idx, False)
        d_weight = shaped_as(sums, d_weight)
    return d_queries, d_weight


def factor_gradients(
    operator: Operator,
    of_queries: bool,
    of_weight: bool,
    *arguments: Any,
    after: Sequence[Any] = (),
) -> tuple[Tensor | None, Tensor | None]:
    """Calls a backward operator with `int wanted` before `after`. An unwanted gradient is None."""
    d_queries, d_weight = operator(*arguments, of_queries + 2 * of_weight, *after)
    return d_queries if of_queries else None, d_weight if of_weight else None


class EmbeddingDot(Node):
    inputs = 3

    @staticmethod
    def forward(ctx: Any, *arguments: Any) -> Tensor:
        queries, weight, indices, ((*ctx.options, _), (dots, scales)) = arguments
        ctx.save_for_backward(queries, weight, indices, scales)
        ctx.set_materialize_grads(False)
        return dots

    @staticmethod
    def backward(ctx: Any, d_out: Tensor | None) -> tuple[Tensor | None, ...]:
        if d_out is None:
            return (None,) * 4
        needs = ctx.needs_input_grad
        arguments = (d_out, *ctx.saved_tensors, *ctx.options)
        return *factor_gradients(dot_backward, needs[0], needs[1], *arguments), None, None


class EmbeddingDotBackward(Node):
    """Without `normalize`, the dots and their two gradients are the three partial derivatives of
    `Σ d_out[t, n] * (queries[t] · weight[indices[t, n]])`. It is linear in each tensor, so a
    derivative of one of them is another, with the incoming gradient in place of a factor."""

    inputs = 5

    @staticmethod
    def forward(ctx: Any, *arguments: Any) -> tuple[Tensor, ...]:
        *tensors, ((*ctx.options, wanted), outputs) = arguments
        ctx.save_for_backward(*tensors)
        ctx.set_materialize_grads(False)
        ctx.mark_non_differentiable(
            *[each for i, each in enumerate(outputs) if not wanted >> i & 1]
        )
        return outputs

    @staticmethod
    def backward(ctx: Any, *incoming: Tensor | None) -> tuple[Tensor | None, ...]:
        d_out, queries, weight, indices, scales = ctx.saved_tensors
        as_queries, as_weight = incoming
        needs, padding_idx = ctx.needs_input_grad, ctx.options[-1]
        if as_weight is not None and padding_idx >= 0:
            rows = torch.arange(weight.shape[0], device=weight.device)
            as_weight = as_weight.masked_fill((rows == padding_idx)[:, None], 0)

        d_d_out = None
        for factors in ((as_queries, weight), (queries, as_weight)):
            if needs[0] and all(factor is not None for factor in factors):
                dots, _ = dot_forward(*factors, indices, *ctx.options, True)
                d_d_out = dots if d_d_out is None else d_d_out + dots
        gradients = factor_gradients(
            dot_backward,
            needs[1] and as_weight is not None,
            needs[2] and as_queries is not None,
            d_out,
            queries if as_queries is None else as_queries,
            weight if as_weight is None else as_weight,
            indices,
            scales,
            *ctx.options,
        )
        return None if d_d_out is None else d_d_out.to(d_out.dtype), *gradients, None, None, None


dot_forward = Operator(
    f"embedding_dot_forward(Tensor queries, Tensor weight, Tensor indices, {_OPTIONS}, "
    "bool wide=False) -> (Tensor dots, Tensor scales)",
    fake=_fake_forward,
    formula=_forward_formula,
    node=EmbeddingDot,
)
dot_backward = Operator(
    "embedding_dot_backward(Tensor d_out, Tensor queries, Tensor weight, Tensor indices, "
    f"Tensor scales, {_OPTIONS}, int wanted=3) -> (Tensor d_queries, Tensor d_weight)",
    fake=_fake_backward,
    formula=_backward_formula,
    node=EmbeddingDotBackward,
    unless=lambda d_out, queries, weight, indices, scales, normalize, *_: normalize,
    differentiate=_normalized_backward,
)


def in_one_dtype(check: Check, queries: Tensor, weight: Tensor) -> tuple[Tensor, Tensor]:
    """Widens the factors where they may differ. Narrowing a table would round its gradient."""
    check.tensor("queries", queries)
    check.tensor("weight", weight)
    if queries.dtype != weight.dtype and queries.dtype in AUTOCAST_DTYPES:
        if weight.dtype == torch.float32 or (weight.dtype in HALVES and autocasts(queries)):
            check.storages(queries=queries, weight=weight)
            return queries.float(), weight.float()
        check.dtype("weight", weight, queries.dtype, torch.float32)
    return queries, weight


def embedding_dot(
    queries: Tensor,
    weight: Tensor,
    indices: Tensor,
    *,
    normalize: bool = False,
    eps: float = 1e-6,
    padding_idx: int | None = None,
) -> Tensor:
    """`out[t, n] = queries[t] · weight[indices[t, n]]`, for `queries [T, D]` and `indices [T, N]`.

    `normalize` divides each row of `weight` by `max(its length, eps)` first. The row `padding_idx`
    gets no gradient. Nothing of size T×N×D is allocated.
    """
    factors = in_one_dtype(_check, queries, weight)
    _check.tensor("indices", indices)
    if not isinstance(eps, float):
        _check.number("eps", eps)
    padding = -1 if padding_idx is None else padding_row(_check, padding_idx, weight)
    dtype = torch.get_autocast_dtype(queries.device.type) if autocasts(queries) else queries.dtype
    recast = dtype != factors[0].dtype
    dots, _ = dot_forward(*factors, indices, normalize, eps, padding, recast)
    return dots.to(dtype) if recast else dots
