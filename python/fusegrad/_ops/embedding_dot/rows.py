"""Reads a factor of dot products as rows of a table, perhaps scaled to unit length."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch.fx import Node

from ..._graph.reshapes import has_width, reshape_source, same_rows
from ..._graph.rewrite import Rewrite
from ..._graph.spellings import cast_source, operands, read, squeezed, unwidened, value_readers
from ..._graph.values import (
    dtype_of,
    example,
    has_shape,
    is_float,
    is_last_dim,
    number,
    shape_of,
    trains,
)
from ..embedding.patterns import Lookup, lookup_at
from .contractions import Dots, dots_at


class Rows(NamedTuple):
    """The values of `source`, with each row over `max(its length, eps)` if there is an `eps`."""

    source: Node
    eps: float | None = None


class Gathered(NamedTuple):
    lookup: Lookup
    # The step that gathers.
    step: Node


def _row_lengths(length: Any, x: Node) -> tuple[Any, Any] | None:
    """The call of `norm`, and eps, if `length` holds `max(‖x‖, eps)` for each row of x."""
    if expanded := read(length, "expand_as"):
        length = expanded.input
    if not has_shape(length, [*shape_of(x)[:-1], 1]):
        return None
    length, eps = squeezed(length), 0.0
    if (clamp := read(length, "clamp")) and clamp.max is None:
        length, eps = squeezed(clamp.input), clamp.min
    call = read(length, "norm")
    return (call, eps) if call and call.input is x else None


def unit_rows(node: Any) -> Rows | None:
    if call := read(node, "normalize"):
        eps = call.eps
    elif (quotient := read(node, "div")) and is_float(quotient.input):
        call, eps = _row_lengths(quotient.other, quotient.input) or (None, None)
    if not call:
        return None
    x, is_euclidean = call.input, call.p in (None, "fro") or number(call.p) == 2
    is_by_row = is_float(x) and has_shape(node, shape_of(x)) and is_last_dim(call.dim, x)
    eps = number(eps) if is_euclidean and is_by_row else None
    return Rows(x, float(eps)) if eps is not None and eps >= 0 else None


def plain_rows(rows: Rows, dtype: torch.dtype) -> Rows:
    """Looks through reshapes, casts and one scaling. `dtype` is that of the rows' dots."""

    def uncast(node: Node) -> Node:
        node = same_rows(node)
        source = cast_source(node)
        return same_rows(source if source and dtype_of(node) == dtype else unwidened(node))

    source = uncast(rows.source)
    unit = unit_rows(source) if rows.eps is None else None
    return Rows(uncast(unit.source), unit.eps) if unit else Rows(source, rows.eps)


def gathered_at(rows: Rows, width: Any, dtype: torch.dtype) -> list[Gathered]:
    """The ways to see them as rows of a table, best first."""
    step, eps = plain_rows(rows, dtype)
    lookup = lookup_at(step, takes_sparse=True) if has_width(step, width) else None
    if lookup is None or lookup.by_frequency or example(lookup.table).dim() != 2:
        return []
    lookups = [replace(lookup, eps=eps)]
    if eps is None and not lookup.sparse and (unit := unit_rows(lookup.table)):
        lookups.insert(0, replace(lookup, table=unit.source, eps=unit.eps))
    return [Gathered(each, step) for each in lookups]


def looked_up_dots(node: Node) -> Iterator[tuple[Dots, Gathered]]:
    """The ways to see `node` as queries' products with rows of a table, best first."""
    for dots in dots_at(node):
        for gathered in gathered_at(Rows(dots.rows), dots.width, dtype_of(node)):
            yield dots, gathered


def in_rows_of(ids: Node, count: Any) -> Node | None:
    """`ids`, or what they flatten, from which `as_rows` can make rows of `count`."""
    source = reshape_source(ids)
    if not has_width(ids, count) and source and has_width(source, count):
        return source
    return ids if has_width(ids, count) or isinstance(count, int) else None


def leaving_shared_steps(rewrite: Rewrite, gathering: Node) -> Rewrite:
    """Lets a step stay for its other users, unless it needs the rows that `gathering` gives."""
    steps, costly, staying = sorted(rewrite.covered), {gathering}, set[Node]()
    for step in steps:
        # The caller may ask for the gradient of what it gets.
        is_watched = trains(step) and any(user.op == "output" for user in step.users)
        if is_watched or not costly.isdisjoint(operands(step)):
            costly.add(step)
    for step in reversed(steps):
        others = (user in staying or user not in rewrite.covered for user in value_readers(step))
        if step not in costly and any(others):
            staying.add(step)
    rewrite.repeats = list(staying)
    return rewrite
