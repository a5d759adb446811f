"""What each step trains on. It follows from the seed and the place in the run alone."""

from dataclasses import dataclass
from functools import lru_cache
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from hstu import processes
from hstu.config import TrainConfig
from hstu.fields import Numbers
from hstu.sequences import Histories, Sequences


@dataclass(frozen=True)
class Place:
    """How far a run has come."""

    steps: int = 0
    epochs: int = 0
    users: int = 0  # taken so far in the next epoch

    def after_step(self, users: int, user_count: int) -> "Place":
        if self.users + users >= user_count:
            return Place(self.steps + 1, self.epochs + 1)
        return Place(self.steps + 1, self.epochs, self.users + users)


class Batch(NamedTuple):
    sequences: Sequences
    negatives: Tensor  # [T, N]
    dropout_seed: int


@lru_cache(maxsize=1)
def _shuffled_users(count: int, seed: int, epoch: int) -> Numbers:
    return np.random.default_rng([seed, epoch]).permutation(count)


def make_batch(histories: Histories, config: TrainConfig, place: Place) -> Batch:
    """This process's share of the next step. An epoch's last is filled up with its first users."""
    rank = processes.rank()
    order = _shuffled_users(histories.user_count, config.seed, place.epochs)
    users = order[(place.users + rank * config.batch + np.arange(config.batch)) % len(order)]
    random = np.random.default_rng([config.seed, place.steps, 1 + rank])

    # A history's last item is only a target: the one after it is held out.
    inputs = histories.lengths[users] - 1
    counts = inputs.clip(max=config.model.length)
    spare = inputs - counts
    skipped = spare if config.history == "latest" else random.integers(spare + 1)
    sequences = histories.runs(users, skipped, counts, config.device)

    # Drawn on the device: a host takes longer over millions of ids than a GPU over the step.
    negatives_seed, dropout_seed = random.integers(2**63, size=2).tolist()
    generator = torch.Generator(config.device).manual_seed(negatives_seed)
    shape = len(sequences.items), config.negatives
    negatives = torch.randint(
        histories.item_count, shape, generator=generator, device=config.device
    )
    return Batch(sequences, negatives, dropout_seed)
