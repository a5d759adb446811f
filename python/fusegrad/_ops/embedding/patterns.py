"""The rewrites of table lookups."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch.fx import Node
from torch.fx.experimental.symbolic_shapes import statically_known_true

from ..._core.dtypes import ID_DTYPES, widens_to
from ..._graph.rewrite import Builder, Pattern, Rewrite, same_call
from ..._graph.spellings import name_of, read
from ..._graph.values import dtype_of, example, is_float, is_tensor, number, shape_of, trains
from . import EmbeddingDenseBackward, visible_lookup


@dataclass(frozen=True)
class Lookup:
    """`table[ids]`, with each row divided by `max(its length, eps)` if there is an `eps`."""

    table: Node
    ids: Node
    # A negative one counts from the end.
    padding_idx: int | None = None
    by_frequency: bool = False
    counts_from_end: bool = False
    eps: float | None = None
    sparse: bool = False
    mismatch: str | None = None

    def padding_row(self, builder: Builder) -> int | Node:
        """As the operators take it, with -1 for none."""
        if self.padding_idx is None or self.padding_idx >= 0:
            return -1 if self.padding_idx is None else self.padding_idx
        return builder.sum(builder.size(self.table, 0), self.padding_idx)

    def table_as(self, builder: Builder, dtype: torch.dtype) -> Node:
        """With `sparse`, the operators widen only the rows that they use."""
        widens = widens_to(dtype_of(self.table), dtype)
        return self.table if self.sparse and widens else builder.cast(self.table, dtype)

    def needless_copy(self, dtype: torch.dtype) -> str | None:
        """They cannot do that in a compiled graph."""
        is_copied = self.sparse and dtype_of(self.table) != dtype
        return "it would copy a whole table whose gradient is sparse" if is_copied else None

    def row_numbers(self, builder: Builder) -> Node:
        if not self.counts_from_end:
            return self.ids
        shifted = builder.call("add", self.ids, builder.call("size", self.table, 0))
        return builder.call(torch.where, builder.call("lt", self.ids, 0), shifted, self.ids)


def _embedding(node: Any, takes_sparse: bool) -> Lookup | None:
    call = read(node, "embedding") or read(node, "functional_embedding")
    if not call:
        return None
    is_functional = name_of(node) == "functional_embedding"
    padding = number(call.padding_idx)
    ids = call.input if is_functional else call.indices
    lookup = Lookup(
        call.weight, ids, padding, bool(call.scale_grad_by_freq), sparse=bool(call.sparse)
    )
    if padding is None and call.padding_idx is not None:
        return replace(lookup, mismatch="its `padding_idx` depends on data")
    # `torch.embedding` ignores one outside the table.
    rows = shape_of(call.weight)[0]
    if not is_functional and (padding < 0 or statically_known_true(padding >= rows)):
        lookup = replace(lookup, padding_idx=None)
    if call.sparse and not takes_sparse:
        return replace(lookup, mismatch="its gradient is sparse")
    if is_functional and call.max_norm is not None:
        return replace(lookup, mismatch="`max_norm` changes the table in place")
    return lookup


def lookup_at(node: Any, takes_sparse: bool = False) -> Lookup | None:
    lookup = _embedding(node, takes_sparse)
    if call := read(node, "getitem"):
        ids = call.other
        if isinstance(ids, tuple) and ids[1:] in ((...,), (slice(None),)):
            ids = ids[0]
        lookup = Lookup(call.input, ids, counts_from_end=True)
    elif (call := read(node, "index_select")) and is_float(call.input):
        is_first = call.dim in (0, -example(call.input).dim())
        lookup = Lookup(call.input, call.index) if is_first else None
    if lookup is None or not (is_float(lookup.table) and is_tensor(lookup.ids)):
        return None
    fits = example(lookup.table).dim() in (1, 2) and example(lookup.ids).dim() > 0
    return lookup if fits and dtype_of(lookup.ids) in ID_DTYPES else None


def _lookups(node: Node) -> Iterator[Rewrite]:
    lookup = lookup_at(node)
    if lookup is None:
        return

    def build(builder: Builder) -> Sequence[Node]:
        is_vector = example(lookup.table).dim() == 1
        rows = builder.call(
            visible_lookup,
            builder.call("unsqueeze", lookup.table, 1) if is_vector else lookup.table,
            *(lookup.row_numbers(builder), lookup.padding_row(builder), lookup.by_frequency),
        )
        return [builder.call("squeeze", rows, -1) if is_vector else rows]

    def no_gain() -> str | None:
        return None if trains(node) else "the table needs no gradient"

    yield Rewrite("embedding", [node], [lookup.table, lookup.ids], build, lookup.mismatch, no_gain)


PATTERNS = [
    Pattern(("embedding",), _lookups),
    Pattern(("embedding_dense_backward",), lambda node: same_call(node, EmbeddingDenseBackward)),
]
