"""What Dynamo recorded of each node's value."""

import itertools
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node
from torch.fx.experimental.symbolic_shapes import (
    free_unbacked_symbols,
    statically_known_true,
)

from .._core.dtypes import FLOATS
from .torch_private import size_guessed, size_seen

# Marks a node whose symbolic value a rule has taken for a constant.
_READ = "fusegrad_read_as_constant"
# In `node.meta`: the real tensor that the node gives in every call that the graph serves.
KNOWN_VALUE = "fusegrad_known_value"
# Likewise: all its elements are 0 or 1.
KNOWN_BITS = "fusegrad_known_bits"
# A rule has used one of those two, so the caller must make sure of it.
RELIED_ON = "fusegrad_relied_on"
# On a result of the graph: names the steps that only it needs, which can wait until it is read.
LATE_STEPS = "fusegrad_late_steps"


def example(argument: Any) -> Any:
    """A node's fake value, or the constant that stands in a node's place."""
    return argument.meta.get("example_value") if isinstance(argument, Node) else argument


def tensors_in(value: Any) -> Iterator[Tensor]:
    if isinstance(value, Tensor):
        yield value
    elif isinstance(value, (tuple, list)):
        for each in value:
            yield from tensors_in(each)


def holds_tensors(node: Node) -> bool:
    return any(True for _ in tensors_in(example(node)))


def is_tensor(argument: Any) -> bool:
    value = example(argument)
    return isinstance(value, Tensor) and value.layout == torch.strided and not value.is_nested


def is_float(argument: Any) -> bool:
    return is_tensor(argument) and example(argument).dtype in FLOATS


def dtype_of(node: Node) -> torch.dtype:
    return example(node).dtype


def shape_of(node: Node) -> list[Any]:
    return list(example(node).shape)


def trains(node: Node | None) -> bool:
    return node is not None and example(node).requires_grad


def is_literal(argument: Any, value: float) -> bool:
    """Without a guard, which would compile a graph anew for each value of some size."""
    return isinstance(argument, (int, float)) and argument == value


def depends_on_data(value: Any) -> bool:
    return isinstance(value, torch.SymInt) and bool(free_unbacked_symbols(value))


def number(argument: Any) -> Any:
    """A scalar's value in the traced call, or None. `fix_numbers` holds later calls to it."""
    value = example(argument)
    if isinstance(value, (torch.SymInt, torch.SymFloat)) and not free_unbacked_symbols(value):
        argument.meta[_READ] = True
        return size_seen(value)
    return value if isinstance(value, (int, float)) else None


def fix_number(value: Any) -> None:
    """Holds later calls to its value in this one."""
    (int if isinstance(value, torch.SymInt) else float)(value)


def fix_numbers(steps: Iterable[Node]) -> None:
    """Guards the symbolic arguments that `number` has read, as ATen's norms guard theirs."""
    for step in steps:
        for value in (example(each) for each in step.all_input_nodes if _READ in each.meta):
            fix_number(value)


def equal_sizes(first: Sequence[Any], second: Sequence[Any]) -> bool:
    """Whether they are equal in every call that the graph serves."""
    return len(first) == len(second) and all(
        statically_known_true(a == b) for a, b in zip(first, second, strict=True)
    )


def has_shape(argument: Any, shape: Sequence[Any]) -> bool:
    return is_float(argument) and equal_sizes(shape_of(argument), shape)


def is_last_dim(dim: Any, of: Node) -> bool:
    if isinstance(dim, (tuple, list)) and len(dim) == 1:
        (dim,) = dim
    rank = example(of).dim()
    return rank > 0 and type(dim) is int and dim in (-1, rank - 1)


def _is_less(first: Any, second: Any) -> bool:
    """Compares sizes as in the traced call, or for any data if they depend on it. Adds no guard."""
    seen = size_seen(first), size_seen(second)
    return statically_known_true(first < second) if None in seen else seen[0] < seen[1]


def memory_order(tensor: Tensor) -> list[int]:
    """Its dimensions from the longest stride to the shortest. Those of size 1 keep their places."""
    moving = [dim for dim, size in enumerate(tensor.shape) if not is_literal(size, 1)]
    ordered = iter(sorted(moving, key=lambda dim: -size_guessed(tensor.stride(dim))))
    return [next(ordered) if dim in moving else dim for dim in range(tensor.dim())]


def is_permuted(tensor: Tensor) -> bool:
    """Whether its dimensions lie in memory in another order than their own."""
    axes = zip(tensor.shape, tensor.stride(), strict=True)
    strides = [stride for size, stride in axes if not statically_known_true(size == 1)]
    return any(_is_less(outer, inner) for outer, inner in itertools.pairwise(strides))
