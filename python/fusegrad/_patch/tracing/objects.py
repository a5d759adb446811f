"""The sandbox for a whole model: it calls children, walks containers and hands out tensors."""

import enum
import functools
import operator
from collections.abc import Callable, Mapping
from types import FunctionType, MethodType
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import Module

from ..._layers.interception import has_hooks
from ..._layers.scripting import scriptable_forward
from ..._layers.torch_private import CALL_STEPS, COMPILED_CALL
from ..._layers.yielding import PATCHED
from ..assumptions import ABSENT, Source
from ..bytecode import objection_in_a_model
from ..refusal import require
from ..sandbox import REGISTRIES, Sandbox, home_of
from ..stand_ins import Real, StandIn, behind, is_stand_in, refuse_use
from .calls import DICTS, is_record
from .guards import Guards, is_same
from .library import Library, type_of
from .proxies import Number, Proxy
from .recorder import is_literal
from .torch_private import OPERATOR_HOLDERS, children_of

_SEQUENCES = (torch.nn.ModuleList, torch.nn.Sequential)
_READERS = ("get", "keys", "values", "items", "copy", "index", "count")
_OUR_FILE = scriptable_forward.__code__.co_filename
_FOLLOWED = ("torch.nn.modules.", "fusegrad._patch.tracing.trial_arguments")


class Setting(NamedTuple):
    """A plain attribute that the code read from one of the model's modules."""

    module: Module
    name: str
    value: Any


def _is_our_forward(member: object) -> bool:
    return type(member) is FunctionType and member.__code__.co_filename == _OUR_FILE


def _plain(value: Any) -> Any:
    """What an enum's member is compared with."""
    if type(value) is Number:
        return float(value)
    return behind(value).value if is_stand_in(value) else value


def _special(name: str) -> Callable[..., Any]:
    def method(stand_in: StandIn, *arguments: Any) -> Any:
        real: Any = behind(stand_in)
        return real.sandbox.special(real, name, *arguments)

    return method


class _ModelStandIn(StandIn):
    __bool__, __eq__, __hash__ = _special("__bool__"), _special("__eq__"), _special("__hash__")
    __len__, __iter__, __reversed__ = map(_special, ("__len__", "__iter__", "__reversed__"))
    __getitem__, __contains__, __add__ = map(_special, ("__getitem__", "__contains__", "__add__"))
    __setattr__ = _special("__setattr__")
    __setitem__ = __delitem__ = __iadd__ = refuse_use

    def __ne__(self, other: object) -> bool:  # type: ignore[override]
        return not self == other


class ModelSandbox(Sandbox):
    """`tensor` gives a tensor's proxy. `override` gives what a setting is read as."""

    objection = staticmethod(objection_in_a_model)

    def __init__(
        self,
        module: Module,
        guards: Guards,
        library: Library,
        tensor: Callable[[Tensor], Any],
        override: Callable[[Setting], Any],
    ) -> None:
        super().__init__(module, guards, library.substitute, lambda _: None)
        self._guards, self._tensor, self._override = guards, tensor, override
        self._library = library
        self._builtins[id(type)] = self._type
        self._stand_ins: dict[int, Any] = {}
        # `vars` makes a new view of a class each time.
        self._members = functools.cache(vars)
        self.settings: list[Setting] = []
        self.enums: dict[Any, None] = {}

    def run_model(self, kind: type, args: Any, kwargs: Any) -> Any:
        module = self.admit(self._module, "self")
        forward = self._class_member(lambda _: kind.__mro__, "forward", behind(module), "forward")
        return forward(*args, **kwargs)

    def admit(self, value: Any, label: str) -> Any:
        return self._admit(value, label)

    def call(self, real: Real, /, *args: Any, **kwargs: Any) -> Any:
        function, label = real.value, real.label
        if issubclass(type(function), Module):
            self._assume_plain_call(real)
            return self.attribute(real, "forward")(*args, **kwargs)
        if type(function) is functools.partial:
            first, named = (self.admit(each, label) for each in (function.args, function.keywords))
            return self.admit(function.func, label)(*first, *args, **{**named, **kwargs})
        call = self._in_class(real, "__call__")[1]
        if type(call) is FunctionType and self._follows(home_of(call)):
            return self._admit(call, label, None, self._stand_in(real))(*args, **kwargs)
        return super().call(real, *args, **kwargs)

    def attribute(self, owner: Real, name: str) -> Any:
        value, label = owner.value, f"{owner.label}.{name}"
        kind = type(value)
        if kind in OPERATOR_HOLDERS:
            # They make an attribute when it is first asked for.
            getattr(value, name, None)
            found = self._guards.entry(vars(value), name)
            return (
                self._library.missing(value, name) if found is ABSENT else self.admit(found, label)
            )
        if issubclass(kind, enum.EnumMeta) and name in value.__members__:
            return self.admit(value[name], label)
        if issubclass(kind, enum.Enum) and name in ("name", "value"):
            return self.admit(getattr(value, f"_{name}_"), label)
        if kind in (*DICTS, list):
            require(name in _READERS, f"it changes {owner.label}")
            return getattr(self.contents(self._stand_in(owner)), name)
        found = super().attribute(owner, name)
        plain = behind(found).value if is_stand_in(found) else found
        is_setting = is_literal(plain) or issubclass(type(plain), enum.Enum)
        if not (issubclass(kind, Module) and is_setting):
            return found
        self.settings.append(setting := Setting(value, name, plain))
        return self.admit(self._override(setting), label)

    def contents(self, stand_in: Any) -> Any:
        """A local copy of a list or a dict."""
        _, value, _, label, _ = behind(stand_in)
        ask = self._guards.ask
        if type(value) is list:
            found = [ask(operator.getitem, value, index) for index in range(ask(len, value))]
            return [self.admit(each, f"{label}[{index}]") for index, each in enumerate(found)]
        if type(value) not in DICTS:
            refuse_use(stand_in)
        return {
            self.admit(key, label): self.admit(self._guards.entry(value, key), f"{label}[...]")
            for key in ask(tuple, value)
        }

    def special(self, real: Real, name: str, *arguments: Any) -> Any:
        """What Python's special method of that name gives."""
        value, stand_in = real.value, self._stand_in(real)
        if name == "__setattr__":
            return self._put_back(real, *arguments)
        source, member = self._in_class(real, name)
        if name == "__bool__" and member is ABSENT:
            return self._in_class(real, "__len__")[1] is ABSENT or len(stand_in) > 0
        if type(value) in (*DICTS, list):
            is_pair = name in ("__eq__", "__add__") and type_of(arguments[0]) in (*DICTS, list)
            if is_pair and is_stand_in(arguments[0]):
                arguments = (self.contents(arguments[0]),)
            return getattr(self.contents(stand_in), name)(*arguments)
        if any(member is vars(kind).get(name) for kind in _SEQUENCES) or (
            name == "__reversed__" and type(value) in _SEQUENCES
        ):
            return getattr(self._children(real), name)(*arguments)
        is_plain = member is vars(object).get(name) or (
            issubclass(type(value), enum.Enum)
            and (type(member) is not FunctionType or home_of(member) == "enum")
        )
        if is_plain and member is not ABSENT and not real.bound:
            return member(value, *map(_plain, arguments))
        if type(member) is not FunctionType:
            refuse_use(stand_in)
        return self._member(source, member, real, f"{real.label}.{name}")(*arguments)

    def _type(self, value: Any) -> Any:
        """A patched module is read as it was, unless something was set on its new class."""
        kind = type_of(value)
        if kind.__module__ == "fusegrad._patch":
            names = self._guards.ask(tuple, self._members(kind))
            if all(name == "forward" or name.startswith("__") for name in names):
                kind = kind.__bases__[0]
        elif kind.__module__ == "fusegrad.nn" and PATCHED in self._state(behind(value).value):
            kind = getattr(torch.nn, kind.__name__)
        return self.admit(kind, "a class")

    def _children(self, real: Real) -> list[Any]:
        children = children_of(real.value)
        self._guards.entry(self._state(real.value), "_modules")
        return [
            self.admit(self._guards.entry(children, key), f"{real.label}[{key}]")
            for key in self._guards.ask(tuple, children)
        ]

    def _put_back(self, real: Real, name: str, new: Any) -> None:
        """A store is no effect if it leaves the value that was there."""
        label, setter = f"{real.label}.{name}", self._in_class(real, "__setattr__")[1]
        is_plain = setter in (Module.__setattr__, object.__setattr__)
        is_plain = is_plain and not hasattr(type(self._in_class(real, name)[1]), "__set__")
        old = self._in_instance(real, name, label) if is_plain else ABSENT
        require(is_same(new, old), f"it sets {label}")

    def _assume_plain_call(self, real: Real) -> None:
        guards, state, label = self._guards, self._state(real.value), real.label
        for name, written_as in CALL_STEPS.items():
            step = self._in_class(real, name)[1]
            is_own = type(step) is FunctionType and home_of(step) == Module.__module__
            is_own = is_own and step.__name__ == written_as and guards.entry(state, name) is ABSENT
            require(is_own, f"{label} has a {name} of its own")
        require(guards.entry(state, COMPILED_CALL) in (None, ABSENT), f"{label} is compiled")
        require(not guards.ask(has_hooks, real.value), f"{label} has hooks")
        # Those that were constructed as ours take more dtypes than PyTorch's do.
        homes = {kind.__module__ for kind in type(real.value).__mro__}
        is_ours = "fusegrad.nn" in homes and guards.entry(state, PATCHED) is ABSENT
        require(not is_ours, f"{label} is on fusegrad's kernels already")

    def _state(self, value: object) -> Mapping[str, Any]:
        return self._guards.ask(vars, value)

    def _follows(self, home: str) -> bool:
        return home.startswith(_FOLLOWED) or super()._follows(home)

    def _in_class(self, owner: Real, name: str) -> tuple[Source, Any]:
        classes = self._guards.attribute(type(owner.value), "__mro__")
        return self._in_classes(lambda _: classes, name)

    def _in_classes(self, classes: Source, name: str) -> tuple[Source, Any]:
        """A patched module is read as it was."""
        member = ABSENT
        for kind in classes(self._module):
            found = self._guards.entry(self._members(kind), name)
            if found is not ABSENT and not _is_our_forward(found):
                member = found
                break
        return lambda _: member, member

    def _in_instance(self, owner: Real, name: str, label: str) -> Any:
        return self.admit(self._guards.entry(self._state(owner.value), name), label)

    def _in_registry(self, owner: Real, name: str, label: str) -> Any:
        entry, state = self._guards.entry, self._state(owner.value)
        found = (entry(entry(state, group), name) for group in REGISTRIES)
        return self.admit(next((each for each in found if each is not ABSENT), ABSENT), label)

    def _admit(self, value: Any, label: str, source: Source | None = None, *bound: object) -> Any:
        kind = type(value)
        if value is ABSENT or is_literal(value) or issubclass(kind, Proxy):
            return value
        if issubclass(kind, float) and kind.__module__ == "numpy":
            return float(value)
        if issubclass(kind, Tensor):
            return self._tensor(value)
        if kind is tuple or is_record(kind):
            return tuple.__new__(kind, [self.admit(each, f"{label}[...]") for each in value])
        if kind is MethodType:
            return self._admit(value.__func__, label, None, self.admit(value.__self__, "self"))
        if issubclass(kind, enum.Enum):
            self.enums[kind] = None
        return self._stand_in(Real(self, value, lambda _: value, label, bound))

    def _stand_in(self, real: Real) -> Any:
        """One for each object, so that `is` gives the right answer."""
        if real.bound:
            return _ModelStandIn(real)
        if id(real.value) not in self._stand_ins:
            self._guards.ask(type, real.value)
            self._stand_ins[id(real.value)] = _ModelStandIn(real)
        return self._stand_ins[id(real.value)]
