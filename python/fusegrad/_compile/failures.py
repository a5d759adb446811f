"""A fault in a rewrite costs speed, but never the compile: PyTorch's own steps still work."""

import copy
from collections.abc import Callable

from torch.fx import Graph, GraphModule


def described(error: Exception) -> str:
    first_line = str(error).strip().partition("\n")[0]
    return f"{type(error).__name__}: {first_line}"


def _copy(graph: Graph) -> Graph:
    copied = copy.deepcopy(graph)
    # Dynamo notes on each argument where it comes from, and not only in `meta`.
    for old, new in zip(
        *(each.find_nodes(op="placeholder") for each in (graph, copied)), strict=True
    ):
        vars(new).update(vars(old) | vars(new))
    return copied


def saved_graphs(module: GraphModule) -> Callable[[], None]:
    """Puts back its graph as it is now, and those of its regions."""
    saved = {each: _copy(each.graph) for each in module.modules() if isinstance(each, GraphModule)}

    def restore() -> None:
        for each, graph in saved.items():
            each.graph = graph

    return restore
