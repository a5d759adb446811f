"""The dots with a table that is sharded by rows. Queries, ids and dots travel, but no row does."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn import functional

from ..._core.shards import Shards
from ..embedding.sharded import GAP, ShardedTable, split_around_table, with_stand_in
from . import EmbeddingDot


def dots_in_shards(
    call: EmbeddingDot, table: ShardedTable, capacity: Sequence[int], with_scales: bool = False
) -> tuple[Tensor, Tensor]:
    """For a local call whose ids are checked. `capacity` bounds their shape on every rank."""
    numbers, is_held = table.held(table.pooled(call.indices, capacity, GAP))
    # In place of other ranks' rows, a query rereads one that is held. With none, it is left out.
    again = functional.pad(numbers.masked_fill(~is_held, GAP), (0, 1), value=GAP).amax(1, True)
    takes_part = again != GAP
    pool = call.but(
        queries=table.pooled(call.queries, capacity[:1]).masked_fill(~takes_part, 0),
        indices=torch.where(is_held, numbers, with_stand_in(again, takes_part)),
    )
    dots, scales = table.rows_for(is_held, pool.queries.dtype).given_to(pool).run()
    shape = call.indices.shape
    if with_scales and call.normalize:
        scales = table.summed(scales.masked_fill(~is_held, 0), shape)
    return table.summed(dots.masked_fill(~is_held, 0), shape), scales


def dot_in_shards(call: EmbeddingDot, shards: Shards) -> tuple[Tensor, Tensor]:
    local, table = split_around_table(call, shards)
    if not table.axes:
        return shards.join(table.own.given_to(local).run())
    local.indices = table.checked("indices", local.indices)
    capacity = shards.capacity("indices", call.indices.shape)
    return shards.join(dots_in_shards(local, table, capacity, with_scales=True))
