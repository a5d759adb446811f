"""Remembers what is known of each node, which keeps the pass linear in the graph's size."""

import contextlib
import functools
from collections import defaultdict
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

from torch.fx import Graph, Node

_Fact = TypeVar("_Fact")
_Question = Callable[[Any], _Fact]

_answers: dict[Graph, defaultdict[object, dict[Node, Any]]] = {}


@contextlib.contextmanager
def remembering(graph: Graph) -> Iterator[None]:
    """The graph must not change meanwhile."""
    _answers[graph] = defaultdict(dict)
    try:
        yield
    finally:
        del _answers[graph]


def _remembered(
    question: _Question[_Fact], order: Callable[[Any], Iterator[Node]] | None
) -> _Question[_Fact]:
    @functools.wraps(question)
    def ask(node: Any) -> _Fact:
        if not isinstance(node, Node) or node.graph not in _answers:
            return question(node)
        tables = _answers[node.graph]
        is_first, known = question not in tables, tables[question]
        if is_first and order:
            for each in order(node.graph.nodes):
                ask(each)
        if node not in known:
            known[node] = question(node)
        return known[node]

    return ask


def once(question: _Question[_Fact]) -> _Question[_Fact]:
    return _remembered(question, None)


def from_first_node(question: _Question[_Fact]) -> _Question[_Fact]:
    """For one that recurses into a node's inputs. Every node is asked in turn, so none is deep."""
    return _remembered(question, iter)


def from_last_node(question: _Question[_Fact]) -> _Question[_Fact]:
    """As `from_first_node`, for one that recurses into a node's users."""
    return _remembered(question, reversed)
