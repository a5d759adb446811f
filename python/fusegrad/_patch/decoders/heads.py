"""Foretells what a model's code will do with lazy logits, by handing it tiny ones in a sandbox.

This decides only whether they are worth making. They are right whatever a real call does.
"""

import inspect
from collections.abc import Callable
from types import FunctionType
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module, functional

from ..._layers.interception import is_own_function
from ..._layers.logits.recipes import Product
from ..._layers.logits.tensor import LazyLogits, unevaluated
from ..._layers.torch_private import map_only, without_dispatch_modes
from ..refusal import Refusal
from ..sandbox import home_of, is_library
from ..stand_ins import Real, behind, is_stand_in
from ..tracing.guards import Guards
from ..tracing.objects import ModelSandbox
from ..tracing.torch_private import is_native, unobserved
from .substitution import layers_of

_TOKENS = (2, 5)
_LABELS = ("labels", "label", "targets", "target")
_PURE = (abs, bool, float, int, len, list, max, min, range, slice, tuple)


class _Unknown:
    """Whatever the code gets from a step that is not taken, such as the model's body."""

    def _again(self, *_: Any, **__: Any) -> "_Unknown":
        return self

    def __getattr__(self, name: str) -> "_Unknown":
        if name.startswith("__"):
            raise AttributeError(name)
        return self

    def __bool__(self) -> bool:
        return False

    def __iter__(self) -> Any:
        raise Refusal("it unpacks what its body returns")

    @classmethod
    def __torch_function__(cls, *_: Any, **__: Any) -> "_Unknown":
        return cls()

    __call__ = __getitem__ = __add__ = __radd__ = __mul__ = __rmul__ = __truediv__ = _again


def _holds(kind: type, arguments: object) -> bool:
    found: list[object] = []
    map_only(kind, found.append, arguments)
    return bool(found)


class _Trial(ModelSandbox):
    """A run of the owner's `forward` that follows only the calls to the head and on its logits."""

    def __init__(self, owner: Module, head: torch.nn.Linear) -> None:
        library: Any = self
        super().__init__(owner, Guards(), library, lambda _: _Unknown(), lambda each: each.value)
        self._head = head
        self.products: list[Product] = []

    def substitute(self, _: object) -> None:
        return None

    def attribute(self, owner: Real, name: str) -> Any:
        try:
            return super().attribute(owner, name)
        except Refusal:
            if issubclass(type(owner.value), Module):
                return _Unknown()
            # A configuration often has a `__getattribute__` of its own.
            return self.admit(inspect.getattr_static(owner.value, name, _Unknown()), name)

    def call(self, real: Real, /, *args: Any, **kwargs: Any) -> Any:
        function, has_logits = real.value, _holds(LazyLogits, (args, kwargs))
        if function is self._head:
            return self._logits()
        if issubclass(type(function), Module):
            if not has_logits and self._head not in function.modules():
                return _Unknown()
            return self.run_method(function, *args, **kwargs)
        if function is isinstance:
            return any(map(is_stand_in, args[1:])) and isinstance(args[0], behind(args[1]).value)
        if _is_plain(function):
            return _called(function, *args, **kwargs)
        if isinstance(function, type):
            return _Unknown()
        is_property = type(function) is FunctionType and len(args) == 1 and is_stand_in(args[0])
        if has_logits or is_property or id(function) in self._builtins:
            return super().call(real, *args, **kwargs)
        return _Unknown()

    def run_method(self, module: Module, /, *args: Any, **kwargs: Any) -> Any:
        """Runs the module's `forward`, without its decorators and hooks."""
        forward = self.admit(layers_of(type(module).forward)[-1], "forward")
        return super().call(behind(forward), self.admit(module, "self"), *args, **kwargs)

    def _logits(self) -> Tensor:
        input = torch.zeros(*_TOKENS, 1, dtype=torch.float32, requires_grad=True)
        logits = unevaluated((input, input.new_zeros(self._head.out_features, 1), None))
        self.products.append(logits.buffer.product)
        return logits


def _is_plain(function: Any) -> bool:
    """Whether it only computes a result from its arguments."""
    if type(function) is FunctionType:
        return home_of(function) == functional.__name__
    if isinstance(function, type) and function.__module__ == torch.nn.modules.loss.__name__:
        return True
    return is_native(function) or any(function is each for each in _PURE)


def _called(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    if function is functional.cross_entropy and len(args) > 1 and type(args[1]) is _Unknown:
        logits = args[0]
        target = torch.zeros(logits.shape[:1] + logits.shape[2:], dtype=torch.int64)
        args = logits, target, *args[2:]
    if _holds(_Unknown, (args, kwargs)) and not _holds(LazyLogits, (args, kwargs)):
        return _Unknown()
    if function is functional.cross_entropy and type(kwargs.get("weight")) is _Unknown:
        kwargs["weight"] = None
    return function(*args, **kwargs)


def _arguments(forward: FunctionType) -> dict[str, Tensor]:
    """Tokens for the first parameter, the labels and whatever else is required."""
    _, first, *others = inspect.signature(forward).parameters.values()
    named = (each for each in others if each.kind not in (each.VAR_POSITIONAL, each.VAR_KEYWORD))
    given = [first, *(each for each in named if each.name in _LABELS or each.default is each.empty)]
    return {each.name: torch.zeros(_TOKENS, dtype=torch.int64) for each in given}


def objection_to_lazy_logits(owner: Module, head: torch.nn.Linear) -> str | None:
    """Why the owner's `forward` would gain nothing. If it takes no loss, its caller may."""
    if not is_own_function(functional.cross_entropy, "cross_entropy"):
        return "torch.nn.functional.cross_entropy has been replaced"
    forward = layers_of(type(owner).forward)[-1]
    if type(forward) is not FunctionType or is_library(home_of(forward)):
        return "the model's forward is not a plain Python method of its own"
    trial, failure = _Trial(owner, head), None
    with (
        without_dispatch_modes(),
        unobserved(),
        torch.enable_grad(),
        torch.device("cpu"),
        torch.random.fork_rng([]),
    ):
        try:
            trial.run_method(owner, **_arguments(forward))
        except Exception as error:  # Foreign code may fail on made-up values in any way.
            failure = f"patch cannot follow the model's forward to a loss: {error}"
    if reader := next(filter(None, (each.reader for each in trial.products)), None):
        return f"the model's forward needs the logits themselves, for {reader}"
    if any(each.has_fused_loss for each in trial.products):
        return None
    return failure or (None if trial.products else "the model's forward does not call its head")
