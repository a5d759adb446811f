"""What the operators that give a table a sparse gradient share."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_compiling

from ..._core.declaration import as_list, as_returned
from ..._core.gradients import Gradients
from ..._core.operator import records_gradients
from ..._core.torch_private import is_exporting, transforms_active, unchecked_sparse_tensor


def sparse_rows(rows: Tensor, values: Tensor, shape: Sequence[int]) -> Tensor:
    """A coalesced tensor that has `values` in those `rows`, which ascend."""
    return unchecked_sparse_tensor(rows[None].long(), values, shape, is_coalesced=True)


def without_rows(table: Tensor) -> Tensor:
    """What a tracer gets for a sparse gradient. It does not look at the number of rows."""
    rows = table.new_empty(0, dtype=torch.int64)
    return sparse_rows(rows, table.new_empty(0, table.shape[1]), table.shape)


def keep_coalesced(ctx: Any, gradient: Tensor | None) -> None:
    """Autograd forgets that a gradient is coalesced when it takes its memory over for `.grad`.

    One that is still held it copies instead, and the copy remembers.
    """
    if not torch.is_grad_enabled():
        ctx.held = gradient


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
