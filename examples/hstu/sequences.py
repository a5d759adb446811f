"""Turns ratings into each user's history, and runs of those into jagged sequences."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from hstu.errors import InputError
from hstu.fields import Numbers
from hstu.ratings import Ratings

# One input, one target to train on, and one to hold out.
FEWEST_ITEMS = 3


class Sequences(NamedTuple):
    """Runs of items, end to end. All but `offsets` have an entry for each item."""

    items: Tensor
    times: Tensor
    positions: Tensor  # within the run
    next_items: Tensor
    next_times: Tensor
    offsets: Tensor  # [runs + 1]


@dataclass(frozen=True)
class Histories:
    """Every user's items in time order, end to end. The last item of each is held out."""

    items: Numbers
    times: Numbers
    starts: Numbers  # [users], into `items` and `times`
    lengths: Numbers  # [users], without the held-out item
    item_count: int

    @property
    def user_count(self) -> int:
        return len(self.starts)

    @property
    def held_out(self) -> Numbers:
        return self.items[self.starts + self.lengths]

    def runs(self, users: Numbers, skipped: Numbers, counts: Numbers, device: str) -> Sequences:
        """`counts` items of each of `users`, after the first `skipped`."""
        offsets = np.concatenate([[0], counts.cumsum()])
        positions = np.arange(offsets[-1]) - offsets[:-1].repeat(counts)
        here = (self.starts[users] + skipped).repeat(counts) + positions
        after = here + 1
        parts = self.items[here], self.times[here], positions, self.items[after], self.times[after]
        return Sequences(*(torch.from_numpy(part).to(device) for part in (*parts, offsets)))

    def latest(self, users: Numbers, most: int, device: str) -> Sequences:
        """The items that lead up to each user's held-out one."""
        lengths = self.lengths[users]
        counts = lengths.clip(max=most)
        return self.runs(users, lengths - counts, counts, device)


def in_time_order(
    users: Numbers, items: Numbers, times: Numbers, item_count: int
) -> tuple[Numbers, Numbers, Numbers]:
    """The three columns by user and time, with only the first rating of an item by a user.

    A repeat would leak the held-out item. The item breaks ties in time, so the order of a file's
    rows does not matter.
    """
    pairs = users * item_count + items
    times = times[pairs.argsort()]
    pairs.sort()
    firsts = np.flatnonzero(np.concatenate([[True], pairs[1:] != pairs[:-1]]))
    times = np.minimum.reduceat(times, firsts)
    pairs = pairs[firsts]
    del firsts
    users = pairs // item_count
    order = np.lexsort((times, users))
    pairs %= item_count
    pairs = pairs[order]
    return users, pairs, times[order]


def split_histories(ratings: Ratings) -> Histories:
    """Leaves out the users with too few items."""
    item_count = len(ratings.item_ids)
    users, items, times = in_time_order(ratings.users, ratings.items, ratings.times, item_count)
    counts = np.bincount(users)
    del users
    enough = counts >= FEWEST_ITEMS
    if not enough.any():
        raise InputError(
            f"expected a user who rated {FEWEST_ITEMS} different items or more, "
            f"found at most {counts.max()}"
        )
    kept, counts = enough.repeat(counts), counts[enough]
    return Histories(items[kept], times[kept], counts.cumsum() - counts, counts - 1, item_count)
