"""Finds the graphs in which Inductor would have to compute with one of our sparse gradients.

It can return one as it is. But it takes the sum of two for a dense tensor, and then fails.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch.fx import GraphModule, Node
from torch.utils.checkpoint import checkpoint

from .._graph.spellings import called, value_readers
from .._graph.values import trains
from .._ops.embedding_bag import EmbeddingBag
from .._ops.embedding_dot import EmbeddingDot
from .._ops.sampled_softmax import SampledSoftmax, SharedSoftmax

_NAMES = {
    kind.kernel.overload: kind.names
    for kind in (EmbeddingBag, EmbeddingDot, SampledSoftmax, SharedSoftmax)
}


def _modules(module: GraphModule) -> list[GraphModule]:
    return [each for each in module.modules() if isinstance(each, GraphModule)]


def _sparse_table(node: Node) -> Node | None:
    names = _NAMES.get(node.target, ()) if node.op == "call_function" else ()
    arguments = dict(zip(names, node.args, strict=False)) | node.kwargs
    table = arguments.get("weight") if names and arguments.get("sparse") else None
    return table if isinstance(table, Node) and trains(table) else None


def computes_with_sparse_gradient(module: GraphModule) -> bool:
    nodes = [node for each in _modules(module) for node in each.graph.nodes]
    if not (torch.is_grad_enabled() or any("grad_enabled" in called(node) for node in nodes)):
        return False
    return any(
        table.graph is not module.graph
        or table.op != "placeholder"
        or len(value_readers(table)) > 1
        for table in filter(None, map(_sparse_table, nodes))
    )


def _checkpointed(region: GraphModule, *arguments: Any, **_: Any) -> Any:
    return checkpoint(region, *arguments, use_reentrant=False)


def run_eagerly(module: GraphModule) -> Callable[..., Any]:
    """With real checkpoints: in PyTorch 2.11, Dynamo's only mark their steps for the compiler."""
    for each in _modules(module):
        for node in each.graph.nodes:
            if "activation_checkpoint" in called(node):
                node.target = _checkpointed
        each.recompile()
    return module.forward
