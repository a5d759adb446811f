"""Puts the chosen rewrites into the graph, and takes out what they replace."""

from collections.abc import Callable, Sequence
from typing import Any

from torch.fx import Graph, Node
from torch.fx.node import map_arg

from .._graph.effects import Effects, is_pure, module_of
from .._graph.memo import remembering
from .._graph.precision import is_needless_widening
from .._graph.rewrite import Builder, Rewrite
from .._graph.sizes import first_holders, free_from_measures
from .._graph.spellings import is_in_place, subject
from .._graph.values import example, fix_numbers, holds_tensors, trains
from .safety import position, waits
from .sharing import merge_equal_steps


def redirect(user: Node, source: Callable[[Node], Node]) -> None:
    """All of its arguments at once: one at a time is quadratic for a `cat` of many."""
    if any(source(each) is not each for each in user.all_input_nodes):
        user.args, user.kwargs = map_arg((user.args, user.kwargs), source)


class _Insertion:
    def __init__(self, graph: Graph, effects: Effects, recompute: bool) -> None:
        self._graph, self._effects, self._recompute = graph, effects, recompute
        # The node that stands for each replaced one.
        self.successors: dict[Node, Node] = {}
        self._early_copies: dict[Node, Node] = {}
        self.calls: dict[Rewrite, Node | None] = {}
        self.shared: set[Node] = set()

    def _current(self, node: Node) -> Node:
        return self._early_copies.get(node, self.successors.get(node, node))

    def _compute_early(self, number: Node, where: int) -> None:
        """Copies the steps to a later slice's bound, which follows from sizes known already."""
        place, steps, pending = self._effects.place, set(), [number]
        while pending:
            node = pending.pop()
            if place[node] > where and node not in self._early_copies and node not in steps:
                steps.add(node)
                pending += node.all_input_nodes
        for node in sorted(steps, key=place.__getitem__):
            # Not `node_copy`, which searches for a free name from the original's number on.
            arguments: Any = map_arg((node.args, node.kwargs), self._current)
            copy = self._graph.create_node(node.op, node.target, *arguments)
            copy.meta, self._early_copies[node] = dict(node.meta), copy

    def add(self, rewrite: Rewrite, where: int) -> None:
        """Rewrites must come in the order of `where`."""
        effects, last = self._effects, rewrite.replaces[-1]
        clones: dict[Node, Node] = {}

        def resolve(node: Node) -> Node:
            if node in effects.place and not holds_tensors(node):
                self._compute_early(node, where)
            return clones.get(node, self._current(node))

        fix_numbers(rewrite.covered)
        builder = Builder(self._graph, last, resolve, trains(last))
        builder.recompute = self._recompute
        # The operator may save a tensor for backward that the model's steps did not, and that the
        # model then changes. Autograd needs a copy of that, which Inductor drops again.
        saves = trains(last) and not rewrite.makes_views
        with self._graph.inserting_before(effects.nodes[where + 1]):
            for node in rewrite.inputs:
                if saves and effects.is_written_after(node, where):
                    clones[node] = builder.call("clone", node)
            for old, new in zip(rewrite.replaces, rewrite.build(builder), strict=True):
                if saves and old is not last and effects.is_written_after(old, where):
                    new = builder.call("clone", new)
                # A nested compile region learns from this which of its results have gradients.
                if trains(old) and not trains(new):
                    example(new).requires_grad_()
                self.successors[old] = new
        self.calls[rewrite] = builder.last_run
        self.shared.update(builder.shared)


def _skip_needless_widenings(graph: Graph, results: Sequence[Node]) -> None:
    """A 16-bit result that is widened only to be rounded again goes to its readers as it is."""
    with remembering(graph):
        sources = {node: subject(node) for node in results if is_needless_widening(node)}
    for user in dict.fromkeys(user for node in sources for user in node.users):
        redirect(user, lambda node: sources.get(node, node))
    for node in sources:
        graph.erase_node(node)


def _erase_unused(graph: Graph, covered: set[Node], effects: Effects) -> None:
    """Those that the rewrites cover, and then the pure steps that only those needed."""
    orphans: set[Node] = set()
    holders = first_holders(graph.nodes) if covered else {}
    for node in reversed(effects.nodes):
        is_spare = node in orphans and not is_in_place(node) and is_pure(node)
        if not (is_spare or node in covered):
            continue
        free_from_measures(graph, node, holders)
        if not node.users:
            orphans.update(node.all_input_nodes)
            graph.erase_node(node)


def apply(
    graph: Graph, rewrites: Sequence[Rewrite], effects: Effects, recompute: bool
) -> dict[Rewrite, Node | None]:
    """Returns each one's last call of an operator of ours."""
    insertion = _Insertion(graph, effects, recompute)
    # One that waits for an input follows the rewrite that makes that input.
    for rewrite in sorted(
        rewrites, key=lambda each: (position(each, effects), waits(each, effects))
    ):
        insertion.add(rewrite, position(rewrite, effects))
    owners = {node: rewrite for rewrite in rewrites for node in rewrite.replaces}
    for user in dict.fromkeys(user for node in owners for user in node.users):

        def source(node: Node, user: Node = user) -> Node:
            is_replaced = node in owners and user not in owners[node].covered
            return insertion.successors[node] if is_replaced else node

        redirect(user, source)
    _erase_unused(graph, {node for rewrite in rewrites for node in rewrite.covered}, effects)
    _skip_needless_widenings(graph, list(insertion.successors.values()))
    if insertion.shared:
        merge_equal_steps(module_of(graph), insertion.shared)
    return insertion.calls
