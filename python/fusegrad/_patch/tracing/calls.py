"""Takes a call apart into its tensors, its integers, and all the rest, which is its kind."""

import enum
from collections import OrderedDict
from collections.abc import Callable
from contextvars import ContextVar
from types import FunctionType
from typing import Any

import torch
from torch import Tensor

from ..._core.routing import PLAIN_TYPES
from ..._layers.interception import default_device
from ..assumptions import is_constant
from ..refusal import Refusal
from ..sandbox import home_of, is_library

DICTS = (dict, OrderedDict)
# While it is set, every traced module runs its original code.
original_code_only: ContextVar[bool] = ContextVar("original_code_only", default=False)


def is_record(kind: type) -> bool:
    """Whether it is a named tuple's class, with no code of its own."""
    if not (issubclass(kind, tuple) and kind.__bases__ == (tuple,) and "_fields" in vars(kind)):
        return False
    members = vars(kind).values()
    homes = (home_of(each) for each in members if type(each) is FunctionType)
    return all(map(is_library, homes)) and property not in map(type, members)


def mapped(function: Callable[[Any], Any], value: Any) -> Any:
    """A copy of nested containers, with `function` applied to what they hold."""
    kind = type(value)
    if kind in DICTS:
        return kind((key, mapped(function, each)) for key, each in value.items())
    if kind in (tuple, list):
        return kind(mapped(function, each) for each in value)
    if is_record(kind):
        return tuple.__new__(kind, [mapped(function, each) for each in value])
    return function(value)


class Call:
    """It refuses an argument whose contents could change unseen."""

    def __init__(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        self.arguments = args, kwargs
        self.tensors: list[Tensor] = []
        self.integers: list[int] = []
        self.form = self._form(args), self._form(kwargs)
        self.kind = self.form, _modes()

    def with_values(
        self,
        tensor: Callable[[int], Any],
        integer: Callable[[int], Any],
        other: Callable[[Any], Any] = lambda value: value,
    ) -> tuple[tuple[Any, ...], dict[str, Any]]:
        """Its arguments, with what the first two give for each one's position in their place."""
        tensors, integers = iter(range(len(self.tensors))), iter(range(len(self.integers)))

        def replaced(value: Any) -> Any:
            if type(value) in PLAIN_TYPES:
                return tensor(next(tensors))
            return integer(next(integers)) if type(value) is int else other(value)

        return mapped(replaced, self.arguments)

    def _form(self, value: Any) -> object:
        kind = type(value)
        if kind in PLAIN_TYPES:
            self.tensors.append(value)
            return Tensor
        if kind is int:
            self.integers.append(value)
            return int
        if kind in DICTS and is_constant(keys := tuple(value)):
            return kind, keys, *map(self._form, value.values())
        if kind in (tuple, list) or is_record(kind):
            return kind, *map(self._form, value)
        if is_constant(value):
            return kind, value
        # By identity, which suits a sampler but not the data of a batch.
        if (
            kind is FunctionType
            or type(kind.__call__) is FunctionType
            or issubclass(kind, enum.Enum)
        ):
            return id(value)
        raise Refusal(f"it is given a {kind.__name__}, which patch cannot follow")


def _modes() -> tuple[object, ...]:
    return (
        *(torch.is_grad_enabled(), torch.get_default_dtype(), default_device()),
        *(torch.is_autocast_enabled("cpu"), torch.get_autocast_dtype("cpu")),
        *(torch.is_autocast_enabled("cuda"), torch.get_autocast_dtype("cuda")),
    )
