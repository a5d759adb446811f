"""Reads a mask or an index as arithmetic on a query's place, a key's place and their sequence."""

import math
import operator
from collections.abc import Callable
from typing import Any

import torch
from torch.fx import Node

from ...._graph.arithmetic import Term, greatest, least, lies_within, variable
from ...._graph.arranging import arranged_values
from ...._graph.axes import Dim, Placed, axes_in, moved_from, refined, runs_over
from ...._graph.effects import changes_later
from ...._graph.evaluation import for_real, is_constant, value_of
from ...._graph.sizes import expression
from ...._graph.spellings import name_of, read, selection_at, subject, uniform_value
from ...._graph.values import (
    KNOWN_BITS,
    RELIED_ON,
    dtype_of,
    example,
    fix_number,
    is_tensor,
    trains,
)
from ...jagged.padding import lengths_behind
from .factors import Triangle, is_cast, triangle_at
from .frame import Frame, setting

QUERY, KEY, SIZE, LENGTH, START = map(variable, ("query", "key", "size", "length", "start"))
# Every float dtype holds the integers up to here.
_SMALL = 127
_DEEPEST, _MOST_READ = 40, 300
_COMPARISONS: dict[str, Callable[[Term, Term], Term]] = {
    "eq": Term.equals,
    "ne": lambda a, b: ~a.equals(b),
    **{name: getattr(operator, name) for name in ("lt", "le", "gt", "ge")},
}
_LOGIC: dict[str, Callable[..., Term]] = {
    "and": operator.and_,
    "or": operator.or_,
    "xor": lambda a, b: ~a.equals(b),
    "not": operator.invert,
}
_ARITHMETIC: dict[str, Callable[..., Term | None]] = {
    "add": operator.add,
    "sub": operator.sub,
    "mul": lambda a, b: _product(a, b) or _product(b, a),
    "neg": lambda a: a * -1,
    "abs": lambda a: greatest(a, a * -1),
    "minimum": least,
    "maximum": greatest,
    "clamp_max": least,
}


def _product(a: Term, b: Term) -> Term | None:
    if not a.parts:
        return b * a.constant
    return a.select(b, 0) if lies_within(a, 0, 1) else None


def truth(term: Term) -> Term:
    return term if lies_within(term, 0, 1) else ~term.equals(0)


class Terms:
    """What it cannot see into becomes a variable, which stands for one of the `leaves`."""

    def __init__(self, frame: Frame, *, trusts_inputs: bool = False) -> None:
        self.frame, self.leaves, self._trusts_inputs = frame, dict[str, Placed](), trusts_inputs
        self.size = Term(frame.length) if isinstance(frame.length, int) else SIZE
        self.length = LENGTH if frame.offsets else self.size
        self._known: dict[Any, Term | None] = {}
        self._depth = 0

    def of(self, placed: Placed) -> Term | None:
        """None unless it is known to hold integers."""
        if not is_tensor(placed.node):
            return self._scalar(placed.node)
        dims = [[(a, *map(expression, rest)) for a, *rest in refined(dim)] for dim in placed.dims]
        if changes_later(placed.node):
            return None if trains(placed.node) else self._leaf(placed)  # Two reads may differ.
        if (key := (placed.node, *map(tuple, dims))) not in self._known:
            self._known[key] = None
            self._known[key] = None if trains(placed.node) else self._tensor(placed)
        return self._known[key]

    def is_mask(self, placed: Placed) -> bool:
        """Whether it holds only 0 and 1. An input's promise costs a check, so it counts last."""
        if not is_tensor(placed.node):
            return False
        trusting = [Terms(self.frame, trusts_inputs=True)] * self.frame.is_per_pair(placed)
        for terms in (self, *trusting):
            if (term := terms.of(placed)) and lies_within(term, 0, 1):
                promised = (leaf.node for leaf in terms.leaves.values() if terms is not self)
                for node in (each for each in promised if KNOWN_BITS in each.meta):
                    node.meta[RELIED_ON] = True
                return True
        return False

    def is_set(self, placed: Placed) -> Term:
        """Whether it is not 0."""
        term = self.of(placed)
        return truth(term) if term else self._variable(placed) > 0

    def kept_by(self, triangle: Triangle) -> Term | None:
        row, column = self._index(triangle.rows), self._index(triangle.columns)
        if not (row and column and (diagonal := self._scalar(triangle.diagonal))):
            return None
        return column - row <= diagonal if triangle.is_lower else column - row >= diagonal

    def _scalar(self, argument: Any) -> Term | None:
        value = example(argument)
        if isinstance(value, torch.SymInt) and self.size is SIZE:
            beyond = expression(value) - expression(self.frame.length)
            if beyond.is_Integer:
                return SIZE + int(beyond)
        value = setting(argument, self.frame.length)
        if value is None or value % 1 != 0:
            return None
        # A proof may lean on a mask that stays dense, whose steps the rewrite does not cover.
        fix_number(example(argument))
        return Term(int(value))

    def _index(self, dim: Dim) -> Term | None:
        if not (dim := refined(dim)):
            return Term(0)
        places = {self.frame.query: QUERY, self.frame.key: KEY, None: Term(0)}
        is_plain = len(dim) == 1 and dim[0].axis in places and isinstance(dim[0].start, int)
        return places[dim[0].axis] + dim[0].start if is_plain else None

    def _tensor(self, placed: Placed) -> Term | None:
        dtype = dtype_of(placed.node)
        if term := self._of_sequence(placed):
            return term
        if self._depth < _DEEPEST and len(self._known) < _MOST_READ:
            self._depth += 1
            term = self._step(placed)
            self._depth -= 1
        if term and dtype == torch.bool:
            term = truth(term)
        elif term and dtype not in (torch.int32, torch.int64):
            term = term if lies_within(term, -_SMALL * dtype.is_signed, _SMALL) else None
        if term and term.variables.isdisjoint(self.leaves):
            return term
        return self._evaluated(placed) or term or self._leaf(placed)

    def _variable(self, placed: Placed) -> Term:
        self.leaves[name := f"leaf {len(self.leaves)}"] = placed
        return variable(name)

    def _leaf(self, placed: Placed) -> Term | None:
        node = placed.node
        is_promised = self._trusts_inputs and KNOWN_BITS in node.meta and not changes_later(node)
        if is_promised or dtype_of(node) == torch.bool:
            return self._variable(placed) > 0
        return self._variable(placed) if dtype_of(node) in (torch.int32, torch.int64) else None

    def _of_sequence(self, placed: Placed) -> Term | None:
        """Its length, where it starts or where it ends."""
        node, offsets, batch = placed.node, self.frame.offsets, self.frame.batch
        if offsets is None or len(placed.dims) != 1 or axes_in(dim := placed.dims[0]) != batch:
            return None
        difference = read(node, "diff")
        if node is lengths_behind(offsets) or (difference and difference.input is offsets):
            return LENGTH if runs_over(dim, batch) else None
        if node is offsets and len(dim) == 1 and isinstance(start := dim[0].start, int):
            return START + LENGTH * start if start in (0, 1) else None
        return None

    def _evaluated(self, placed: Placed) -> Term | None:
        """A constant of zeros and ones: the diagonals that hold its ones, and perhaps less."""
        frame, node = self.frame, placed.node
        fixed = all(isinstance(n, int) for dim in placed.dims for _, *sizes in dim for n in sizes)
        if not (fixed and isinstance(frame.length, int) and is_constant(node)):
            return None
        if (value := value_of(node)) is None:
            return None
        rest = [axis for axis in placed.axes if axis not in (frame.query, frame.key)]
        with for_real():
            if not ((value == 0) | (value == 1)).all():
                return None
            groups = [rest, [frame.query], [frame.key]]
            seen = arranged_values(value != 0, placed, groups)
            # Without a copy for each pair: the first and the last key that each query sees.
            rows, places = seen.any(0).byte(), torch.arange(frame.length, device=value.device)
            sees = rows.any(1).bool()
            lows, highs = rows.argmax(1) - places, places.flip(0) - rows.flip(1).argmax(1) - places
            low, high = (int(lows[sees].min()), int(highs[sees].max())) if sees.any() else (1, 0)
            is_band = bool((seen == torch.ones_like(seen[0]).triu(low).tril(high)).all())
        band = (low <= KEY - QUERY) if low > 1 - frame.length else Term(1)
        band = band & (high >= KEY - QUERY) if high < frame.length - 1 else band
        return band if is_band else band & (self._variable(placed) > 0)

    def _step(self, placed: Placed) -> Term | None:
        node, name = placed.node, name_of(placed.node) or ""

        def apply(function: Callable[..., Term | None], *arguments: Any) -> Term | None:
            terms = [self.of(placed.operand(each)) for each in arguments]
            return function(*terms) if all(terms) else None

        if earlier := moved_from(placed):
            return self.of(earlier)
        if is_cast(node):
            return self.of(placed.operand(subject(node)))
        if (fill := uniform_value(node)) is not None:
            return self._scalar(fill)
        if name in ("arange", "eye"):
            return self._made(placed)
        if triangle := triangle_at(placed):
            kept = self.kept_by(triangle)
            return kept and apply(lambda value: kept.select(value, 0), subject(node))
        if chosen := selection_at(node):
            return apply(Term.select, *chosen)
        if call := read(node, "clamp"):
            return apply(
                lambda x, *bounds: _clamped(x, call, list(bounds)),
                *(each for each in vars(call).values() if each is not None),
            )
        family, _, rule = name.partition("_")
        is_logic = family == "logical" or (family == "bitwise" and dtype_of(node) == torch.bool)
        is_read = name in _COMPARISONS or name in _ARITHMETIC or (is_logic and rule in _LOGIC)
        if not (call := is_read and read(node, name)):
            return None
        if is_logic:
            return apply(lambda *terms: _LOGIC[rule](*map(truth, terms)), *vars(call).values())
        if name in _COMPARISONS and isinstance(call.other, float) and 0 < call.other % 1 < 1:
            between = Term(2 * math.floor(call.other) + 1)
            return apply(lambda x: _COMPARISONS[name](x * 2, between), call.input)
        return apply(_COMPARISONS.get(name) or _ARITHMETIC[name], *vars(call).values())

    def _made(self, placed: Placed) -> Term | None:
        """An element of `arange` or of `eye`."""
        node: Node = placed.node
        indices = [index for dim in placed.dims if (index := self._index(dim))]
        if len(indices) < len(placed.dims):
            return None
        if name_of(node) == "eye":
            return indices[0].equals(indices[1])
        has_start = len(node.args) > 1 or (node.args and "end" in node.kwargs)
        start = self._scalar(node.args[0] if has_start else node.kwargs.get("start", 0))
        step = self._scalar(node.args[2] if len(node.args) > 2 else node.kwargs.get("step", 1))
        return start + indices[0] * step.constant if start and step and not step.parts else None


def _clamped(term: Term, call: Any, bounds: list[Term]) -> Term:
    term = term if call.min is None else greatest(term, bounds.pop(0))
    return term if call.max is None else least(term, bounds.pop(0))
