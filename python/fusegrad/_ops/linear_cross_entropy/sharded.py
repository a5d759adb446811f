"""The loss on DTensors. A head that is sharded by class stays where it is.

Each rank summarises its own classes' logits in a few numbers a row, and only those are exchanged.
The module is imported when the first DTensor arrives.
"""

import math
from typing import TYPE_CHECKING

import torch
from torch import Tensor
from torch.distributed.tensor import Replicate, Shard
from torch.nn import functional

from ..._core.boundary import Layout, from_local, to_local
from ..._core.shards import Shards
from ..embedding.sharded import ShardedTable

if TYPE_CHECKING:
    from .loss import LinearCrossEntropy

# In a rank's own numbering of the classes.
_ELSEWHERE, _IGNORED = -1, -100


class ShardedHead:
    """`local` is this rank's part of `call`. The methods return local tensors."""

    def __init__(self, call: "LinearCrossEntropy", shards: Shards) -> None:
        local = shards.split(call, keeping=("linear_weight",), leading="linear_weight")
        self.shards, self.table = shards, ShardedTable(shards, "linear_weight", local.linear_weight)
        self.local = local.but(linear_weight=self.table.own.weight, ahead=0)
        self.ignored = local.target.long() == local.ignore_index
        target = self.table.checked("target", local.target.masked_fill(self.ignored, 0))
        self.class_axes = shards.axes(("classes", 0))
        numbers = target - shards.extent(("classes", 0), self.table.rows)[0]
        self.is_held = (numbers >= 0) & (numbers < self.local.linear_weight.shape[0])
        self.numbers = numbers.masked_fill(~self.is_held, _ELSEWHERE)

    def local_summaries(self, reduction: int) -> Tensor:
        target = self.numbers.masked_fill(self.ignored, _IGNORED)
        return self.local.but(target=target, ignore_index=_IGNORED, reduction=reduction).run()[0]

    def counts(self, dtype: torch.dtype) -> Tensor:
        """The weight of each row's target, where this rank holds it."""
        counts = (self.is_held & ~self.ignored).to(dtype)
        if self.local.weight is None:
            return counts
        return counts * functional.pad(self.local.weight.to(dtype), (1, 0))[self.numbers + 1]

    def joined_losses(self, summaries: Tensor) -> tuple[Tensor, Tensor]:
        """The rows' losses and their weights, the same on all the ranks that share these rows."""
        counts, weight = self.counts(summaries.dtype), self.local.weight
        classes = self.local.linear_weight.shape[0]
        mass = counts.new_full([], classes) if weight is None else weight.sum(dtype=counts.dtype)
        mine = torch.cat([summaries, torch.stack([counts, mass.expand_as(counts)], -1)], -1)
        everyones = self._from_all_holders(mine)
        own, weighted, counts, mass = everyones[..., 1:].sum(0).unbind(-1)
        # The derivatives of the log-sum-exp of nothing would be NaN.
        others = everyones[..., 0].clamp(min=torch.finfo(own.dtype).min).logsumexp(0)
        surprise = -functional.logsigmoid(own - others)
        losses = counts * surprise
        if smoothing := self.local.label_smoothing:
            spread = (mass * torch.stack([own, others]).logsumexp(0) - weighted) / self.table.rows
            losses = (1 - smoothing) * losses + smoothing * spread
        return losses.masked_fill(self.ignored, 0), counts

    def _from_all_holders(self, mine: Tensor) -> Tensor:
        """Stacks `mine` from all the ranks that hold a share of the classes.

        Nothing moves along the mesh's other axes, so the ranks there are declared to be replicas.
        """
        mesh, axes = self.shards.mesh, self.class_axes
        shape = torch.Size([math.prod(mesh.size(axis) for axis in axes), *mine.shape])
        apart = tuple(Shard(0) if axis in axes else Replicate() for axis in range(mesh.ndim))
        whole = (Replicate(),) * mesh.ndim
        self.shards.leave_replicated(axes)
        stacked = from_local(mine[None], Layout(mesh, shape, apart, apart))
        return to_local(stacked, Layout(mesh, shape, whole, whole))
