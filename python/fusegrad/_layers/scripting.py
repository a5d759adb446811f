"""Lets TorchScript compile a module's original `forward` in place of ours."""

import builtins
import functools
import inspect
from collections.abc import Callable
from types import FunctionType
from typing import Any

from torch.nn import Module

# Takes a module, and the positional and keyword arguments of a call to it.
Run = Callable[[Any, tuple[Any, ...], dict[str, Any]], Any]


def scriptable_forward(original: type[Module], fusegrad_run: Run) -> dict[str, Any]:
    """The members for a subclass of `original` whose `forward` calls `fusegrad_run`.

    TorchScript takes the source from a function's `__wrapped__`, but looks its names up in the
    function's own globals. So this one has globals to itself, into which the original's are copied.
    """

    def template(self: Module, *args: Any, **kwargs: Any) -> Any:
        return fusegrad_run(self, args, kwargs)

    # The compiler counts recompilations by code object, so each class gets its own.
    code = template.__code__.replace(co_name="forward")
    forward = FunctionType(code, {"__builtins__": builtins}, closure=template.__closure__)
    functools.update_wrapper(forward, original.forward)

    def prepare(module: Module) -> Module:
        current = original.forward
        functools.update_wrapper(forward, current)
        if isinstance(current, FunctionType):
            names = current.__globals__ | dict(inspect.getclosurevars(current).nonlocals)
            names.pop("__name__", None)
            forward.__globals__.update(names)
        inherited = getattr(original, "__prepare_scriptable__", None)
        return inherited(module) if inherited else module

    return {"forward": forward, "__prepare_scriptable__": prepare}
