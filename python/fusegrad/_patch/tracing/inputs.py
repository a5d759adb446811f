"""Which of a trace's sizes are symbols, and what each later call is checked for."""

import functools
import operator
import threading
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from ..._core.routing import PLAIN_TYPES

_TRAITS = operator.attrgetter("dtype", "device", "requires_grad", "ndim")
_SHAPE = operator.attrgetter("shape")
_LAYOUT, _DENSE = operator.attrgetter("layout", "is_nested"), {(torch.strided, False)}
# A tensor whose values have changed this often is no longer taken for a constant.
_CHANGES = 3
_COMPARED_ON_HOST = 2**18  # Bytes.


@dataclass
class History:
    """What a module's calls have shown to vary. An input's key is its position or its place."""

    # With None for a size that is a symbol.
    sizes: dict[object, tuple[int | None, ...]] = field(default_factory=dict)
    changes: Counter[object] = field(default_factory=Counter)

    def varying(self, key: object, sizes: Sequence[int], first_varies: bool) -> list[bool]:
        guess = (None, *sizes[1:]) if first_varies else tuple(sizes)
        before = self.sizes.get((key, len(sizes)), guess)
        now = tuple(a if a == b else None for a, b in zip(before, sizes, strict=True))
        self.sizes[key, len(sizes)] = now
        return [size is None for size in now]

    def is_steady(self, key: object) -> bool:
        return self.changes[key] < _CHANGES


def is_plain(tensor: Tensor) -> bool:
    return type(tensor) in PLAIN_TYPES and _LAYOUT(tensor) in _DENSE


def holds_bits(tensor: Tensor) -> bool:
    return torch.equal(tensor, tensor.bool().to(tensor.dtype))


def equality_with(known: Tensor) -> Callable[[Tensor], bool]:
    """The host compares a small tensor sooner than it launches two kernels to do so."""
    if known.nbytes > _COMPARED_ON_HOST:
        return functools.partial(torch.equal, known.clone())
    pair = [torch.zeros(known.nbytes // 8 + 1, dtype=torch.int64, device="cpu") for _ in range(2)]
    before, now = (each.view(known.dtype)[: known.numel()].view(known.shape) for each in pair)
    before.copy_(known)
    lock = threading.Lock()

    def is_equal(tensor: Tensor) -> bool:
        with lock:
            now.copy_(tensor)
            return torch.equal(*pair)

    return is_equal


def may_be_a_mask(tensor: Tensor) -> bool:
    is_square = tensor.dim() >= 2 and tensor.shape[-1] == tensor.shape[-2]
    has_flags = tensor.dtype == torch.bool or tensor.is_floating_point()
    return is_square and has_flags and not tensor.requires_grad and not tensor.is_meta


def symbolic_strides(
    tensor: Tensor, sizes: Sequence[Any], symbol: Callable[[int], Any]
) -> list[Any]:
    """Each follows from a smaller one where it can, so that a dense tensor is known to be dense."""
    strides: list[Any] = list(tensor.stride())
    spans: dict[int, Any] = {}
    is_symbolic = False
    for dim in sorted(range(tensor.dim()), key=lambda dim: (tensor.stride(dim), -dim)):
        stride = tensor.stride(dim)
        if stride in spans:
            strides[dim] = spans[stride]
        elif is_symbolic:
            strides[dim] = symbol(stride)
        spans[stride * tensor.shape[dim]] = strides[dim] * sizes[dim]
        is_symbolic |= type(sizes[dim]) is not int
    return strides


def _first_places(tensors: Sequence[object]) -> list[int]:
    """Shows which are one object."""
    ids = list(map(id, tensors))
    return list(map(dict(zip(ids, range(len(ids)), strict=True)).__getitem__, ids))


class Signature:
    """All that is known of the tensors but their values. Those at `dynamic` may change size."""

    def __init__(self, tensors: Sequence[Tensor], dynamic: Sequence[int]) -> None:
        self._dynamic, self._types = dynamic, list(map(type, tensors))
        self.are_plain = all(map(is_plain, tensors))
        self._traits = self._described(tensors)[0] if self.are_plain else None

    def sizes_of(self, tensors: Sequence[Any]) -> list[int] | None:
        """The sizes and strides of those that may change, or None if anything else has."""
        if list(map(type, tensors)) != self._types:
            return None
        if not self.are_plain:
            return []  # No graph was made for such tensors.
        if not _DENSE.issuperset(map(_LAYOUT, tensors)):
            return None
        traits, sizes = self._described(tensors)
        return sizes if traits == self._traits else None

    def _described(self, tensors: Sequence[Tensor]) -> tuple[object, list[int]]:
        shapes: list[Any] = list(map(_SHAPE, tensors))
        strides: list[Any] = list(map(Tensor.stride, tensors))
        sizes: list[int] = []
        for index in self._dynamic:
            sizes += *shapes[index], *strides[index]
            shapes[index] = strides[index] = None
        return (list(map(_TRAITS, tensors)), shapes, strides, _first_places(tensors)), sizes
