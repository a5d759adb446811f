"""Follows what each dimension of a tensor means, back through the views that made it."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch.fx import Node
from torch.fx.experimental.symbolic_shapes import statically_known_true

from .effects import changes_later
from .moves import BROADCASTS, PERMUTATIONS, broadcast_source, permutation
from .spellings import name_of, read, subject
from .torch_private import size_guessed
from .values import equal_sizes, example, is_literal, is_tensor, shape_of, trains

_RESHAPES = ("view", "flatten", "unflatten", "squeeze", "unsqueeze", "ravel", "reshape")
_COPIES = ("contiguous", "clone", "detach")
_SPLITS = ("split", "split_with_sizes", "chunk", "tensor_split", "unbind")
MOVES = (*_RESHAPES, *PERMUTATIONS, *BROADCASTS, *_COPIES, "getitem", "narrow", "select")


@dataclass(eq=False)
class Axis:
    """An index that runs to `size`. A view may show that it consists of several `pieces`."""

    size: Any
    pieces: tuple["Axis", ...] = ()
    may_split: bool = True

    def leaves(self) -> list["Axis"]:
        return [leaf for each in self.pieces for leaf in each.leaves()] or [self]


class Part(NamedTuple):
    """A factor `extent` of a dimension's size, which is read at `start` plus the axis, if any."""

    axis: Axis | None
    start: Any
    extent: Any

    @property
    def is_whole(self) -> bool:
        return self.axis is not None and equal_sizes([self.start, self.extent], [0, self.axis.size])


# Its parts, the slowest first. One that has size 1 has none.
Dim = tuple[Part, ...]


def along(*axes: Axis) -> Dim:
    return tuple(Part(axis, 0, axis.size) for axis in axes)


def new_dim(size: Any) -> Dim:
    return () if is_literal(size, 1) else along(Axis(size))


def refined(dim: Iterable[Part]) -> Dim:
    """`dim`, with each of its axes split as far as is known by now."""
    split = (along(*part.axis.leaves()) if part.axis and part.is_whole else [part] for part in dim)
    return tuple(part for parts in split for part in parts)


def axes_in(*dims: Dim) -> list[Axis]:
    return [leaf for dim in dims for part in dim if part.axis for leaf in part.axis.leaves()]


def runs_over(dim: Dim, axes: Sequence[Axis]) -> bool:
    """Whether it is just these axes, in this order."""
    return all(part.is_whole for part in dim) and axes_in(dim) == axes_in(along(*axes))


class Placed(NamedTuple):
    """A tensor, and the element of it that is read for each value of the axes."""

    node: Node
    dims: tuple[Dim, ...]

    @classmethod
    def anew(cls, node: Node) -> "Placed":
        return cls(node, tuple(map(new_dim, shape_of(node))))

    @property
    def axes(self) -> list[Axis]:
        return axes_in(*self.dims)

    def operand(self, node: Node) -> "Placed":
        """Places `node`, an operand of this elementwise step, as broadcasting aligns it."""
        sizes = shape_of(node) if is_tensor(node) else []
        dims = zip(self.dims[len(self.dims) - len(sizes) :], sizes, strict=True)
        return Placed(node, tuple(() if is_literal(size, 1) else dim for dim, size in dims))


def _divides(divisor: Any, size: Any) -> bool:
    return not is_literal(divisor, 0) and statically_known_true(size // divisor * divisor == size)


def _regrouped(dims: Sequence[Dim], sizes: Sequence[Any]) -> list[Dim] | None:
    """The same elements in the same order, in dimensions of `sizes`."""
    pending, found = [part for dim in dims for part in refined(dim)], []
    for position, size in enumerate(sizes):
        dim: list[Part] = []
        is_last = all(is_literal(each, 1) for each in sizes[position + 1 :])
        while pending and (is_last or not equal_sizes([taken := _extent(dim)], [size])):
            part = pending.pop(0)
            if is_last or _divides(taken * part.extent, size):
                dim.append(part)
                continue
            axis, first = part.axis, size // taken
            if not (axis and axis.may_split and part.is_whole and _divides(first, axis.size)):
                return None
            axis.pieces = Axis(first), Axis(axis.size // first)
            pending[:0] = along(*axis.pieces)
        found.append(tuple(dim))
    # A view keeps the count of elements, so one size follows from the others. PyTorch may not see
    # that by itself, as for `2 * (n // 2)` and `n`.
    pairs = zip(map(_extent, found), sizes, strict=True)
    unproved = [size_guessed(a) == size_guessed(b) for a, b in pairs if not equal_sizes([a], [b])]
    return found if unproved in ([], [True]) else None


def _extent(dim: Iterable[Part]) -> Any:
    return math.prod(part.extent for part in dim)


def _shifted(dim: Dim, start: Any, extent: Any) -> Dim | None:
    """The dimension of size `extent`, of which `dim` is the range from `start`."""
    if statically_known_true(start < 0):
        start = start + extent
    if equal_sizes([_extent(dim)], [extent]):
        return dim
    if not statically_known_true(start >= 0):
        return None
    if len(dim) < 2:
        return (
            Part(dim[0].axis, dim[0].start + start, extent) if dim else Part(None, start, extent),
        )
    if not all(part.is_whole for part in dim):
        return None
    return (Part(Axis(_extent(dim), tuple(axes_in(dim))), start, extent),)


def _indexed(dims: Sequence[Dim], index: Any, sizes: Sequence[Any]) -> list[Dim] | None:
    """Before an index of numbers, plain slices, None and an ellipsis."""
    entries = list(index) if isinstance(index, tuple) else [index]
    if not any(each is ... for each in entries):
        entries.append(...)
    rest = len(sizes) - sum(each is not None and each is not ... for each in entries)
    entries = [each for one in entries for each in ([slice(None)] * rest if one is ... else [one])]
    pending, found = list(dims), list[Dim]()
    for entry in entries:
        if entry is None:
            del pending[0]
            continue
        is_range = isinstance(entry, slice) and entry.step in (None, 1)
        start = example(entry.start or 0) if is_range else example(entry)
        if type(start) not in (int, torch.SymInt):
            return None
        dim = _shifted(pending.pop(0) if is_range else (), start, sizes[len(found)])
        if dim is None:
            return None
        found.append(dim)
    return found


def _on_dim(dim: Any, entry: Any, of: Node) -> Any:
    """An index with `entry` at that dimension."""
    return (*[slice(None)] * (dim % example(of).dim()), entry) if type(dim) is int else False


def _index_of(node: Node) -> tuple[Any, Any]:
    """What a slice, however it is spelt, is taken from, and the index that would take it."""
    if call := read(node, "narrow"):
        return call.input, _on_dim(call.dim, slice(call.start, None), call.input)
    if call := read(node, "select"):
        return call.input, _on_dim(call.dim, call.index, call.input)
    if not (call := read(node, "getitem")):
        return None, None
    split, which = call.input, call.other
    if name_of(split) not in _SPLITS or type(which) is not int:
        return split, which
    source, is_unbind = subject(split), name_of(split) == "unbind"
    dim = split.kwargs.get("dim", (*split.args[1 if is_unbind else 2 :], 0)[0])
    if is_unbind or type(dim) is not int:
        return source, _on_dim(dim, which, source)
    if name_of(split) == "tensor_split" and not isinstance((*split.args, None)[1], int):
        return None, None  # Its parts may overlap.
    start = sum(each.shape[dim] for each in example(split)[:which])
    return source, _on_dim(dim, slice(start, None), source)


def moved_from(placed: Placed, *, slices: bool = True) -> Placed | None:
    """The same elements one step earlier, if the step that made the tensor only moves them."""
    node, name = placed.node, name_of(placed.node)
    if name not in MOVES or not is_tensor(node) or changes_later(node):
        return None
    source, index = (
        _index_of(node) if name in ("getitem", "narrow", "select") else (subject(node), 0)
    )
    if not isinstance(source, Node) or not is_tensor(source) or trains(source) != trains(node):
        return None
    sizes, dims = shape_of(source), None
    if name in _RESHAPES:
        dims = _regrouped(placed.dims, sizes)
    elif name in PERMUTATIONS:
        order = permutation(node)
        dims = [placed.dims[order.index(dim)] for dim in range(len(sizes))] if order else None
    elif name in (*BROADCASTS, *_COPIES):
        return placed.operand(source) if name in _COPIES or broadcast_source(node) else None
    elif slices or equal_sizes([math.prod(sizes)], [math.prod(shape_of(node))]):
        dims = _indexed(placed.dims, index, sizes)
    return None if dims is None else Placed(source, tuple(dims))


def unmoved(placed: Placed) -> Placed:
    """Follows `placed` back through all the steps that only move its values."""
    while earlier := moved_from(placed):
        placed = earlier
    return placed
