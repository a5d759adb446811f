"""Ranks each user's held-out item among all the items that are new to that user."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor
from tqdm import tqdm

from hstu.model import Recommender
from hstu.sequences import Histories

CUTOFF = 10
USERS_PER_PASS = 128


@dataclass(frozen=True)
class Metrics:
    """Means over users."""

    hr_at_10: float
    ndcg_at_10: float


def rank_targets(scores: Tensor, targets: Tensor) -> Tensor:
    """Each row's rank of its target, from 1. Ties and NaNs count against the target."""
    beaten = scores < scores.gather(1, targets[:, None])
    return scores.shape[1] - beaten.sum(dim=1, dtype=torch.int32)


def summarize_ranks(ranks: Tensor) -> Metrics:
    hits = (ranks <= CUTOFF).double()
    return Metrics(hits.mean().item(), (hits / torch.log2(ranks.double() + 1)).mean().item())


@torch.no_grad()
def evaluate_model(model: Recommender, histories: Histories) -> Metrics:
    """Predicts from each user's latest items, with dropout off."""
    model.eval()
    length, device = model.config.length, model.embedding.weight.device

    def score(users: Tensor) -> Tensor:
        offsets = (histories.lengths[users] - length).clamp(min=0)
        items, times = histories.window(users, offsets, length)
        return model.score_next(items.to(device), times.to(device))

    return _evaluate(score, histories)


def evaluate_most_popular(histories: Histories) -> Metrics:
    """The baseline: offers everyone the items that the most histories hold."""
    counts = histories.items.bincount(minlength=histories.item_count + 1).float()
    return _evaluate(lambda users: counts.repeat(len(users), 1), histories)


def _evaluate(score: Callable[[Tensor], Tensor], histories: Histories) -> Metrics:
    ranks = torch.empty(histories.user_count, dtype=torch.int32)
    passes = torch.arange(histories.user_count).split(USERS_PER_PASS)
    for users in tqdm(passes, desc="evaluating", delay=1, leave=False):
        scores = score(users)
        # One more than the longest history, so that every row also names the padding item.
        longest = int(histories.lengths[users].max())
        seen, _ = histories.window(users, torch.zeros_like(users), longest + 1)
        scores.scatter_(1, seen.to(scores.device), -torch.inf)
        ranks[users] = rank_targets(scores, histories.held_out[users].to(scores.device)).cpu()
    return summarize_ranks(ranks)
