"""The dtype that a fused norm runs in, where the model's own steps mix dtypes."""

import functools
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch.fx import Node

from .memo import from_last_node
from .spellings import VIEWS, cast_source, name_of, operands, readers
from .values import dtype_of, is_float

_PRODUCTS = ("linear", "matmul", "addmm", "einsum")


class _Uses(NamedTuple):
    """What becomes of a value and its views."""

    # The dtypes that it is rounded to first, as by a product under autocast. None if it is not.
    roundings: frozenset[torch.dtype | None]
    has_cast: bool
    has_16_bit_result: bool


@from_last_node
def _uses(node: Node) -> _Uses:
    roundings: set[torch.dtype | None] = set()
    has_cast = has_16_bit_result = False
    for user in readers(node):
        reads_value = is_float(user) and node in operands(user)
        if reads_value and name_of(user) in VIEWS:
            later = _uses(user)
        else:
            casts = cast_source(user) is node
            rounds = reads_value and (casts or name_of(user) in _PRODUCTS)
            is_16_bit = is_float(user) and dtype_of(user).itemsize == 2
            later = _Uses(frozenset([dtype_of(user) if rounds else None]), casts, is_16_bit)
        roundings |= later.roundings
        has_cast |= later.has_cast
        has_16_bit_result |= later.has_16_bit_result
    # A cast would no longer copy, so a write to its result would reach the other readers.
    if has_cast and len(readers(node)) > 1:
        roundings.add(None)
    return _Uses(frozenset(roundings), has_cast, has_16_bit_result)


def _is_only_read_as(node: Node, dtype: torch.dtype) -> bool:
    return _uses(node).roundings <= {dtype}


def is_needless_widening(node: Node) -> bool:
    """Whether it casts a 16-bit value that nothing else reads, and every use rounds it back."""
    source = cast_source(node)
    if source is None or dtype_of(source).itemsize > 2 or len(source.users) > 1:
        return False
    return _is_only_read_as(node, dtype_of(source))


class Precision(NamedTuple):
    """The dtype of the operator's rows, and that in which its result is read."""

    rows: torch.dtype
    result: torch.dtype

    @classmethod
    def of(cls, result: Node, rows: Sequence[Node]) -> "Precision":
        given = functools.reduce(torch.promote_types, map(dtype_of, rows))
        if given.itemsize == 2 and _is_only_read_as(result, given):
            return cls(given, given)
        return cls(torch.promote_types(given, dtype_of(result)), dtype_of(result))

    def casts(self, result: Node, rows: Sequence[Node]) -> int:
        """The passes that only convert: before the operator, after it, or before a product."""
        narrowed = self.rows.itemsize > 2 and _uses(result).has_16_bit_result
        after = self.result != self.rows or narrowed
        return sum(dtype_of(each) != self.rows for each in rows) + after
