"""Turns ratings into each user's history and held-out last item, and those into batches."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from hstu.errors import InputError
from hstu.ratings import Ratings

PADDING = 0
# One input, one target to train on, and one to hold out.
FEWEST_ITEMS = 3


@dataclass(frozen=True)
class Histories:
    """Every user's items in time order, end to end. Items are numbered 1 to `item_count`."""

    items: Tensor
    times: Tensor
    starts: Tensor  # [users], into `items` and `times`
    lengths: Tensor  # [users]
    held_out: Tensor  # [users], the item that came next; it is in no history of that user
    item_count: int

    @property
    def user_count(self) -> int:
        return len(self.starts)

    def window(self, users: Tensor, offsets: Tensor, length: int) -> tuple[Tensor, Tensor]:
        """`[users, length]` items and times from `offsets` on, padded on the right."""
        steps = offsets[:, None] + torch.arange(length)
        last = self.lengths[users, None] - 1
        where = self.starts[users, None] + steps.minimum(last)
        return self.items[where].masked_fill(steps > last, PADDING), self.times[where]


class Batch(NamedTuple):
    """`[batch, length]` each, and `negatives` with one more dimension."""

    items: Tensor
    times: Tensor
    positives: Tensor
    negatives: Tensor

    def to(self, device: torch.device) -> "Batch":
        return Batch(*(tensor.to(device).contiguous() for tensor in self))


def split_histories(ratings: Ratings) -> Histories:
    """Holds out each user's last item, leaving out users with too few."""
    item_ids = np.unique(ratings.items)
    items = item_ids.searchsorted(ratings.items) + 1
    users = np.unique(ratings.users).searchsorted(ratings.users)

    # The item breaks ties in time, so the order of a file's rows does not matter.
    order = np.lexsort((items, ratings.times, users))
    # Only the first rating of an item counts: a repeat would leak the held-out item.
    _, firsts = np.unique((users * (len(item_ids) + 1) + items)[order], return_index=True)
    order = order[np.sort(firsts)]

    counts = np.bincount(users[order])
    enough = counts >= FEWEST_ITEMS
    if not enough.any():
        raise InputError(
            f"expected a user who rated {FEWEST_ITEMS} different items or more, "
            f"found at most {counts.max()}"
        )
    order, counts = order[enough.repeat(counts)], counts[enough]
    lasts = counts.cumsum() - 1
    history, lengths = np.delete(order, lasts), counts - 1
    return Histories(
        items=torch.from_numpy(items[history]),
        times=torch.from_numpy(ratings.times[history]),
        starts=torch.from_numpy(lengths.cumsum() - lengths),
        lengths=torch.from_numpy(lengths),
        held_out=torch.from_numpy(items[order[lasts]]),
        item_count=len(item_ids),
    )


def training_batches(
    histories: Histories, *, batch: int, length: int, negatives: int, seed: int
) -> Iterator[Batch]:
    """Endless batches of one shape: users in shuffled passes, a random window of each.

    They come from their own generator, so neither dropout nor the device changes them.
    """
    generator = torch.Generator().manual_seed(seed)
    queue = torch.empty(0, dtype=torch.int64)
    while True:
        while len(queue) < batch:
            queue = torch.cat([queue, torch.randperm(histories.user_count, generator=generator)])
        users, queue = queue[:batch], queue[batch:]
        choices = (histories.lengths[users] - length).clamp(min=1)
        offsets = torch.randint(2**62, (batch,), generator=generator) % choices
        items, times = histories.window(users, offsets, length + 1)
        drawn = torch.randint(
            1, histories.item_count + 1, (batch, length, negatives), generator=generator
        )
        yield Batch(items[:, :-1], times[:, :-1], items[:, 1:], drawn)
