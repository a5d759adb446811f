"""Makes once what several rewrites each made for themselves, such as a mask for every layer."""

from collections.abc import Collection
from typing import Any

from torch.fx import GraphModule, Node
from torch.fx.node import map_aggregate

from .._graph.effects import effects_of, is_pure
from .._graph.sizes import expression
from .._graph.spellings import is_in_place
from .._graph.values import example, is_tensor, trains


def _steps_to(results: Collection[Node]) -> set[Node]:
    found, pending = set(), list(results)
    while pending:
        node = pending.pop()
        if node in found or not is_tensor(node) or trains(node) or is_in_place(node):
            continue
        if is_pure(node) or (
            node in results and getattr(node.target, "namespace", "") == "fusegrad"
        ):
            found.add(node)
            pending += node.all_input_nodes
    return found


def _spelling(node: Node) -> Any:
    def name(argument: Any) -> Any:
        is_size = isinstance(argument, Node) and hasattr(example(argument), "node")
        return str(expression(example(argument))) if is_size else argument

    return node.target, repr(map_aggregate((node.args, node.kwargs), name)), example(node).dtype


def merge_equal_steps(module: GraphModule, results: Collection[Node]) -> None:
    """Keeps one of each set of equal steps, among those that lead to `results`."""
    steps, effects = _steps_to(results), effects_of(module)
    firsts: dict[Any, Node] = {}
    for node in effects.nodes:
        if node not in steps or any(map(is_in_place, node.users)):
            continue
        if effects.is_written_after(node, 0) or effects.storages([node]) & effects.returned:
            continue
        first = firsts.setdefault(key := _spelling(node), node)
        if effects.writer_between(node.all_input_nodes, effects.place[first], effects.place[node]):
            firsts[key] = node
        elif first is not node:
            node.replace_all_uses_with(first)
            module.graph.erase_node(node)
