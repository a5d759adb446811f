"""Follows the rows' losses through their weights to their sum or mean."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import torch
from torch.fx import Node

from .known import filling
from .reshapes import reshape_source, unshaped
from .spellings import cast_source, either_way, name_of, read, sole_reader, subject
from .values import dtype_of, equal_sizes, example, is_float, is_tensor, shape_of, trains


class Weight(NamedTuple):
    node: Node
    # Whether it is a mask of the rows that do not count.
    is_inverted: bool = False


@dataclass(frozen=True)
class Reduced:
    """`node` is `factor` times the operator's result."""

    node: Node
    factor: float
    reduction: str
    weights: tuple[Weight, ...] = ()


def _values_of(node: Node) -> Node:
    """Looks through reshapes, and a cast that changes no value."""
    node = unshaped(node)
    if name_of(node) != "cast" or not is_float(node):
        return node
    source = subject(node)
    is_wider = is_float(source) and dtype_of(source).itemsize < dtype_of(node).itemsize
    is_exact = is_wider or dtype_of(source) == torch.bool
    return unshaped(source) if is_exact and example(source).device == example(node).device else node


def _total_of(node: Any, name: str) -> Any:
    call = read(node, name)
    return call.input if call and not shape_of(node) else None


def _scaled(found: Reduced, step: Node) -> Reduced | None:
    factors = [b for a, b in either_way(step, "mul") if a is found.node]
    factor = -1 if read(step, "neg") else next(iter(factors), None)
    if isinstance(factor, (int, float)) and math.isfinite(factor):
        return replace(found, node=step, factor=found.factor * factor)
    return replace(found, node=step) if cast_source(step) else None


def _weighted(found: Reduced, step: Node) -> Reduced | None:
    weights = [Weight(b) for a, b in either_way(step, "mul") if a is found.node and b is not a]
    if (filled := filling(step)) and filled[0] is found.node and filled[3] == 0:
        weights = [Weight(filled[1], is_inverted=filled[2])]
    for node, is_inverted in weights:
        shapes = [shape_of(each) for each in (node, step)] if is_tensor(node) else []
        fits = shapes and all(equal_sizes(each, shape_of(found.node)) for each in shapes)
        # A weight's gradient is its row's loss, which the model's own product gives.
        if fits and not trains(node):
            weight = Weight(_values_of(node), is_inverted)
            return replace(found, node=step, weights=(*found.weights, weight))
    return None


def _after_rows(found: Reduced, step: Node, ignores_rows: bool) -> Reduced | None:
    if reshape_source(step):
        return replace(found, node=step)
    if _total_of(step, "sum"):
        return replace(found, node=step, reduction="sum")
    if _total_of(step, "mean") and not found.weights and not ignores_rows:
        return replace(found, node=step, reduction="mean")
    return _weighted(found, step)


def _after_sum(found: Reduced, step: Node, ignores_rows: bool) -> Reduced | None:
    """Any other divisor, such as a guarded one, stays in the graph."""
    call = read(step, "div")
    total = _total_of(call.other, "sum") if call and call.input is found.node else None
    is_mean = total and found.weights == (Weight(_values_of(total)),) and not ignores_rows
    return replace(found, node=step, reduction="mean") if is_mean else None


def _steps(found: Reduced, ignores_rows: bool) -> Iterator[Reduced]:
    later: Reduced | None = found
    while later:
        yield (found := later)
        step = sole_reader(found.node)
        if not step or not is_float(step) or (found.reduction == "mean" and found.factor == 1):
            return
        later = _scaled(found, step)
        if not later and found.reduction != "mean":
            follow = _after_rows if found.reduction == "none" else _after_sum
            later = follow(found, step, ignores_rows)


def reductions(first: Reduced, ignores_rows: bool) -> list[Reduced]:
    """Where the operator's result may go in, from the last place to the first."""
    places: dict[tuple[str, bool], Reduced] = {}
    for found in _steps(first, ignores_rows):
        places[found.reduction, found.reduction == "none" and bool(found.weights)] = found
    return list(places.values())[::-1]
