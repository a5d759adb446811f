"""Finds out whether a module's own `forward` computes an RMS norm, by running it on symbols."""

import inspect
from collections.abc import Callable
from types import FunctionType, MethodType
from typing import Any, NamedTuple

import torch
from torch.nn import Module

from .symbols import (
    INPUT,
    MEAN_SQUARE,
    WEIGHT,
    Call,
    NotANorm,
    OnlySymbols,
    Symbol,
    refuse,
    require,
)

_ABSENT, _MUTABLE = object(), object()
_IMMUTABLE = (bool, int, float, str, type(None), torch.dtype)


class Norm(NamedTuple):
    eps: float
    weight_offset: float
    output_dtype: torch.dtype


class Reading(NamedTuple):
    """What the code computes, for as long as the attributes that it read keep their values."""

    norm: Norm | None
    settings: dict[str, object]

    def holds_for(self, module: Module) -> bool:
        for name, value in self.settings.items():
            now = _setting(module, name)
            if type(now) is not type(value) or now != value:
                return False
        return True


def _is_immutable(value: object) -> bool:
    if isinstance(value, tuple):
        return all(map(_is_immutable, value))
    return isinstance(value, _IMMUTABLE)


def _setting(module: Module, name: str) -> object:
    """An attribute, in a form that can be compared later and that keeps no tensor alive."""
    value = getattr(module, name, _ABSENT)
    if isinstance(value, MethodType) and value.__self__ is module:
        return value.__func__
    is_fixed = _is_immutable(value) or value is _ABSENT or isinstance(value, FunctionType)
    return value if is_fixed else _MUTABLE


def stand_in(module: Module, weight_name: str, weight: object, settings: dict[str, object]) -> Any:
    """A read-only `self` with another weight. It notes in `settings` what is read from it."""

    class StandIn:
        __setattr__ = __delattr__ = refuse

        def __getattribute__(self, name: str) -> object:
            if name == weight_name:
                return weight
            if name == "__class__":  # `super()` asks.
                return type(module)
            require(name != "training")
            defined = inspect.getattr_static(type(module), name, None)
            if isinstance(defined, property):
                return defined.__get__(self)
            value = settings[name] = _setting(module, name)
            if value is _ABSENT:
                raise AttributeError(name)
            if isinstance(defined, (FunctionType, staticmethod)) and name not in vars(module):
                # A decorator may compile the method, or change its gradients.
                require(not hasattr(value, "__wrapped__"))
                return defined.__get__(self, type(module))
            require(_is_immutable(value))
            return value

    return StandIn()


def _as_norm(result: object) -> Norm | None:
    if not isinstance(result, Symbol) or len(result.powers) != 3:
        return None
    powers = {factor.name: power for factor, power in result.powers.items()}
    constants = {factor.name: float(factor.constant) for factor in result.powers}
    if powers != {INPUT.name: 1, MEAN_SQUARE.name: -0.5, WEIGHT.name: 1}:
        return None
    eps = constants[MEAN_SQUARE.name]
    return Norm(eps, constants[WEIGHT.name], result.dtype) if eps >= 0 else None


def read(forward: Callable[..., Any], module: Module, weight_name: str, call: Call) -> Reading:
    settings: dict[str, object] = {}
    input = Symbol({INPUT: 1}, call.input_dtype, call)
    weight = Symbol({WEIGHT: 1}, call.weight_dtype, call)
    try:
        with OnlySymbols():
            result = forward(stand_in(module, weight_name, weight, settings), input)
    except (NotANorm, Exception):  # Foreign code may fail on a symbol in any way.
        result = None
    return Reading(_as_norm(result), settings)
