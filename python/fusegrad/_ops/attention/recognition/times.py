"""Finds a bias that is looked up by the bucket of the time between a query and a key."""

import contextlib
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from torch.fx import Node

from ...._core.checks import ArgumentError
from ...._graph.axes import Axis, Placed, along, unmoved
from ...._graph.effects import changes_later
from ...._graph.evaluation import for_real, is_constant, run, value_of
from ...._graph.spellings import name_of, operands, read, subject
from ...._graph.values import dtype_of, example, is_tensor, shape_of
from ...embedding.patterns import lookup_at
from ..edges import time_edges
from .factors import MOST_STEPS, is_cast
from .frame import Frame

# With constants for their other operands, these give -f(x) for -x, and those f(x).
_ODD, _EVEN = ("cast", "neg", "mul", "div"), ("abs", "square")
# These never turn, but for the powers at 0.
_POWERS = (*_EVEN, "pow")
_MONOTONE = [*_ODD, *_POWERS, "long", "int", "add", "sub", "floordiv", "floor_divide", "sqrt"]
_MONOTONE += ["log", "log2", "log10", "log1p", "floor", "ceil", "round", "trunc", "relu"]
_MONOTONE += ["clamp", "clamp_max", "minimum", "maximum", "bucketize"]


class Rows(NamedTuple):
    """A lookup. The table's first dimension runs over `entries`, and any other over the heads."""

    table: Placed
    entries: Axis
    ids: Placed


class TimeBias(NamedTuple):
    rows: Rows
    edges: Tensor
    query_times: Placed
    key_times: Placed
    clamps_gaps: bool


def rows_at(placed: Placed, frame: Frame) -> Rows | None:
    lookup = lookup_at(placed.node)
    if not lookup or lookup.mismatch or lookup.by_frequency or lookup.padding_idx is not None:
        return None
    rank, entries = example(lookup.ids).dim(), Axis(shape_of(lookup.table)[0])
    table = Placed(lookup.table, (along(entries), *placed.dims[rank:]))
    fits = set(table.axes) <= {entries, *frame.heads} and not changes_later(placed.node)
    return Rows(table, entries, Placed(lookup.ids, placed.dims[:rank])) if fits else None


def _varying_operand(step: Node) -> Node | None:
    """Of a monotone step."""
    name, given = name_of(step), [each for each in operands(step) if is_tensor(each)]
    varying = [each for each in given if not is_constant(each)]
    if name not in _MONOTONE or len(varying) != 1 or changes_later(step):
        return None
    rank = int(name == "bucketize")
    if any(example(each).dim() != rank for each in given if each is not varying[0]):
        return None
    uses = sum(each is varying[0] for each in (*step.args, *step.kwargs.values()))
    is_first = subject(step) is varying[0] or name in ("mul", "add", "sub", "minimum", "maximum")
    return varying[0] if is_first and (uses == 1 or is_cast(step)) else None


def _is_even(steps: Sequence[Node]) -> bool:
    for step in steps:
        if name_of(step) in _EVEN:
            return True
        if name_of(step) not in _ODD or "rounding_mode" in step.kwargs:
            return False
        if not (dtype_of(step).is_floating_point or dtype_of(step) == torch.int64):
            return False
    return False


def _stays_monotone(step: Node, before: Tensor, after: Tensor, others: Sequence[Tensor]) -> bool:
    """A monotone step fails only at the ends of its range: it overflows, or leaves its domain."""
    name, dtype = name_of(step), after.dtype
    if dtype != dtype_of(step) or dtype == torch.bool or after.isnan().any():
        return False
    if name in _POWERS and (before < 0).any() and (before > 0).any():
        return False
    if name == "bucketize" and (others[0].diff() < 0).any():
        return False
    if is_cast(step) and not dtype.is_floating_point:
        limits, wide = torch.iinfo(dtype), before.double()
        return bool(((wide >= limits.min) & (wide < float(limits.max))).all())
    return bool((after[1:] >= after[:-1]).all() or (after[1:] <= after[:-1]).all())


def _edges(
    steps: Sequence[tuple[Node, Node]], count: int, device: torch.device, sign: int, is_even: bool
) -> Tensor | None:
    """`sign` makes the query's time less the key's into what the first step takes.

    Unless the steps are even, they must give all later keys the bucket of equal times. They run on
    the model's device, so that they round as they do in the model.
    """
    constants = {
        each: value
        for step, source in steps
        for each in operands(step)
        if each is not source and is_tensor(each) and (value := value_of(each)) is not None
    }

    def bucket_of(gaps: Tensor) -> Tensor:
        gaps = sign * gaps
        for step, source in steps:
            gaps = run(step, {**constants, source: gaps})
        return gaps

    with for_real(), contextlib.suppress(ArgumentError, RuntimeError, TypeError):
        powers = [2**power for power in range(63)]
        later = [] if is_even else [-each for each in reversed(powers)]
        values = sign * torch.tensor([*later, 0, *powers], device=device)
        for step, source in steps:
            before, values = values, run(step, {**constants, source: values})
            others = [constants[each] for each in operands(step) if each in constants]
            if not _stays_monotone(step, before, values, others):
                return None
        if 0 <= values[0] == values[len(later)] <= values[-1]:
            return time_edges(bucket_of, count, device=device)
    return None


def time_bias_at(placed: Placed, frame: Frame) -> TimeBias | None:
    if not (rows := rows_at(placed, frame)) or not isinstance(rows.entries.size, int):
        return None
    gap, steps = unmoved(rows.ids), list[tuple[Node, Node]]()
    while (source := _varying_operand(gap.node)) and len(steps) < MOST_STEPS:
        steps.insert(0, (gap.node, source))
        gap = unmoved(gap.operand(source))
    if not (difference := read(gap.node, "sub")) or changes_later(gap.node):
        return None
    pair = [gap.operand(difference.input), gap.operand(difference.other)]
    if not all(is_tensor(each.node) and dtype_of(each.node) == torch.int64 for each in pair):
        return None
    first, second = map(unmoved, pair)
    query, key = (second, first) if frame.key in first.axes else (first, second)
    sides = (query, frame.query), (key, frame.key)
    if not all(set(times.axes) <= {*frame.batch, axis} for times, axis in sides):
        return None
    is_even = _is_even([step for step, _ in steps])
    sign = 1 if is_even or query is first else -1
    edges = _edges(steps, rows.entries.size - 1, example(gap.node).device, sign, is_even)
    return None if edges is None else TimeBias(rows, edges, query, key, not is_even)
