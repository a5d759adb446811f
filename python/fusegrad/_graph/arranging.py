"""Lays a tensor's axes out in the dimensions that an operator wants."""

import functools
import math
import operator
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
from torch.fx import Node
from torch.fx.node import map_aggregate

from .._core.checks import ArgumentError
from .axes import Axis, Placed, along, axes_in, refined
from .rewrite import Builder
from .sizes import expression, first_holders
from .values import equal_sizes, example

# Takes a method's name, the tensor and the method's arguments.
Call = Callable[..., Any]
_SIZE_STEPS = {"Add": operator.add, "Mul": operator.mul, "Pow": operator.pow}
_SIZE_STEPS |= dict.fromkeys(("FloorDiv", "CleanDiv"), operator.floordiv)


def calls_of(builder: Builder, holders: Iterable[Node]) -> Call:
    """Its calls may have symbolic sizes as arguments, which follow from those of the `holders`."""
    known = first_holders(holders)

    @functools.cache
    def node_for(size: Any) -> Any:
        if size in known:
            node, dim = known[size]
            return node if dim is None else builder.call("size", node, dim)
        if size.is_Integer:
            return int(size)
        if (step := _SIZE_STEPS.get(type(size).__name__)) is None:
            raise ArgumentError(f"none of its inputs has the size {size}")
        return functools.reduce(functools.partial(builder.call, step), map(node_for, size.args))

    def argument(value: Any) -> Any:
        return node_for(expression(value)) if isinstance(value, torch.SymInt) else value

    def call(target: Any, *arguments: Any, **keywords: Any) -> Node:
        given: Any = map_aggregate((arguments, keywords), argument)
        return builder.call(target, *given[0], **given[1])

    return call


def _reshaped(call: Call, tensor: Any, sizes: Sequence[Any]) -> Any:
    is_same = equal_sizes(example(tensor).shape, sizes)
    return tensor if is_same else call("reshape", tensor, list(sizes))


def arranged(
    call: Call, placed: Placed, groups: Sequence[Sequence[Axis]], *, broadcasts: bool = False
) -> Any:
    """A dimension for each group. If it `broadcasts`, one that it is the same along has size 1."""
    tensor, parts = placed.node, [part for dim in placed.dims for part in refined(dim)]
    if not all(part.is_whole for part in parts):
        tensor = _reshaped(call, tensor, [part.extent for part in parts])
        for position, part in enumerate(parts):
            if not part.is_whole:
                tensor = call("narrow", tensor, position, part.start, getattr(part.axis, "size", 1))
    present, wanted = placed.axes, [axes_in(along(*group)) for group in groups]
    if broadcasts:
        wanted = [[] if set(group).isdisjoint(present) else group for group in wanted]
    every = [axis for group in wanted for axis in group]
    order = sorted(range(len(present)), key=lambda position: every.index(present[position]))
    if order != sorted(order):
        tensor = call("permute", _reshaped(call, tensor, [axis.size for axis in present]), order)
    if len(present) < len(every):
        tensor = _reshaped(call, tensor, [axis.size if axis in present else 1 for axis in every])
        tensor = call("expand", tensor, [axis.size for axis in every])
    return _reshaped(call, tensor, [math.prod(axis.size for axis in group) for group in wanted])


def arranged_values(values: Any, like: Placed, groups: Sequence[Sequence[Axis]]) -> torch.Tensor:
    """Does what `arranged` does to the node `like`, but to the real tensor `values`."""

    def call(method: str, tensor: torch.Tensor, *arguments: Any) -> torch.Tensor:
        return getattr(tensor, method)(*arguments)

    return arranged(call, like._replace(node=values), groups)
