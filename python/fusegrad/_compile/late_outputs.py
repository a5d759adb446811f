"""Takes returned logits out of a graph whose loss no longer needs them.

Inside it they would be computed in every call, and backward would be handed their gradient, if
only zeros. So the graph returns what they are made from, and the caller gets a tensor that computes
itself when it is read.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch.fx import Graph, GraphModule, Node

from .._graph.products import layer_at
from .._graph.values import LATE_STEPS, dtype_of, example, is_float, trains
from .._layers.logits import lazy_linear

Compiled = Callable[..., Any]


def _as_module(steps: list[Node], given: list[Node]) -> GraphModule:
    graph = Graph()
    copies = {node: graph.placeholder(f"input_{place}") for place, node in enumerate(given)}
    for step in steps:
        if layer := layer_at(step):
            weight = copies[layer.weight]
            weight = graph.call_method("t", (weight,)) if layer.is_transposed else weight
            arguments = copies[layer.input], weight, layer.bias and copies[layer.bias]
            copies[step] = graph.call_function(lazy_linear, arguments)
        else:
            copies[step] = graph.node_copy(step, copies.__getitem__)
            copies[step].meta = {}
    graph.output(copies[steps[-1]])
    return GraphModule(torch.nn.Module(), graph)


class _LateOutput:
    """Makes the last of `steps` from the values of `given`."""

    def __init__(self, steps: list[Node], given: list[Node]) -> None:
        product = next(filter(is_float, steps))
        self._forward, self._trains = _as_module(steps, given).forward, trains(steps[-1])
        self._device, self._dtype = example(product).device.type, dtype_of(product)
        factors = filter(is_float, product.all_input_nodes)
        self._autocasts = any(dtype_of(each) != self._dtype for each in factors)

    def __call__(self, *given: Any) -> Any:
        # The graph may have changed either mode, and has changed it back by now.
        dtype = self._dtype if self._autocasts else None
        with (
            torch.autocast(self._device, dtype, self._autocasts, cache_enabled=False),
            torch.set_grad_enabled(self._trains),
        ):
            return self._forward(*given)


def with_late_outputs(module: GraphModule, compile_it: Callable[[], Compiled]) -> Compiled:
    """`compile_it` sees the graph without the steps that a rewrite has marked as late."""
    graph = module.graph
    output = graph.output_node()
    marked = [node for node in output.all_input_nodes if LATE_STEPS in node.meta]
    if not marked:
        return compile_it()
    returned: Any = output.args[0]
    by_name = {node.name: node for node in graph.nodes}
    steps = {
        node: _with_floats([by_name[name] for name in node.meta[LATE_STEPS]]) for node in marked
    }
    given = {node: _inputs_of(steps[node]) for node in marked}
    early = list(dict.fromkeys(each for node in returned for each in given.get(node, [node])))
    late = {node: _LateOutput(steps[node], given[node]) for node in marked}
    # For each of the model's results, where its value or its inputs are among the graph's.
    plan = [
        (late.get(node), [early.index(each) for each in given.get(node, [node])])
        for node in returned
    ]
    output.args = (tuple(early),)
    for step in sorted({step for each in steps.values() for step in each}, reverse=True):
        if is_float(step) and not step.users:
            graph.erase_node(step)
    module.recompile()
    compiled = compile_it()

    def run(*inputs: Any) -> Any:
        values = compiled(*inputs)
        return tuple(
            make(*(values[at] for at in places)) if make else values[places[0]]
            for make, places in plan
        )

    return run


def _with_floats(steps: list[Node]) -> list[Node]:
    """Adds the steps that make their symbolic floats, as returning one would fix its value."""
    found = list(steps)
    for step in found:
        read = [each for each in step.all_input_nodes if each.op != "placeholder"]
        found += [each for each in read if type(example(each)) is torch.SymFloat]
    return sorted(set(found))


def _inputs_of(steps: list[Node]) -> list[Node]:
    read = dict.fromkeys(each for step in steps for each in step.all_input_nodes)
    return [each for each in read if each not in steps]
