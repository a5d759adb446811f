"""What the operators that give a table a sparse gradient share."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_compiling

from ..._core.declaration import as_list, as_returned
from ..._core.gradients import Gradients
from ..._core.operator import records_gradients
from ..._core.torch_private import (
    after_backward,
    is_exporting,
    mark_coalesced,
    stored_indices,
    transforms_active,
    unchecked_sparse_tensor,
    unwatched_leaf,
)


def sparse_rows(rows: Tensor, values: Tensor, shape: Sequence[int]) -> Tensor:
    """A coalesced tensor that has `values` in those `rows`, which ascend."""
    return unchecked_sparse_tensor(rows[None].long(), values, shape, is_coalesced=True)


def without_rows(table: Tensor) -> Tensor:
    """What a tracer gets for a sparse gradient. It does not look at the number of rows."""
    rows = table.new_empty(0, dtype=torch.int64)
    return sparse_rows(rows, table.new_empty(0, table.shape[1]), table.shape)


def keep_coalesced(ctx: Any, gradient: Tensor | None, place: int = 0) -> None:
    """Autograd forgets that a gradient is coalesced when it takes its memory over for `.grad`.

    So the mark is put back when the pass ends. Where a hook may look sooner, the gradient is held
    instead: autograd then copies it, and the copy remembers. It is for the node's input at `place`.
    """
    if gradient is None or torch.is_grad_enabled():
        return
    table = unwatched_leaf(ctx, place) if type(gradient) is Tensor and not is_compiling() else None
    if table is None:
        ctx.held = gradient
    elif table.grad is None and gradient.is_coalesced():
        after_backward(partial(_mark_if_taken_over, table, stored_indices(gradient)))


def _mark_if_taken_over(table: Tensor, rows: Tensor) -> None:
    """A sum with another gradient, or a hook's replacement, has other memory than `rows`."""
    grad = table.grad
    if grad is not None and grad.is_sparse and stored_indices(grad).is_set_to(rows):
        mark_coalesced(grad)


def stays_sparse(sparse: bool, weight: Tensor) -> bool:
    """A function's `sparse`, unless a graph is being traced that gives the table no gradient."""
    if sparse and is_compiling():
        return records_gradients(weight) and not is_exporting()
    return bool(sparse)


class TableGradients(Gradients):
    """The base of a `Backward` that takes `sparse`, and returns a `d_weight`."""

    def fake(self) -> Any:
        return self._with_table(super().fake(), without_rows)

    def evaluate(self) -> Any:
        """A forward call's own node never comes here with `sparse`, but under `torch.func`."""
        dense = Gradients.evaluate(self.but(sparse=False))
        return dense if transforms_active() else self._with_table(dense, lambda t: t.to_sparse(1))

    def _with_table(self, dense: Any, change: Any) -> Any:
        index, results = list(self.results).index("d_weight"), as_list(dense)
        if self.sparse and self.wanted >> index & 1:
            results[index] = change(results[index])
        return as_returned(results)
