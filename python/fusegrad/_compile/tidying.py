"""Gives each value of a graph one node, before the patterns look at it."""

import operator

from torch.fx import Graph, Node

from .._graph.spellings import is_in_place, is_measure, subject, unchanged_source
from .._graph.values import example, is_tensor
from .insertion import redirect


def _is_statement(node: Node) -> bool:
    """Whether it is like `x.mul_(2)` on a line of its own, and is the first step to read x."""
    target = subject(node) if is_in_place(node) and not node.users else None
    if not (isinstance(target, Node) and is_tensor(target) and example(target) is example(node)):
        return False
    is_made_here = target.op in ("call_function", "call_method")
    return is_made_here and not any(user < node and not is_measure(user) for user in target.users)


def _is_part(node: Node) -> bool:
    is_item = node.target is operator.getitem and isinstance(node.args[1], int)
    return is_item and isinstance(example(subject(node)), tuple)


def tidy(graph: Graph) -> None:
    copies: dict[Node, Node] = {}
    parts: dict[object, Node] = {}
    # The step that last changed a tensor in place, and whose result is that same tensor.
    changed: dict[Node, Node] = {}
    originals: dict[Node, Node] = {}

    def current(node: Node) -> Node:
        node = copies.get(node, node)
        return changed.get(originals.get(node, node), node)

    for node in graph.nodes:
        redirect(node, current)
        # A subgraph may not return one of its arguments.
        if (source := unchanged_source(node)) and all(user.op != "output" for user in node.users):
            copies[node] = source
        # Dynamo takes a result out of its tuple once more, to assert something of its size.
        elif _is_part(node) and subject(node).meta.get("unbacked_bindings"):
            if (first := parts.setdefault(node.args, node)) is not node:
                copies[node] = first
        elif _is_statement(node):
            originals[node] = originals.get(subject(node), subject(node))
            changed[originals[node]] = node
    for node in copies:
        graph.erase_node(node)
    # In a region, Dynamo leaves the parts of a tuple that nobody reads.
    for node in reversed(graph.find_nodes(op="call_function", target=operator.getitem)):
        if not node.users and isinstance(example(node.args[0]), (tuple, list)):
            graph.erase_node(node)
