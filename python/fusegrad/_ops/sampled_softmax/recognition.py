"""Recognises a sampled softmax: its candidates, its mask, its temperature and its mean."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch.fx import Node

from ..._graph.memo import from_first_node
from ..._graph.spellings import ZEROS, cast_source, either_way, name_of, read, squeezed, subject
from ..._graph.values import (
    equal_sizes,
    example,
    has_shape,
    is_float,
    is_last_dim,
    is_literal,
    is_tensor,
    number,
    shape_of,
)
from ..embedding.patterns import Lookup
from ..embedding_dot.patterns import looked_up_dots


@dataclass(frozen=True)
class Logits:
    """`dots` after each of `scalings`, and minus infinity where `mask` holds."""

    dots: Any
    # Pairs of "mul" or "div" and a scalar.
    scalings: tuple[tuple[str, Any], ...] = ()
    mask: Any = None


@dataclass(frozen=True)
class Candidates:
    """Logits of positives [..., 1] before negatives [..., N], without those that collide."""

    query: Node
    lookup: Lookup
    positives: Node
    negatives: Node
    scalings: tuple[tuple[str, Any], ...]


def _masking(node: Any) -> tuple[Any, Any] | None:
    """The values and the mask, if `node` puts minus infinity where that holds."""
    if (call := read(node, "masked_fill")) and is_literal(call.value, -math.inf):
        values, mask = call.input, call.mask
    elif (call := read(node, "where")) and is_literal(call.input, -math.inf):
        values, mask = call.other, call.condition
    else:
        return None
    is_whole = is_float(values) and is_tensor(mask) and equal_sizes(*map(shape_of, (mask, values)))
    return (values, squeezed(mask)) if is_whole else None


def _is_scale(factor: Any) -> bool:
    """One that is a node stays unread: a guard would compile anew at each step of a schedule."""
    if isinstance(factor, Node):
        return isinstance(example(factor), (torch.SymInt, torch.SymFloat)) or has_shape(factor, [])
    return isinstance(factor, (int, float)) and 0 < factor < math.inf


def _scaling(node: Any) -> tuple[Node, tuple[str, Any]] | None:
    """The values that `node` multiplies or divides by a scalar, and that step."""
    steps = [("mul", *pair) for pair in either_way(node, "mul")]
    if call := read(node, "div"):
        steps.append(("div", call.input, call.other))
    for name, values, factor in steps:
        if is_float(values) and _is_scale(factor):
            return values, (name, factor)
    return None


def peeled(logits: Logits) -> Logits:
    """Moves the steps that led to `logits.dots` into the other fields."""
    node, scalings, mask = logits.dots, list(logits.scalings), logits.mask
    while True:
        node = squeezed(node)
        if source := cast_source(node):
            node = source
        elif mask is None and (masking := _masking(node)):
            node, mask = masking
        elif scaling := _scaling(node):
            node = scaling[0]
            scalings.append(scaling[1])
        else:
            return Logits(node, tuple(scalings), mask)


def joined(node: Any) -> Sequence[Node] | None:
    """A column and what follows it, if `node` joins them along its last dimension."""
    call = read(node, "cat")
    if not call or not isinstance(call.tensors, (tuple, list)) or len(call.tensors) != 2:
        return None
    fits = all(is_tensor(each) and is_last_dim(call.dim, each) for each in call.tensors)
    return call.tensors if fits and is_literal(shape_of(call.tensors[0])[-1], 1) else None


def _after_a_false_column(mask: Any) -> Any:
    if (call := read(mask, "pad")) and call.pad in ((1, 0), [1, 0]) and call.mode == "constant":
        return None if call.value else call.input
    parts = joined(mask)
    return parts[1] if parts and name_of(parts[0]) in ZEROS else None


def _marks_collisions(mask: Any, positives: Node, negatives: Node) -> bool:
    return any(
        ids is negatives
        and squeezed(column) is squeezed(positives)
        and equal_sizes(shape_of(column), [*shape_of(negatives)[:-1], 1])
        for ids, column in either_way(mask, "eq")
    )


def _from_joined_ids(logits: Logits, shape: Sequence[Any]) -> Iterator[Candidates]:
    """One lookup takes the positives and the negatives."""
    for dots, lookup in looked_up_dots(logits.dots):
        ids = joined(lookup.ids)
        if not ids or dots.in_pairs or not equal_sizes(shape_of(lookup.ids), shape):
            continue
        if _marks_collisions(_after_a_false_column(logits.mask), ids[0], ids[1]):
            yield Candidates(dots.query, lookup, ids[0], ids[1], logits.scalings)


def _from_joined_logits(logits: Logits, shape: Sequence[Any]) -> Iterator[Candidates]:
    """Each has a lookup of its own."""
    parts = joined(logits.dots)
    if not parts or not equal_sizes(shape_of(logits.dots), shape):
        return
    first, rest = (peeled(Logits(each, logits.scalings)) for each in parts)
    masks_once = first.mask is None and (logits.mask is None or rest.mask is None)
    if not masks_once or first.scalings != rest.scalings:
        return
    mask = rest.mask or _after_a_false_column(logits.mask)
    for dots, lookup in looked_up_dots(rest.dots):
        if dots.in_pairs or not equal_sizes(shape_of(lookup.ids), shape_of(parts[1])):
            continue
        for own_dots, own in looked_up_dots(first.dots):
            is_alike = replace(own, ids=lookup.ids) == lookup
            is_alike &= squeezed(own_dots.query) is squeezed(dots.query)
            if is_alike and _marks_collisions(mask, own.ids, lookup.ids):
                yield Candidates(dots.query, lookup, own.ids, lookup.ids, rest.scalings)


def candidates_in(rows: Node) -> list[Candidates]:
    """The ways to see `rows` as the logits of a sampled softmax, best first."""
    logits, shape = peeled(Logits(rows)), shape_of(rows)
    return [*_from_joined_ids(logits, shape), *_from_joined_logits(logits, shape)]


def _first_column_of(node: Any) -> Any:
    call = read(node, "getitem")
    if not call or not is_float(call.input) or not isinstance(call.other, tuple):
        return None
    everything = (slice(None),) * (example(call.input).dim() - 1)
    is_first = call.other in ((..., 0), (*everything, 0)) and call.other[-1] is not False
    return call.input if is_first else None


def _against_first_class(node: Any, reduction: str) -> Any:
    """The logits, if `node` is `cross_entropy` of a matrix whose targets are all zero."""
    call = read(node, "cross_entropy")
    if not call or call.reduction != reduction:
        return None
    if name_of(call.target) not in ZEROS or is_float(call.target):
        return None
    is_plain = call.weight is None and call.size_average is None and call.reduce is None
    is_plain &= number(call.label_smoothing) == 0 and number(call.ignore_index) not in (0, None)
    return call.input if is_plain and example(call.input).dim() == 2 else None


@from_first_node
def row_losses(node: Any) -> tuple[Any, int] | None:
    """Logits and a sign, if `node` is that times the cross-entropy of their first column."""
    if (call := read(node, "neg")) and (inner := row_losses(call.input)):
        return inner[0], -inner[1]
    if (call := read(_first_column_of(node), "log_softmax")) and is_last_dim(call.dim, call.input):
        return call.input, -1
    if (call := read(node, "sub")) and (total := read(call.input, "logsumexp")):
        is_same = total.input is _first_column_of(call.other) and total.keepdim is False
        return (total.input, 1) if is_same and is_last_dim(total.dim, total.input) else None
    logits = _against_first_class(node, "none")
    return (logits, 1) if logits else None


def _reduced(node: Any, name: str) -> Any:
    call = read(node, name)
    return call.input if call and call.dim is None and call.dtype is None else None


def means(node: Node) -> Iterator[tuple[Any, int, Node | None]]:
    """As `row_losses`, with the weights of the mean that `node` is."""
    if logits := _against_first_class(node, "mean"):
        yield logits, 1, None
    if found := row_losses(_reduced(node, "mean")):
        yield *found, None
    if call := read(node, "div"):
        total, sign = (minus.input, -1) if (minus := read(call.input, "neg")) else (call.input, 1)
        for losses, weights in either_way(_reduced(total, "sum"), "mul"):
            found = row_losses(losses) if weights is _reduced(call.other, "sum") else None
            if found and equal_sizes(shape_of(weights), shape_of(losses)):
                yield found[0], sign * found[1], weights


def before_flattening(node: Node) -> Node:
    """Looks through a view that keeps the rows, as `cross_entropy` makes people write."""
    if name_of(node) not in ("view", "flatten"):
        return node
    return subject(node) if equal_sizes(shape_of(subject(node))[-1:], shape_of(node)[-1:]) else node
