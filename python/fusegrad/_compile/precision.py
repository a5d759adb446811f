"""The dtype that a fused norm runs in, where the model's own steps mix dtypes."""

import functools
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch.fx import Node

from .._ops.checks import accumulation_dtype
from .rewrite import Builder
from .spellings import VIEWS, cast_source, final_readers, name_of, operands, readers
from .values import dtype_of, is_float

_PRODUCTS = ("linear", "matmul", "addmm", "einsum")


def _is_only_read_as(node: Node, dtype: torch.dtype, is_shared: bool = False) -> bool:
    """Whether every use rounds it to `dtype` first, as a product under autocast does."""
    is_shared = is_shared or len(readers(node)) > 1

    def rounds(user: Node) -> bool:
        if not is_float(user) or node not in operands(user):
            return False
        if name_of(user) in VIEWS:
            return dtype_of(user) == dtype_of(node) and _is_only_read_as(user, dtype, is_shared)
        # A cast would no longer copy, so a write to its result would reach the other readers.
        casts = cast_source(user) is node and not is_shared
        return dtype_of(user) == dtype and (name_of(user) in _PRODUCTS or casts)

    return all(rounds(user) for user in readers(node))


class Precision(NamedTuple):
    """The dtype of the operator's rows, and that in which the graph gets its result."""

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
        narrowed = self.rows.itemsize > 2 and any(
            is_float(user) and dtype_of(user).itemsize == 2 for user in final_readers(result)
        )
        after = self.result != self.rows or narrowed
        return sum(dtype_of(each) != self.rows for each in rows) + after

    def parameter(self, builder: Builder, node: Node | None) -> Node | None:
        if node is None:
            return None
        wide = accumulation_dtype(self.rows)
        return builder.cast(node, self.rows if dtype_of(node) == self.rows else wide)
