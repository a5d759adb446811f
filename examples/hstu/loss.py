"""`fusegrad.sampled_softmax_loss` in plain PyTorch."""

import torch
import torch.nn.functional as F
from torch import Tensor


def sampled_softmax_loss(
    queries: Tensor,
    weight: Tensor,
    positives: Tensor,
    negatives: Tensor,
    *,
    temperature: float,
    normalize: bool,
    sparse: bool = False,
) -> Tensor:
    """Mean cross-entropy of `positives [T]` against `negatives [T, N]`, both rows of `weight`.

    A row's logit is its dot product with the query in `queries [T, D]`, over `temperature`.
    `normalize` scales the rows to unit length. A negative equal to its positive is left out.
    """
    ids = torch.cat([positives[:, None], negatives], dim=1)
    if sparse:
        used, ids = ids.unique(return_inverse=True)
        weight = F.embedding(used, weight, sparse=True)
    if normalize:
        weight = F.normalize(weight, dim=-1, eps=1e-6)  # less work than the gathered rows
    logits = (F.embedding(ids, weight) @ queries[:, :, None]).squeeze(2)
    logits = logits.to(torch.promote_types(logits.dtype, torch.float32)) / temperature
    collides = F.pad(negatives == positives[:, None], (1, 0))
    return -logits.masked_fill(collides, -torch.inf).log_softmax(dim=1)[:, 0].mean()
