"""What the traced code gets when it calls a function of Python's or of PyTorch's."""

import abc
import contextlib
import functools
import itertools
import math
import operator
import typing
from collections import OrderedDict
from collections.abc import Callable, Iterator
from types import FunctionType, MethodType
from typing import Any

import torch
from torch.nn import functional

from ..assumptions import ABSENT
from ..refusal import Refusal, require
from ..sandbox import home_of
from ..stand_ins import behind, is_stand_in
from .calls import is_record
from .fbgemm import Fbgemm
from .graphs import HAS_EFFECT
from .guards import Guards
from .modes import enter_autocast, enter_no_grad, leave_autocast, leave_no_grad
from .proxies import Number, Shape, TensorProxy, real_type, value_in
from .recorder import Recorder
from .torch_private import ASSERTIONS, OPERATOR_TYPES, TRACING_TESTS, is_native, operator_name

# These reach their arguments only through the special methods, which stand-ins and proxies answer.
_LOCAL: tuple[Any, ...] = (
    *(abs, all, any, bool, dict, enumerate, filter, iter, list, map, max, min, next, range),
    *(reversed, round, slice, sorted, str, sum, tuple, zip, OrderedDict, itertools.chain),
    *(math.ceil, math.exp, math.floor, math.log, math.log2, math.prod, math.sqrt),
    *(operator.index, typing.cast, torch.device, torch.finfo, torch.iinfo),
    # What these answer is part of a call's kind, or is the same throughout a process.
    *(torch.is_grad_enabled, torch.is_autocast_enabled, torch.get_autocast_dtype),
    *(torch.get_default_dtype, torch.cuda.is_available),
)
_FUNCTION_HOMES = ("torch.nn.functional", "torch.functional")
# The metaclasses that go by a value's class. Others may look at the value, as `LongTensor`'s does.
_PLAIN_METACLASSES: tuple[Any, ...] = (type, abc.ABCMeta, type(torch.nn.Parameter))
_PLAIN_TESTS = [kind.__instancecheck__ for kind in _PLAIN_METACLASSES]


def type_of(value: Any) -> type:
    """The class of what the code would hold outside the sandbox."""
    kind = type(value)
    if is_stand_in(value):
        return MethodType if behind(value).bound else type(behind(value).value)
    if kind is Number:
        return int if type(value_in(value)) is torch.SymInt else float
    return real_type(value) if kind is TensorProxy else torch.Size if kind is Shape else kind


def _length(value: Any) -> Any:
    return value.size(0) if type(value) is TensorProxy else len(value)


def _assert(condition: Any, message: object = None) -> None:
    require(condition, f"it fails an assertion: {message if type(message) is str else ''}")


def _is_pytorchs(function: Any, name: str) -> bool:
    if type(function) is FunctionType:
        return home_of(function).partition(".")[0] == "torch" and function.__name__ == name
    is_builtin = is_native(function) or getattr(function, "__self__", None) is torch._C
    return is_builtin and function.__name__.strip("_") == name.strip("_")


class Library:
    """In a trial no operator may run. On a route that is `switched` to, none of fbgemm's would."""

    def __init__(self, recorder: Recorder, guards: Guards, trial: bool, switched: bool) -> None:
        self._recorder, self._guards, self._switched = recorder, guards, switched
        self._fbgemm = Fbgemm(recorder, probes=not (trial or switched)).steps
        substitutes: dict[Any, Callable[..., Any]] = {
            **{function: function for function in _LOCAL},
            **dict.fromkeys(ASSERTIONS, _assert),
            **dict.fromkeys(TRACING_TESTS, lambda: False),
            **{len: _length, int: self._integer, float: self._float},
            isinstance: self._is_instance,
            torch.is_tensor: lambda value: type(value) is TensorProxy,
            torch.Size: Shape,
            torch.autograd.profiler.record_function: lambda *_, **__: contextlib.nullcontext(),
            contextlib.nullcontext: contextlib.nullcontext,
            torch.autocast: self._autocast,
            torch.no_grad: self._no_grad,
        }
        self._substitutes = {id(function): each for function, each in substitutes.items()}

    def substitute(self, function: Any) -> Callable[..., Any] | None:
        kind = type(function)
        if known := self._substitutes.get(id(function)):
            return known
        if issubclass(kind, OPERATOR_TYPES):
            step = self._fbgemm.get(operator_name(function), self._recorder.record)
            return functools.partial(step, function)
        if is_native(function) or (kind is FunctionType and home_of(function) in _FUNCTION_HOMES):
            self._assume_own_steps(function)
            return functools.partial(self._recorder.record, function)
        if kind is type and issubclass(function, BaseException):
            raise Refusal(f"it raises {function.__name__}")
        return function if kind is type and is_record(function) else None

    def missing(self, namespace: object, name: str) -> Any:
        """What to take for an operator that is not installed. May be `ABSENT`."""
        is_known = self._switched and namespace is torch.ops.fbgemm
        step = self._fbgemm.get(f"fbgemm::{name}") if is_known else None
        return functools.partial(step, None) if step else ABSENT

    def _assume_own_steps(self, function: Any) -> None:
        """A rewrite would skip a replaced function that this one calls."""
        names = function.__code__.co_names if type(function) is FunctionType else ()
        for home, name in itertools.product((torch, functional), (function.__name__, *names)):
            found = vars(home).get(name, ABSENT)
            if callable(found) and not isinstance(found, type) and "torch_function" not in name:
                is_own = _is_pytorchs(self._guards.entry(vars(home), name), name)
                require(is_own, f"{home.__name__}.{name} has been replaced")

    def _is_instance(self, value: Any, kinds: Any) -> bool:
        if type(kinds) is tuple:
            return any(self._is_instance(value, each) for each in kinds)
        own, (_, kind, _, label, _) = type_of(value), behind(kinds)
        is_plain = type(kind).__instancecheck__ in _PLAIN_TESTS
        # `isinstance` also believes an object that claims another class.
        is_plain = is_plain and all("__class__" not in vars(each) for each in own.__mro__[:-1])
        require(is_plain, f"it tests for {label} through code that patch cannot follow")
        return self._guards.ask(issubclass, own, kind)

    def _integer(self, value: Any = 0) -> Any:
        value = value.item() if type(value) is TensorProxy else value
        return value if type(value_in(value)) is torch.SymInt else int(value)

    def _float(self, value: Any = 0.0) -> Any:
        value = value.item() if type(value) is TensorProxy else value
        is_symbolic = type(value) is Number
        return self._recorder.record(torch.sym_float, value) if is_symbolic else float(value)

    @contextlib.contextmanager
    def _recorded(self, enter: Any, leave: Any, changes: bool, *arguments: Any) -> Iterator[None]:
        if changes:
            self._recorder.add(enter, arguments, {}, None).meta[HAS_EFFECT] = True
        enter(*arguments)
        try:
            yield
        finally:
            leave()
        if changes:
            self._recorder.add(leave, (), {}, None).meta[HAS_EFFECT] = True

    def _autocast(
        self, device_type: str, dtype: Any = None, enabled: bool = True, cache_enabled: Any = None
    ) -> Any:
        require(device_type in ("cpu", "cuda"), f"it uses autocast for {device_type}")
        changes = enabled or torch.is_autocast_enabled(device_type)
        options = (
            device_type,
            dtype or torch.get_autocast_dtype(device_type),
            enabled,
            cache_enabled,
        )
        return self._recorded(enter_autocast, leave_autocast, changes, *options)

    def _no_grad(self) -> Any:
        return self._recorded(enter_no_grad, leave_no_grad, torch.is_grad_enabled())
