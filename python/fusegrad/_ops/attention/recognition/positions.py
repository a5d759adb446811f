"""Finds a bias that takes an entry of a table for each distance from a query to a key."""

import operator
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.fx import Node

from ...._graph.arranging import Call, arranged, arranged_values
from ...._graph.axes import MOVES, Placed
from ...._graph.evaluation import (
    can_run,
    for_real,
    has_fixed_shape,
    is_constant,
    value_of,
)
from ...._graph.rewrite import Builder
from ...._graph.spellings import name_of, operands, read
from ...._graph.values import equal_sizes, example, is_float, is_tensor, shape_of, trains
from ...embedding.patterns import lookup_at
from .factors import MOST_STEPS
from .frame import Frame
from .terms import KEY, QUERY, Terms
from .times import Rows, rows_at

_COPIES = (*MOVES, "cat", "stack", "flip", "roll", "unfold", "gather", "take", "index_select")


def table_for_heads(call: Call, rows: Rows, frame: Frame) -> Node:
    groups = [[rows.entries], frame.heads] if frame.is_per_head(rows.table) else [[rows.entries]]
    return arranged(call, rows.table, groups)


class PositionBias(NamedTuple):
    table: Node
    # If the model looks its rows up by the distance itself.
    rows: Rows | None = None
    # Otherwise, which of its elements each distance takes, and perhaps each head.
    entries: Tensor | None = None

    def build(self, builder: Builder, call: Call, frame: Frame) -> Node:
        if self.rows:
            return table_for_heads(call, self.rows, frame)
        entries: Any = self.entries
        with for_real():
            listed, count = entries.flatten().tolist(), example(self.table).numel()
        margin, shape = listed[0], shape_of(self.table)
        # The middle of a longer table is what our operator takes anyway.
        is_middle = listed == list(range(margin, count - margin))
        if is_middle and shape[1:] == list(entries.shape[1:]):
            return self.table
        flat = call("reshape", self.table, [count])
        if listed == list(range(margin, margin + len(listed))):
            return call("view", call("narrow", flat, 0, margin, len(listed)), list(entries.shape))
        return call(operator.getitem, flat, builder.constant(entries))


def _copied_from(node: Node) -> list[Node]:
    """The tensors that all its elements come from, but for zeros, if constants decide which."""
    pad, lookup = read(node, "pad"), lookup_at(node)
    if lookup:
        copies = not (lookup.mismatch or lookup.by_frequency) and lookup.padding_idx is None
    else:
        copies = (pad.mode == "constant" and not pad.value) if pad else name_of(node) in _COPIES
    given = [each for each in operands(node) if not isinstance(example(each), torch.SymInt)]
    sources = [each for each in given if is_float(each)]
    is_fixed = all(is_tensor(each) and is_constant(each) for each in given if each not in sources)
    has_gradient = all(trains(each) == trains(node) for each in sources)
    return sources if copies and is_fixed and has_gradient and can_run(node) else []


def _table_behind(node: Node) -> Node | None:
    steps, tables = [node], set()
    for step in steps:
        if len(steps) > MOST_STEPS:
            return None
        if not (sources := _copied_from(step)):
            tables.add(step)
        steps += sources
    return tables.pop() if len(tables) == 1 and node not in tables else None


def _by_numbering(placed: Placed, frame: Frame) -> PositionBias | None:
    """Runs the model's steps on the numbers of the table's elements."""
    table = _table_behind(placed.node)
    sizes = [n for dim in placed.dims for _, *each in dim for n in each]
    sizes += [axis.size for axis in (*frame.heads, frame.key)]
    if not (table and has_fixed_shape(table) and all(isinstance(n, int) for n in sizes)):
        return None
    fake = example(table)
    with for_real():
        numbers = torch.arange(1, fake.numel() + 1, device=fake.device).view(fake.shape)
        if (taken := value_of(placed.node, {table: numbers})) is None:
            return None
        groups = [[frame.query], [frame.key], *[frame.heads] * frame.is_per_head(placed)]
        taken = arranged_values(taken, placed, groups)
        entries = torch.cat([taken[1:, 0].flip(0), taken[0]]) - 1
        if entries.min() < 0 or not torch.equal(taken[1:, 1:], taken[:-1, :-1]):
            return None
    return PositionBias(table, entries=entries)


def position_bias_at(placed: Placed, terms: Terms) -> PositionBias | None:
    frame = terms.frame
    if not (frame.is_per_pair(placed) and set(placed.axes).isdisjoint(frame.batch)):
        return None
    rows = rows_at(placed, frame)
    if rows and (index := terms.of(rows.ids)):
        middle = index - KEY + QUERY
        if not middle.parts and equal_sizes([rows.entries.size], [2 * middle.constant + 1]):
            return PositionBias(rows.table.node, rows)
    return _by_numbering(placed, frame)
