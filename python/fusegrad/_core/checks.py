"""Argument checks for fake tensors and the portable path, worded as the C++ ones are."""

import operator
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from .dtypes import dtype_name
from .native import overlaps_itself
from .symbolic import is_known, shapes_differ
from .torch_private import has_own_memory, transforms_active


def byte_span(tensor: Tensor) -> tuple[int, int]:
    """Its first byte in its storage, and the one after its last."""
    start, count = int(tensor.storage_offset()), tensor.numel()
    if count and not tensor.is_contiguous():
        axes = zip(tensor.shape, tensor.stride(), strict=True)
        count = 1 + sum((size - 1) * stride for size, stride in axes)
    return start * tensor.itemsize, (start + count) * tensor.itemsize


class ArgumentError(ValueError, RuntimeError):
    """PyTorch's operators raise either for a bad argument, so callers catch either."""


class ArgumentIndexError(ArgumentError, IndexError):
    """A position that does not exist, for which PyTorch raises `IndexError`."""


@dataclass(frozen=True)
class Check:
    op: str

    def error(self, message: str) -> ArgumentError:
        return ArgumentError(f"{self.op}: {message}")

    def index_error(self, message: str) -> ArgumentError:
        return ArgumentIndexError(f"{self.op}: {message}")

    def tensors(self, /, **arguments: object) -> None:
        for name, given in arguments.items():
            self.tensor(name, given)

    def tensor(self, name: str, given: object) -> None:
        if not isinstance(given, Tensor):
            raise self.error(f"'{name}' must be a tensor, but is {type(given).__name__}")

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

    def at_least_dimensions(self, name: str, tensor: Tensor, count: int = 1) -> None:
        if tensor.dim() < count:
            least = "one dimension" if count == 1 else f"{count} dimensions"
            raise self.error(
                f"{name} must have at least {least}, but has shape {list(tensor.shape)}"
            )

    def dim(self, dim: int, rank: int) -> None:
        if not -rank <= dim < rank:
            raise self.index_error(f"dim must be in [{-rank}, {rank - 1}], but is {dim}")

    def shape(self, name: str, tensor: Tensor, expected: Sequence[int]) -> None:
        if shapes_differ(tensor.shape, expected):
            raise self.error(
                f"{name} must have shape {list(expected)}, but has {list(tensor.shape)}"
            )

    def broadcasts(self, name: str, tensor: Tensor, shape: Sequence[int]) -> None:
        sizes = zip(tensor.shape[::-1], shape[::-1], strict=False)
        clashes = any(is_known(size != 1) and is_known(size != full) for size, full in sizes)
        if clashes or tensor.dim() > len(shape):
            raise self.error(
                f"{name} must broadcast to shape {list(shape)}, but has {list(tensor.shape)}"
            )

    def dtype(self, name: str, tensor: Tensor, *allowed: torch.dtype) -> None:
        if tensor.dtype not in allowed:
            *others, last = dict.fromkeys(map(dtype_name, allowed))
            choices = f"{', '.join(others)} or {last}" if others else last
            raise self.error(f"{name} must be {choices}, but is {dtype_name(tensor.dtype)}")

    def device(self, name: str, tensor: Tensor, like: Tensor) -> None:
        if tensor.device != like.device:
            raise self.error(f"{name} must be on {like.device}, but is on {tensor.device}")

    def matches(self, name: str, tensor: Tensor, like: Tensor, shape: Sequence[int]) -> None:
        self.device(name, tensor, like)
        self.shape(name, tensor, shape)
        self.dtype(name, tensor, like.dtype)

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
        _, needed = byte_span(tensor)
        if (held := tensor.untyped_storage().nbytes()) < needed and tensor.numel() > 0:
            raise self.error(
                f"{name} must have a storage of at least {needed} bytes, but has {held}"
            )

    def distinct_elements(self, name: str, tensor: Tensor) -> None:
        """`copy_` notices a zero stride, but not rows that overlap."""
        if torch.compiler.is_compiling() or tensor.is_contiguous():
            return
        if overlaps_itself(tensor.shape, tensor.stride()):
            raise self.error(
                f"{name} must not overlap itself, but has shape {list(tensor.shape)} "
                f"and strides {list(tensor.stride())}"
            )

    def eps(self, eps: float) -> None:
        if not eps >= 0:
            raise self.error(f"eps must not be negative or NaN, but is {eps:g}")

    def dropout_ratio(self, ratio: float) -> None:
        if not 0 <= ratio <= 1:
            raise self.error(f"dropout_ratio must be in [0, 1], but is {ratio:g}")
