"""Where a rewrite's calls go, and how a padded tensor is brought to the rows of our call."""

from dataclasses import dataclass
from typing import Any

import torch
from torch.fx import Node

from ...._core.dtypes import accumulation_dtype
from ...._graph.arranging import Call, arranged
from ...._graph.axes import Axis, Placed
from ...._graph.rewrite import Builder
from ...._graph.values import is_tensor
from ...jagged import Unpad
from .factors import Factor
from .frame import Frame


@dataclass(frozen=True)
class Site:
    builder: Builder
    call: Call
    frame: Frame
    dtype: torch.dtype
    device: torch.device
    # The number of rows of a jagged batch.
    total: Any

    def by_row(self, placed: Placed, place: Axis, *more: list[Axis]) -> Node:
        """`[T, ...]` in a jagged batch, and `[B, N, ...]` in a padded one."""
        dense = arranged(self.call, placed, [self.frame.batch, [place], *more])
        offsets = self.frame.offsets
        return self.call(Unpad.kernel.overload, dense, offsets, self.total) if offsets else dense

    def scaled(self, rows: Node, factors: list[Factor], place: Axis) -> Node:
        """`rows` has the layout of q, k, v or the result."""
        for placed, divides, _ in factors:
            if is_tensor(value := placed.node):
                value = self.builder.cast(value, accumulation_dtype(self.dtype))
                # Rows of no sequence get zeros, by which nothing may be divided.
                value, divides = self.call("reciprocal", value) if divides else value, False
                value = self._beside_rows(placed._replace(node=value), place)
            rows = self.call("div" if divides else "mul", rows, value)
        return rows

    def _beside_rows(self, placed: Placed, place: Axis) -> Node:
        heads = self.frame.heads if self.frame.is_per_head(placed) else []
        if set(placed.axes) <= set(heads):
            return arranged(self.call, placed, [heads, []])
        return self.by_row(placed, place, heads, [])
