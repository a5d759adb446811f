"""Argument checks for fake tensors and the portable path, worded as the C++ ones are."""

import itertools
import operator
import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from .._torch_private import has_own_memory, transforms_active

HALVES = (torch.float16, torch.bfloat16)
AUTOCAST_DTYPES = (*HALVES, torch.float32)
FLOATS = (*AUTOCAST_DTYPES, torch.float64)
_OUT_OF_RANGE = re.compile(r"\w+: (dim|indices|positives|negatives|candidates) must be in ")


def accumulation_dtype(dtype: torch.dtype) -> torch.dtype:
    return torch.float64 if dtype == torch.float64 else torch.float32


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def is_known(condition: Any) -> bool:
    """False where it depends on data that a trace has not got. The kernels check again."""
    if isinstance(condition, bool) and not torch.compiler.is_dynamo_compiling():
        return condition
    # The import is slow, and a trace has already paid for it.
    from torch.fx.experimental.symbolic_shapes import guard_or_false

    return guard_or_false(condition)


def is_certain(condition: Any) -> bool:
    """Whether it holds in every call that a trace serves. It adds no guard."""
    if isinstance(condition, bool) and not torch.compiler.is_dynamo_compiling():
        return condition
    from torch.fx.experimental.symbolic_shapes import statically_known_true

    return statically_known_true(condition)


def shapes_differ(first: Sequence[int], second: Sequence[int]) -> bool:
    """Whether they are known to."""
    if len(first) != len(second):
        return True
    return any(is_known(a != b) for a, b in zip(first, second, strict=True))


class ArgumentError(ValueError, RuntimeError):
    """PyTorch's operators raise either for a bad argument, so callers catch either."""


class ArgumentIndexError(ArgumentError, IndexError):
    """A position that does not exist, for which PyTorch raises `IndexError`."""


def argument_error(message: str) -> ArgumentError:
    """The wording picks the class, since that is all that arrives of a C++ exception."""
    return (ArgumentIndexError if _OUT_OF_RANGE.match(message) else ArgumentError)(message)


@dataclass(frozen=True)
class Check:
    op: str

    def error(self, message: str) -> ArgumentError:
        return argument_error(f"{self.op}: {message}")

    def tensor(self, name: str, given: object) -> None:
        if not isinstance(given, Tensor):
            raise self.error(f"'{name}' must be a tensor, but is {type(given).__name__}")

    def tensors(self, **given: object) -> None:
        for name, each in given.items():
            self.tensor(name, each)

    def integer(self, name: str, given: Any) -> Any:
        """Returns it as an `int`, unless it is symbolic."""
        if isinstance(given, (int, torch.SymInt)):
            return given
        if not hasattr(given, "__index__"):
            raise self.error(f"{name} must be an integer, but is {type(given).__name__}")
        return operator.index(given)

    def number(self, name: str, given: object) -> None:
        if isinstance(given, Tensor):
            # The dispatcher would take its value, and silently drop its gradient.
            raise self.error(f"{name} must be a number, but is a tensor")
        if not isinstance(given, (float, int)) and not hasattr(given, "__float__"):
            raise self.error(f"{name} must be a number, but is {type(given).__name__}")

    def not_distributed(self, name: str) -> ArgumentError:
        return self.error(
            f"{name} must be a DTensor, as another argument is, but is a plain tensor"
        )

    def dimensions(self, name: str, tensor: Tensor, count: int) -> None:
        if tensor.dim() != count:
            raise self.error(
                f"{name} must have {count} dimensions, but has shape {list(tensor.shape)}"
            )

    def floating(self, name: str, tensor: Tensor) -> None:
        if tensor.dtype not in FLOATS:
            raise self.error(
                f"{name} must be float16, bfloat16, float32 or float64, "
                f"but is {dtype_name(tensor.dtype)}"
            )

    def shape(self, name: str, tensor: Tensor, expected: Sequence[int]) -> None:
        if shapes_differ(tensor.shape, expected):
            raise self.error(
                f"{name} must have shape {list(expected)}, but has {list(tensor.shape)}"
            )

    def dtype(self, name: str, tensor: Tensor, expected: torch.dtype, or_else: torch.dtype) -> None:
        if tensor.dtype not in (expected, or_else):
            other = "" if or_else == expected else f" or {dtype_name(or_else)}"
            raise self.error(
                f"{name} must be {dtype_name(expected)}{other}, but is {dtype_name(tensor.dtype)}"
            )

    def device(self, name: str, tensor: Tensor, like: Tensor) -> None:
        if tensor.device != like.device:
            raise self.error(f"{name} must be on {like.device}, but is on {tensor.device}")

    def matches(self, name: str, tensor: Tensor, like: Tensor) -> None:
        self.device(name, tensor, like)
        self.shape(name, tensor, like.shape)
        self.dtype(name, tensor, like.dtype, like.dtype)

    def all_match(self, tensors: dict[str, Tensor], expected: Sequence[Tensor]) -> None:
        for (name, tensor), like in zip(tensors.items(), expected, strict=True):
            self.matches(name, tensor, like)

    def storages(self, /, **arguments: Any) -> None:
        """A storage can be resized under its tensors, and ATen would read past its end.

        The kernels check for themselves. This is for tensors that go to ATen, if only to be cast.
        """
        if torch.compiler.is_compiling() or transforms_active():
            return
        for name, given in arguments.items():
            for tensor in given if isinstance(given, (list, tuple)) else (given,):
                if type(tensor) in (Tensor, torch.nn.Parameter) and has_own_memory(tensor):
                    self._storage(name, tensor)

    def _storage(self, name: str, tensor: Tensor) -> None:
        span = tensor.numel()
        if not tensor.is_contiguous():
            axes = zip(tensor.shape, tensor.stride(), strict=True)
            span = 1 + sum((size - 1) * stride for size, stride in axes)
        needed = (tensor.storage_offset() + span) * tensor.itemsize
        if (held := tensor.untyped_storage().nbytes()) < needed and tensor.numel() > 0:
            raise self.error(
                f"{name} must have a storage of at least {needed} bytes, but has {held}"
            )

    def distinct_elements(self, name: str, tensor: Tensor) -> None:
        """`copy_` notices a zero stride, but not rows that overlap."""
        if torch.compiler.is_compiling() or tensor.is_contiguous():
            return
        axes = sorted(zip(tensor.stride(), tensor.shape, strict=True))
        reaches = itertools.accumulate((stride * (size - 1) for stride, size in axes), initial=0)
        if all(
            size == 1 or stride > reach
            for (stride, size), reach in zip(axes, reaches, strict=False)
        ):
            return
        offsets = torch.zeros((), dtype=torch.int64, device="cpu")
        for stride, size in axes:
            offsets = offsets[..., None] + stride * torch.arange(size, device="cpu")
        if len(offsets.unique()) < tensor.numel():
            raise self.error(
                f"{name} must not overlap itself, but has shape {list(tensor.shape)} "
                f"and strides {list(tensor.stride())}"
            )

    def parameter(self, name: str, parameter: Tensor, like: Tensor) -> None:
        self.device(name, parameter, like)
        self.dtype(name, parameter, like.dtype, accumulation_dtype(like.dtype))

    def parameters(
        self, weight: Tensor | None, bias: Tensor | None, like: Tensor, shape: Sequence[int]
    ) -> None:
        for name, parameter in (("weight", weight), ("bias", bias)):
            if parameter is not None:
                self.shape(name, parameter, shape)
                self.parameter(name, parameter, like)

    def has_columns(self, name: str, tensor: Tensor) -> None:
        self.floating(name, tensor)
        self.has_dimensions(name, tensor)

    def has_dimensions(self, name: str, tensor: Tensor) -> None:
        if tensor.dim() == 0:
            raise self.error(f"{name} must have at least one dimension, but has shape []")

    def eps(self, eps: float) -> None:
        if not eps >= 0:
            raise self.error(f"eps must not be negative or NaN, but is {eps:g}")

    def dropout_ratio(self, ratio: float) -> None:
        if not 0 <= ratio <= 1:
            raise self.error(f"dropout_ratio must be in [0, 1], but is {ratio:g}")

    def seed(self, seed: Tensor | None, like: Tensor) -> None:
        if seed is None:
            return
        if is_known(seed.numel() != 1):
            raise self.error(f"seed must have one element, but has {seed.numel()}")
        self.dtype("seed", seed, torch.int64, torch.int64)
        if not seed.is_cpu:
            self.device("seed", seed, like)
