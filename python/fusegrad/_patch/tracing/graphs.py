"""Steps on a recorded graph as a whole."""

from collections.abc import Callable, Container, Iterable, Sequence
from typing import Any

from torch import SymInt
from torch.fx import Graph, GraphModule, Node
from torch.fx.node import map_arg
from torch.nn import Module

from ..._graph.effects import Effects
from ..._graph.values import example
from ..._ops.jagged import Unpad
from .torch_private import expression

# In `node.meta`. A node that draws has an effect.
DRAWS, HAS_EFFECT = "fusegrad_draws", "fusegrad_has_effect"
# Likewise. With a bad index, such a node stops a GPU for good.
INDEXES = "fusegrad_indexes"


def memory_of(node: Node) -> set[object]:
    return Effects.storages([node])


def ancestors(nodes: Iterable[Node], stops: Callable[[Node], bool] = lambda _: False) -> list[Node]:
    """They and what they are computed from, in order. It does not look at a node that `stops`."""
    found: set[Node] = set()
    pending = list(nodes)
    while pending:
        if (node := pending.pop()) not in found and not stops(node):
            found.add(node)
            pending += node.all_input_nodes
    return sorted(found)


def extracted(results: Sequence[Node]) -> tuple[Callable[..., Any], list[Node]]:
    """A function that computes them, and the placeholders whose values it takes."""
    graph, steps = Graph(), ancestors(results)
    copies: dict[Node, Node] = {}
    for node in steps:
        copies[node] = graph.node_copy(node, copies.__getitem__)
        copies[node].meta = {}
    graph.output(tuple(copies[node] for node in results))
    return GraphModule(Module(), graph).forward, [n for n in steps if n.op == "placeholder"]


def settle_sizes(graph: Graph) -> None:
    """Gives equal sizes one node, and writes out those that have turned out to be constants."""
    first: dict[object, Node] = {}

    def settled(node: Node) -> Any:
        if type(size := example(node)) is not SymInt:
            return node
        formula = expression(size)
        return int(formula) if formula.is_number else first.setdefault(formula, node)

    for node in graph.nodes:
        if any(type(example(each)) is SymInt for each in node.all_input_nodes):
            node.args, node.kwargs = map_arg((node.args, node.kwargs), settled)
        settled(node)


def erase_unused(graph: Graph, among: Container[Node]) -> None:
    for node in reversed(graph.nodes):
        is_step = node.op not in ("placeholder", "output") and not node.meta.get(HAS_EFFECT)
        if is_step and not node.users and node in among:
            graph.erase_node(node)


def copied(graph: Graph) -> tuple[Graph, dict[Node, Node]]:
    """A copy, and what each node has become in it."""
    copy = Graph()
    copies: dict[Node, Node] = {}
    for node in graph.nodes:
        copies[node] = copy.node_copy(node, copies.__getitem__)
    return copy, copies


def separate_by_products(graph: Graph) -> bool:
    """Computes the later results apart from the first, so that the steps to that can be fused.

    Such are the keys and values that a layer returns for a cache. Says whether it has done so.
    """
    output = next(iter(reversed(graph.nodes)))
    results = output.all_input_nodes
    has_order = any(node.meta.get(HAS_EFFECT) and not node.meta.get(DRAWS) for node in graph.nodes)

    def stays(node: Node) -> bool:
        return node.op == "placeholder" or node is results[0] or bool(node.meta.get(HAS_EFFECT))

    steps = ancestors(results[1:], stays)
    # Past an unpadding, they would repeat attention itself.
    if has_order or not steps or any(node.target is Unpad.kernel.overload for node in steps):
        return False
    copies: dict[Node, Node] = {}
    with graph.inserting_before(output):
        for node in steps:
            copies[node] = graph.node_copy(node, lambda each: copies.get(each, each))
    output.args = map_arg(output.args, lambda each: copies.get(each, each))
    erase_unused(graph, set(steps))
    return True
