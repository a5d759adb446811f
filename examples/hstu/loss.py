"""Sampled softmax in plain PyTorch."""

import torch
import torch.nn.functional as F
from torch import Tensor


def sampled_softmax_loss(
    queries: Tensor,
    weight: Tensor,
    positives: Tensor,
    negatives: Tensor,
    *,
    temperature: float = 1.0,
    normalize: bool = False,
    weights: Tensor | None = None,
    table_first: bool = True,
) -> Tensor:
    """Cross-entropy of `positives [T]` against `negatives [T, N]`, both rows of `weight`.

    A row's logit is its dot product with the query in `queries [T, D]`, over `temperature`;
    `normalize` scales rows to unit length: the table's with `table_first`, which is less work, or
    else the gathered ones. A negative equal to its positive is left out. The result is the mean
    over T, weighted by `weights [T]` if given.
    """
    if normalize and table_first:
        weight = F.normalize(weight, dim=-1, eps=1e-6)
    candidates = F.embedding(torch.cat([positives[:, None], negatives], dim=1), weight)
    if normalize and not table_first:
        candidates = F.normalize(candidates, dim=-1, eps=1e-6)
    logits = (queries[:, None, :] @ candidates.mT).squeeze(1)
    logits = logits.to(torch.promote_types(logits.dtype, torch.float32)) / temperature
    collides = F.pad(negatives == positives[:, None], (1, 0))
    losses = -logits.masked_fill(collides, -torch.inf).log_softmax(dim=1)[:, 0]
    return losses.mean() if weights is None else (losses * weights).sum() / weights.sum()
