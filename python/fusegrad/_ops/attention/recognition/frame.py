"""What the steps between attention's two products are read against."""

from dataclasses import dataclass
from typing import Any

import torch
from torch.fx import Node
from torch.fx.experimental.symbolic_shapes import free_symbols, free_unbacked_symbols

from ...._graph.axes import Axis, Placed
from ...._graph.values import example, number


class Mismatch(Exception):
    """Its argument says how the model's steps differ from our operator."""


@dataclass(frozen=True)
class Frame:
    """The axes of the scores. With `offsets`, only the pairs inside a sequence count."""

    batch: list[Axis]
    heads: list[Axis]
    query: Axis
    key: Axis
    offsets: Node | None = None

    def __post_init__(self) -> None:
        for axis in (*self.batch, *self.heads):
            axis.may_split = False

    @property
    def length(self) -> Any:
        return self.key.size

    def is_per_head(self, placed: Placed) -> bool:
        return not set(self.heads).isdisjoint(placed.axes)

    def is_per_pair(self, placed: Placed) -> bool:
        return {self.query, self.key}.issubset(placed.axes)


def setting(argument: Any, length: Any) -> Any:
    """A scalar's value, unless it varies with the length, on which no graph should specialise."""
    value = example(argument)
    if isinstance(value, (torch.SymInt, torch.SymFloat)) and (
        free_unbacked_symbols(value) or not free_symbols(value).isdisjoint(free_symbols(length))
    ):
        return None
    return number(argument)
