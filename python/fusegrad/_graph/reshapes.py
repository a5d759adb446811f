"""Steps that keep the order of a tensor's elements."""

from collections.abc import Sequence
from typing import Any

from torch.fx import Node

from .arranging import calls_of
from .memo import from_first_node
from .rewrite import Builder
from .sizes import expression
from .spellings import name_of, squeezed, subject, unwidened
from .values import equal_sizes, example, is_literal, is_tensor, shape_of

_RESHAPES = ("view", "flatten", "unflatten", "contiguous")


def long_sizes(shape: Sequence[Any]) -> list[Any]:
    return [size for size in shape if not is_literal(size, 1)]


def has_width(node: Any, width: Any) -> bool:
    return is_tensor(node) and equal_sizes(shape_of(node)[-1:], [width])


def reshape_source(node: Any) -> Node | None:
    """What `node` gives another shape, with the elements in the same order."""
    if not is_tensor(node) or name_of(node) is None:
        return None
    is_reshape = name_of(node) in _RESHAPES or squeezed(node) is not node
    return subject(node) if is_reshape and is_tensor(subject(node)) else None


@from_first_node
def unshaped(node: Any) -> Any:
    """Looks through reshapes."""
    return unshaped(source) if (source := reshape_source(node)) else node


@from_first_node
def origin(node: Any) -> Any:
    """Looks through reshapes, and casts from 16 bits to float32."""
    source = reshape_source(node) or unwidened(node)
    return node if source is node else origin(source)


@from_first_node
def same_rows(node: Any) -> Any:
    """Looks through reshapes that keep the last dimension."""
    source = reshape_source(node)
    keeps = source and equal_sizes(shape_of(source)[-1:], shape_of(node)[-1:])
    return same_rows(source) if keeps else node


def as_vector(builder: Builder, node: Node) -> Node:
    return node if example(node).dim() == 1 else builder.call("flatten", node)


def as_rows(builder: Builder, node: Node, width: Any) -> Node:
    """A matrix. If `width` is symbolic, it must be a node or the last size of `node`."""
    rank = example(node).dim()
    if not has_width(node, example(width)):
        if is_literal(width, 1):
            return builder.call("unsqueeze", as_vector(builder, node), 1)
        return builder.call("reshape", node, -1, width)
    if rank == 1:
        return builder.call("unsqueeze", node, 0)
    return node if rank == 2 else builder.call("flatten", node, 0, -2)


def shaped_as(builder: Builder, value: Node, model: Node, sources: Sequence[Node]) -> Node:
    """With the shape of `model`, which is going away. `sources` lend their symbolic sizes."""
    if [*map(expression, shape_of(value))] == [*map(expression, shape_of(model))]:
        return value
    return calls_of(builder, sources)("view", value, shape_of(model))
