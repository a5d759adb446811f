"""PyTorch as the sandboxed code sees it: tensors that are symbols, and a few functions on them."""

import contextlib
import math
from collections.abc import Callable, Iterator
from typing import Any, NoReturn

import torch
from torch import autocast, is_grad_enabled
from torch.compiler import is_compiling

from .._layers.interception import builtin_functions, is_own_function, is_own_method
from .assumptions import Assumptions, is_constant
from .refusal import Refusal, require
from .stand_ins import StandIn, refuse_use
from .terms import Progress, Term, rms_norm

_FUNCTIONS = ("add", "div", "mean", "mul", "pow", "reciprocal", "rsqrt", "sqrt", "square")
_ATTRIBUTES = (*_FUNCTIONS, "device", "dtype", "float", "shape", "size", "to", "type", "type_as")
# These have no effect, and their results depend on their arguments alone.
_PURE: tuple[Callable[..., Any], ...] = (abs, float, int, len, max, min, math.sqrt, torch.finfo)


def refusing(reason: str) -> Callable[..., NoReturn]:
    def refuse(*_: object) -> NoReturn:
        raise Refusal(reason)

    return refuse


def assume_own_method(assumptions: Assumptions, name: str) -> None:
    # A Parameter inherits its methods, so this sees a change to either class.
    method = assumptions.attribute(torch.nn.Parameter, name)
    require(is_own_method(method, name), f"Tensor.{name} has been replaced")


def _operator(name: str, step: Callable[[Term, Any], Term]) -> Callable[..., Any]:
    def method(symbol: "Symbol", other: object) -> Any:
        symbol._torch.assume_own_method(name)
        return symbol._torch.apply(step, symbol, other)

    return method


class Symbol:
    """A `Term` with the face of a tensor."""

    def __init__(self, term: Term, symbolic_torch: "SymbolicTorch") -> None:
        self._term, self._torch = term, symbolic_torch

    def __getattr__(self, name: str) -> Any:
        require(name in _ATTRIBUTES, f"it uses Tensor.{name}")
        self._torch.assume_own_method(name)
        value = getattr(self._term, name)
        return self._torch.on_symbols(value) if callable(value) else value

    __add__, __radd__ = _operator("__add__", Term.add), _operator("__radd__", Term.add)
    __mul__, __rmul__ = _operator("__mul__", Term.mul), _operator("__rmul__", Term.mul)
    __pow__, __truediv__ = _operator("__pow__", Term.pow), _operator("__truediv__", Term.div)
    __rtruediv__ = _operator("__rtruediv__", lambda term, other: term.reciprocal().mul(other))
    # Without these Python would turn `x *= y`, which changes the caller's tensor, into `x * y`.
    __iadd__ = __imul__ = __itruediv__ = __ipow__ = refusing("it changes a tensor in place")
    __sub__ = __rsub__ = __neg__ = refusing("it subtracts or negates a tensor")
    __getitem__ = __len__ = refusing("it indexes a tensor, or takes its length")
    __bool__ = __eq__ = __ne__ = __lt__ = __gt__ = __le__ = __ge__ = refusing(
        "it looks at a tensor's values"
    )
    __hash__ = __repr__ = __format__ = refusing("it prints or hashes a tensor")


class SymbolicTorch:
    """No call reaches PyTorch, so none draws a random number, warns or touches a device."""

    def __init__(self, progress: Progress, assumptions: Assumptions) -> None:
        self._progress, self._assumptions = progress, assumptions
        steps = {getattr(builtin_functions, name): getattr(Term, name) for name in _FUNCTIONS}
        steps[builtin_functions.rms_norm] = rms_norm
        substitutes: dict[Any, Callable[..., Any]] = {
            **{function: self.on_symbols(step) for function, step in steps.items()},
            **{function: self._on_constants(function) for function in _PURE},
            autocast: self._autocast,
            is_grad_enabled: lambda: progress.call.grad_enabled,
            is_compiling: lambda: False,  # While compiling, the module's own code runs.
        }
        # By `id`, because the hash of an unknown object may run its code.
        self._substitutes = {id(function): each for function, each in substitutes.items()}

    def substitute(self, function: object) -> Callable[..., Any] | None:
        if is_own_function(function, "rms_norm"):
            return self._substitutes.get(id(self._assumptions.entry(vars(torch), "rms_norm")))
        return self._substitutes.get(id(function))

    def assume_own_method(self, name: str) -> None:
        assume_own_method(self._assumptions, name)

    def on_symbols(self, step: Callable[..., Any]) -> Callable[..., Any]:
        return lambda *args, **kwargs: self.apply(step, *args, **kwargs)

    def apply(self, step: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        result = step(*map(_unwrapped, args), **{k: _unwrapped(v) for k, v in kwargs.items()})
        return Symbol(result, self) if isinstance(result, Term) else result

    def _on_constants(self, function: Callable[..., Any]) -> Callable[..., Any]:
        def call(*args: Any) -> Any:
            are_constant = all(is_constant(_unwrapped(each)) for each in args)
            require(are_constant and args, f"it calls {function.__name__} on a tensor or nothing")
            return function(*args)

        return call

    @contextlib.contextmanager
    def _autocast(
        self, device_type: str, dtype: object = None, enabled: bool = True
    ) -> Iterator[None]:
        require(not enabled, "it turns autocast on")
        progress = self._progress
        before = progress.autocasts
        progress.autocasts = before and device_type != progress.call.device.type
        yield
        progress.autocasts = before


def _unwrapped(value: Any) -> Any:
    if type(value) is StandIn:
        refuse_use(value)
    return term_of(value) or value


def term_of(value: object) -> Term | None:
    return value._term if type(value) is Symbol else None
