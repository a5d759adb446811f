"""Follows a tensor of a jagged batch back to the columns that it was taken from."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

from torch.fx import Node

from ..._graph.effects import Effects
from ..._graph.spellings import VIEWS, cast_source, name_of, read, subject
from ..._graph.torch_private import size_seen
from ..._graph.values import equal_sizes, example, is_float, is_literal, shape_of
from ..norm_multiply_dropout.patterns import activations

_RESHAPES = ("view", "flatten", "unflatten", "unsqueeze", "squeeze", "contiguous", "clone")
_SPLITS = ("split", "split_with_sizes", "chunk", "tensor_split", "hsplit", "unbind")
_SELECTIONS = (*VIEWS, *_SPLITS, "narrow", "slice", "select", "permute", "movedim", "contiguous")


def chain(node: Any, step: Callable[[Any], Any]) -> list[Any]:
    """`node`, and whatever `step` leads back to from there."""
    found = [node]
    while (source := step(found[-1])) is not None:
        found.append(source)
    return found


def fixed(size: Any) -> Any:
    """As an int, if it is the same in every call that the graph serves; or else None."""
    seen = size_seen(size)
    return seen if seen is not None and equal_sizes([size], [seen]) else None


def width_of(node: Node) -> Any:
    return fixed(math.prod(shape_of(node)[1:]))


def _has_rows_of(node: Any, other: Any) -> bool:
    if not all(is_float(each) and example(each).dim() > 1 for each in (node, other)):
        return False
    return equal_sizes(shape_of(node)[:1], shape_of(other)[:1])


def same_rows(node: Any) -> Node | None:
    """What `node` casts, copies or reshapes, if each row keeps its values in their order."""
    source = subject(node) if name_of(node) in _RESHAPES else cast_source(node)
    return source if _has_rows_of(node, source) else None


def plain(node: Any) -> Any:
    """Looks through all such steps."""
    return chain(node, same_rows)[-1]


def _viewed(node: Any) -> Node | None:
    source = subject(node) if name_of(node) in _SELECTIONS else None
    is_view = isinstance(source, Node) and Effects.storages([node]) == Effects.storages([source])
    return source if is_view else None


def has_varying_width(node: Node) -> bool:
    """Whether it has one, or is a view of a tensor that has."""
    return any(is_float(each) and width_of(each) is None for each in chain(node, _viewed))


def _has_dense_rows(node: Node) -> bool:
    shape, strides = shape_of(node), example(node).stride()
    return all(
        is_literal(shape[dim], 1) or equal_sizes([strides[dim]], [math.prod(shape[dim + 1 :])])
        for dim in range(1, len(shape))
    )


def _first_column(part: Node, whole: Node) -> int | None:
    """Where a view begins, if it is a run of columns. Strides say so, however it was spelt."""
    if not (_has_rows_of(part, whole) and _has_dense_rows(part) and _has_dense_rows(whole)):
        return None
    steps = ([example(each).stride(0)] for each in (part, whole))
    if not (is_literal(shape_of(part)[0], 1) or equal_sizes(*steps)):
        return None
    start = fixed(example(part).storage_offset() - example(whole).storage_offset())
    is_fixed = None not in (start, width_of(part), width_of(whole))
    return start if is_fixed and 0 <= start <= width_of(whole) - width_of(part) else None


class Columns(NamedTuple):
    """`width` columns of `whole` from `start`, after SiLU if `is_activated`."""

    whole: Node
    start: int
    width: int
    is_activated: bool


def columns_of(node: Node) -> Columns:
    """Looks back as far as it can."""
    start, width, is_activated = 0, width_of(node), False
    while True:
        whole = chain(node, _viewed)[-1]
        silus = [each.source for each in activations(node) if each.activation == "silu"]
        if whole is not node and (first := _first_column(node, whole)) is not None:
            node, start = whole, start + first
        elif source := same_rows(node):
            node = source
        elif silus and not is_activated:
            node, is_activated = silus[0], True
        else:
            return Columns(node, start, width, is_activated)


class Product(NamedTuple):
    """`rows @ weight + added`, or with the weight's transpose. `step` is the product itself."""

    step: Node
    rows: Node
    weight: Node
    is_transposed: bool
    added: Any


def product_at(node: Any) -> Product | None:
    if call := read(node, "matmul"):
        found = Product(node, call.input, call.other, False, None)
    elif call := read(node, "addmm"):
        found = Product(node, call.mat1, call.other, False, call.input)
    elif call := read(node, "linear"):
        found = Product(node, call.input, call.weight, True, call.bias)
    else:
        return None
    factors = found.rows, found.weight
    return found if all(is_float(each) and example(each).dim() == 2 for each in factors) else None
