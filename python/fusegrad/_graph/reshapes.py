"""Steps that keep the order of a tensor's elements, or only exchange or repeat its dimensions."""

from collections.abc import Sequence
from typing import Any

from torch.fx import Node

from .arranging import calls_of
from .memo import from_first_node
from .rewrite import Builder
from .sizes import expression
from .spellings import name_of, read, squeezed, subject, unwidened
from .values import equal_sizes, example, is_literal, is_tensor, shape_of

_RESHAPES = ("view", "flatten", "unflatten", "contiguous")
_REVERSALS = ("T", "numpy_T", "t")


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


def _order(node: Node, rank: int) -> Any:
    name, order = name_of(node), list(range(rank))
    if name in _REVERSALS:
        return order[::-1]
    if name == "permute":
        return node.kwargs.get("dims", node.args[1] if len(node.args) == 2 else node.args[1:])
    call = read(node, "transpose")
    dims: Any = (call.dim0, call.dim1) if call else (-1, -2) if name == "mT" else node.args[1:]
    if len(dims) != 2 or not all(isinstance(dim, int) for dim in dims):
        return None
    first, second = (dim % rank for dim in dims)
    if name == "movedim":
        order.insert(second, order.pop(first))
    else:
        order[first], order[second] = second, first
    return order


def permutation(node: Any) -> list[int] | None:
    """For each dimension of a transposed `node`, the one of its subject that it is."""
    is_one = name_of(node) in (*_REVERSALS, "mT", "transpose", "permute", "movedim")
    rank = example(node).dim() if is_one and is_tensor(node) else 0
    order: Any = _order(node, rank) if rank else None
    is_known = isinstance(order, (tuple, list)) and all(isinstance(dim, int) for dim in order)
    return [dim % rank for dim in order] if is_known and len(order) == rank else None


def broadcast_source(node: Any) -> Node | None:
    """What `node` repeats along dimensions of size one."""
    if name_of(node) not in ("expand", "expand_as", "broadcast_to", "repeat"):
        return None
    source = subject(node)
    if not (is_tensor(node) and is_tensor(source)):
        return None
    pairs = zip(shape_of(source)[::-1], shape_of(node)[::-1], strict=False)
    return source if all(is_literal(a, 1) or equal_sizes([a], [b]) for a, b in pairs) else None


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
