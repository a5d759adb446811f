"""Bags of a table that is sharded by rows. Each rank sums the rows that it holds."""

import math

import torch
from torch import Tensor
from torch.distributed.tensor import Shard

from ..._core.shards import Shards
from ..embedding import Embedding
from ..embedding.sharded import GAP, OwnRows, ShardedTable, shorten_in_shards, split_around_table
from . import EmbeddingBag
from .bags import MAX, MEAN, SUM, members_of


def bags_in_shards(call: EmbeddingBag, shards: Shards) -> tuple[Tensor, ...]:
    local, table = split_around_table(call, shards)
    if not table.axes:
        return shards.join(table.own.given_to(local).run())
    capacity = shards.capacity("indices", call.indices.shape)
    local = local.but(indices=_members(local, table), padding_idx=-1, has_gaps=True)
    if call.mode == MAX:
        pooled = _maxima(local, table, math.prod(capacity))
    else:
        pooled = _sums(local, table, capacity)
    # Bags that every rank took whole go back to the ranks that they came from.
    bags = shards.on_mesh("offsets", call.indices if call.offsets is None else call.offsets)
    owners = [axis for axis, each in enumerate(bags.placements) if each == Shard(0)]
    pooled = shards.reduced("pooled", pooled, scattered_along=owners)
    return shards.alone(pooled if call.wide else pooled.to(call.weight.dtype))


def _members(call: EmbeddingBag, table: ShardedTable) -> Tensor:
    """The checked ids, with gaps for those that are in no bag."""
    ids = call.indices.long()
    is_out = ids == call.padding_idx if call.padding_idx >= 0 else torch.zeros_like(ids).bool()
    if call.offsets is not None and call.include_last_offset:
        is_out = is_out | (torch.arange(len(ids), device=ids.device) >= call.offsets[-1])
    return table.checked("indices", ids.masked_fill(is_out, 0)).masked_fill(is_out, GAP)


def _sums(call: EmbeddingBag, table: ShardedTable, capacity: list[int]) -> Tensor:
    """Or means, not yet rounded. If the ranks have one batch, this is a rank's term."""
    numbers, is_held = table.held(table.pooled(call.indices, capacity, GAP))
    factors = call.per_sample_weights
    pool = call.but(
        indices=numbers.masked_fill(~is_held, GAP),
        per_sample_weights=None if factors is None else table.pooled(factors, capacity),
        mode=SUM,
        wide=True,
    )
    sums = (table.own if table.count else table.rows_for(is_held)).given_to(pool).run()[0]
    if table.split_axes:
        sums = table.summed(sums, call.indices.shape[:1])
    else:
        table.shards.leave_partial(table.axes)
    if call.mode != MEAN:
        return sums
    members = members_of(call, table.rows)
    return sums / members.tally(members.bags, len(sums) + 1)[:-1, None].clamp(min=1)


def _maxima(call: EmbeddingBag, table: ShardedTable, capacity: int) -> Tensor:
    """From a row for each id, so that the first of equals wins wherever it is held."""
    ids = call.indices
    rows = OwnRows(table.look_up(ids.flatten(), capacity), -1, False)
    places = torch.arange(ids.numel(), device=ids.device).view(ids.shape)
    return rows.given_to(call.but(indices=places.masked_fill(ids == GAP, GAP))).run()[0]


def shorten_members(call: EmbeddingBag, max_norm: float, norm_type: float) -> None:
    shards, end = Shards(call), None
    shards.outline(call).outputs()
    if call.offsets is not None and call.include_last_offset:
        end = int(shards.on_mesh("offsets", call.offsets).full_tensor()[-1])
    shorten_in_shards(Embedding(call.weight, call.indices), max_norm, norm_type, end)
