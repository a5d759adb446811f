"""The rewrite of a lookup together with the dot products that follow it."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch.fx import Node

from ..._graph.rewrite import Builder, Pattern, Rewrite, Stage
from ..._graph.spellings import cast_source, either_way, name_of, read, subject, unwidened
from ..._graph.values import (
    dtype_of,
    equal_sizes,
    example,
    has_shape,
    is_float,
    is_last_dim,
    number,
    shape_of,
)
from ..embedding.patterns import Lookup, lookup_at
from . import EmbeddingDot

_RESHAPES = ("view", "flatten", "unflatten")


def _unit_rows(node: Any) -> tuple[Node, float] | None:
    """x and eps, if `node` is `x / max(‖x‖, eps)` along the last dimension."""
    if call := read(node, "normalize"):
        x, eps = call.input, call.eps
    elif quotient := read(node, "div"):
        x, length, eps = quotient.input, quotient.other, 0.0
        if expanded := read(length, "expand_as"):
            length = expanded.input
        if (clamp := read(length, "clamp")) and clamp.max is None:
            length, eps = clamp.input, clamp.min
        call = read(length, "norm")
        if not call or call.input is not x or call.keepdim is not True:
            return None
    else:
        return None
    is_euclidean = call.p in (None, "fro") or number(call.p) == 2
    is_by_row = is_float(x) and has_shape(node, shape_of(x)) and is_last_dim(call.dim, x)
    eps = number(eps) if is_euclidean and is_by_row else None
    return (x, float(eps)) if eps is not None and eps >= 0 else None


def _unflattened(node: Any) -> Lookup | None:
    """`table[ids.view(-1)].view(*ids.shape, -1)`, as `index_select` makes people write."""
    lookup = lookup_at(subject(node)) if name_of(node) in _RESHAPES and is_float(node) else None
    if lookup is None or name_of(lookup.ids) not in _RESHAPES:
        return None
    ids = subject(lookup.ids)
    is_whole = equal_sizes(shape_of(node), shape_of(ids) + shape_of(lookup.table)[1:])
    return replace(lookup, ids=ids) if is_whole and example(ids).dim() else None


def _rows(node: Any, dtype: torch.dtype) -> list[Lookup]:
    """The ways to see `node` as rows of a table, best first. `dtype` is that of their dots."""

    def uncast(each: Any) -> Any:
        source = cast_source(each)
        return source if source and dtype_of(each) == dtype else unwidened(each)

    node, eps = uncast(node), None
    if unit := _unit_rows(node):
        node, eps = uncast(unit[0]), unit[1]
    lookup = lookup_at(node) or _unflattened(node)
    if lookup is None or lookup.by_frequency or example(lookup.table).dim() != 2:
        return []
    lookups = [replace(lookup, eps=eps)]
    if eps is None and (unit := _unit_rows(lookup.table)):
        lookups.insert(0, replace(lookup, table=unit[0], eps=unit[1]))
    return lookups


@dataclass(frozen=True)
class Dots:
    """`rows [..., N, D]` against `query [..., 1, D]`, or as the other fields say."""

    rows: Any
    query: Any
    # The query is [..., D, 1]; is [..., D]; has a row for each of `rows`.
    in_columns: bool = False
    is_squeezed: bool = False
    in_pairs: bool = False
    # The dimension of size 1 that the result has beyond those of the ids.
    extra_dim: int | None = None

    def fits(self) -> bool:
        *leading, width = shape_of(self.rows)
        last = [width, 1] if self.in_columns else [width] if self.is_squeezed else [1, width]
        return has_shape(self.query, [*leading, width] if self.in_pairs else [*leading[:-1], *last])


def _swapped(node: Any) -> Any:
    """What `node` exchanges the last two dimensions of, or None."""
    if call := read(node, "mT"):
        return call.input
    rank = example(node).dim()
    if call := read(node, "transpose"):
        dims = [number(call.dim0), number(call.dim1)]
        is_last_two = None not in dims and {dim % rank for dim in dims} == {rank - 2, rank - 1}
        return call.input if is_last_two else None
    if name_of(node) == "permute":
        order = node.kwargs.get("dims", node.args[1] if len(node.args) == 2 else node.args[1:])
        if isinstance(order, (tuple, list)) and all(isinstance(dim, int) for dim in order):
            wanted = [*range(rank - 2), rank - 1, rank - 2]
            return subject(node) if [dim % rank for dim in order] == wanted else None
    return None


def _einsum_dots(node: Node) -> Iterator[Dots]:
    equation, *tensors = node.args
    if len(tensors) == 1 and isinstance(tensors[0], (tuple, list)):
        tensors = list(tensors[0])
    if not isinstance(equation, str) or len(tensors) != 2 or "->" not in equation:
        return
    given, result = equation.replace(" ", "").replace("...", "*").split("->")
    pair = list(zip(given.split(","), tensors, strict=True))
    for (of_rows, rows), (of_query, query) in (pair, pair[::-1]):
        is_plain = len(set(of_rows)) == len(of_rows) > 1 and not of_rows.endswith("*")
        if not is_plain or result != of_rows[:-1]:
            continue
        if of_query == of_rows:
            yield Dots(rows, query, in_pairs=True)
        elif of_query == of_rows[:-2] + of_rows[-1] and of_rows[-2] != "*":
            yield Dots(rows, query, is_squeezed=True)


def _dots(node: Node) -> Iterator[Dots]:
    if name_of(node) == "einsum" and node.args:
        yield from _einsum_dots(node)
    if call := read(node, "matmul"):
        yield Dots(call.input, call.other, in_columns=True, extra_dim=-1)
        yield Dots(_swapped(call.other), call.input, extra_dim=-2)
    factors, extra_dim = [], None
    if (call := read(node, "sum")) and is_float(call.input) and is_last_dim(call.dim, call.input):
        factors, extra_dim = either_way(call.input, "mul"), -1 if call.keepdim else None
    elif (call := read(node, "vecdot")) and is_last_dim(call.dim, call.input):
        factors = either_way(node, "vecdot")
    for rows, query in factors:
        # An expansion beyond the rows' shape would repeat the rows too.
        is_expanded = name_of(query) in ("expand", "expand_as")
        if is_expanded and is_float(rows) and has_shape(query, shape_of(rows)):
            yield Dots(rows, subject(query), extra_dim=extra_dim)
        yield Dots(rows, query, extra_dim=extra_dim)
        yield Dots(rows, query, in_pairs=True, extra_dim=extra_dim)


def looked_up_dots(node: Node) -> Iterator[tuple[Dots, Lookup]]:
    """The ways to see `node` as a query's products with rows of a table, best first."""
    for dots in _dots(node) if is_float(node) else ():
        for lookup in _rows(dots.rows, dtype_of(node)):
            if dots.query is not dots.rows and dots.fits():
                yield replace(dots, query=unwidened(dots.query)), lookup


def as_matrix(builder: Builder, tensor: Node) -> Node:
    return builder.call("flatten", builder.call("unsqueeze", tensor, 0), 0, -2)


def cast_factors(builder: Builder, queries: Node, table: Node, result: Node) -> tuple[Node, Node]:
    dtype = torch.promote_types(dtype_of(queries), dtype_of(table))
    if dtype_of(result) == torch.float64:
        dtype = torch.float64
    return builder.cast(queries, dtype), builder.cast(table, dtype)


def _rewrite(node: Node, dots: Dots, lookup: Lookup) -> Rewrite:
    def build(builder: Builder) -> Sequence[Node]:
        ids = lookup.row_numbers(builder)
        rows = builder.call("transpose", dots.query, -1, -2) if dots.in_columns else dots.query
        queries, table = cast_factors(builder, as_matrix(builder, rows), lookup.table, node)
        in_rows = builder.call("unsqueeze", ids, -1) if dots.in_pairs else ids
        call = builder.run(
            EmbeddingDot,
            queries=queries,
            weight=table,
            indices=as_matrix(builder, in_rows),
            normalize=lookup.eps is not None,
            eps=lookup.eps or 0.0,
            padding_idx=lookup.padding_row(builder),
            wide=dtype_of(table) != dtype_of(node),
        )
        result = builder.call("view_as", *builder.parts(1, call), ids)
        if dots.extra_dim is not None:
            result = builder.call("unsqueeze", result, dots.extra_dim)
        return [builder.cast(result, dtype_of(node))]

    reads = [dots.query, lookup.table, lookup.ids]
    return Rewrite("embedding_dot", [node], reads, build, lookup.mismatch)


def _rewrites(node: Node) -> Iterator[Rewrite]:
    return (_rewrite(node, dots, lookup) for dots, lookup in looked_up_dots(node))


PATTERNS = [Pattern(("embedding_dot",), _rewrites, Stage.DOTS)]
