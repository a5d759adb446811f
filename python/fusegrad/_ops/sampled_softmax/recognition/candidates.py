"""Pairs the logits of a positive and its negatives with their query, their table and their ids."""

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from torch.fx import Node

from ...._graph.effects import is_pure
from ...._graph.reshapes import has_width, origin
from ...._graph.rewrite import NearMiss
from ...._graph.source import mention
from ...._graph.spellings import is_in_place, name_of, operands
from ...._graph.values import dtype_of, equal_sizes, holds_tensors, shape_of
from ...embedding.patterns import Lookup
from ...embedding_dot.contractions import Dots, dots_at
from ...embedding_dot.rows import Gathered, Rows, gathered_at, in_rows_of, plain_rows
from .columns import Ids, Side, ids_at, joined
from .logits import Logits, peeled
from .softmaxes import Softmax

_MOST_REPEATED_STEPS = 4


class Items(NamedTuple):
    """Rows of the table."""

    ids: Ids
    counts_from_end: bool


class Source(NamedTuple):
    """Where the dots come from. The positives are rows of the table, or rows that are given."""

    dots: Dots
    gathered: Gathered
    positives: Items | Node
    negatives: Items
    # What the model computes the query from a second time.
    repeated: Sequence[Node] = ()

    @property
    def lookup(self) -> Lookup:
        return self.gathered.lookup


@dataclass(frozen=True)
class Candidates:
    source: Source
    positive: Logits
    negatives: Logits
    # Of each query's negatives.
    count: Any


def _inputs_of_twin(node: Any, twin: Any, steps: int = _MOST_REPEATED_STEPS) -> list[Node] | None:
    """The tensors from which `twin` computes what the later `node` does, by the same steps."""
    if not (isinstance(node, Node) and isinstance(twin, Node)):
        is_same = type(node) is type(twin) and node == twin
        return [] if is_same else None
    if node is twin:
        return [node] if holds_tensors(node) else []
    is_alike = twin < node and node.target == twin.target and node.kwargs == twin.kwargs
    if not (steps and is_alike and len(node.args) == len(twin.args)):
        return None
    if not is_pure(node) or is_in_place(node) or not operands(node):
        return None
    found = [each for each in twin.kwargs.values() if isinstance(each, Node)]
    for own, other in zip(node.args, twin.args, strict=True):
        if (inputs := _inputs_of_twin(own, other, steps - 1)) is None:
            return None
        found += inputs if other is not own or other in operands(twin) else []
    return found


def _items(gathered: Gathered, count: Any, side: Side = Side.BOTH) -> Items | None:
    ids = in_rows_of(gathered.lookup.ids, count)
    if ids is None or (side is not Side.BOTH and not has_width(ids, count)):
        return None
    return Items(ids_at(ids, side), gathered.lookup.counts_from_end)


def _is_same_table(first: Lookup, second: Lookup) -> bool:
    return replace(first, ids=second.ids, counts_from_end=second.counts_from_end) == second


def _positives(rows: Rows, lookup: Lookup, dots: Dots, node: Node) -> Iterator[Items | Node]:
    for own in gathered_at(rows, dots.width, dtype_of(node)):
        if _is_same_table(own.lookup, lookup) and (items := _items(own, 1)):
            yield items
    # The operator scales the given rows if it scales the table's, and only then.
    plain = rows if lookup.eps is None else plain_rows(rows, dtype_of(node))
    if plain.eps == lookup.eps and (plain.eps is None or has_width(plain.source, dots.width)):
        yield origin(plain.source)


def _apart(first: Rows, rest: Rows, dots: Dots, count: Any, node: Node) -> Iterator[Source]:
    for gathered in gathered_at(rest, dots.width, dtype_of(node)):
        if negatives := _items(gathered, count):
            for positives in _positives(first, gathered.lookup, dots, node):
                yield Source(dots, gathered, positives, negatives)


def _of_one_product(node: Node, width: Any) -> Iterator[Source]:
    """The model joins the ids, or their rows, or is given them as one."""
    for dots in dots_at(node):
        if dots.is_shared or not equal_sizes([dots.count], [width]):
            continue
        for gathered in gathered_at(Rows(dots.rows), dots.width, dtype_of(node)):
            first, rest = (
                _items(gathered, width, each) for each in (Side.POSITIVE, Side.NEGATIVES)
            )
            if first and rest:
                yield Source(dots, gathered, first, rest)
        whole, eps = plain_rows(Rows(dots.rows), dtype_of(node))
        parts = joined(whole, -2)
        if parts and equal_sizes(shape_of(whole)[-2:], [width, dots.width]):
            yield from _apart(Rows(parts[0], eps), Rows(parts[1], eps), dots, width - 1, node)


def _of_two_products(first: Node, rest: Node, count: Any) -> Iterator[Source]:
    for own, dots in itertools.product(dots_at(first), dots_at(rest)):
        if own.is_shared or not equal_sizes([own.count, dots.count], [1, count]):
            continue
        twin, query = sorted([origin(own.query), origin(dots.query)])
        repeated = _inputs_of_twin(query, twin)
        if repeated is not None and equal_sizes([own.width], [dots.width]):
            dots = replace(dots, query=query)
            for source in _apart(Rows(own.rows), Rows(dots.rows), dots, count, rest):
                yield source._replace(repeated=repeated)


def _foreign_step(step: Node) -> NearMiss:
    if name_of(step) in ("masked_fill", "where"):
        return NearMiss(f"{mention(step)} does not fill in one constant, by row, column or element")
    if name_of(step) in ("mul", "div"):
        return NearMiss(f"{mention(step)} scales by something other than one positive number")
    if name_of(step) == "cat":
        return NearMiss(f"{mention(step)} does not put one positive before its negatives")
    return NearMiss(f"{mention(step)} lies between the dots and the softmax")


def _sides(parts: Sequence[Node]) -> tuple[Logits, Logits, Any]:
    """The logits of the positive and of the negatives, which may be one; and how many those are."""
    if not shape_of(parts[-1]):
        raise NearMiss(f"{mention(parts[-1])} gives no rows of logits")
    whole, width = Logits(None), shape_of(parts[-1])[-1]
    if len(parts) == 1:
        whole = peeled(Logits(parts[0]), Side.BOTH, width)
        parts = (has_width(whole.dots, width) and joined(whole.dots)) or ()
        if not parts:
            return whole, whole, width - 1
        width = shape_of(parts[1])[-1]
    first = peeled(replace(whole, dots=parts[0]), Side.POSITIVE, 1)
    return first, peeled(replace(whole, dots=parts[1]), Side.NEGATIVES, width), width


def candidates_in(softmax: Softmax) -> list[Candidates]:
    """The ways to see its logits as a sampled softmax's, best first. Raises if there is none."""
    first, rest, count = _sides(softmax.parts)
    for each in (first, rest):
        if not dots_at(each.dots):
            raise _foreign_step(each.dots)
    if not first.is_scaled_like(rest):
        raise NearMiss("the positive and its negatives have different temperatures")
    if softmax.positive and peeled(Logits(softmax.positive), Side.POSITIVE, 1) != first:
        raise NearMiss(f"{mention(softmax.positive)} is not the logit of the first column")
    if first is rest:
        sources = list(_of_one_product(rest.dots, count + 1))
    else:
        sources = list(_of_two_products(first.dots, rest.dots, count))
    if not sources:
        raise NearMiss(
            f"{mention(rest.dots)} has no negatives beside a positive "
            "that shares their query, and is scaled to unit length as they are"
        )
    return [Candidates(each, first, rest, count) for each in sources]
