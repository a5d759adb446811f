"""Gathers what a run needs from its ratings, so that their columns can be freed."""

import hashlib
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from hstu.errors import InputError
from hstu.ratings import read_ratings
from hstu.recommend import history_of
from hstu.sequences import Histories, split_histories
from hstu.synthetic import ratings_for_length


@dataclass(frozen=True)
class Data:
    file: Path | None
    histories: Histories
    user_ids: list[str]
    item_ids: list[str]
    recommended_user: Histories | None

    @property
    def counts(self) -> dict[str, int]:
        histories = self.histories
        return {
            "ratings": len(histories.items),
            "users": histories.user_count,
            "items": histories.item_count,
        }

    @cached_property
    def digest(self) -> str:
        """Of all that training reads. Another name, layout or order of the file leaves it alone."""
        digest = hashlib.sha256()
        for column in (self.histories.items, self.histories.times, self.histories.lengths):
            digest.update(column.data)
        return digest.hexdigest()


def load_data(file: Path | None, length: int, user: str | None) -> Data:
    """Reads or generates the ratings, and says what it does. `user` is to get recommendations."""
    if file is None:
        print("No --ratings file given: using generated sequences.")
        ratings = ratings_for_length(length)
    else:
        print(f"Reading {file}", flush=True)
        ratings = read_ratings(file)
    recommended_user = None if user is None else history_of(user, ratings)
    try:
        histories = split_histories(ratings)
    except InputError as error:
        raise InputError(f"{file}: {error}") from None
    if file and (unused := len(ratings.items) - len(histories.items)):
        print(f"Ratings left out as repeats, or because their user has too few: {unused:,}")
    data = Data(file, histories, ratings.user_ids, ratings.item_ids, recommended_user)
    print(", ".join(f"{count:,} {name}" for name, count in data.counts.items()))
    return data
