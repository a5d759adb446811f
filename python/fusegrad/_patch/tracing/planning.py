"""Traces a call and rewrites its graph, by way of the model's own switch if need be."""

import enum
import re
import threading
from collections.abc import Iterator
from typing import Any, NamedTuple

from torch.nn import Module

from ..._ops.jagged import Pad
from .calls import Call
from .comparison import Comparison, dropout_settings, swapped
from .graphs import DRAWS
from .inputs import History
from .objects import Setting
from .plan import Plan
from .rewriting import Rewritten, rewritten
from .suspects import LAYER, Suspects
from .torch_private import unobserved
from .trace import Override, Trace, as_it_is

NOTHING_FOUND = "its steps are not those of the operator"
# Names only say what to try. A comparison of the two routes decides.
_SWITCH = re.compile("kernel|triton|fused|backend|impl|route|engine|fast|cuda", re.IGNORECASE)
_PLAIN_ROUTE = re.compile("torch|eager|reference|plain|native", re.IGNORECASE)
_PLAIN_NAMES = ("pytorch", "torch", "eager", "reference")
_tracing = threading.RLock()


class Reading(NamedTuple):
    trace: Trace
    graph: Rewritten | None
    reason: str | None
    # How its settings were read, if that was not as they are.
    switch: Override | None = None

    def progress(self) -> int:
        return sum(node.op != "placeholder" for node in self.trace.recorder.graph.nodes)


def _reading(trace: Trace) -> Reading:
    if trace.reason:
        return Reading(trace, None, trace.reason)
    try:
        graph = rewritten(trace)
    except Exception as error:  # The model's own code still works, whatever went wrong with ours.
        return Reading(trace, None, f"rewriting its graph raised {error!r}")
    return Reading(trace, graph, None if graph.gains() else NOTHING_FOUND)


def _plain_routes(setting: Setting, enums: list[Any]) -> list[Any]:
    value = setting.value
    if isinstance(value, enum.Enum) or (value is None and _SWITCH.search(setting.name)):
        members = (each for kind in (enums if value is None else [type(value)]) for each in kind)
        return [each for each in members if _PLAIN_ROUTE.search(each.name) and each is not value]
    if not _SWITCH.search(setting.name):
        return []
    return [False] if value is True else list(_PLAIN_NAMES) if type(value) is str else []


def _switches(trace: Trace, base: Override, suspects: Suspects) -> Iterator[Override]:
    """Only a layer's own switch is turned, since the plain route of other code may be slower."""
    options = {
        (setting.name, value): None
        for setting in trace.sandbox.settings
        if suspects.operator_of(setting.module) == LAYER
        for value in _plain_routes(setting, list(trace.sandbox.enums))
    }
    for name, value in options:

        def switch(setting: Setting, name: str = name, value: Any = value) -> Any:
            is_turned = setting.name == name and suspects.operator_of(setting.module) == LAYER
            return value if is_turned else base(setting)

        yield switch


def _is_all_layers(reading: Reading) -> bool:
    """With any padding left, the plain route would cost more than the model's own kernels."""
    if not (reading.graph and reading.graph.uses_of(LAYER)):
        return False
    return all(node.target is not Pad.kernel.overload for node in reading.graph.module.graph.nodes)


def read(
    kind: type,
    module: Module,
    call: Call,
    history: History,
    override: Override = as_it_is,
    trial: bool = False,
) -> Reading:
    first = _reading(Trace(kind, module, call, history, override, trial))
    if first.graph is None:
        for switch in _switches(first.trace, override, Suspects()):
            other = _reading(Trace(kind, module, call, history, switch, trial, switched=True))
            if _is_all_layers(other):
                return other._replace(switch=switch)
            # The reason that tells most.
            if other.graph or other.progress() > first.progress():
                first = other._replace(reason=other.reason or NOTHING_FOUND)
    return first


def _plan(reading: Reading, history: History) -> Plan:
    return Plan(reading.trace, history, reading.graph, reading.reason)


def plan_for(kind: type, module: Module, call: Call, history: History) -> Plan:
    with _tracing, unobserved():
        reading = read(kind, module, call, history)
        plan = _plan(reading, history)
        if reading.switch is None:
            return plan
        calm, dropouts = plan, dropout_settings(reading.trace)
        if dropouts:
            with swapped(dropouts):
                reading = _reading(
                    Trace(kind, module, call, history, reading.switch, switched=True)
                )
                calm = _plan(reading, history)
        if calm.reason or any(node.meta.get(DRAWS) for node in reading.trace.recorder.graph.nodes):
            plan.reason = "it draws random numbers, so its two routes cannot be compared"
        plan.compare = Comparison(kind, plan, calm, dropouts, reading.trace.guards)
        return plan
