"""Turns a model's masks and added terms into arguments of one of the two operators."""

import contextlib
import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch
from torch.fx import Node
from torch.nn import functional

from ...._graph.known import is_never_negative
from ...._graph.reshapes import as_rows, as_vector, has_width, long_sizes
from ...._graph.rewrite import Builder, NearMiss
from ...._graph.source import mention
from ...._graph.values import equal_sizes, is_tensor, shape_of, trains
from .by_id import Entry, Formula, for_each_row, formula_of, leaves
from .candidates import Candidates, Items
from .columns import Ids, Side, own_or_shared
from .hits import as_penalty, compared_with, masks_of
from .logits import Mask, Spread, Term

# A hit that is lowered by this much has no weight beside its positive, even in float64.
_VANISHES = -800


def may_be_negative(items: Items | Node) -> bool:
    if not isinstance(items, Items):
        return False
    return items.counts_from_end and not is_never_negative(items.ids.source)


@dataclass(frozen=True)
class Corrections:
    negatives: Ids
    # None where rows stand in for them, and nothing is compared with them.
    positives: Ids | None
    is_shared: bool = False
    # None if no negative is masked.
    fill: float | None = None
    # Those that the operator cannot make by comparing ids.
    masks: Sequence[Mask] = ()
    terms: Sequence[Term] = ()
    # Added to the negatives alone.
    offset: float = 0.0
    # Added to each candidate, by its id: pairs of a formula and its factor.
    by_id: Sequence[tuple[Formula, float]] = ()

    def reads(self) -> list[Node]:
        found = [leaf for formula, _ in self.by_id for leaf in leaves(formula)]
        vectors = [each.vector if isinstance(each, Entry) else each for each in found]
        ids = [each.source for each in (self.negatives, self.positives) if each]
        return [
            *ids,
            *(mask.node for mask in self.masks),
            *(term.node for term in self.terms),
            *filter(is_tensor, vectors),
        ]

    def hits(self, builder: Builder, negatives: Node) -> Node:
        marked = []
        for mask in self.masks:
            extra = mask.side is Side.BOTH
            rows = _spread_over(builder, mask.node, mask.spread, negatives, extra)
            rows = Ids(rows, Side.NEGATIVES).build(builder) if extra else rows
            marked.append(rows if mask.marks else builder.call("logical_not", rows))
        return functools.reduce(functools.partial(builder.call, "logical_or"), marked)

    def candidate_log_q(self, builder: Builder, negatives: Node, dtype: torch.dtype) -> Node:
        count, parts = builder.size(negatives, 1), []
        for node, factor, side, spread in self.terms:
            values = _times(builder, builder.cast(node, dtype), -factor)
            if side is Side.POSITIVE:
                column = builder.call(
                    "expand", as_vector(builder, values), [builder.size(negatives, 0)]
                )
                parts.append(builder.call(functional.pad, as_rows(builder, column, 1), (0, count)))
                continue
            rows = _spread_over(builder, values, spread, negatives, side is Side.BOTH)
            parts.append(rows if side is Side.BOTH else builder.call(functional.pad, rows, (1, 0)))
        if self.offset:
            rows = builder.call(torch.full_like, negatives, -self.offset, dtype=dtype)
            parts.append(builder.call(functional.pad, rows, (1, 0)))
        return functools.reduce(functools.partial(builder.call, "add"), parts)

    def log_q(self, builder: Builder, table: Node, dtype: torch.dtype) -> Node:
        parts = [
            _times(builder, builder.cast(for_each_row(builder, formula, table), dtype), -factor)
            for formula, factor in self.by_id
        ]
        return functools.reduce(functools.partial(builder.call, "add"), parts)


def _times(builder: Builder, values: Node, factor: float) -> Node:
    return values if factor == 1 else builder.call("mul", values, factor)


def _spread_over(
    builder: Builder, node: Node, spread: Spread, negatives: Node, extra: bool
) -> Node:
    """In the shape of `negatives`, with a column for the positive if `extra`."""
    rows, count = builder.size(negatives, 0), builder.size(negatives, 1)
    width = builder.sum(count, 1) if extra else count
    if spread is Spread.ELEMENT:
        return as_rows(builder, node, width)
    matrix = as_rows(builder, node, width if spread is Spread.COLUMN else 1)
    return builder.call("expand", matrix, [rows, width])


def _terms(found: Candidates) -> list[Term]:
    terms = [*found.positive.terms]
    terms += [each for each in found.negatives.terms if each.side is Side.NEGATIVES]
    if trained := next((each.node for each in terms if trains(each.node)), None):
        raise NearMiss(f"the term from {mention(trained)} needs a gradient")
    return terms


def _with_masks(found: Candidates, masks: Sequence[Mask]) -> Corrections:
    source = found.source
    own = source.positives.ids if isinstance(source.positives, Items) else None
    result = Corrections(source.negatives.ids, own, fill=masks[0].fill if masks else None)
    compared = compared_with(masks[0], result.negatives, found.count) if len(masks) == 1 else None
    # In `table[ids]`, two ids that differ can name one row.
    is_ambiguous = may_be_negative(source.negatives) or may_be_negative(source.positives)
    if compared and own in (compared, None) and not is_ambiguous:
        return replace(result, positives=compared)
    return replace(result, masks=masks)


def _by_id(terms: Sequence[Term], side: Side, ids: Ids) -> list[tuple[Formula, float]]:
    found = []
    for node, factor, own_side, spread in terms:
        if own_side not in (side, Side.BOTH):
            continue
        is_aligned = spread is Spread.ELEMENT or (spread, side) == (Spread.COLUMN, Side.NEGATIVES)
        formula = formula_of(node, ids, side if own_side is Side.BOTH else Side.BOTH)
        if not (is_aligned and formula):
            raise NearMiss(f"the term from {mention(node)} does not follow from the ids alone")
        found.append((formula, factor))
    return found


def _names_rows(found: Candidates, positives: Ids, by_id: Sequence[tuple[Formula, float]]) -> bool:
    """Whether the ids are known to lie in the table, as the operator needs to find their terms."""
    source = found.source
    if isinstance(source.positives, Items):
        return not (may_be_negative(source.positives) or may_be_negative(source.negatives))
    entries = (each for formula, _ in by_id for each in leaves(formula) if isinstance(each, Entry))
    rows = shape_of(source.lookup.table)[:1]
    is_bounded = any(equal_sizes(shape_of(each.vector)[:1], rows) for each in entries)
    is_certain = is_never_negative(positives.source) and not may_be_negative(source.negatives)
    return is_bounded and is_certain


def _shared(found: Candidates, negatives: Ids) -> Corrections:
    terms, penalties = [], []
    for term in _terms(found):
        penalty = as_penalty(term)
        is_twin = isinstance(found.source.positives, Items)
        if penalty and penalty.fill <= (_VANISHES if is_twin else -math.inf):
            penalties.append(penalty._replace(fill=-math.inf))
        else:
            terms.append(term)
    result = replace(_with_masks(found, masks_of(found, penalties)), negatives=negatives)
    if result.masks:
        raise NearMiss(
            f"the mask from {mention(result.masks[0].node)} is not `negatives == positives`, "
            "or a negative id in `table[ids]` could name the positive's row unnoticed"
        )
    by_id, positives = _by_id(terms, Side.NEGATIVES, negatives), result.positives
    own = _by_id(terms, Side.POSITIVE, positives) if positives else None
    if (terms and own != by_id) or found.positive.offset != found.negatives.offset:
        raise NearMiss("its shared negatives have another log-Q term than their positive")
    if terms and not (positives and _names_rows(found, positives, by_id)):
        raise NearMiss("its log-Q term may be of an id that counts from the table's end")
    return replace(result, is_shared=True, by_id=by_id)


def corrections_of(found: Candidates, may_share: bool) -> Corrections:
    """Raises if neither operator takes them."""
    given = found.source.negatives.ids
    row = own_or_shared(given)
    if found.source.dots.is_shared:
        return _shared(found, given)
    is_one_row = len(long_sizes(shape_of(row.source))) == 1 and has_width(row.source, found.count)
    if may_share and row != given and row.side is Side.BOTH and is_one_row:
        with contextlib.suppress(NearMiss):
            return _shared(found, row)
    offset = found.negatives.offset - found.positive.offset
    return replace(_with_masks(found, masks_of(found)), terms=_terms(found), offset=offset)
