"""Ranks each user's held-out item among all the items that are new to that user."""

from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor
from tqdm import tqdm

from hstu.config import TrainConfig
from hstu.fields import Numbers
from hstu.model import Recommender
from hstu.sequences import Histories

CUTOFFS = (10, 50, 200)
USERS_PER_PASS = 128
# A pass takes fewer users where their scores, of items or of attention, would be more than this.
SCORES_PER_PASS = 2**24

Scorer = Callable[[Numbers], Tensor]


def rank_targets(scores: Tensor, targets: Tensor) -> Tensor:
    """Each row's rank of its target, from 1. Ties and NaNs count against the target."""
    beaten = scores < scores.gather(1, targets[:, None])
    return scores.shape[1] - beaten.sum(dim=1, dtype=torch.int32)


def summarize_ranks(ranks: Tensor) -> dict[str, float]:
    """Means over the users."""
    ranks, metrics = ranks.double(), {}
    for cutoff in CUTOFFS:
        hits = (ranks <= cutoff).double()
        metrics[f"hr_at_{cutoff}"] = hits.mean().item()
        metrics[f"ndcg_at_{cutoff}"] = (hits / torch.log2(ranks + 1)).mean().item()
    return metrics | {"mrr": ranks.reciprocal().mean().item()}


def model_scorer(model: Recommender, histories: Histories) -> Scorer:
    """Gives `[users, item_count]` scores of what follows their latest items, with dropout off."""
    model.eval()
    unit_items = model.unit_items().detach()

    @torch.no_grad()
    def score(users: Numbers) -> Tensor:
        latest = histories.latest(users, model.config.length, str(unit_items.device))
        return model.encode(latest)[latest.offsets[1:] - 1] @ unit_items.T

    return score


def popularity_scorer(histories: Histories) -> Scorer:
    """The baseline: offers everyone the items that the most histories hold."""
    counts = np.bincount(histories.items, minlength=histories.item_count)
    counts -= np.bincount(histories.held_out, minlength=histories.item_count)
    return lambda users: torch.from_numpy(counts).float().repeat(len(users), 1)


def evaluate(
    score: Scorer, histories: Histories, config: TrainConfig, most_users: int | None = None
) -> dict[str, float]:
    """Over all users, or over `most_users` that are evenly spread among them."""
    count = min(most_users or histories.user_count, histories.user_count)
    chosen = np.arange(count) * histories.user_count // count
    model = config.model
    scores_per_user = max(histories.item_count, model.heads * model.length**2)
    at_once = max(1, min(USERS_PER_PASS, SCORES_PER_PASS // scores_per_user))
    remembered = model.length if config.history == "latest" else histories.item_count

    ranks = torch.empty(count, dtype=torch.int32)
    for first in tqdm(range(0, count, at_once), "evaluating", delay=1, leave=False, disable=None):
        users = chosen[first : first + at_once]
        scores = score(users)
        seen = histories.latest(users, remembered, str(scores.device))
        scores[torch.repeat_interleave(seen.offsets.diff()), seen.items] = -torch.inf
        targets = seen.next_items[seen.offsets[1:] - 1]
        ranks[first : first + at_once] = rank_targets(scores, targets).cpu()
    return summarize_ranks(ranks)
