"""What a reading saw outside the code, kept so that each call can check it quickly."""

import functools
from collections.abc import Callable, Mapping
from types import BuiltinFunctionType, CodeType, FunctionType, MemberDescriptorType, ModuleType
from typing import Any

import torch
from torch.nn import Module

# Finds a value, starting from the module that is being called.
Source = Callable[[Module], Any]

ABSENT = object()
_SCALARS = frozenset((bool, int, float, str, type(None), torch.dtype, torch.device))
_DEFINITIONS = (
    *(type, ModuleType, FunctionType, BuiltinFunctionType, CodeType),
    *(property, staticmethod, classmethod, MemberDescriptorType),
)


def is_constant(value: Any) -> bool:
    kind = type(value)
    return kind in _SCALARS or (kind in (tuple, torch.Size) and all(map(is_constant, value)))


class Assumptions:
    """Each method returns a value, and notes that the reading holds only while it stays."""

    def __init__(self) -> None:
        self._shared: list[tuple[Callable[[str, object], object], str, object]] = []
        self._of_module: list[tuple[Source, object]] = []
        self._noted: set[tuple[int, str]] = set()

    def entry(self, names: Mapping[str, Any], name: str) -> Any:
        return self._note(names, names.get, name)

    def attribute(self, owner: object, name: str) -> Any:
        """Only for an attribute whose reading runs no code."""
        return self._note(owner, functools.partial(getattr, owner), name)

    def found(self, source: Source, module: Module) -> Any:
        """Of an object such as a config only the class is noted, so that none is kept alive."""
        value = source(module)
        if value is ABSENT or is_constant(value) or issubclass(type(value), _DEFINITIONS):
            self._of_module.append((source, value))
        else:
            self._of_module.append((lambda module: type(source(module)), type(value)))
        return value

    def hold_for(self, module: Module) -> bool:
        for get, name, value in self._shared:
            if get(name, ABSENT) is not value:
                return False
        # In order, because a later source may pass through what an earlier one found.
        for source, value in self._of_module:
            now = source(module)
            if now is not value and not (
                type(now) is type(value) and is_constant(now) and now == value
            ):
                return False
        return True

    def _note(self, owner: object, get: Callable[[str, object], object], name: str) -> Any:
        value = get(name, ABSENT)
        if (id(owner), name) not in self._noted:
            self._noted.add((id(owner), name))
            self._shared.append((get, name, value))
        return value
