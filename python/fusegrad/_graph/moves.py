"""Steps that only exchange a tensor's dimensions, or repeat it along some."""

from typing import Any

import torch
from torch.fx import Node
from torch.fx.node import map_arg

from .memo import once
from .spellings import name_of, subject
from .values import equal_sizes, example, is_literal, is_tensor, shape_of

PERMUTATIONS = ("transpose", "mT", "t", "T", "numpy_T", "permute", "movedim", "moveaxis")
BROADCASTS = ("expand", "expand_as", "broadcast_to", "repeat", "tile")


@once
def permutation(node: Any) -> list[int] | None:
    """For each dimension of a transposed `node`, the one of its subject that it is."""
    if name_of(node) not in PERMUTATIONS or not is_tensor(node) or len(node.all_input_nodes) != 1:
        return None
    # Each of its sizes names a dimension.
    probe = torch.empty(tuple(range(example(node).dim())), device="meta")
    function = getattr(torch.Tensor, node.target) if isinstance(node.target, str) else node.target
    given: Any = map_arg((node.args, node.kwargs), lambda _: probe)
    return list(function(*given[0], **given[1]).shape)


def broadcast_source(node: Any) -> Node | None:
    """What `node` repeats along dimensions of size one."""
    if name_of(node) not in BROADCASTS:
        return None
    source = subject(node)
    if not (is_tensor(node) and is_tensor(source)):
        return None
    pairs = zip(shape_of(source)[::-1], shape_of(node)[::-1], strict=False)
    return source if all(is_literal(a, 1) or equal_sizes([a], [b]) for a, b in pairs) else None
