"""A term that depends on a candidate's id alone, and so can be computed for the whole table."""

import operator
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch.fx import Node
from torch.nn import functional

from ...._graph.effects import is_pure
from ...._graph.reshapes import as_vector, has_width, unshaped
from ...._graph.rewrite import Builder
from ...._graph.spellings import is_in_place, is_pointwise, name_of, subject
from ...._graph.values import dtype_of, equal_sizes, example, is_float, is_tensor, shape_of
from ...embedding.patterns import lookup_at
from .columns import Ids, Side, ids_at, joined, own_or_shared, repeated_row

_MOST_STEPS = 8


@dataclass(frozen=True)
class Id:
    dtype: torch.dtype


@dataclass(frozen=True)
class Entry:
    """`vector[id]`."""

    vector: Node


@dataclass(frozen=True)
class Step:
    """A call on single elements. Its arguments are formulas, numbers or tensors of one number."""

    target: Any
    arguments: tuple[Any, ...]
    keywords: tuple[tuple[str, Any], ...] = ()


Formula = Id | Entry | Step


def _is_ids(node: Node, ids: Ids, side: Side) -> bool:
    return any(own_or_shared(ids_at(each, side)) == ids for each in (node, unshaped(node)))


def formula_of(node: Node, ids: Ids, side: Side, steps: int = _MOST_STEPS) -> Formula | None:
    """For that side of `node`, whose elements stand in the order of `ids`."""
    if not is_float(node) and _is_ids(node, ids, side):
        return Id(dtype_of(node))
    node = unshaped(node)
    if not steps or is_in_place(node):
        return None
    if side is not Side.BOTH and (parts := joined(node)):
        return formula_of(parts[side.value], ids, Side.BOTH, steps - 1)
    if side is not Side.POSITIVE and (row := repeated_row(node)):
        return formula_of(row, ids, side, steps - 1)
    if (lookup := lookup_at(node)) and not lookup.mismatch:
        is_vector = example(lookup.table).dim() == 1 or has_width(lookup.table, 1)
        return Entry(lookup.table) if is_vector and _is_ids(lookup.ids, ids, side) else None
    if name_of(node) == "cast" and example(subject(node)).device == example(node).device:
        source = formula_of(subject(node), ids, side, steps - 1)
        return source and Step("to", (source, dtype_of(node)))
    if not (is_pure(node) and (is_pointwise(node) or name_of(node) == "detach")):
        return None

    def argument(given: Any) -> Any:
        if not is_tensor(given) or not shape_of(given):
            return given
        is_aligned = equal_sizes(shape_of(given), shape_of(node))
        return (is_aligned and formula_of(given, ids, side, steps - 1)) or NotImplemented

    arguments = tuple(map(argument, node.args))
    keywords = {key: argument(value) for key, value in node.kwargs.items()}
    is_whole = all(each is not NotImplemented for each in (*arguments, *keywords.values()))
    return Step(node.target, arguments, tuple(keywords.items())) if is_whole else None


def leaves(formula: Any) -> Iterator[Any]:
    if isinstance(formula, Step):
        for each in (*formula.arguments, *dict(formula.keywords).values()):
            yield from leaves(each)
    else:
        yield formula


def for_each_row(builder: Builder, formula: Any, table: Node) -> Any:
    """The formula's values for the ids of all the table's rows."""
    if isinstance(formula, Id):
        device = example(table).device
        return builder.call(
            torch.arange, builder.size(table, 0), dtype=formula.dtype, device=device
        )
    if isinstance(formula, Entry):
        vector = as_vector(builder, formula.vector)
        if equal_sizes(shape_of(vector), shape_of(table)[:1]):
            return vector
        # An id that only one of the two has is never read.
        sizes: Any = builder.size(table, 0), builder.size(vector, 0)
        are_fixed = all(isinstance(size, int) for size in sizes)
        missing = operator.sub(*sizes) if are_fixed else builder.call(operator.sub, *sizes)
        return builder.call(functional.pad, vector, (0, missing))
    if not isinstance(formula, Step):
        return formula
    arguments = [for_each_row(builder, each, table) for each in formula.arguments]
    keywords = {key: for_each_row(builder, each, table) for key, each in formula.keywords}
    return builder.call(formula.target, *arguments, **keywords)
