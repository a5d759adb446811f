"""Generates ratings with a pattern to learn, for a run without a file."""

import numpy as np

from hstu.ratings import Ratings

SEQUELS_PER_ITEM = 4
CHANCE_OF_SEQUEL = 0.7
MINUTE, WEEK = 60, 7 * 24 * 3600


def generate_ratings(users: int = 2000, items: int = 1000, longest: int = 80) -> Ratings:
    """Each user follows an item with one of its few sequels, or returns later to a popular one.

    The data is the same on every call, as a file would be, so that seeds can be compared.
    """
    random = np.random.default_rng(0)
    shape = (users, longest)
    popularity = 1 / np.arange(10, items + 10)
    sequels = random.integers(items, size=(items, SEQUELS_PER_ITEM))

    chosen = random.choice(items, shape, p=popularity / popularity.sum())
    follows = random.random(shape) < CHANCE_OF_SEQUEL
    for step in range(1, longest):
        sequel = sequels[chosen[:, step - 1], random.integers(SEQUELS_PER_ITEM, size=users)]
        chosen[:, step] = np.where(follows[:, step], sequel, chosen[:, step])

    gaps = 1 + random.exponential(np.where(follows, MINUTE, WEEK)).astype(np.int64)
    kept = np.arange(longest) < random.integers(longest // 4, longest + 1, size=(users, 1))
    return Ratings.from_numbers(kept.nonzero()[0], chosen[kept], gaps.cumsum(axis=1)[kept])


def ratings_for_length(length: int) -> Ratings:
    """A model of the paper's length gets histories that fill it, and a catalogue to match."""
    return generate_ratings() if length <= 100 else generate_ratings(8000, 10_000, 320)
