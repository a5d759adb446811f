"""How a declaration describes its tensors: by a pattern for the shape, and a rule for the dtype.

A pattern such as "*rows d" labels the dimensions, and a starred label stands for any number of
them. As in einsum, dimensions with one label have one size.
"""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .checks import Check
from .dtypes import FLOATS, ID_DTYPES, accumulation_dtype

# Takes a call, and gives the dtypes that an argument may have. A result has the first.
DTypeRule = Callable[[Any], tuple[torch.dtype, ...]]
# By label: a size, or a sequence of them if it is starred.
Sizes = dict[str, Any]


def one_of(*dtypes: torch.dtype) -> DTypeRule:
    return lambda _: dtypes


FLOAT, IDS = one_of(*FLOATS), one_of(*ID_DTYPES)


def like(name: str) -> DTypeRule:
    return lambda call: (getattr(call, name).dtype,)


def wide(name: str) -> DTypeRule:
    """The dtype in which that argument is summed."""
    return lambda call: (accumulation_dtype(getattr(call, name).dtype),)


class beside:
    """That argument's dtype or its `wide` one. Under autocast, any other is cast to fit."""

    def __init__(self, name: str) -> None:
        self.name = name

    def __call__(self, call: Any) -> tuple[torch.dtype, ...]:
        dtype = getattr(call, self.name).dtype
        return dtype, accumulation_dtype(dtype)


class Spec(NamedTuple):
    labels: tuple[str, ...] | None
    dtype: DTypeRule | None
    grad: bool
    written: bool = False
    only_if: Callable[[Any], bool] | None = None

    def is_absent(self, call: Any) -> bool:
        return self.only_if is not None and not self.only_if(call)


def tensor(
    shape: str | None = None,
    dtype: DTypeRule | None = None,
    *,
    grad: bool = False,
    written: bool = False,
    default: Any = dataclasses.MISSING,
) -> Any:
    """An argument. It has a gradient if `grad`, and is changed in place if `written`."""
    labels = None if shape is None else tuple(shape.split())
    return dataclasses.field(default=default, metadata={"spec": Spec(labels, dtype, grad, written)})


def result(
    shape: str | None = None,
    dtype: DTypeRule | None = None,
    *,
    grad: bool = True,
    only_if: Callable[[Any], bool] | None = None,
) -> Any:
    """An output. Those with a gradient come first. Unless `only_if(call)`, it has shape [0]."""
    labels = None if shape is None else tuple(shape.split())
    spec = Spec(labels, dtype, grad, only_if=only_if)
    return dataclasses.field(init=False, default=None, metadata={"spec": spec})


def shape_from(labels: tuple[str, ...], sizes: Sizes) -> list[int]:
    return [size for each in labels for size in (sizes[each] if "*" in each else [sizes[each]])]


def bind(check: Check, name: str, given: Tensor, labels: tuple[str, ...], sizes: Sizes) -> None:
    """Checks the shape against the labels that `sizes` has, and adds the others to it."""
    if any(each not in sizes for each in labels):
        _learn_sizes(check, name, given, labels, sizes)
    check.shape(name, given, shape_from(labels, sizes))


def _learn_sizes(
    check: Check, name: str, given: Tensor, labels: Sequence[str], sizes: Sizes
) -> None:
    rank = sum([len(sizes.get(each, ())) if "*" in each else 1 for each in labels])
    is_open = any("*" in each and each not in sizes for each in labels)
    (check.at_least_dimensions if is_open else check.dimensions)(name, given, rank)
    rest = list(given.shape)
    for each in labels:
        found = sizes.setdefault(each, rest[: given.dim() - rank] if "*" in each else rest[0])
        rest = rest[len(found) if "*" in each else 1 :]
