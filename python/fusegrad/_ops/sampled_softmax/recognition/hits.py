"""Which negatives a model masks, and whether those are the ones that equal their positive."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch.fx import Node

from ...._core.dtypes import ID_DTYPES
from ...._graph.known import constant, filling, is_assignment, written
from ...._graph.moves import broadcast_source
from ...._graph.reshapes import has_width, unshaped
from ...._graph.rewrite import NearMiss
from ...._graph.source import mention
from ...._graph.spellings import either_way, name_of, read, subject, value_readers
from ...._graph.values import dtype_of, equal_sizes, example, is_tensor, shape_of
from .candidates import Candidates
from .columns import Ids, Side, ids_at, joined, own_or_shared, side_of_index
from .logits import Mask, Spread, Term, spread_of

# Beside a fill this low, a log-Q term is less than the logits' own rounding.
_DROWNS = -1e9


def _without_negations(mask: Mask) -> Mask:
    node, marks = unshaped(mask.node), mask.marks
    while name_of(node) in ("bitwise_not", "logical_not") and dtype_of(subject(node)) == torch.bool:
        node, marks = unshaped(subject(node)), not marks
    return mask._replace(node=node, marks=marks)


def _has_first_column_set(mask: Mask) -> bool:
    """As by `mask[:, 0] = False`, straight after the comparison."""
    node, users = mask.node, sorted(value_readers(mask.node))
    if name_of(node) not in ("eq", "ne") or written(node) != frozenset([not mask.marks]):
        return False
    is_set = bool(users) and is_assignment(users[0], node)
    return is_set and side_of_index(users[0].args[1], example(node).dim()) is Side.POSITIVE


def _of_negatives(given: Mask, width: Any) -> Mask:
    """The part of a mask of whole rows that is not the positive's, which it must spare."""
    mask = _without_negations(given)
    node, rest = mask.node, None
    if has_width(node, width) and mask.spread in (Spread.ELEMENT, Spread.COLUMN):
        call = read(node, "pad")
        if call and call.pad in ((1, 0), [1, 0]) and call.mode == "constant":
            rest = call.input if constant(call.value or 0) == (not mask.marks) else None
        elif (parts := joined(node)) and constant(parts[0]) == (not mask.marks):
            rest = parts[1]
        elif _has_first_column_set(mask):
            return mask
    if rest is None:
        raise NearMiss(f"the mask from {mention(given.node)} may hide a positive")
    return mask._replace(node=rest, side=Side.NEGATIVES)


def masks_of(found: Candidates, penalties: Sequence[Mask] = ()) -> list[Mask]:
    """Those of the negatives. Each has the one fill, less the offset that the operator drops."""
    masks = []
    for mask in dict.fromkeys([*found.positive.masks, *found.negatives.masks, *penalties]):
        if mask.side is Side.POSITIVE:
            raise NearMiss(f"the mask from {mention(mask.node)} may hide a positive")
        if mask.later_term and mask.fill > _DROWNS:
            raise NearMiss(f"the term from {mention(mask.later_term)} also changes the finite fill")
        mask = _of_negatives(mask, found.count + 1) if mask.side is Side.BOTH else mask
        masks.append(_without_negations(mask)._replace(fill=mask.fill - found.positive.offset))
    if len({mask.fill for mask in masks}) > 1:
        raise NearMiss(f"the mask from {mention(masks[-1].node)} has another fill than the others")
    return masks


def compared_with(mask: Mask, negatives: Ids, count: Any) -> Ids | None:
    """Each row's id, if the mask marks just the negatives that equal it."""
    node = mask.node
    if mask.side is not Side.NEGATIVES or mask.spread is not Spread.ELEMENT:
        return None
    for ids, column in either_way(node, "eq" if mask.marks else "ne"):
        if not (is_tensor(ids) and is_tensor(column) and has_width(node, count)):
            return None
        column = broadcast_source(column) or column
        is_column = has_width(column, 1) and equal_sizes(shape_of(column)[:-1], shape_of(node)[:-1])
        is_aligned = spread_of(ids, node, count) in (Spread.ELEMENT, Spread.COLUMN)
        is_negatives = is_aligned and own_or_shared(ids_at(ids)) == own_or_shared(negatives)
        if is_negatives and is_column and dtype_of(column) in ID_DTYPES:
            return ids_at(column)
    return None


def as_penalty(term: Term) -> Mask | None:
    """For a term that is zero but where a mask marks. The result's `fill` is what it adds there."""
    node = unshaped(term.node)
    options: list[tuple[Node, bool, float | None]] = []
    if (filled := filling(node)) and constant(filled[0]) == 0:
        options = [filled[1:]]
    for mask, value in either_way(node, "mul"):
        mask = subject(mask) if name_of(mask) == "cast" else mask
        # Zero times an infinity is not zero.
        if is_tensor(mask) and dtype_of(mask) == torch.bool and math.isfinite(constant(value) or 0):
            options.append((mask, True, constant(value)))
    for mask, marks, value in options:
        if value is not None and equal_sizes(shape_of(mask), shape_of(node)):
            return Mask(mask, marks, term.factor * value, term.side, term.spread)
    return None
