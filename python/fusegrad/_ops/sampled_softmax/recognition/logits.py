"""Takes the temperatures, masks and added terms off a softmax's input."""

import math
from dataclasses import dataclass, replace
from enum import Enum, auto
from typing import Any, NamedTuple

import torch
from torch.fx import Node

from ...._graph.known import filling
from ...._graph.memo import from_first_node
from ...._graph.moves import permutation
from ...._graph.reshapes import has_width, long_sizes, unshaped
from ...._graph.rewrite import NearMiss
from ...._graph.source import mention
from ...._graph.spellings import (
    VIEWS,
    cast_source,
    either_way,
    is_pointwise,
    name_of,
    operands,
    read,
    subject,
)
from ...._graph.values import (
    equal_sizes,
    example,
    has_shape,
    is_float,
    is_literal,
    is_tensor,
    shape_of,
)
from ...embedding_dot.contractions import dots_at
from ...embedding_dot.rows import Rows, gathered_at, plain_rows
from .columns import Side, joined

_STEPS = (*VIEWS, "cast", "cat", "hstack", "masked_fill", "where", "contiguous", "dropout")


class Spread(Enum):
    """What a mask or a term has a value for. It is broadcast over the rest."""

    ELEMENT = auto()
    ROW = auto()
    COLUMN = auto()
    NOTHING = auto()


class Term(NamedTuple):
    """`factor * node` is added to the final logits of a side."""

    node: Node
    factor: float
    side: Side
    spread: Spread


class Mask(NamedTuple):
    """The final logits of a side are `fill` where `node` equals `marks`."""

    node: Node
    marks: bool
    fill: float
    side: Side
    spread: Spread
    # A step that adds a term to the filled logits.
    later_term: Node | None = None


@dataclass(frozen=True)
class Logits:
    """`dots` times `scale` and its `scalings`, plus `offset` and `terms`, under `masks`."""

    dots: Any
    scale: float = 1.0
    # Pairs of "mul" or "div" and a scalar that may differ from call to call.
    scalings: tuple[tuple[str, Node], ...] = ()
    offset: float = 0.0
    terms: tuple[Term, ...] = ()
    masks: tuple[Mask, ...] = ()

    def is_scaled_like(self, other: "Logits") -> bool:
        is_close = math.isclose(self.scale, other.scale, rel_tol=1e-15)
        return is_close and self.scalings == other.scalings


def is_looked_up_dots(node: Node) -> bool:
    """Whether some of the rows in its products come from a table."""
    dtype = example(node).dtype
    for dots in dots_at(node):
        whole = plain_rows(Rows(dots.rows), dtype)
        rows = Rows(parts[1], whole.eps) if (parts := joined(whole.source, -2)) else whole
        if gathered_at(rows, dots.width, dtype):
            return True
    return False


@from_first_node
def comes_from_dots(node: Any) -> bool:
    """Whether only steps on single elements lie between it and dot products."""
    if not is_float(node):
        return False
    return bool(dots_at(node)) or (is_step(node) and any(map(comes_from_dots, operands(node))))


def is_step(node: Node) -> bool:
    return name_of(node) in _STEPS or bool(permutation(node)) or is_pointwise(node)


def spread_of(node: Node, over: Node, width: Any) -> Spread | None:
    """`over` holds rows of `width`, in whatever shape."""
    sizes, whole = shape_of(node), shape_of(over)
    if equal_sizes(long_sizes(sizes), long_sizes(whole)):
        return Spread.ELEMENT
    if not long_sizes(sizes):
        return Spread.COLUMN if is_literal(width, 1) else Spread.NOTHING
    if not has_width(over, width):
        return None
    if has_width(node, width) and not long_sizes(sizes[:-1]):
        return Spread.COLUMN
    is_by_row = has_width(node, 1) and equal_sizes(long_sizes(sizes), long_sizes(whole[:-1]))
    return Spread.ROW if is_by_row else None


def _is_variable_scale(factor: Any) -> bool:
    """It stays unread: a guard would compile anew at each step of a schedule."""
    is_number = isinstance(example(factor), (torch.SymInt, torch.SymFloat))
    return is_number or has_shape(factor, []) or has_shape(factor, [1])


def _unscaled(logits: Logits, node: Node) -> Logits | None:
    steps = [("mul", *pair) for pair in either_way(node, "mul")]
    if call := read(node, "div"):
        steps.append(("div", call.input, call.other))
    for name, values, factor in steps:
        if not has_shape(values, shape_of(node)) or not comes_from_dots(values):
            continue
        if _is_variable_scale(factor):
            return replace(logits, dots=values, scalings=(*logits.scalings, (name, factor)))
        if isinstance(factor, (int, float)) and 0 < factor < math.inf:
            scale = logits.scale * factor if name == "mul" else logits.scale / factor
            return replace(logits, dots=values, scale=scale)
    return None


def _unmasked(logits: Logits, node: Node, side: Side, width: Any) -> Logits | None:
    if not (found := filling(node)):
        return None
    values, mask, marks, fill = found
    spread = spread_of(mask, node, width)
    if not spread or not has_shape(values, shape_of(node)) or not fill < math.inf:
        return None
    if logits.scalings and fill > -math.inf:
        raise NearMiss(f"the fill of {mention(node)} is then scaled by a temperature that varies")
    later = logits.terms[-1].node if logits.terms else None
    new = Mask(mask, marks, logits.scale * fill + logits.offset, side, spread, later)
    return replace(logits, dots=values, masks=(*logits.masks, new))


def _without_term(logits: Logits, node: Node, side: Side, width: Any) -> Logits | None:
    steps = [(*pair, 1) for pair in either_way(node, "add")]
    if call := read(node, "sub"):
        steps.append((call.input, call.other, -1))
    for values, term, sign in steps:
        if not has_shape(values, shape_of(node)) or not comes_from_dots(values):
            continue
        if logits.scalings:
            raise NearMiss(
                f"the term of {mention(node)} is then scaled by a temperature that varies"
            )
        factor = sign * logits.scale
        if isinstance(term, (int, float)) and math.isfinite(term):
            return replace(logits, dots=values, offset=logits.offset + factor * term)
        if is_tensor(term) and (spread := spread_of(term, node, width)):
            terms = (*logits.terms, Term(term, factor, side, spread))
            return replace(logits, dots=values, terms=terms)
    return None


def peeled(logits: Logits, side: Side, width: Any) -> Logits:
    """Moves the steps that led to `logits.dots`, in rows of `width`, into the other fields."""
    while True:
        node = unshaped(logits.dots)
        source = subject(node) if name_of(node) == "clone" else cast_source(node)
        inner = (
            (source and replace(logits, dots=source))
            or _unscaled(logits, node)
            or _unmasked(logits, node, side, width)
            or _without_term(logits, node, side, width)
        )
        if not inner:
            return replace(logits, dots=node)
        logits = inner
