"""The rewrite of several slices of one tensor, whose gradients are then summed in one pass."""

import functools
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch.fx import Node
from torch.fx.experimental.symbolic_shapes import statically_known_true

from ..._graph.fusion import fused_reader, fuses
from ..._graph.memo import from_first_node, once
from ..._graph.rewrite import Builder, Pattern, Rewrite, same_call
from ..._graph.source import mention
from ..._graph.spellings import is_measure, read, subject
from ..._graph.values import depends_on_data, example, holds_tensors, is_float, shape_of, trains
from . import SliceBackward, recorded_views_later
from .ranges import LARGEST

# Inductor's one kernel tests each element against each slice, and keeps up with this many.
_SLICES_AT_FULL_SPEED = 4


class _Slice(NamedTuple):
    dim: Any
    start: Any
    end: Any
    step: Any = None
    # Whether `end` counts from `start`.
    is_length: bool = False

    def bounds(self, builder: Builder) -> tuple[Any, Any, Any]:
        start = 0 if self.start is None else self.start
        end = LARGEST if self.end is None else self.end
        end = builder.sum(start, end) if self.is_length else end
        return start, end, 1 if self.step is None else self.step


def _indexed(index: Any, rank: int) -> _Slice | None:
    parts = list(index) if isinstance(index, tuple) else [index]
    if not all(part is ... or isinstance(part, slice) for part in parts):
        return None
    if ... in parts:
        place = parts.index(...)
        parts[place : place + 1] = [slice(None)] * (rank - len(parts) + 1)
    cuts = [
        _Slice(dim, part.start, part.stop, part.step)
        for dim, part in enumerate(parts)
        if part != slice(None)
    ]
    return cuts[0] if len(cuts) == 1 else None


def _slice(node: Node, base: Node) -> _Slice | None:
    found, rank = None, example(base).dim()
    if call := read(node, "getitem"):
        found = _indexed(call.other, rank)
    elif call := read(node, "slice"):
        found = _Slice(call.dim, call.start, call.end, call.step)
    elif call := read(node, "narrow"):
        found = _Slice(call.dim, call.start, call.length, is_length=True)
    if found is None or call.input is not base or not isinstance(found.dim, int):
        return None
    bounds = [example(each) for each in found[1:4]]
    if not all(each is None or isinstance(each, (int, torch.SymInt)) for each in bounds):
        return None
    # PyTorch names the length of such a slice with a symbol, which ours would not share.
    if any(map(depends_on_data, [*bounds, shape_of(base)[found.dim]])):
        return None
    if found.is_length and not statically_known_true(bounds[0] >= 0):
        return None
    return found._replace(dim=found.dim % rank)


@from_first_node
def _last_needed(number: Node) -> Node | None:
    """The last input or tensor whose size it follows from. None if it reads a tensor's data."""
    needed = [
        (source if is_measure(number) else None) if holds_tensors(source) else _last_needed(source)
        for source in number.all_input_nodes
    ]
    return None if None in needed else max(filter(None, needed), default=number)


def _is_known_before(bound: Any, node: Node) -> bool:
    if not isinstance(bound, Node):
        return True
    return (last := _last_needed(bound)) is not None and last < node


@once
def _slices_by_dim(base: Node) -> dict[int, dict[Node, _Slice]]:
    """Those that have a gradient, in order."""
    found: dict[int, dict[Node, _Slice]] = {}
    for user in sorted(base.users):
        if (cut := _slice(user, base)) and trains(user):
            found.setdefault(cut.dim, {})[user] = cut
    return found


def _shortfall(rewrite: Rewrite, dim: int) -> str | None:
    (base,), views = rewrite.inputs, rewrite.replaces
    # On the CPU, Inductor's loads are slow where a slice ends inside a vector.
    if example(base).is_cpu and dim == example(base).dim() - 1:
        return None
    if fused := base if fuses(base) else next(filter(None, map(fused_reader, views)), None):
        return f"Inductor fuses the sum of their gradients with {mention(fused)}"
    if example(base).is_cuda and len(views) <= _SLICES_AT_FULL_SPEED:
        return "Inductor sums so few gradients as fast"
    return None


def _rewrite(base: Node, dim: int, views: dict[Node, _Slice]) -> Rewrite:
    def build(builder: Builder) -> Sequence[Node]:
        bounds = zip(*(each.bounds(builder) for each in views.values()), strict=True)
        call = builder.call(recorded_views_later, base, dim, *map(list, bounds))
        return builder.parts(len(views), call)

    rewrite = Rewrite("slices", list(views), [base], build, makes_views=True)
    rewrite.no_gain = functools.partial(_shortfall, rewrite, dim)
    return rewrite


def _slices(node: Node) -> Iterator[Rewrite]:
    """At the first slice of a tensor along some dimension."""
    base = subject(node)
    if not (isinstance(base, Node) and is_float(base)) or not (first := _slice(node, base)):
        return
    views = _slices_by_dim(base).get(first.dim, {})
    if next(iter(views), None) is not node:
        return
    known = {
        user: cut for user, cut in views.items() if all(_is_known_before(b, node) for b in cut)
    }
    if len(known) > 1:
        yield _rewrite(base, first.dim, known)


PATTERNS = [
    Pattern(("slices",), _slices),
    Pattern(("slice_backward",), lambda node: same_call(node, SliceBackward)),
]
