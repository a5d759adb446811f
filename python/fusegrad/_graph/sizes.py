"""Finds a node for a symbolic size, among the earliest that have it."""

from collections.abc import Iterable
from typing import Any

import torch
from torch.fx import Graph, Node

from .spellings import is_measure, read, subject
from .values import example, is_tensor, shape_of


def expression(size: Any) -> Any:
    """What names a size, whichever node has it."""
    return size.node.expr if isinstance(size, torch.SymInt) else size


def first_holders(nodes: Iterable[Node]) -> dict[Any, tuple[Node, int | None]]:
    """For each symbolic size the first node that is it, or that has it in the given dimension."""
    found: dict[Any, tuple[Node, int | None]] = {}
    for node in nodes:
        for dim, size in enumerate(shape_of(node)) if is_tensor(node) else [(None, example(node))]:
            if isinstance(size, torch.SymInt):
                found.setdefault(expression(size), (node, dim))
    return found


def _sizes_read_from(node: Node) -> list[Node] | None:
    """The nodes that are single sizes of it, if it has no other use."""
    found = []
    for user in node.users:
        if not (is_measure(user) and subject(user) is node):
            return None
        is_shape = isinstance(example(user), tuple)
        if is_shape and not all(read(each, "getitem") for each in user.users):
            return None
        found += list(user.users) if is_shape else [user]
    return found


def free_from_measures(graph: Graph, node: Node, holders: dict[Any, Any]) -> None:
    """If only its sizes are read, and earlier nodes have them all, they are read there instead."""
    sizes = _sizes_read_from(node) or []
    earlier = {size: holders.get(expression(example(size))) for size in sizes if size.users}
    if not sizes or not all(holder and holder[0] < node for holder in earlier.values()):
        return
    for size in sizes:
        if holder := earlier.get(size):
            new, dim = holder
            if dim is not None:
                with graph.inserting_before(size):
                    new = graph.call_method("size", (new, dim))
                new.meta = dict(size.meta)
            size.replace_all_uses_with(new)
        graph.erase_node(size)
    for shape in list(node.users):
        graph.erase_node(shape)
