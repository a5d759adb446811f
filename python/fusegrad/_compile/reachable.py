"""Finds the objects that a call may change, by following references from the function."""

import argparse
import collections
import functools
import random
import sys
import threading
import types
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from .torch_private import COMPILER_MODULES, tensors_behind

CONTAINERS = (list, set, collections.deque)
# The rest of the standard library's objects stand for files, threads, loggers and the like.
_RECORDS = (
    *(types.SimpleNamespace, argparse.Namespace, random.Random),
    *(collections.UserDict, collections.UserList, collections.ChainMap),
)
_CONCURRENCY = ("_thread", "threading", "multiprocessing", "queue")
_CONSTANTS = frozenset((type(None), bool, int, float, complex, str, bytes))


def _package(module: object) -> str:
    return str(module).partition(".")[0]


def _is_standard(module: object) -> bool:
    return _package(module) in sys.stdlib_module_names


@functools.cache
def _is_library_file(file: str) -> bool:
    """A library's globals and classes hold its caches and registries, which must stay."""
    path = Path(file)
    is_installed = bool({"site-packages", "dist-packages"}.intersection(path.parts))
    homes = (Path(each).parent for each in (threading.__file__, torch.__file__))
    is_ours = path.is_relative_to(Path(__file__).parents[1])
    return is_installed or is_ours or any(map(path.is_relative_to, homes))


def _is_library(name: object) -> bool:
    file = getattr(sys.modules.get(str(name)), "__file__", None)
    return _is_library_file(file) if file else _is_standard(name) or _package(name) == "torch"


def _names(code: types.CodeType) -> set[str]:
    inner = (_names(each) for each in code.co_consts if isinstance(each, types.CodeType))
    return set(code.co_names).union(*inner)


def slots(value: object) -> list[Any]:
    """The descriptors of the attributes that it keeps outside its `__dict__`."""
    classes = (kind for kind in type(value).__mro__ if "__slots__" in vars(kind))
    members = (each for kind in classes for each in vars(kind).values())
    return [each for each in members if isinstance(each, types.MemberDescriptorType)]


def attributes(value: object) -> dict[str, Any] | None:
    """Its own `__dict__`, without waking a `__getattr__`."""
    try:
        found = object.__getattribute__(value, "__dict__")
    except AttributeError:
        return None
    return found if isinstance(found, dict) else None


class Variable:
    """A global, by its name."""

    def __init__(self, scope: dict[str, Any], name: str) -> None:
        self.scope, self.name = scope, name


def _globals(scope: dict[str, Any], names: set[str], seen: set[int]) -> Iterator[Variable]:
    """The globals that code with these names may use, also through `module.name`."""
    seen.add(id(scope))
    for name in names:
        yield Variable(scope, name)
        value = scope.get(name)
        is_module = issubclass(type(value), types.ModuleType)
        if is_module and id(vars(value)) not in seen and not _is_library(vars(value)["__name__"]):
            yield from _globals(vars(value), names, seen)


def _is_left_alone(value: Any) -> bool:
    kind = type(value)
    if issubclass(kind, types.ModuleType):
        return True
    if issubclass(kind, type):
        return _is_library(value.__module__)
    if issubclass(kind, (torch.nn.Module, torch.optim.Optimizer, torch.Generator, Tensor)):
        return False
    if str(kind.__module__).startswith(COMPILER_MODULES):
        return True
    # Such as a data loader's iterator or a progress bar, whose other threads' work must stay.
    own = (attributes(value) or {}).values()
    has_workers = any(_package(type(each).__module__) in _CONCURRENCY for each in own)
    return has_workers and not _is_standard(kind.__module__) and _is_library(kind.__module__)


def has_own_state(value: object) -> bool:
    kind = type(value)
    return issubclass(kind, (*_RECORDS, types.FunctionType)) or not _is_standard(kind.__module__)


def _references(value: Any) -> Iterator[Any]:
    kind = type(value)
    if kind is Variable:
        yield value.scope.get(value.name)
        return
    if issubclass(kind, type):
        yield from (*vars(value).values(), *value.__bases__)
        return
    if issubclass(kind, dict):
        yield from (*dict.keys(value), *dict.values(value))
    elif issubclass(kind, (*CONTAINERS, tuple, frozenset)):
        yield from value
    elif issubclass(kind, Tensor):
        yield from tensors_behind(value)
    elif kind is types.FunctionType:
        yield from (value.__closure__, value.__defaults__, value.__kwdefaults__)
        if not _is_library_file(value.__code__.co_filename):
            yield from _globals(value.__globals__, _names(value.__code__), set())
    elif kind in (types.MethodType, types.BuiltinMethodType, classmethod, staticmethod):
        yield from (getattr(value, name, None) for name in ("__self__", "__func__"))
    elif kind is property:
        yield from (value.fget, value.fset)
    elif issubclass(kind, functools.partial):
        yield from (value.func, value.args, value.keywords)
    elif kind is types.CellType:
        yield from contents(lambda: value.cell_contents)
    if has_own_state(value):
        yield from (kind, attributes(value))
        for slot in slots(value):
            yield from contents(functools.partial(slot.__get__, value))


def contents(read: Callable[[], Any]) -> list[Any]:
    """The value of a variable, a cell or a slot, or nothing if it is empty."""
    try:
        return [read()]
    except (AttributeError, KeyError, ValueError):
        return []


def reachable(roots: Iterable[Any]) -> list[Any]:
    found: dict[int, Any] = {}
    pending = list(roots)
    while pending:
        value = pending.pop()
        if type(value) not in _CONSTANTS and id(value) not in found and not _is_left_alone(value):
            found[id(value)] = value
            pending += _references(value)
    return list(found.values())
