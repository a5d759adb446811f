"""A sandbox that also follows a call of a module or of a `functools.partial`."""

import functools
from typing import Any

from torch.nn import Module

from ..._layers.interception import has_hooks
from ..._layers.torch_private import CALL_STEPS, COMPILED_CALL
from ..assumptions import is_constant
from ..refusal import require
from ..sandbox import Sandbox
from ..stand_ins import Real

_OWN_STEPS = [(name, getattr(Module, written_as)) for name, written_as in CALL_STEPS.items()]


def only_runs_forward(module: Module) -> bool:
    state, kind = module.__dict__, type(module)
    if has_hooks(module) or state.get(COMPILED_CALL):
        return False
    return all(getattr(kind, name) is step and name not in state for name, step in _OWN_STEPS)


class CallingSandbox(Sandbox):
    def run_function(self, function: object, label: str, /, *args: Any, **kwargs: Any) -> Any:
        return self._admit(function, label)(*args, **kwargs)

    def call(self, real: Real, /, *args: Any, **kwargs: Any) -> Any:
        source, label, found = real.source, real.label, self._assumptions.found
        if issubclass(type(real.value), Module):
            is_plain = found(lambda module: only_runs_forward(source(module)), self._module)
            require(is_plain, f"{label} has hooks, or a call of its own")
            return self.attribute(real, "forward")(*args, **kwargs)
        if type(real.value) is functools.partial:
            first = found(lambda module: source(module).args, self._module)
            named = found(lambda module: tuple(source(module).keywords.items()), self._module)
            require(is_constant((first, named)), f"{label} holds objects that can change unseen")
            function = self._find(lambda module: source(module).func, label)
            return function(*first, *args, **dict(named) | kwargs)
        return super().call(real, *args, **kwargs)

    def _follows(self, home: str) -> bool:
        return home == "torch.nn.modules.activation" or super()._follows(home)
