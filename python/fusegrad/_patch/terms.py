"""The arithmetic of an RMS norm, on products of powers. Any other step is refused."""

from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import torch

from .._core.torch_private import autocasts_to_float32
from .refusal import require

_AUTOCAST_WIDENS = {
    name: autocasts_to_float32(f"aten::{name}")
    for name in ("pow.Tensor_Scalar", "reciprocal", "rms_norm", "rsqrt", "sqrt")
}


class Call(NamedTuple):
    """All that a module's code may learn about its input and weight."""

    input_dtype: torch.dtype
    weight_dtype: torch.dtype
    device: torch.device
    width: int
    autocasts: bool
    grad_enabled: bool
    input_requires_grad: bool
    weight_requires_grad: bool


@dataclass
class Progress:
    """What changes while the code runs."""

    call: Call
    autocasts: bool
    took_a_mean: bool = False


class Factor(NamedTuple):
    """The input, the weight or a row's mean square, plus a constant."""

    name: str
    constant: float = 0.0


INPUT, WEIGHT, MEAN_SQUARE = Factor("input"), Factor("weight"), Factor("mean square")


def promoted(a: torch.dtype, b: torch.dtype) -> torch.dtype:
    """`torch.promote_types` of two floats, without a call that a mode would see."""
    if a == b:
        return a
    return torch.float64 if torch.float64 in (a, b) else torch.float32


def _is_number(value: object) -> bool:
    return type(value) in (int, float)


@dataclass(frozen=True, eq=False)
class Term:
    """A product of powers of factors. Its methods are named and called as a tensor's are.

    `given` is not empty while it is the very tensor that the module was given, and not a result.
    `saved` has those given tensors that autograd keeps for this term's gradient.
    """

    powers: dict[Factor, float]
    dtype: torch.dtype
    progress: Progress
    requires_grad: bool
    given: frozenset[Factor] = frozenset()
    saved: frozenset[Factor] = frozenset()

    @property
    def device(self) -> torch.device:
        return self.progress.call.device

    @property
    def shape(self) -> tuple[int]:
        """Code that has seen the input's shape may compute something else for another."""
        require(self.powers == {WEIGHT: 1}, "it looks at the shape of its input")
        return (self.progress.call.width,)

    def size(self, dim: int | None = None) -> int | tuple[int]:
        if dim == -1 and INPUT in self.powers:
            return self.progress.call.width
        return self.shape if dim is None else self.shape[dim]

    def to(self, dtype: torch.dtype) -> "Term":
        # Rounding to some other 16-bit format is arithmetic of its own.
        call = self.progress.call
        allowed = (call.input_dtype, call.weight_dtype, torch.float32, torch.float64)
        require(dtype in allowed, f"it converts a tensor to {dtype}")
        return self if dtype == self.dtype else replace(self, dtype=dtype, given=frozenset())

    def type_as(self, other: "Term") -> "Term":
        return self.to(other.dtype)

    def mul(self, other: Any) -> "Term":
        if not isinstance(other, Term):
            require(_is_number(other) and other == 1, f"it multiplies by {other}")
            return self._result(self.powers)
        powers = {
            factor: self.powers.get(factor, 0) + other.powers.get(factor, 0)
            for factor in self.powers | other.powers
        }
        # Each operand is kept for the other's gradient.
        saved = self.saved | other.saved
        saved |= self.given if other.requires_grad else frozenset()
        saved |= other.given if self.requires_grad else frozenset()
        tracked = self.requires_grad or other.requires_grad
        return Term(powers, promoted(self.dtype, other.dtype), self.progress, tracked, saved=saved)

    def div(self, other: Any) -> "Term":
        require(isinstance(other, Term), "it divides by a number")
        return self.mul(other._raised(-1))

    def add(self, other: Any) -> "Term":
        require(_is_number(other), "it adds two tensors")
        (factor, power), *others = self.powers.items()
        is_plain = not others and power == 1 and factor != INPUT
        require(is_plain, f"it adds {other} to something other than the mean square or the weight")
        return self._result({Factor(factor.name, factor.constant + other): 1})

    def mean(self, dim: Any = None, keepdim: bool = False) -> "Term":
        self.progress.took_a_mean = True
        require(self.powers == {INPUT: 2}, "it takes a mean of something other than the squares")
        is_by_row = dim in (-1, (-1,), [-1]) and keepdim
        require(is_by_row, "it takes a mean other than mean(-1, keepdim=True)")
        return self._result({MEAN_SQUARE: 1})

    def pow(self, exponent: Any) -> "Term":
        base = self.as_autocast_gives("pow.Tensor_Scalar")
        result = base._raised(exponent)
        return replace(result, saved=base.saved | base.given) if base.requires_grad else result

    def square(self) -> "Term":
        return self.pow(2)

    def sqrt(self) -> "Term":
        return self.as_autocast_gives("sqrt")._raised(0.5)

    def rsqrt(self) -> "Term":
        return self.as_autocast_gives("rsqrt")._raised(-0.5)

    def reciprocal(self) -> "Term":
        return self.as_autocast_gives("reciprocal")._raised(-1)

    def as_autocast_gives(self, operator: str) -> "Term":
        widens = self.progress.autocasts and self.device.type in _AUTOCAST_WIDENS[operator]
        return self.to(promoted(self.dtype, torch.float32)) if widens else self

    def _raised(self, exponent: Any) -> "Term":
        require(_is_number(exponent), "it has a tensor as an exponent")
        # The root of a square loses the sign, and a division by zero does not cancel.
        is_exact = exponent > 0 and exponent % 1 == 0
        require(
            is_exact or all(each.name == MEAN_SQUARE.name for each in self.powers),
            "it takes a root or a reciprocal of something other than the mean square",
        )
        return self._result({each: power * exponent for each, power in self.powers.items()})

    def _result(self, powers: dict[Factor, float]) -> "Term":
        return replace(self, powers=powers, given=frozenset())

    def float(self) -> "Term":
        return self.to(torch.float32)

    type = to


def rms_norm(
    input: Term, normalized_shape: Any, weight: Term | None = None, eps: float | None = None
) -> Term:
    """In the steps that PyTorch takes on the CPU. Its GPU kernel saves more, never less."""
    is_by_row = tuple(normalized_shape) == (input.progress.call.width,)
    require(is_by_row, "it normalises over more than the last dimension")
    input = input.as_autocast_gives("rms_norm")
    if weight is not None:
        weight = weight.as_autocast_gives("rms_norm")
    wide = input.to(promoted(input.dtype, torch.float32))
    if eps is None:
        eps = torch.finfo(wide.dtype).eps
    normed = wide.mul(wide.square().mean(-1, True).add(eps).rsqrt())
    return (normed if weight is None else normed.mul(weight)).type_as(input)
