"""Attention on padded sequences in ATen calls. Unlike the kernels, it holds all the scores."""

from typing import Any

import torch
from torch import Tensor

from ..._core.dtypes import in_own_dtype, widen
from ..._core.symbolic import greater
from ..embedding.ids import gather
from ..jagged.offsets import check_values, lengths_of, padded, unpadded


def seen_pairs(
    lengths: Tensor, targets: Tensor | int, size: int, causal: bool, window: int, context: int
) -> Tensor:
    """`[B, size, size]`: whether query i sees key j."""
    items, shift = torch.arange(size, device=lengths.device), max(context - 1, 0)
    last = (lengths - shift - targets)[:, None]
    position = torch.minimum((items - shift).clamp(min=0), last)
    distance = position[:, :, None] - position[:, None]
    distance = distance if causal else distance.abs()
    seen = (items[:, None] == items) | (distance > 0)
    if window > 0:
        seen = seen & (distance <= window)
    if context > 0:
        seen = seen | (position == 0)[:, :, None] & (position < last)[:, None]
    exists = items < lengths[:, None]
    return seen & exists[:, :, None] & exists[:, None]


def _looked_up(table: Tensor, entries: Tensor) -> Tensor:
    """With the heads, or one for them all, before the last two dimensions."""
    return gather(widen(table if table.dim() == 2 else table[:, None]), entries, -1).movedim(-1, -3)


def attend(call: Any) -> Tensor:
    """`call` is an `Attention`."""
    check, offsets, size, device = call.check, call.offsets, call.length(), call.q.device

    def dense(rows: Tensor) -> Tensor:
        return rows if offsets is None else padded(rows, offsets, size)

    if offsets is None:
        lengths = torch.full(call.q.shape[:1], size, device=device)
    else:
        lengths = lengths_of(check, offsets, call.q.shape[0], size)
    if (targets := call.targets) is not None:
        text = "be in [0, {}], the length of its sequence, but holds {}"
        check_values(check, "targets", (targets < 0) | (targets > lengths), text, lengths, targets)
    targets = 0 if targets is None else targets
    seen = seen_pairs(lengths, targets, size, call.causal, call.window, call.context)[:, None]
    q, k, v = [dense(widen(each)).transpose(1, 2) for each in (call.q, call.k, call.v)]
    with in_own_dtype(q):
        scores = call.alpha * (q @ k.mT)
    if call.bias is not None:
        scores = scores + widen(call.bias)
    if (table := call.position_bias) is not None:
        items = torch.arange(size, device=device)
        scores = scores + _looked_up(table, items - items[:, None] + table.shape[0] // 2)
    if call.time_bias is not None:
        edges = call.time_edges.contiguous()
        text = "not fall, but goes from {} to {}"
        check_values(check, "time_edges", edges[1:] < edges[:-1], text, edges[:-1], edges[1:])
        times = dense(call.times)
        own_times = times if call.query_times is None else dense(call.query_times)
        pair = own_times[:, :, None], times[:, None]
        gaps = (pair[0] if call.clamp_gaps else torch.maximum(*pair)) - torch.minimum(*pair)
        gaps = gaps.masked_fill(gaps < 0, 2**63 - 1).contiguous()  # It overflowed.
        scores = scores + _looked_up(call.time_bias, torch.searchsorted(edges, gaps, right=True))
    scores = torch.where(seen if call.mask is None else seen & call.mask, scores, 0)
    with in_own_dtype(q):
        # The clamp changes no value, and keeps a huge score from making its gradient NaN.
        out = (scores * scores.clamp(-1e4, 1e4).sigmoid()) @ v
    out = (out / greater(size, 1) if call.scale is None else out * call.scale).transpose(1, 2)
    return out if offsets is None else unpadded(out, offsets, call.q.shape[0])
