"""What an operator tells the compile backend: how to find it in a graph of plain PyTorch."""

from collections.abc import Callable, Iterable
from enum import IntEnum, auto
from typing import NamedTuple

from torch.fx import Node

from .rewrite import Rewrite


class Stage(IntEnum):
    """Each goes over the whole graph in turn, so an earlier one has the first claim on a node."""

    NORMS = auto()
    LOSSES = auto()
    DOTS = auto()
    SINGLE_STEPS = auto()


class Pattern(NamedTuple):
    # The names of its rewrites, as `explain` shows them and `fusegrad.skip` takes them.
    operators: tuple[str, ...]
    # The rewrites at a node, best first.
    find: Callable[[Node], Iterable[Rewrite]]
    stage: Stage = Stage.SINGLE_STEPS
    # Of the patterns of one stage that fit a node, the higher is tried first.
    priority: int = 0
    # For a node that none of its rewrites covers: why not, if it nearly fits.
    near_miss: Callable[[Node], str | None] | None = None
