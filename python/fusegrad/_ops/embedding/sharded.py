"""A DTensor table that is sharded by rows. It never moves: ids go to their rows' holders.

Along the mesh's axes that split the rows, the ranks pool their batches. Each runs the operator on
the pool with its own rows alone, and the sum of their results goes back to the batches' owners. The
sizes follow from the shapes, so this never waits for the device and can be traced. A lookup has no
sum to take, so where it may wait, it asks only each row's holder for it, and only once.

The module is imported when the first DTensor arrives.
"""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor
from torch.distributed.tensor import Partial, Placement, Replicate, Shard
from torch.nn import functional

from ..._core.boundary import Layout, Placements, from_local, to_local
from ..._core.declaration import Declaration
from ..._core.dtypes import HALVES, widen, widens_to
from ..._core.exchange import all_to_all, counts_received
from ..._core.operator import records_gradients
from ..._core.shards import Shards, extent_along, row_axes
from ..._core.torch_private import assert_none
from . import Embedding, with_divided_gradient
from .ids import is_concrete, may_wait_for

_Call = TypeVar("_Call", bound=Declaration)
# An id that no rank holds. It reads zeros, and names no row in a sparse gradient.
GAP = -1


class OwnRows(NamedTuple):
    """A table, and its options, for this rank's operator."""

    weight: Tensor
    padding_idx: int
    sparse: bool

    def given_to(self, call: _Call) -> _Call:
        return call.but(**self._asdict())


class ShardedTable:
    """One table of a call that `shards` has split. Its methods take and return local tensors."""

    def __init__(
        self, shards: Shards, name: str, table: Tensor, padding_idx: int = -1, sparse: bool = False
    ) -> None:
        self.shards, self.mesh, self.rows = shards, shards.mesh, table.shape[0]
        self.axes = row_axes(table)
        # Those along which the ranks have different batches.
        self.split_axes = [axis for axis in self.axes if shards.splits[axis] is not None]
        self.start, self.count = extent_along(self.mesh, self.axes, self.rows)
        padding = padding_idx - self.start
        padding = padding if 0 <= padding < self.count else -1
        self.trains_sparsely = sparse and records_gradients(table)
        own = shards.own_rows(name, table, self.trains_sparsely)
        self.own = OwnRows(own[:, None] if own.dim() == 1 else own, padding, sparse)

    def checked(self, name: str, ids: Tensor) -> Tensor:
        """The ids in int64. A bad one raises on every rank, so that none is left waiting."""
        # The copy also awaits a collective that has yet to deliver them.
        ids, check = ids.to(torch.int64, copy=True), self.shards.check
        # The second is negative unless an id is.
        both = functional.pad(torch.stack([ids.flatten(), ~ids.flatten()]), (0, 1), value=-1)
        # On a GPU the assert ends the process, which the others notice.
        highest, inverted = self.shards.greatest(both.amax(1)) if ids.is_cpu else both.amax(1)
        is_bad = (highest >= self.rows) | (inverted >= 0)
        if not (ids.is_cpu and is_concrete(ids)):
            assert_none(is_bad, f"{check.op}: {name} must name rows of the table")
        elif is_bad:
            bad = int(~inverted if inverted >= 0 else highest)
            raise check.index_error(f"{name} must be in [0, {self.rows}), but holds {bad}")
        return ids

    def pooled(self, local: Tensor, capacity: Sequence[int], fill: float = 0) -> Tensor:
        """The ranks' tensors in turn, each filled up to `capacity` in its leading dimensions."""
        if self.split_axes:
            spare = [0] * 2 * (local.dim() - len(capacity))
            for most, size in reversed(list(zip(capacity, local.shape, strict=False))):
                spare += [0, most - size]
            local = functional.pad(local, spare, value=fill)
        batches = math.prod(self.mesh.size(axis) for axis in self.split_axes)
        shape = torch.Size([local.shape[0] * batches, *local.shape[1:]])
        # Widened, so that the ranks' terms of its gradient are summed in float32.
        mine = from_local(widen(local) if records_gradients(local) else local, self._batches(shape))
        return to_local(mine, self._terms(shape).of_gradient()).to(local.dtype)

    def summed(self, term: Tensor, shape: Sequence[int]) -> Tensor:
        """Of the sum of the ranks' results for the pool, this rank's part, which has `shape`."""
        total = to_local(from_local(term, self._terms(term.shape)), self._batches(term.shape))
        return total[tuple(slice(size) for size in shape)]

    def _along(self, axes: Sequence[int], placement: Placement) -> Placements:
        """Nothing moves along the other axes, so the ranks there may pass for replicas."""
        return tuple(placement if axis in axes else Replicate() for axis in range(self.mesh.ndim))

    def _terms(self, shape: torch.Size) -> Layout:
        replicas = (Replicate(),) * self.mesh.ndim
        return Layout(self.mesh, shape, self._along(self.axes, Partial()), replicas)

    def _batches(self, shape: torch.Size) -> Layout:
        placements = self._along(self.split_axes, Shard(0))
        return Layout(self.mesh, shape, placements, placements)

    def held(self, ids: Tensor) -> tuple[Tensor, Tensor]:
        """The ids as numbers of this rank's rows, and which of them it holds."""
        numbers = ids - self.start
        return numbers, (numbers >= 0) & (numbers < self.count)

    def rows_for(self, is_held: Tensor, dtype: torch.dtype | None = None) -> OwnRows:
        """A kernel must read some row for each id. If none is held, that is a row of no table."""
        may_wait = self.trains_sparsely or (is_held.is_cpu and is_concrete(is_held))
        if self.count > 0 and not (may_wait and not is_held.any()):
            return self.own
        nothing = _look_up(self.own, is_held.new_empty(0, dtype=torch.int64))
        return OwnRows(functional.pad(nothing, (0, 0, 0, 1), value=1).to(dtype), -1, False)

    def look_up(self, ids: Tensor, capacity: int, dtype: torch.dtype | None = None) -> Tensor:
        """`capacity` bounds the number of ids on every rank."""
        flat = ids.flatten()
        if self.axes and self.split_axes == self.axes and may_wait_for(flat):
            rows = self._fetched(flat, 0)
        else:
            rows = self.summed(self.term_of_lookup(self.pooled(flat, [capacity], GAP)), flat.shape)
        rows = rows.to(dtype or self.own.weight.dtype)
        return rows.unflatten(0, ids.shape) if ids.dim() else rows[0]

    def term_of_lookup(self, ids: Tensor) -> Tensor:
        """The rows that this rank holds, and zeros for the others."""
        numbers, is_held = self.held(ids)
        rows = _look_up(self.rows_for(is_held), with_stand_in(numbers, is_held))
        return rows.masked_fill(~is_held[..., None], 0)

    def _fetched(self, ids: Tensor, level: int) -> Tensor:
        """Asks along one axis after another. The rows are wide, so a gradient is rounded once."""
        dtype = self.own.weight.dtype
        if level == len(self.axes) and dtype not in HALVES:
            return _look_up(self.own, ids - self.start)
        distinct, places = ids.unique(return_inverse=True)
        if level == len(self.axes):
            return Embedding(widen(_look_up(self.own, distinct - self.start)), places).run()
        group = self.mesh.get_group(self.axes[level])
        start, count = extent_along(self.mesh, self.axes[:level], self.rows)
        chunks = torch.arange(group.size() + 1, device=ids.device) * -(count // -group.size())
        edges = torch.searchsorted(distinct, start + chunks.clamp(max=count))
        wanted = edges.diff()
        counts = torch.cat([edges[:1], wanted, counts_received(wanted, group)]).tolist()
        gaps, sent, received = counts[0], counts[1 : len(edges)], counts[len(edges) :]
        asked = all_to_all(distinct[gaps : gaps + sum(sent)], sent, received, group)
        rows = all_to_all(self._fetched(asked, level + 1), received, sent, group, dtype)
        if len(rows) < len(distinct):
            rows = functional.pad(rows, (0, 0, gaps, len(distinct) - gaps - len(rows)))
        return Embedding(rows, places).run()


def _look_up(rows: OwnRows, ids: Tensor) -> Tensor:
    return Embedding(rows.weight, ids, rows.padding_idx, sparse=rows.sparse).run()


def with_stand_in(numbers: Tensor, is_held: Tensor) -> Tensor:
    """Other ranks' ids give way to one that is read anyway, so that no other row is touched."""
    read = functional.pad(numbers.masked_fill(~is_held, 0).flatten(), (0, 1)).amax()
    return torch.where(is_held, numbers, read)


def split_around_table(call: Any, shards: Shards, *kept: str) -> tuple[Any, ShardedTable]:
    """This rank's part of a call, in which `weight` and the `kept` arguments are still DTensors."""
    outline = shards.outline(call)
    if call.sparse and widens_to(call.weight.dtype, call.first_tensor().dtype):
        # As on one device, only the rows that are used will be widened.
        outline.weight = outline.weight.float()
    # Otherwise a small table's columns might be gathered.
    leading = "weight" if call.sparse and records_gradients(call.weight) else None
    local = shards.split(call, outline, ("weight", *kept), leading)
    return local, ShardedTable(shards, "weight", local.weight, call.padding_idx, call.sparse)


def look_up_in_shards(call: Embedding, shards: Shards) -> Tensor:
    local, table = split_around_table(call, shards)
    # A kernel would count only the ids that it sees.
    if not table.axes and all(label in (None, ("d", 0)) for label in shards.splits):
        return shards.join(table.own.given_to(local).run())
    ids = table.checked("indices", local.indices) if table.axes else local.indices
    if not table.axes:
        rows = _look_up(table.own, ids)
    elif table.split_axes:
        rows = table.look_up(ids, math.prod(shards.capacity("indices", call.indices.shape)))
    else:
        rows = table.term_of_lookup(ids)
        shards.leave_partial(table.axes)
    if call.scale_grad_by_freq and records_gradients(call.weight):
        every, ids = shards.local("indices", call.indices).flatten().sort().values, ids.contiguous()
        counts = torch.searchsorted(every, ids, right=True) - torch.searchsorted(every, ids)
        rows = with_divided_gradient(widen(rows), counts[..., None]).to(rows.dtype)
    return shards.join(rows)


@torch.no_grad()
def shorten_in_shards(call: Any, max_norm: float, norm_type: float, end: int | None = None) -> None:
    """Each rank takes all the ids before `end`, so that a row's replicas stay equal."""
    shards, at = Shards(call), call.weight.placements
    if any(each not in (Shard(0), Replicate()) for each in at):
        raise call.check.error(f"max_norm needs a table whose rows are whole, but weight is {at}")
    ids = shards.on_mesh("indices", call.indices).redistribute(placements=[Replicate()] * len(at))
    local, table = split_around_table(call.but(indices=ids), shards)
    numbers, is_held = table.held(table.checked("indices", local.indices.flatten()[:end]))
    torch.embedding_renorm_(table.own.weight, numbers[is_held], max_norm, norm_type)
    torch.autograd.graph.increment_version(call.weight)
