"""The rewrite of a lookup together with the dot products that follow it."""

import functools
from collections.abc import Iterator, Sequence
from dataclasses import replace

import torch
from torch.fx import Node

from ..._graph.reshapes import as_rows, shaped_as
from ..._graph.rewrite import Builder, Pattern, Rewrite, Stage
from ..._graph.spellings import unwidened
from ..._graph.values import dtype_of
from . import EmbeddingDot
from .contractions import Dots
from .rows import Gathered, in_rows_of, leaving_shared_steps, looked_up_dots


def factors_dtype(factors: Sequence[Node], result: Node) -> torch.dtype:
    if dtype_of(result) == torch.float64:
        return torch.float64
    return functools.reduce(torch.promote_types, map(dtype_of, factors))


def _rewrite(node: Node, dots: Dots, gathered: Gathered, ids: Node) -> Rewrite:
    query, lookup = unwidened(dots.query), replace(gathered.lookup, ids=ids)
    dtype = factors_dtype([query, lookup.table], node)

    def build(builder: Builder) -> Sequence[Node]:
        call = builder.run(
            EmbeddingDot,
            queries=builder.cast(as_rows(builder, query, builder.size(lookup.table, 1)), dtype),
            weight=lookup.table_as(builder, dtype),
            indices=as_rows(builder, lookup.row_numbers(builder), dots.count),
            normalize=lookup.eps is not None,
            eps=lookup.eps or 0.0,
            padding_idx=lookup.padding_row(builder),
            wide=dtype != dtype_of(node),
            sparse=lookup.sparse,
        )
        result = shaped_as(builder, builder.parts(1, call)[0], node, [ids, query])
        return [builder.cast(result, dtype_of(node))]

    rewrite = Rewrite("embedding_dot", [node], [query, lookup.table, ids], build, lookup.mismatch)
    rewrite.is_sparse, rewrite.no_gain = lookup.sparse, lambda: lookup.needless_copy(dtype)
    return leaving_shared_steps(rewrite, gathered.step)


def _rewrites(node: Node) -> Iterator[Rewrite]:
    for dots, gathered in looked_up_dots(node):
        # Rows that the queries share make a matrix product, which BLAS does better.
        if not dots.is_shared and (ids := in_rows_of(gathered.lookup.ids, dots.count)):
            yield _rewrite(node, dots, gathered, ids)


PATTERNS = [Pattern(("embedding_dot",), _rewrites, Stage.DOTS)]
