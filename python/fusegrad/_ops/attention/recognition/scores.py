"""Reads the steps from the product of queries and keys to the weights of the values."""

import math
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch.fx import Node

from ...._graph.axes import Axis, Placed, axes_in, refined
from ...._graph.products import operands_of
from ...._graph.source import mention
from ...._graph.spellings import either_way, name_of, read, selection_at, subject
from ...._graph.values import is_literal, is_tensor
from .biases import Addend
from .candidates import earlier_steps, follows_product, is_activated_product
from .factors import MOST_STEPS, Factor, Mask, Triangle, factors_of, fill_of, source_of
from .frame import Frame, Mismatch, setting
from .terms import Terms

# From here down, SiLU gives less than the least normal float32, or float64.
_VANISHES, _VANISHES_IN_DOUBLE = -100.0, -750.0
# No bias that is added afterwards is taken to undo such a fill.
_OUTWEIGHS_A_BIAS = -1e4


class Fill(NamedTuple):
    """What the hidden pairs hold when they reach the activation, apart from a later bias."""

    mask: Mask | Triangle
    value: float
    step: Node
    has_later_bias: bool = False


@dataclass
class Scores:
    """`alpha * factors * q · k + addends`, with the fills in place of some."""

    product: Node
    q: Placed
    k: Placed
    summed: list[Axis]
    alpha: float = 1.0
    factors: list[Factor] = field(default_factory=list)
    addends: list[Addend] = field(default_factory=list)
    fills: list[Fill] = field(default_factory=list)

    def scale(self, number: float) -> None:
        self.alpha *= number
        self.addends = [each._replace(weight=each.weight * number) for each in self.addends]
        self.fills = [each._replace(value=each.value * number) for each in self.fills]

    def add(self, placed: Placed, weight: float) -> None:
        is_zero = (
            fill_of(placed.node) == 0 if is_tensor(placed.node) else is_literal(placed.node, 0)
        )
        if weight != 0 and not is_zero:
            self.addends.append(Addend(placed, weight))
            self.fills = [each._replace(has_later_bias=True) for each in self.fills]

    def masks(self, dtype: torch.dtype) -> list[Mask | Triangle]:
        for _, value, step, has_later_bias in self.fills:
            bound = _VANISHES_IN_DOUBLE if dtype == torch.float64 else _VANISHES
            bound = _OUTWEIGHS_A_BIAS if has_later_bias else bound
            if not (-math.inf < value <= bound or (value == 0 and not has_later_bias)):
                what = f"{value:g} plus a bias" if has_later_bias else f"{value:g}"
                raise Mismatch(
                    f"{mention(step)} leaves {what} in hidden pairs, whose SiLU is not 0"
                )
        return [each.mask for each in self.fills]


def constant_of(factors: list[Factor], length: Any) -> tuple[float, list[Factor]]:
    """The product of those that are fixed numbers, and the others."""
    product, others = 1.0, []
    for factor in factors:
        node = factor.placed.node
        value = fill_of(node) if is_tensor(node) else setting(node, length)
        if value is None:
            others.append(factor)
        elif not math.isfinite(value) or (factor.divides and value == 0):
            raise Mismatch("one of its factors is not finite")
        else:
            product = product / value if factor.divides else product * value
    return product, others


def _differs(step: Node) -> Mismatch:
    if name_of(step) == "dropout":
        return Mismatch(f"{mention(step)} drops some of its pairs")
    return Mismatch(f"{mention(step)} lies between its products")


class ScoresReader:
    def __init__(self, query: Axis, key: Axis) -> None:
        self._query, self._key, self._steps = query, key, 0
        self._terms = Terms(Frame([], [], query, key))

    def read(self, placed: Placed) -> Scores:
        placed, self._steps = source_of(placed), self._steps + 1
        node = placed.node
        if self._steps > MOST_STEPS:
            raise _differs(node)
        if product := operands_of(placed):
            return self._product(placed, *product)
        if call := read(node, "add") or read(node, "sub"):
            parts = [placed.operand(call.input), placed.operand(call.other)]
            scores, which = self._one_of(parts, node)
            signs = 1, 1 if name_of(node) == "add" else -1
            scores.scale(signs[which])
            scores.add(parts[1 - which], signs[1 - which])
            return scores
        if (chosen := selection_at(node)) and any(fills := [*map(fill_of, chosen[1:])]):
            hides = bool(fills[0])
            scores, _ = self._one_of([placed.operand(chosen[2 if hides else 1])], node)
            mask = Mask(placed.operand(chosen[0]), hides)
            scores.fills.append(Fill(mask, fills[0] or fills[1] or 0, node))
            return scores
        return self._scaled(placed)

    def _one_of(self, parts: list[Placed], step: Node) -> tuple[Scores, int]:
        """The first that leads to the product of queries and keys."""
        failures = []
        for which, part in enumerate(parts):
            if is_tensor(part.node) and part.node is not step and follows_product(part.node):
                try:
                    return self.read(part), which
                except Mismatch as failure:
                    failures.append(failure)
        raise failures[0] if failures else _differs(step)

    def _product(self, placed: Placed, a: Placed, b: Placed, summed: list[Axis]) -> Scores:
        q, k = (a, b) if self._query in a.axes else (b, a)
        sides = [{self._query, self._key}.intersection(each.axes) for each in (q, k)]
        if sides != [{self._query}, {self._key}]:
            raise Mismatch(f"{mention(placed.node)} does not pair each query with each key")
        scores = Scores(placed.node, q, k, summed)
        if call := read(placed.node, "baddbmm"):
            alpha, beta = (setting(each, self._key.size) for each in (call.alpha, call.beta))
            if alpha is None or beta is None:
                raise _differs(placed.node)
            scores.scale(alpha)
            scores.add(placed.operand(call.input), beta)
        return scores

    def _scaled(self, placed: Placed) -> Scores:
        found, node = factors_of(placed), placed.node
        carriers = [each for each in found.others if not each.divides]
        scores, which = self._one_of([each.placed for each in carriers], node)
        rest = [each for each in found.others if each is not carriers[which]]
        number, others = constant_of(rest, self._key.size)
        scores.scale(number)
        scores.fills += [Fill(mask, 0, node) for mask in found.masks]
        for factor in others:
            scales_more = scores.addends or any(each.value for each in scores.fills)
            must_mask = scales_more or self._terms.frame.is_per_pair(factor.placed)
            if must_mask and not factor.divides and self._terms.is_mask(factor.placed):
                scores.fills.append(Fill(Mask(factor.placed), 0, node))
            elif scales_more:
                raise Mismatch(f"{mention(node)} scales its bias or its fill by a tensor")
            else:
                scores.factors.append(factor)
        return scores


def _logistic_of(factor: Factor) -> Placed | None:
    """The x of `sigmoid(x)`, or of a division by `1 + exp(-x)`."""
    placed = factor.placed
    if not factor.divides:
        return placed.operand(call.input) if (call := read(placed.node, "sigmoid")) else None
    for one, other in either_way(placed.node, "add"):
        power = read(other, "exp") if is_literal(one, 1) else None
        if power and (negated := read(power.input, "neg")):
            return placed.operand(negated.input)
    return None


def _same_place(a: Placed, b: Placed) -> bool:
    dims = ([axes_in(refined(dim)) for dim in each.dims] for each in (a, b))
    is_whole = all(part.is_whole for each in (a, b) for dim in each.dims for part in dim)
    return a.node is b.node and is_whole and next(dims) == next(dims)


def split_weights(weights: Placed) -> tuple[Placed, list[Factor], list[Mask | Triangle]]:
    """What SiLU is taken of, and the factors and the masks that follow it."""
    found = factors_of(weights)
    for factor in found.others:
        node = factor.placed.node
        if read(node, "silu") and not factor.divides and follows_product(node):
            rest = [each for each in found.others if each is not factor]
            return factor.placed.operand(subject(node)), rest, found.masks
        if (x := _logistic_of(factor)) and follows_product(x.node):
            again = factors_of(weights, whole=[(x := source_of(x)).node])
            same = [f for f in again.others if _same_place(f.placed, x) and not f.divides]
            rest = [f for f in again.others if f.placed.node is not node and f not in same[:1]]
            if len(same) == 1 and len(rest) == len(again.others) - 2:
                return x, rest, again.masks
    steps = [each.placed.node for each in found.others if is_tensor(each.placed.node)]
    step = next(filter(is_activated_product, steps), weights.node)
    if any(map(is_activated_product, earlier_steps(step))):
        raise _differs(step)
    raise Mismatch(f"its activation is {mention(step)}, and not SiLU")
