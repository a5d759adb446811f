"""Reads padding and unpadding in a graph, whether fbgemm's or ours."""

import operator
from collections.abc import Sequence
from typing import Any, NamedTuple

from torch.fx import GraphModule, Node

from ..._graph.effects import effects_of
from ..._graph.torch_private import operator_arguments, rename_size
from ..._graph.values import depends_on_data, example


class Padding(NamedTuple):
    values: Node
    offsets: Node
    length: int | Node
    fill: Any


class Unpadding(NamedTuple):
    dense: Node
    offsets: Node
    # The call, which for fbgemm gives a tuple.
    call: Node


def _is_one(each: Any) -> bool:
    return isinstance(each, Sequence) and len(each) == 1


def padding_at(node: Any) -> Padding | None:
    if given := operator_arguments(node, "fusegrad::jagged_pad"):
        return Padding(*given)
    given = operator_arguments(node, "fbgemm::jagged_to_padded_dense")
    if given and _is_one(given[1]) and _is_one(given[2]):
        return Padding(given[0], given[1][0], given[2][0], given[3])
    return None


def unpadding_at(node: Any) -> Unpadding | None:
    """`node` is the jagged result."""
    if given := operator_arguments(node, "fusegrad::jagged_unpad"):
        return Unpadding(given[0], given[1], node)
    call, part = node.args if getattr(node, "target", None) is operator.getitem else (None, None)
    given = operator_arguments(call, "fbgemm::dense_to_jagged")
    if call and given and part == 0 and _is_one(given[1]):
        return Unpadding(given[0], given[1][0], call)
    return None


def lengths_behind(offsets: Node) -> Node | None:
    given = operator_arguments(offsets, "fbgemm::asynchronous_complete_cumsum")
    return given[0] if given else None


def share_waits(module: GraphModule) -> None:
    """fbgemm's unpadding waits for the GPU to learn its length. Later ones are told the first's."""
    graph, effects = module.graph, None
    firsts: dict[Node, tuple[Node, Unpadding]] = {}
    for node in list(graph.nodes):
        if not (later := unpadding_at(node)) or not later.call.meta.get("unbacked_bindings"):
            continue
        effects, size = effects or effects_of(module), example(node).shape[0]
        source = lengths_behind(later.offsets) or later.offsets
        rows, first = firsts.setdefault(source, (node, later))
        # Offsets are made from their lengths some time before they are used.
        made = [
            effects.place[each.offsets] for each in (first, later) if each.offsets is not source
        ]
        span = min([effects.place[first.call], *made]), effects.place[later.call]
        if effects.writer_between([source, first.offsets, later.offsets], *span):
            firsts[source] = node, later
        elif rows < later.call and all(map(_is_own_size, (size, example(rows).shape[0]))):
            with graph.inserting_before(later.call):
                total = graph.call_method("size", (rows, 0))
            total.meta = {**node.meta, "example_value": example(rows).shape[0]}
            later.call.args, later.call.kwargs = (later.dense, [later.offsets], total), {}
            del later.call.meta["unbacked_bindings"]
            rename_size(size, example(total))


def _is_own_size(size: Any) -> bool:
    return depends_on_data(size) and size.node.expr.is_Symbol
