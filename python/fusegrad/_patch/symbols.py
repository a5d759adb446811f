"""Stand-ins for tensors that follow the arithmetic of an RMS norm, and refuse any other."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, NoReturn

import torch
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from .._torch_private import autocasts_to_float32

_AUTOCAST_WIDENS = {
    name: autocasts_to_float32(f"aten::{name}")
    for name in ("pow.Tensor_Scalar", "reciprocal", "rms_norm", "rsqrt", "sqrt")
}


class NotANorm(BaseException):
    """Not an `Exception`, which the code being read might catch to take another route."""


def require(condition: object) -> None:
    if not condition:
        raise NotANorm


def refuse(*_: object) -> NoReturn:
    raise NotANorm


class Call(NamedTuple):
    """All that a module's code may learn about its input and weight."""

    input_dtype: torch.dtype
    weight_dtype: torch.dtype
    device: torch.device
    width: int
    autocast_dtype: torch.dtype | None
    grad_enabled: bool


class Factor(NamedTuple):
    """The input, the weight or a row's mean square, plus a constant."""

    name: str
    constant: float = 0.0


INPUT, WEIGHT, MEAN_SQUARE = Factor("input"), Factor("weight"), Factor("mean square")


def promoted(a: torch.dtype, b: torch.dtype) -> torch.dtype:
    """`torch.promote_types` of two floats, which `OnlySymbols` would refuse."""
    if a == b:
        return a
    return torch.float64 if torch.float64 in (a, b) else torch.float32


@dataclass(frozen=True, eq=False)
class Symbol:
    """A product of powers of factors. Its methods are named and called as a tensor's are."""

    powers: dict[Factor, float]
    dtype: torch.dtype
    call: Call

    # Without these Python would turn `x *= y`, which changes the caller's tensor, into `x * y`.
    __iadd__ = __imul__ = __itruediv__ = __ipow__ = refuse
    __bool__ = __getattr__ = refuse

    @classmethod
    def __torch_function__(cls, *_: object) -> NoReturn:
        """Lets a symbol into PyTorch's functions, where `OnlySymbols` takes the call."""
        raise NotANorm

    def __post_init__(self) -> None:
        # Gradients are off inside an `autograd.Function`, whose backward may be anything.
        require(torch.is_grad_enabled() == self.call.grad_enabled)

    @property
    def device(self) -> torch.device:
        return self.call.device

    @property
    def shape(self) -> tuple[int]:
        """Code that has seen the input's shape may compute something else for another."""
        require(self.powers == {WEIGHT: 1})
        return (self.call.width,)

    def size(self, dim: int | None = None) -> int | tuple[int]:
        if dim == -1 and INPUT in self.powers:
            return self.call.width
        return self.shape if dim is None else self.shape[dim]

    def to(self, dtype: torch.dtype) -> "Symbol":
        # Rounding to some other 16-bit format is arithmetic of its own.
        require(
            dtype in (self.call.input_dtype, self.call.weight_dtype, torch.float32, torch.float64)
        )
        return replace(self, dtype=dtype)

    type = to

    def type_as(self, other: "Symbol") -> "Symbol":
        return self.to(other.dtype)

    def mul(self, other: Any) -> "Symbol":
        if not isinstance(other, Symbol):
            require(isinstance(other, (int, float)) and other == 1)
            return self
        powers = {
            factor: self.powers.get(factor, 0) + other.powers.get(factor, 0)
            for factor in self.powers | other.powers
        }
        return Symbol(powers, promoted(self.dtype, other.dtype), self.call)

    def div(self, other: "Symbol") -> "Symbol":
        return self.mul(other._raised(-1))

    def add(self, other: Any) -> "Symbol":
        ((factor, power),) = self.powers.items()
        require(isinstance(other, (int, float)) and power == 1 and factor != INPUT)
        return replace(self, powers={Factor(factor.name, factor.constant + other): 1})

    def mean(self, dim: Any, keepdim: bool = False) -> "Symbol":
        require(self.powers == {INPUT: 2} and dim in (-1, (-1,), [-1]) and keepdim)
        return replace(self, powers={MEAN_SQUARE: 1})

    def pow(self, exponent: Any) -> "Symbol":
        return self._as_autocast_gives("pow.Tensor_Scalar")._raised(exponent)

    def square(self) -> "Symbol":
        return self.pow(2)

    def sqrt(self) -> "Symbol":
        return self._as_autocast_gives("sqrt")._raised(0.5)

    def rsqrt(self) -> "Symbol":
        return self._as_autocast_gives("rsqrt")._raised(-0.5)

    def reciprocal(self) -> "Symbol":
        return self._as_autocast_gives("reciprocal")._raised(-1)

    def __rtruediv__(self, other: Any) -> "Symbol":
        return self.reciprocal().mul(other)

    __mul__ = __rmul__ = mul
    __add__ = __radd__ = add
    __truediv__ = div
    __pow__ = pow

    def _raised(self, exponent: Any) -> "Symbol":
        require(isinstance(exponent, (int, float)))
        # The root of a square loses the sign.
        require(exponent % 1 == 0 or all(each.name == MEAN_SQUARE.name for each in self.powers))
        return replace(self, powers={each: power * exponent for each, power in self.powers.items()})

    def _as_autocast_gives(self, operator: str) -> "Symbol":
        kind = self.device.type
        widens = kind in _AUTOCAST_WIDENS[operator] and torch.is_autocast_enabled(kind)
        return self.to(promoted(self.dtype, torch.float32)) if widens else self

    def float(self) -> "Symbol":
        return self.to(torch.float32)


def _rms_norm(
    input: Symbol, normalized_shape: Any, weight: Symbol | None = None, eps: float | None = None
) -> Symbol:
    require(tuple(normalized_shape) == (input.call.width,))
    input = input._as_autocast_gives("rms_norm")
    if eps is None:
        eps = torch.finfo(promoted(input.dtype, torch.float32)).eps
    normed = input * (input.square().mean(-1, True) + eps).rsqrt()
    return (normed if weight is None else normed * weight).type_as(input)


_METHODS = ("add", "div", "mean", "mul", "pow", "reciprocal", "rsqrt", "sqrt", "square")
_FUNCTIONS: dict[Any, Callable[..., Symbol]] = {
    **{getattr(torch, name): getattr(Symbol, name) for name in _METHODS},
    functional.rms_norm: _rms_norm,
    torch.rms_norm: _rms_norm,
}


class OnlySymbols(TorchFunctionMode):
    """No call reaches PyTorch, so none draws a random number or touches a device."""

    def __torch_function__(
        self, func: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Symbol:
        require(func in _FUNCTIONS and args and isinstance(args[0], Symbol))
        return _FUNCTIONS[func](*args, **(kwargs or {}))
