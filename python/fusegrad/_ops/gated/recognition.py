"""Reads a product as `activation(gate) * up`, by expanding its steps into a polynomial.

Each activation is x times a share between 0 and 1, such as sigmoid(x) for SiLU. With the shares as
variables, every way to write an activation out expands to the same terms.
"""

import math
from typing import Any, NamedTuple

import torch
from torch.fx import Node

from ..._core.dtypes import accumulation_dtype
from ..._graph.spellings import cast_source, name_of, operands, read, unwidened
from ..._graph.values import dtype_of, example, has_shape, is_float, is_tensor, number, shape_of
from . import ACTIVATIONS, GELUS

# A polynomial: maps each term's sorted variables to its coefficient. The variables are "x", "up",
# and each activation's name, which stands for its share.
_Terms = dict[tuple[str, ...], float]

_CURVES = ("silu", "gelu", "sigmoid", "tanh", "erf")
_STEPS = (*_CURVES, "add", "sub", "mul", "div", "pow", "square", "cast")
_MOST_STEPS = 32
_ROOT = math.sqrt(2 / math.pi)
# In each entry (function, argument, activation, scale, shift), `function(argument)` equals `scale *
# share + shift` for that activation's share.
_SHARES: list[tuple[str, _Terms, str, float, float]] = [
    ("sigmoid", {("x",): 1}, "silu", 1, 0),
    ("sigmoid", {("x",): 2 * _ROOT, ("x",) * 3: 2 * 0.044715 * _ROOT}, "gelu_tanh", 1, 0),
    ("tanh", {("x",): _ROOT, ("x",) * 3: 0.044715 * _ROOT}, "gelu_tanh", 2, -1),
    ("erf", {("x",): math.sqrt(0.5)}, "gelu", 2, -1),
]


class Gate(NamedTuple):
    gate: Node
    up: Node
    activation: str


class _Unreadable(Exception):
    pass


def _sum(first: _Terms, second: _Terms, sign: int = 1) -> _Terms:
    total = {key: first.get(key, 0) + sign * second.get(key, 0) for key in first | second}
    return {key: factor for key, factor in total.items() if factor != 0}


def _product(first: _Terms, second: _Terms) -> _Terms:
    total: _Terms = {}
    for left, factor in first.items():
        total = _sum(total, {tuple(sorted(left + key)): factor * second[key] for key in second})
    if len(total) > 4:
        raise _Unreadable
    return total


class _Expansion:
    """Expands the steps that depend on `x`. One other tensor may enter them, and becomes `up`."""

    def __init__(self, x: Node, steps: list[Node]) -> None:
        self.up: Node | None = None
        self._dtype = dtype_of(unwidened(x))
        self._terms: dict[Node, _Terms | None] = {x: {("x",): 1}}
        for step in steps:
            if step is not x and any(each in self._terms for each in operands(step)):
                self._terms[step] = None

    def equal(self, first: _Terms, second: _Terms) -> bool:
        """Compares with a tolerance, as a model may round a constant to its dtype's digits."""
        slack = 2 * torch.finfo(accumulation_dtype(self._dtype)).eps
        return first.keys() == second.keys() and all(
            math.isclose(first[key], second[key], rel_tol=slack) for key in first
        )

    def of(self, argument: Any) -> _Terms:
        if not is_tensor(argument):
            # To read a size as a number would tie the graph to it.
            if isinstance(example(argument), torch.SymInt) or (value := number(argument)) is None:
                raise _Unreadable
            return {(): value}
        if argument not in self._terms:
            if self.up not in (None, argument):
                raise _Unreadable
            self.up = argument
            return {("up",): 1}
        if (terms := self._terms[argument]) is None:
            terms = self._terms[argument] = self._expand(argument)
        return terms

    def _expand(self, node: Node) -> _Terms:
        name = name_of(node) or ""
        if source := cast_source(node):
            if dtype_of(node) in (self._dtype, accumulation_dtype(self._dtype)):
                return self.of(source)
        elif name in _STEPS and name != "cast" and (call := read(node, name)):
            first = self.of(call.input)
            if name in _CURVES:
                return self._curve(name, first, getattr(call, "approximate", None))
            second: _Terms = {(): 2} if name == "square" else self.of(call.other)
            if name in ("add", "sub"):
                return _sum(first, second, 1 if name == "add" else -1)
            if name == "mul":
                return _product(first, second)
            if name == "div" and second.keys() == {()} and second[()] != 0:
                return _product(first, {(): 1 / second[()]})
            if name != "div" and second in ({(): 2}, {(): 3}):
                square = _product(first, first)
                return square if second[()] == 2 else _product(square, first)
        raise _Unreadable

    def _curve(self, name: str, argument: _Terms, approximate: Any) -> _Terms:
        if name in ("silu", "gelu") and argument == {("x",): 1}:
            return {(GELUS.get(approximate, name), "x"): 1}
        for function, expected, share, scale, shift in _SHARES:
            if function == name and self.equal(argument, expected):
                return _sum({(share,): scale}, {(): shift})
        raise _Unreadable


def _steps_to(result: Node) -> list[Node]:
    """`result` and the elementwise steps that lead to it, nearest first, up to a limit."""
    steps = [result]
    for step in steps:
        if len(steps) < _MOST_STEPS:
            steps += [n for n in operands(step) if name_of(n) in _STEPS and n not in steps]
    return steps


def _candidates(steps: list[Node]) -> dict[Node, None]:
    """The tensors that could be the gate: those that feed a nonlinear function among `steps`."""
    curves = (each for each in steps if name_of(each) in _CURVES)
    return {each: None for curve in curves for step in _steps_to(curve) for each in operands(step)}


def gate_at(node: Node) -> Gate | None:
    if name_of(node) != "mul" or not is_float(node):
        return None
    steps, shape = _steps_to(node), shape_of(node)
    for x in (each for each in _candidates(steps) if has_shape(each, shape)):
        expansion = _Expansion(x, sorted(steps))
        try:
            terms = expansion.of(node)
        except _Unreadable:
            continue
        for activation in ACTIVATIONS:
            is_gate = expansion.equal(terms, {(activation, "up", "x"): 1})
            if is_gate and expansion.up and has_shape(expansion.up, shape):
                return Gate(unwidened(x), unwidened(expansion.up), activation)
    return None
