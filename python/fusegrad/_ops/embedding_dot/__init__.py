"""Dot products of queries with table rows, without gathering those rows."""

from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from ..._core.checks import Check
from ..._core.declare import SymInt, declare
from ..._core.dtypes import AUTOCAST_DTYPES, HALVES, autocasts, product_dtype, widen
from ..._core.fields import FLOAT, IDS, like, result, tensor, wide
from ..._core.operator import Shards
from ..embedding.ids import check_padding, check_range, gather, is_concrete, padding_row
from ..embedding.sparse import stays_sparse
from ..embedding.used_rows import TableReader, UsedRows
from .backward import DotGradients, inverse_lengths

# How much the portable formula gathers at once.
_CHUNK_ELEMENTS = 2**22
_OF_SUMS = wide("queries")


@declare("embedding_dot_forward")
class EmbeddingDot(TableReader):
    queries: Tensor = tensor("t d", FLOAT, grad=True)
    weight: Tensor = tensor("vocabulary d", like("queries"), grad=True)
    indices: Tensor = tensor("t n", IDS)
    normalize: bool = False
    eps: float = 1e-6
    padding_idx: SymInt = -1
    wide: bool = False
    sparse: bool = False

    dots: Tensor = result("t n", lambda call: _OF_SUMS(call) if call.wide else (call.weight.dtype,))
    scales: Tensor = result("t n", _OF_SUMS, grad=False, only_if=lambda call: call.normalize)

    splits = ("t", "n")
    Backward = DotGradients

    def formula(self) -> Any:
        check_range(self.check, "indices", self.indices, self.weight.shape[0])
        queries, table, indices = self.queries, widen(self.weight), self.indices
        # Every chunk's backward makes a whole table, so a chunk is never smaller than that.
        budget = max(_CHUNK_ELEMENTS, table.numel()) if is_concrete(indices) else None
        if budget is None or indices.numel() * table.shape[1] <= budget:
            return self._of_chunk(queries, table, indices)
        step = max(budget // (indices.shape[1] * table.shape[1]), 1)
        run = partial(checkpoint, self._of_chunk, use_reentrant=False, preserve_rng_state=False)
        chunks = zip(queries.split(step), indices.split(step), strict=True)
        parts = [run(some, table, ids) for some, ids in chunks]
        return [torch.cat(each) for each in zip(*parts, strict=True)]

    def _of_chunk(self, queries: Tensor, table: Tensor, indices: Tensor) -> tuple[Tensor, Tensor]:
        rows = gather(table, indices, self.padding_idx)
        # Not a matrix product, which autocast and TF32 would round.
        dots = (rows * widen(queries)[:, None]).sum(-1)
        if not self.normalize:
            return dots, dots.new_empty(0)
        scales = inverse_lengths(rows, self.eps)[0].squeeze(-1)
        return dots * scales, scales.detach()

    def run_on_used_rows(self) -> Any:
        check_range(self.check, "indices", self.indices, self.weight.shape[0])
        used = UsedRows(self, [self.indices], [self.indices])
        return self.but(indices=used.places(self.indices), **used.options()).run()

    def check_options(self) -> None:
        check_padding(self.check, self.padding_idx, self.weight.shape[0])
        self.check.eps(self.eps)

    def on_shards(self, shards: Shards) -> Any:
        from .sharded import dot_in_shards

        return dot_in_shards(self, shards)


def in_float32(weight: Tensor, sparse: bool) -> Tensor:
    """With `sparse`, the operator widens only the rows that it uses."""
    return weight if sparse else weight.float()


def in_one_dtype(
    check: Check, queries: Tensor, weight: Tensor, sparse: bool
) -> tuple[Tensor, Tensor]:
    """Widens the factors where they may differ. Narrowing a table would round its gradient."""
    check.tensors(queries=queries, weight=weight)
    if queries.dtype != weight.dtype and queries.dtype in AUTOCAST_DTYPES:
        if weight.dtype == torch.float32 or (weight.dtype in HALVES and autocasts(queries)):
            check.storages(queries=queries, weight=weight)
            return queries.float(), in_float32(weight, sparse)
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
    sparse: bool = False,
) -> Tensor:
    """The dot products of each query with some rows of a table, which are never gathered.

        dots[t, n] = queries[t] · weight[indices[t, n]]

    `normalize` divides each row of `weight` by `max(its length, eps)` first. The row `padding_idx`
    gets no gradient. `sparse` is as in `embedding`, but forward also waits for the GPU if it must
    copy the rows in use. It does so for a 16-bit table beside wider queries, or a table whose
    columns are not adjacent.

    The table has the dtype of the queries, or is float32 beside 16-bit ones, and the result has the
    dtype of the queries. Under autocast, the result has that of a matrix product, and the inputs
    are not narrowed. A 16-bit table may then go with any queries, at the cost of a float32 copy of
    it.

    Shapes: `queries` is `[T, D]`, `weight` is `[V, D]`, and `indices` and `dots` are `[T, N]`.

    >>> fusegrad.embedding_dot(torch.tensor([[2.0, 3.0]]), torch.eye(2), torch.tensor([[1, 0]]))
    tensor([[3., 2.]])
    """
    check = EmbeddingDot.check
    sparse = stays_sparse(sparse, weight)
    factors = in_one_dtype(check, queries, weight, sparse)
    check.number("eps", eps)
    padding = padding_row(check, padding_idx, weight)
    dtype = product_dtype(queries)
    recast = dtype != factors[0].dtype
    dots, _ = EmbeddingDot(*factors, indices, normalize, eps, padding, recast, sparse).run()
    return dots.to(dtype) if recast else dots
