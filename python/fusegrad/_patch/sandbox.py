"""Runs other people's Python so that it can change nothing, and notes all that it reads.

A function runs as a copy whose globals, closure and defaults come from here. Constants go in as
they are. Any other object goes in as a `StandIn`, whose attributes can be read and little else.
"""

import sys
from collections.abc import Callable
from types import CellType, FunctionType, MemberDescriptorType, ModuleType, SimpleNamespace
from typing import Any

from torch.nn import Module

from .assumptions import ABSENT, Assumptions, Source, is_constant
from .bytecode import is_internal, objection
from .refusal import Refusal, require
from .stand_ins import Real, StandIn, behind, is_stand_in

MODULE_GETATTR = Module.__getattr__
REGISTRIES = ("_parameters", "_buffers", "_modules")
# The ways of finding an attribute that `Sandbox.attribute` imitates.
_PLAIN_LOOKUPS = [
    kind.__getattribute__ for kind in (object, type, FunctionType, ModuleType, SimpleNamespace)
]


class Globals(dict[str, Any]):
    """Looks a name up when the code reaches it, so that a branch not taken costs no check."""

    def __init__(self, look_up: Callable[[str], object]) -> None:
        super().__init__(__builtins__={})
        self.look_up = look_up

    def __missing__(self, name: str) -> object:
        return self.look_up(name)


def home_of(function: FunctionType) -> str:
    """`functools.wraps` copies a function's `__module__`, but not its globals."""
    return function.__globals__.get("__name__", "")


def is_library(home: str) -> bool:
    package = home.partition(".")[0]
    return package in ("torch", "triton", "fusegrad") or package in sys.stdlib_module_names


def _itself(module: Module) -> Module:
    return module


def _defined(classes: tuple[type, ...], name: str) -> Any:
    for kind in classes:
        if name in kind.__dict__:
            return kind.__dict__[name]
    return ABSENT


def _in_class_of(source: Source, name: str) -> Source:
    return lambda module: _defined(type(source(module)).__mro__, name)


def _registered(module: Any, name: str) -> Any:
    """What `Module.__getattr__` finds."""
    for group in REGISTRIES:
        if name in module.__dict__[group]:
            return module.__dict__[group][name]
    return ABSENT


class Sandbox:
    """`substitute` gives what to call in place of a function, or None if it has nothing.

    `own_attribute` does the same for an attribute of the module.
    """

    objection = staticmethod(objection)

    def __init__(
        self,
        module: Module,
        assumptions: Assumptions,
        substitute: Callable[[object], Callable[..., Any] | None],
        own_attribute: Callable[[str], object | None],
    ) -> None:
        self._module, self._assumptions = module, assumptions
        self._substitute, self._own_attribute = substitute, own_attribute
        self._builtins: dict[int, Callable[..., Any]] = {
            id(getattr): self._getattr,
            id(hasattr): lambda owner, name: self._getattr(owner, name, ABSENT) is not ABSENT,
            id(type): lambda owner: self._getattr(owner, "__class__"),
        }

    def run_forward(self, kind: type, input: object) -> object:
        forward = self._assumptions.attribute(kind, "forward")
        is_method = type(_defined(kind.__mro__, "forward")) is FunctionType
        require(is_method, "its forward is not a plain Python method")
        module = self._admit(self._module, "self", _itself)
        return self._admit(forward, "forward")(module, input)

    def call(self, real: Real, /, *args: Any, **kwargs: Any) -> Any:
        function = real.value
        if known := self._builtins.get(id(function)) or self._substitute(function):
            return known(*args, **kwargs)
        is_followed = type(function) is FunctionType and self._follows(home_of(function))
        require(is_followed, f"it calls {real.label}, which patch cannot follow")
        return self._copy(function, real.label, args)(*args, **kwargs)

    def attribute(self, owner: Real, name: str) -> Any:
        """Follows Python's rules, but runs a property in the sandbox. May return `ABSENT`."""
        value, source, label = owner.value, owner.source, f"{owner.label}.{name}"
        kind, hook = type(value), f"it reads {label} through code that patch cannot follow"
        require(not is_internal(name), f"it reads {label}")
        if name == "__class__":
            return self._admit(kind, f"type({owner.label})", lambda module: type(source(module)))
        if kind is ModuleType:
            found = self._assumptions.entry(vars(value), name)
            require(found is not ABSENT or "__getattr__" not in vars(value), hook)
            return self._admit(found, label)
        require(_defined(kind.__mro__, "__getattribute__") in _PLAIN_LOOKUPS, hook)
        if source is _itself and (own := self._own_attribute(name)) is not None:
            return own

        inherited, member = self._in_class(owner, name)
        if hasattr(type(member), "__set__"):
            return self._member(inherited, member, owner, label)
        if issubclass(kind, type):
            found = self._class_member(lambda module: source(module).__mro__, name, owner, label)
        elif kind.__dictoffset__:
            found = self._in_instance(owner, name, label)
        else:
            found = ABSENT
        if found is not ABSENT:
            return found
        if member is not ABSENT:
            return self._member(inherited, member, owner, label)
        _, fallback = self._in_class(owner, "__getattr__")
        if fallback is MODULE_GETATTR:
            return self._in_registry(owner, name, label)
        require(fallback is ABSENT, hook)
        return ABSENT

    def _follows(self, home: str) -> bool:
        return not is_library(home)

    def _in_class(self, owner: Real, name: str) -> tuple[Source, Any]:
        inherited = _in_class_of(owner.source, name)
        return inherited, self._assumptions.found(inherited, self._module)

    def _in_classes(self, classes: Source, name: str) -> tuple[Source, Any]:
        def source(module: Module) -> Any:
            return _defined(classes(module), name)

        return source, self._assumptions.found(source, self._module)

    def _in_instance(self, owner: Real, name: str, label: str) -> Any:
        source = owner.source
        return self._find(lambda module: source(module).__dict__.get(name, ABSENT), label)

    def _in_registry(self, owner: Real, name: str, label: str) -> Any:
        source = owner.source
        return self._find(lambda module: _registered(source(module), name), label)

    def _stand_in(self, real: Real) -> Any:
        return StandIn(real)

    def _admit(
        self, value: object, label: str, source: Source | None = None, *bound: object
    ) -> Any:
        if value is ABSENT or is_constant(value):
            return value
        return self._stand_in(Real(self, value, source or (lambda _: value), label, bound))

    def _find(self, source: Source, label: str) -> Any:
        return self._admit(self._assumptions.found(source, self._module), label, source)

    def _class_member(self, classes: Source, name: str, owner: Real, label: str) -> Any:
        source, member = self._in_classes(classes, name)
        return self._member(source, member, owner, label, issubclass(type(owner.value), type))

    def _member(
        self, source: Source, member: Any, owner: Real, label: str, of_class: bool = False
    ) -> Any:
        """What a class's `member` gives when it is read from `owner`."""
        kind, instance = type(member), self._stand_in(owner)
        if kind is staticmethod:
            return self._admit(member.__func__, label)
        if kind is classmethod:
            cls = instance if of_class else self.attribute(owner, "__class__")
            return self._admit(member.__func__, label, None, cls)
        if (of_class and kind is FunctionType) or not hasattr(kind, "__get__"):
            return self._admit(member, label, source)
        if kind is FunctionType:
            return self._admit(member, label, None, instance)
        if kind is property and not of_class:
            return self._admit(member.fget, label)(instance)
        is_slot = kind is MemberDescriptorType and not of_class
        require(is_slot, f"it uses {label}, which patch cannot follow")
        return self._find(lambda m: getattr(owner.source(m), member.__name__, ABSENT), label)

    def _getattr(self, owner: object, name: str, *default: object) -> Any:
        require(is_stand_in(owner), "it asks what type a value is, or what attributes it has")
        if not default:
            return getattr(owner, name)
        value = self.attribute(behind(owner), name)
        return default[0] if value is ABSENT else value

    def _copy(self, function: Any, label: str, args: tuple[Any, ...]) -> FunctionType:
        assume = self._assumptions
        code = assume.attribute(function, "__code__")
        if words := self.objection(code):
            raise Refusal(f"{'it' if label == 'forward' else label} {words}")
        cells = zip(code.co_freevars, function.__closure__ or (), strict=True)
        enclosed = {name: assume.attribute(cell, "cell_contents") for name, cell in cells}

        def look_up(name: str) -> object:
            value = assume.entry(function.__globals__, name)
            if value is ABSENT:
                value = assume.entry(function.__builtins__, name)
            require(value is not ABSENT, f"it reads {name}, which does not exist")
            if value is super:
                return lambda *given: self._super(enclosed.get("__class__"), args[0], given)
            return self._admit(value, name)

        closure = [self._admit(value, name) for name, value in enclosed.items()]
        cells_copy = tuple(CellType() if each is ABSENT else CellType(each) for each in closure)
        copy = FunctionType(code, Globals(look_up), closure=cells_copy)
        if len(args) < code.co_argcount:
            defaults = assume.attribute(function, "__defaults__") or ()
            copy.__defaults__ = tuple(self._admit(each, "a default argument") for each in defaults)
        if code.co_kwonlyargcount:
            named = assume.attribute(function, "__kwdefaults__") or {}
            copy.__kwdefaults__ = {
                name: self._admit(assume.entry(named, name), name) for name in named
            }
        return copy

    def _super(self, kind: object, instance: object, given: tuple[object, ...]) -> object:
        """Only for the class in which the method is written. `type(self)` changes with `patch`."""
        refusal = "it calls super with arguments that patch cannot follow"
        require(all(map(is_stand_in, (instance, *given))), refusal)
        owner = behind(instance)
        require(not issubclass(type(owner.value), type), refusal)
        if given:
            named, of = map(behind, given)
            is_by_name = named.value is kind and not named.label.startswith("type(")
            require(is_by_name and of.source is owner.source, refusal)

        def later_classes(module: Module) -> tuple[type, ...]:
            classes = type(owner.source(module)).__mro__
            return classes[classes.index(kind) + 1 :]

        def read(_: object, name: str) -> Any:
            member = self._class_member(later_classes, name, owner, f"super().{name}")
            require(member is not ABSENT, f"it reads super().{name}, which does not exist")
            return member

        return type("Super", (), {"__getattribute__": read})()
