"""Pooling in differentiable ATen calls, from a row for each id."""

import math

import torch
from torch import Tensor
from torch.nn import functional

from ..embedding import EmbeddingDenseBackward
from .bags import Members


def sums(members: Members, rows: Tensor) -> Tensor:
    bags = members.bag_count
    return EmbeddingDenseBackward(rows, members.bags, bags + 1, -1, False).run()[:bags]


def means(members: Members, rows: Tensor) -> tuple[Tensor, Tensor]:
    """And the inverse of what each sum is divided by."""
    bags = members.bag_count
    counts = members.tally(members.bags, bags + 1)[:bags].clamp(min=1).to(rows.dtype)
    return sums(members, rows) / counts[:, None], 1 / counts


def maxima(members: Members, rows: Tensor) -> tuple[Tensor, Tensor]:
    """And where each lies in the flattened table, or -1. The first of equals wins."""
    count, width = rows.shape
    bags = members.bags[:, None]

    def reduced(values: Tensor, how: str, start: float) -> Tensor:
        starts = values.new_full((members.bag_count + 1, values.shape[1]), start)
        return starts.scatter_reduce(0, bags.expand(values.shape), values, how)

    places = members.only(torch.arange(count, device=rows.device)[:, None], count)
    is_first = places == reduced(places, "amin", count)[members.bags]
    # As in PyTorch, the first row stands until another is greater, so only its NaN shows.
    values = rows.detach()
    is_nan = values.isnan()
    keys = members.only(values.masked_fill(is_nan, -math.inf), -math.inf)
    keys = keys.masked_fill(is_nan & is_first, math.inf)
    is_greatest = keys == reduced(keys, "amax", -math.inf)[members.bags]
    chosen = reduced(torch.where(is_greatest, places, count), "amin", count)[:-1]
    # An empty bag has chosen the place after the last.
    winners = functional.pad(members.ids, (0, 1))[chosen] * width
    winners = (winners + torch.arange(width, device=rows.device)).masked_fill(chosen == count, -1)
    return functional.pad(rows, (0, 0, 0, 1)).gather(0, chosen), winners
