"""Decides which of a model's modules are traced, and reports on its HSTU layers and losses."""

from collections.abc import Iterator
from types import FunctionType

from torch.nn import Module

from .._core.report import Finding
from .classes import definer, original_class
from .sandbox import home_of, is_library
from .tracing.suspects import LAYER, Suspects, matrices
from .verdicts import obstacle


def _suspects(model: Module) -> dict[Module, str]:
    glance = Suspects()
    found = {each: name for each in model.modules() if (name := glance.operator_of(each))}
    # Attention without weights is a part of the layer that holds it.
    layers = (each for each, name in found.items() if name == LAYER)
    parts = {child for each in layers for child in each.children() if not matrices(child)}
    return {each: name for each, name in found.items() if each not in parts}


def _obstacle(module: Module) -> str | None:
    kind = original_class(module)
    forward = vars(definer(kind, "forward"))["forward"]
    if type(forward) is not FunctionType or is_library(home_of(forward)):
        return "its forward is not a plain Python method of its own"
    return obstacle(module, kind)


def worth_tracing(model: Module) -> list[Module]:
    """The suspects and the modules around them. A call is traced from the outermost that can be."""
    suspects = _suspects(model).keys()
    around = (
        each for each in model.modules() if suspects and not suspects.isdisjoint(each.modules())
    )
    return [each for each in around if not _obstacle(each)]


def traced_findings(model: Module) -> Iterator[Finding]:
    if not (suspects := _suspects(model)):
        return
    from .tracing.trials import Trials  # It loads the compiler, which takes seconds.

    trials = Trials(model, suspects)
    for path, module in model.named_modules():
        if (operator := suspects.get(module)) is None:
            continue
        if reason := _obstacle(module):
            yield Finding(operator, path, reason)
            continue
        for name, reason in trials.outcome(original_class(module), module, operator):
            yield Finding(name, path, reason)
