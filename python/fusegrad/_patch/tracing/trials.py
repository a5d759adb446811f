"""Tells what a call of a layer or a loss would be run with, for `explain_patch`."""

from collections.abc import Callable, Sequence
from types import FunctionType
from typing import Any

import torch
from torch.nn import Module

from ..._core.report import Finding
from ..assumptions import is_constant
from ..sandbox import REGISTRIES
from .calls import Call
from .inputs import History
from .objects import Setting
from .planning import NOTHING_FOUND, Reading, read
from .running import plans_of
from .suspects import ATTENTION, LAYER
from .torch_private import unobserved
from .trace import UNKNOWN_STEP
from .trial_arguments import Arguments

# An operator, and why it is not used.
Outcome = list[tuple[str, str | None]]

_ATTEMPTS = 40
_UNDECIDED = "patch could not make up arguments for it, so its first call decides"


def _outcome(operator: str, findings: Sequence[Finding], reason: str | None) -> Outcome:
    taken = [each.operator for each in findings if each.reason is None and not reason]
    if operator in taken:
        return [(operator, None)]
    if reason not in (None, NOTHING_FOUND):
        return [(operator, reason)]
    names = (operator, ATTENTION) if operator == LAYER else (operator,)
    close = (each.reason for name in names for each in findings if each.operator == name)
    part: Outcome = [(ATTENTION, None)] if ATTENTION in taken else []
    return [*part, (operator, next(filter(None, close), NOTHING_FOUND))]


def _likeness(value: Any) -> object:
    """Equal for two modules only if a trial would find the same."""
    kind = type(value)
    if issubclass(kind, Module):
        state = {name: each for name, each in vars(value).items() if "fusegrad" not in name}
        registered = [each for name in REGISTRIES for each in state.pop(name).items()]
        return kind, *((name, _likeness(each)) for name, each in (*state.items(), *registered))
    if kind is torch.nn.Parameter:
        return value.shape, value.dtype, value.requires_grad
    if kind is FunctionType and not (value.__closure__ or value.__defaults__):
        return value.__code__, id(value.__globals__)
    if is_constant(value) or (isinstance(value, (dict, set, list)) and not value):
        return repr(value)
    return id(value)


def _search(arguments: Arguments, attempt: Callable[[Call], Reading]) -> tuple[Reading, list[Any]]:
    """Changes one guess at a time, and keeps the change if the code then gets further."""
    chosen = [each[0] for each in arguments.choices]
    best, tried = attempt(arguments.call(*chosen)), [chosen]
    while best.trace.reason and len(tried) < _ATTEMPTS:
        changes = (
            (rank, [*chosen[:place], option, *chosen[place + 1 :]])
            for place, options in enumerate(arguments.choices)
            for rank, option in enumerate(options)
        )
        fresh = [each for each in changes if each[1] not in tried]
        if not fresh:
            break
        tried.append(guess := min(fresh, key=lambda each: each[0])[1])
        reading = attempt(arguments.call(*guess))
        if not reading.trace.reason or reading.progress() > best.progress():
            best, chosen = reading, guess
    return best, chosen


def _trial(kind: type, module: Module, operator: str) -> Outcome:
    def attempt(call: Call, training: bool = True) -> Reading:
        def override(setting: Setting) -> Any:
            return training if setting.name == "training" else setting.value

        return read(kind, module, call, History(), override, trial=True)

    def outcome(reading: Reading) -> Outcome:
        reason = reading.reason
        if reason and reason.startswith(UNKNOWN_STEP):
            reason = f"{_UNDECIDED}{reason.removeprefix(UNKNOWN_STEP)}"
        return _outcome(operator, reading.graph.findings if reading.graph else [], reason)

    arguments = Arguments(kind, module, operator)
    reading, chosen = _search(arguments, attempt)
    in_training = outcome(reading)
    if all(each.name != "training" for each in reading.trace.sandbox.settings):
        return in_training
    in_evaluation = outcome(attempt(arguments.call(*chosen), training=False))
    if in_training == in_evaluation:
        return in_training
    is_taken = in_training == [(operator, None)]
    mode, worse = ("evaluation", in_evaluation) if is_taken else ("training", in_training)
    return [(name, reason and f"in {mode}, {reason}") for name, reason in worse]


class Trials:
    """What a real call has shown counts for more than a trial."""

    def __init__(self, model: Module, suspects: dict[Module, str]) -> None:
        self._decided: dict[Module, Outcome] = {}
        self._tried: dict[object, Outcome] = {}
        for module in model.modules():
            plans = plans_of(module)
            if not (plans and plans.known and (plan := plans.known[0]).is_current()):
                continue
            taken = [each.operator for each in plan.findings if not (each.reason or plan.reason)]
            inside = [each for each in module.modules() if each in suspects]
            for each in inside:
                operator = suspects[each]
                if each is module:
                    self._decided.setdefault(each, _outcome(operator, plan.findings, plan.reason))
                elif taken.count(operator) >= [*map(suspects.get, inside)].count(operator):
                    self._decided.setdefault(each, [(operator, None)])

    def outcome(self, kind: type, module: Module, operator: str) -> Outcome:
        if module in self._decided:
            return self._decided[module]
        if (key := _likeness(module)) not in self._tried:
            with unobserved(), torch.enable_grad():
                self._tried[key] = _trial(kind, module, operator)
        return self._tried[key]
