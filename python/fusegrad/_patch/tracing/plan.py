"""What a trace has decided for the calls that are like its own."""

from collections.abc import Callable
from typing import Any

from torch import SymInt, Tensor
from torch.fx import Node

from ..._core.report import Finding
from ..._graph.torch_private import size_seen
from ..._graph.values import KNOWN_VALUE, RELIED_ON, example, is_tensor
from .calls import Call, mapped
from .graphs import ancestors, extracted, memory_of
from .inputs import History, equality_with, holds_bits
from .modes import leaving_all
from .rewriting import Rewritten, runnable
from .torch_private import expression
from .trace import Result, Trace


def _guess_of_measures(trace: Trace) -> Callable[[list[Any]], list[int]] | None:
    """Usual values of them, from a call's other numbers. None if the trace's were special."""
    given = [example(node) for node in trace.numbers]
    places = {expression(size): index for index, size in enumerate(given) if type(size) is SymInt}
    usual: list[tuple[int | None, int]] = []
    for measure in trace.recorder.measures.values():
        first, *bounds = sizes = [example(node) for node in measure.sizes]
        if any(type(size) is not SymInt or expression(size).is_number for size in sizes):
            return None
        usual += (places.get(expression(first)), size_seen(first)), *[(None, 2)] * len(bounds)
    return lambda numbers: [seen if place is None else numbers[place] for place, seen in usual]


class Plan:
    """Without a graph, it sends them to the original code, and `reason` says why.

    A call's values are its tensors, its numbers, the measures, and the steps on the way to those.
    """

    def __init__(
        self, trace: Trace, history: History, graph: Rewritten | None, reason: str | None
    ) -> None:
        recorder = trace.recorder
        self.reason, self.findings = reason, list[Finding](graph.findings if graph else [])
        # For a graph that was read from another route than the one that runs. Says why they differ.
        self.compare: Callable[[Any, Call, list[Any]], str | None] | None = None
        self._kind, self._guards, self._signature = trace.call.kind, trace.guards, trace.signature()
        self._history, self._returned = history, trace.returned
        measures = list(recorder.measures.values())
        measured = [each.node for each in measures]
        numbers = [*trace.numbers, *(node for each in measures for node in each.sizes)]
        early = [
            node
            for node in ancestors(measured)
            if node.op != "placeholder"
            and is_tensor(node)
            and recorder.written.isdisjoint(memory_of(node))
        ]
        self._readers = [(each.read, len(each.sizes)) for each in measures]
        self._early, inputs = extracted([*measured, *early])
        early += [each.makes for each in measures if each.makes]
        self.tensor_count, self.number_count = len(trace.tensors()), len(numbers)
        at = trace.positions | {n: i for i, n in enumerate([*numbers, *early], self.tensor_count)}
        self._early_inputs = [at[node] for node in inputs]
        self._constants: list[tuple[int, object, Callable[[Tensor], bool]]] = []
        self._conditions: Callable[[list[Any]], bool] = lambda _: True
        self._guess: Callable[[list[Any]], list[int]] | None = None
        try:
            self._conditions = recorder.mode.conditions([example(node) for node in numbers])
            if guess := _guess_of_measures(trace):
                given = [recorder.real[node] for node in trace.numbers]
                self._guess = guess if self._conditions(given + guess(given)) else None
            if graph and not reason:
                self._take_graph(trace, graph, early, at)
        except Exception as error:  # The model's own code still works.
            self.reason = reason or f"preparing its graph raised {error!r}"

    def _take_graph(
        self, trace: Trace, graph: Rewritten, early: list[Node], at: dict[Node, int]
    ) -> None:
        for node, key in trace.keys.items():
            if RELIED_ON in (meta := graph.nodes[node].meta):
                known = meta.get(KNOWN_VALUE)
                test = holds_bits if known is None else equality_with(known)
                self._constants.append((at[node], key, test))
        at = {graph.nodes[node]: index for node, index in at.items() if node in graph.nodes}
        given = [graph.nodes[node] for node in early if node in graph.nodes]
        self._graph, inputs = runnable(graph.module, given)
        self._inputs = [at[node] for node in inputs]

    def is_current(self) -> bool:
        return self._guards.hold()

    def values_for(self, call: Call) -> list[Any] | None:
        """None if the plan does not serve the call. It has no effect but to wait for the device."""
        if call.kind != self._kind:
            return None
        try:
            return self._checked_values(call)
        except Exception:  # Something that the trace met is gone, or the model's code will raise.
            return None

    def _checked_values(self, call: Call) -> list[Any] | None:
        if not self._guards.hold():
            return None
        tensors = call.tensors + self._guards.tensors()
        sizes = self._signature.sizes_of(tensors)
        if sizes is None:
            return None
        if self.reason and not self._signature.are_plain:
            return []
        given = [*call.integers, *sizes]
        # The original code is right for any call, so it is not worth a wait to choose that.
        if self.reason and self._guess:
            return [] if self._conditions(given + self._guess(given)) else None
        values: list[Any] = [*tensors, *given]
        early = self._early(*[values[index] for index in self._early_inputs])
        made = list(early[len(self._readers) :])
        for (read, count), tensor in zip(self._readers, early, strict=False):
            found = read(tensor)
            values += found[:count]
            made += found[count:]
        if not self._conditions(values[self.tensor_count :]):
            return None
        # By value, since neither a write through `.data` nor a broadcast between ranks is counted.
        for index, key, test in self._constants:
            if not test(values[index]):
                self._history.changes[key] += 1
                return None
        return values + made

    def run(self, values: list[Any]) -> Any:
        with leaving_all():
            results = self._graph(*[values[index] for index in self._inputs])
        return mapped(
            lambda each: results[each.position] if type(each) is Result else each, self._returned
        )
