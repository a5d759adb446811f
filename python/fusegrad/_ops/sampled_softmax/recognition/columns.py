"""The two sides of a row of candidates: the positive's column, and the negatives after it."""

import operator
from collections.abc import Sequence
from enum import Enum
from typing import Any, NamedTuple

import torch
from torch.fx import Node

from ...._graph.moves import broadcast_source
from ...._graph.reshapes import long_sizes, same_rows, unshaped
from ...._graph.rewrite import Builder
from ...._graph.spellings import name_of, read, subject
from ...._graph.values import (
    dtype_of,
    equal_sizes,
    example,
    is_last_dim,
    is_literal,
    is_tensor,
    shape_of,
)


class Side(Enum):
    POSITIVE = 0
    NEGATIVES = 1
    BOTH = 2


def joined(node: Any, dim: int = -1) -> Sequence[Node] | None:
    """One slice and those that follow it, if `node` joins them along `dim`."""
    if call := read(node, "cat"):
        parts, given = call.tensors, call.dim
    elif name_of(node) in ("hstack", "column_stack") and node.args:
        parts, given = node.args[0], 1
    else:
        return None
    rank = example(node).dim()
    if not isinstance(parts, (tuple, list)) or len(parts) != 2 or given not in (dim, rank + dim):
        return None
    fits = rank >= -dim and all(is_tensor(each) and example(each).dim() == rank for each in parts)
    return parts if fits and is_literal(shape_of(parts[0])[dim], 1) else None


def side_of_index(index: Any, rank: int) -> Side | None:
    """The side that an index takes, if it takes all rows."""
    if not isinstance(index, tuple) or index[:-1] not in ((...,), (slice(None),) * (rank - 1)):
        return None
    last = index[-1]
    if (type(last) is int and last == 0) or last in (slice(1), slice(0, 1)):
        return Side.POSITIVE
    return Side.NEGATIVES if last == slice(1, None) else None


def cut(node: Any) -> tuple[Node, Side] | None:
    """The tensor that `node` is a side of, and that side."""
    side = None
    if (call := read(node, "getitem")) and is_tensor(call.input):
        side = side_of_index(call.other, example(call.input).dim())
    elif (call := read(node, "select")) and is_last_dim(call.dim, call.input):
        side = Side.POSITIVE if is_literal(call.index, 0) else None
    elif (call := read(node, "narrow")) and is_last_dim(call.dim, call.input):
        side = Side.POSITIVE if is_literal(call.start, 0) and is_literal(call.length, 1) else None
    return (call.input, side) if side else None


def repeated_row(node: Any) -> Node | None:
    """The one row that all rows of `node` are."""
    source = broadcast_source(node)
    is_row = source and equal_sizes(shape_of(source)[-1:], shape_of(node)[-1:])
    return source if source and is_row and not long_sizes(shape_of(source)[:-1]) else None


class Ids(NamedTuple):
    """A side of `source`, or all of it. Equal ones hold the same ids in the same order."""

    source: Node
    side: Side = Side.BOTH

    def build(self, builder: Builder) -> Node:
        if self.side is Side.BOTH:
            return self.source
        index = 0 if self.side is Side.POSITIVE else slice(1, None)
        return builder.call(operator.getitem, self.source, (..., index))


def ids_at(node: Node, side: Side = Side.BOTH) -> Ids:
    """Looks through reshapes, a widening to int64, and a join that is cut again."""
    root = unshaped(node) if side is Side.BOTH else same_rows(node)
    if name_of(root) in ("cast", "long") and dtype_of(root) == torch.int64:
        source = subject(root)
        if dtype_of(source) == torch.int32 and example(source).device == example(root).device:
            return ids_at(source, side)
    if side is not Side.BOTH:
        return ids_at(parts[side.value]) if (parts := joined(root)) else Ids(root, side)
    whole = cut(root)
    return ids_at(*whole) if whole else Ids(root)


def own_or_shared(ids: Ids) -> Ids:
    """Looks through the repetition of one row of ids for all queries."""
    row = repeated_row(ids.source) if ids.side is Side.BOTH else None
    return ids_at(row) if row else ids
