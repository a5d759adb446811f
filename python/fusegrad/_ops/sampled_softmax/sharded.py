"""The loss with a table that is sharded by rows. The softmax stays with each query's rank."""

from typing import TYPE_CHECKING

import torch
from torch import Tensor
from torch.nn import functional

from ..._core.operator import records_gradients
from ..._core.shards import Shards
from ..embedding.sharded import GAP, OwnRows, ShardedTable, split_around_table
from ..embedding_dot import EmbeddingDot
from ..embedding_dot.sharded import dots_in_shards

if TYPE_CHECKING:
    from .loss import Loss


class ShardedLoss:
    """`local` is this rank's part of `call`, but for the table and `log_q`, which are DTensors."""

    def __init__(self, call: "Loss", reduction: int, shards: Shards) -> None:
        local, self.table = split_around_table(call, shards, "log_q")
        self.local = local.but(reduction=reduction)
        log_q = local.log_q
        self.log_q = None if log_q is None else ShardedTable(shards, "log_q", log_q)
        (self.most_queries,) = shards.capacity("positives", call.positives.shape)

    def run(self) -> Tensor:
        local, ignored = self.local, self.local.ignored()
        if not self.table.axes and not (self.log_q and self.log_q.axes):
            log_q = self.log_q and self.log_q.own.weight[:, 0]
            return self.table.own.given_to(local.but(log_q=log_q)).run()[0]
        for name, ids in local.counted_ids(ignored).items():
            self.table.checked(name, ids)
        # The derivative by a weight of 0 is still its query's loss, if that has one.
        reads_ignored = records_gradients(local.weights)
        if reads_ignored:
            ignored = ignored & local.names_no_row()
        if local.negatives.dim() == 1:
            return self._with_shared_negatives(ignored)
        if reads_ignored:
            with torch.no_grad():
                ignored = ignored | (local.ignored() & ~self._losses(ignored).isfinite())
        return local.reduced(self._losses(ignored))

    def _losses(self, ignored: Tensor | None) -> Tensor:
        """Against each query's own negatives, from the dots."""
        local, rows = self.local, self.local.positive_rows
        ids = _with_gaps(torch.cat([local.positives[:, None], local.negatives], 1), ignored)
        named = ids if rows is None else ids[:, 1:]
        dot = EmbeddingDot(
            local.queries, local.weight, named, local.normalize, local.eps, wide=True
        )
        dots, scales = dots_in_shards(dot, self.table, (self.most_queries, named.shape[1]))
        if rows is not None:
            dots = torch.cat([local.dots_with_rows(rows, ignored)[0], dots], 1)
        if self.log_q is not None:
            terms = self.log_q.look_up(ids, self.most_queries * ids.shape[1])[..., 0]
            given = local.candidate_log_q
            local = local.but(log_q=None, candidate_log_q=terms if given is None else terms + given)
        return local.softmax_of(dots, scales, ignored).losses

    def _with_shared_negatives(self, ignored: Tensor | None) -> Tensor:
        """The kernels' loss, with a small table of the negatives' rows and then the positives'."""
        local, count = self.local, len(self.local.negatives)
        ids = torch.cat([local.negatives.long(), _with_gaps(local.positives, ignored)])
        capacity, dtype = count + self.most_queries, local.queries.dtype
        if local.positive_rows is None:
            rows = self.table.look_up(ids, capacity, dtype)
        else:
            rows = self.table.look_up(ids[:count], count, dtype)
            rows = functional.pad(rows, (0, 0, 0, len(ids) - count))
        # Equal ids take the place of the first, so that hits stay hits.
        ascending, order = ids.sort(stable=True)
        places = order[torch.searchsorted(ascending, ids)].masked_fill(ids == GAP, GAP)
        local = local.but(
            positives=places[count:],
            negatives=places[:count],
            log_q=None if self.log_q is None else self.log_q.look_up(ids, capacity)[:, 0],
        )
        return OwnRows(rows, -1, False).given_to(local).run()[0]


def _with_gaps(ids: Tensor, ignored: Tensor | None) -> Tensor:
    if ignored is None:
        return ids.long()
    return ids.long().masked_fill(ignored if ids.dim() == 1 else ignored[:, None], GAP)
