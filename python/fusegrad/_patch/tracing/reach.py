"""Finds the code that a module's `forward` may reach, by the names in it. It runs none of it."""

import contextlib
import operator
from collections.abc import Iterable, Mapping
from types import CodeType, FunctionType, MethodType, ModuleType
from typing import Any

from torch.nn import Module

from ..assumptions import is_constant
from ..bytecode import nested_code
from ..sandbox import home_of, is_library
from .guards import Guards

# PyTorch calls these of an `autograd.Function`, though the code names only `apply`.
_CALLED_BACK = ("forward", "backward", "setup_context")


def _own_classes(kind: type) -> list[type]:
    return [each for each in kind.__mro__ if not is_library(str(each.__module__))]


class Reach:
    """With `guards`, it notes all that it finds, and goes on into classes, objects and dicts."""

    def __init__(self, guards: Guards | None = None) -> None:
        self._entry = guards.entry if guards else operator.getitem
        self._attribute = guards.attribute if guards else getattr
        self._with_objects = guards is not None
        self._seen: dict[object, object] = {}
        self.codes: list[CodeType] = []

    def module(self, module: Module) -> None:
        scopes: list[Mapping[str, Any]] = [vars(each) for each in _own_classes(type(module))]
        self._look_up([*scopes, vars(module)], ["forward"], [*scopes, vars(module)])

    def _look_up(
        self, scopes: Iterable[Mapping[str, Any]], names: list[str], own: list[Any]
    ) -> None:
        for scope in scopes:
            for name in filter(scope.__contains__, names):
                self._visit(self._entry(scope, name), names, own)

    def _is_new(self, value: object, *context: object) -> bool:
        key = id(value), *context
        is_new, self._seen[key] = key not in self._seen, value
        return is_new

    def _visit(self, value: Any, names: list[str], own: list[Any]) -> None:
        """`own` has the scopes of the module whose code this is."""
        kind = type(value)
        if kind in (staticmethod, classmethod, MethodType, property):
            self._visit(value.fget if kind is property else value.__func__, names, own)
        elif kind is FunctionType:
            if not is_library(home_of(value)) and self._is_new(value, id(own[-1])):
                self._function(value, own)
        elif is_constant(value) or not self._is_new(value, *names):
            return
        elif kind is ModuleType:
            if self._with_objects or not is_library(value.__name__):
                self._look_up([vars(value)], names, own)
        elif issubclass(kind, type):
            if self._with_objects:
                self._look_up(map(vars, _own_classes(value)), [*names, *_CALLED_BACK], own)
        elif self._with_objects and (kind is dict or not issubclass(kind, Module)):
            is_plain = kind is dict or (kind.__dictoffset__ and "triton" not in kind.__module__)
            state = value if kind is dict else vars(value) if is_plain else {}
            for key in [key for key, each in state.items() if is_constant(each)]:
                self._entry(state, key)

    def _function(self, function: FunctionType, own: list[Any]) -> None:
        codes = nested_code(self._attribute(function, "__code__"))
        self.codes += codes
        names = list(dict.fromkeys(name for code in codes for name in code.co_names))
        self._look_up([function.__globals__, *own], names, own)
        for cell in function.__closure__ or ():
            with contextlib.suppress(ValueError):  # It may be empty.
                self._visit(self._attribute(cell, "cell_contents"), names, own)
