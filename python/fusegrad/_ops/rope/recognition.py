"""Reads `x * cos + cat(-x[R/2:], x[:R/2]) * sin`, and the cast and the `cat` that may follow.

A part of a tensor is known by where it lies in memory, so it may be cut out in any way.
"""

import itertools
from collections.abc import Iterator
from typing import Any, NamedTuple

from torch.fx import Node
from torch.fx.experimental.symbolic_shapes import statically_known_true

from ..._graph.effects import Effects
from ..._graph.memo import once
from ..._graph.spellings import (
    cast_source,
    either_way,
    name_of,
    read,
    sole_reader,
    subject,
    unwidened,
)
from ..._graph.values import (
    dtype_of,
    equal_sizes,
    example,
    has_shape,
    is_float,
    is_last_dim,
    is_literal,
    shape_of,
)

_CUTS = ("getitem", "slice", "narrow", "chunk", "split", "split_with_sizes", "tensor_split")


class Rotation(NamedTuple):
    heads: Node
    # As they are multiplied, so they broadcast to `heads`.
    cos: Node
    sin: Node
    # The sum of the two products.
    total: Node
    result: Node
    # The dimension of `heads` that counts the heads: 1 or 2.
    head_dim: int


def _wholes(node: Any) -> Iterator[Node]:
    """Yields `node`, then the tensor that it is cut from, and so on."""
    while isinstance(node, Node):
        if is_float(node):
            yield node
        node = subject(node) if name_of(node) in _CUTS else None


def _starts_at(part: Node, whole: Node, channel: Any) -> bool:
    """Whether `part` is a view of consecutive channels of `whole`, starting at `channel`."""
    inner, outer = example(part), example(whole)
    start = outer.storage_offset() + channel * outer.stride(-1)
    moving = [dim for dim, size in enumerate(inner.shape) if not is_literal(size, 1)]
    return (
        equal_sizes(inner.shape[:-1], outer.shape[:-1])
        and Effects.storages([part]) == Effects.storages([whole])
        and not is_literal(outer.stride(-1), 0)
        and equal_sizes(*([each.stride(dim) for dim in moving] for each in (inner, outer)))
        and equal_sizes([inner.storage_offset()], [start])
    )


def _joined(node: Any) -> tuple[Node, Node] | None:
    """The two tensors whose channels it concatenates."""
    call = read(node, "cat")
    is_pair = call and isinstance(call.tensors, (tuple, list)) and len(call.tensors) == 2
    fits = is_pair and is_last_dim(call.dim, node) and all(map(is_float, call.tensors))
    return tuple(call.tensors) if fits else None


def _negated(node: Node) -> Node | None:
    if call := read(node, "neg"):
        return call.input
    return next((x for x, factor in either_way(node, "mul") if is_literal(factor, -1)), None)


def _is_quarter_turn(node: Node, x: Node) -> bool:
    halves = _joined(unwidened(node))
    if not (halves and has_shape(node, shape_of(x)) and (high := _negated(halves[0]))):
        return False
    low, width = halves[1], shape_of(x)[-1]
    half = shape_of(low)[-1]
    # The operator refuses an odd width.
    return any(statically_known_true(half == each // 2) for each in (width, width + 1)) and all(
        any(unwidened(each) is x and _starts_at(part, each, start) for each in _wholes(part))
        for part, start in ((low, 0), (high, half))
    )


def _head_dim(x: Node, cos: Node, sin: Node) -> int | None:
    """The dimension of `x` along which the tables repeat."""
    if not (is_float(cos) and has_shape(sin, shape_of(cos)) and example(cos).dim() <= 4):
        return None
    sizes, shape = [1] * (4 - example(cos).dim()) + shape_of(cos), shape_of(x)
    for dim, batch in itertools.product((1, 2), (1, shape[0])):
        if equal_sizes(sizes, [batch, *(1 if i == dim else shape[i] for i in (1, 2, 3))]):
            return dim
    return None


def _bare_rotation(node: Node) -> Rotation | None:
    for straight, crossed in either_way(node, "add"):
        factors = itertools.product(either_way(straight, "mul"), either_way(crossed, "mul"))
        for (first, cos), (turned, sin) in factors:
            x = unwidened(first)
            is_heads = is_float(x) and example(x).dim() == 4 and is_float(turned)
            if is_heads and _is_quarter_turn(turned, x) and (dim := _head_dim(x, cos, sin)):
                return Rotation(x, cos, sin, node, node, dim)
    return None


def _cast_back(rotation: Rotation) -> Rotation:
    user = sole_reader(rotation.result)
    if user and cast_source(user) is rotation.result and dtype_of(user) == dtype_of(rotation.heads):
        return rotation._replace(result=user)
    return rotation


def _with_other_channels(rotation: Rotation) -> Rotation | None:
    user = sole_reader(rotation.result)
    if not (user and (parts := _joined(user)) and parts[0] is rotation.result):
        return None
    x, rest = rotation.heads, unwidened(parts[1])
    for whole in set(_wholes(x)).intersection(_wholes(rest)):
        is_split = has_shape(whole, shape_of(user)) and _starts_at(x, whole, 0)
        if is_split and _starts_at(rest, whole, shape_of(x)[-1]):
            return _cast_back(rotation._replace(heads=unwidened(whole), result=user))
    return None


@once
def rotations_at(node: Node) -> list[Rotation]:
    """The rotations whose sum is `node`. The one that covers the most steps comes first."""
    if not (bare := _bare_rotation(node)):
        return []
    inner = _cast_back(bare)
    outer = _with_other_channels(inner)
    return [outer, inner] if outer else [inner]
