"""An HSTU recommender on padded sequences, in plain PyTorch: a model to patch and to compile."""

from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor, nn

PADDING = 0
TIME_BUCKETS = 129
TEMPERATURE = 0.05
NORM_EPS = 1e-5
INITIAL_STD = 0.02


@dataclass(frozen=True)
class ModelConfig:
    length: int = 50
    width: int = 64
    layers: int = 2
    heads: int = 2
    dropout: float = 0.2


def time_buckets(times: Tensor) -> Tensor:
    """`[batch, i, j]`: the seconds from item j to item i, in four buckets to a doubling."""
    gaps = (times[:, :, None] - times[:, None, :]).clamp(min=0)
    return (4 * torch.log2(1.0 + gaps)).long().clamp(max=TIME_BUCKETS - 1)


def sampled_softmax_loss(
    queries: Tensor,
    weight: Tensor,
    positives: Tensor,
    negatives: Tensor,
    weights: Tensor,
    table_first: bool,
) -> Tensor:
    """Cross-entropy of `positives [T]` against `negatives [T, N]`, both rows of `weight`.

    Rows are scaled to unit length: the table's with `table_first`, or else the gathered ones.
    """
    if table_first:
        weight = F.normalize(weight, dim=-1, eps=1e-6)
    candidates = F.embedding(torch.cat([positives[:, None], negatives], dim=1), weight)
    if not table_first:
        candidates = F.normalize(candidates, dim=-1, eps=1e-6)
    logits = (queries[:, None, :] @ candidates.mT).squeeze(1)
    logits = logits.to(torch.promote_types(logits.dtype, torch.float32)) / TEMPERATURE
    collides = F.pad(negatives == positives[:, None], (1, 0))
    losses = -logits.masked_fill(collides, -torch.inf).log_softmax(dim=1)[:, 0]
    return (losses * weights).sum() / weights.sum()


class Gate(nn.Module):
    """`dropout(layer_norm(x) * u)`."""

    def __init__(self, width: int, eps: float, dropout_ratio: float) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.ones(width))
        self.bias = nn.Parameter(torch.zeros(width))
        self.eps = eps
        self.dropout_ratio = dropout_ratio

    def forward(self, x: Tensor, u: Tensor) -> Tensor:
        normed = F.layer_norm(x, self.weight.shape, self.weight, self.bias, self.eps)
        return F.dropout(normed * u, self.dropout_ratio, self.training)


class Layer(nn.Module):
    """`x + output(gate(attention(q, k, v), u))`; takes and returns the two terms apart."""

    def __init__(self, config: ModelConfig) -> None:
        super().__init__()
        self.heads = config.heads
        self.length = config.length
        self.norm = nn.LayerNorm(config.width, NORM_EPS)
        self.projection = nn.Linear(config.width, 4 * config.width, bias=False)
        self.position_bias = nn.Embedding(config.length, 1)
        self.time_bias = nn.Embedding(TIME_BUCKETS, 1)
        self.gate = Gate(config.width, NORM_EPS, config.dropout)
        self.output = nn.Linear(config.width, config.width)
        for module in (self.projection, self.position_bias, self.time_bias):
            nn.init.normal_(module.weight, std=INITIAL_STD)

    def forward(
        self, x: Tensor, update: Tensor | None, distances: Tensor, buckets: Tensor
    ) -> tuple[Tensor, Tensor]:
        if update is None:
            normed = self.norm(x)
        else:
            x, norm = update + x, self.norm
            normed = F.layer_norm(x, norm.weight.shape, norm.weight, norm.bias, norm.eps)
        u, v, q, k = F.silu(self.projection(normed)).chunk(4, dim=-1)
        v, q, k = (part.unflatten(-1, (self.heads, -1)).transpose(1, 2) for part in (v, q, k))
        bias = (self.position_bias(distances) + self.time_bias(buckets)).squeeze(-1)
        scores = F.silu(q @ k.mT + bias[:, None].to(q.dtype)) / self.length
        attention = (scores.tril() @ v).transpose(1, 2).flatten(2)
        return x, self.output(self.gate(attention, u))


class Recommender(nn.Module):
    """Predicts each next item. Padding comes last, so causality keeps it from real items."""

    def __init__(self, item_count: int, config: ModelConfig, table_first: bool) -> None:
        super().__init__()
        self.config = config
        self.table_first = table_first
        self.embedding = nn.Embedding(item_count + 1, config.width)
        self.dropout = nn.Dropout(config.dropout)
        self.layers = nn.ModuleList(Layer(config) for _ in range(config.layers))
        nn.init.normal_(self.embedding.weight, std=INITIAL_STD)

    def encode(self, items: Tensor, times: Tensor) -> Tensor:
        """`[batch, length, width]`: a unit-length query for the item after each of `items`."""
        positions = torch.arange(items.shape[1], device=items.device)
        distances = (positions[:, None] - positions).clamp(min=0)
        buckets = time_buckets(times)
        x = self.dropout(self.embedding(items) * self.config.width**0.5)
        update = None
        for layer in self.layers:
            x, update = layer(x, update, distances, buckets)
        return F.normalize(x + update, dim=-1)

    def forward(self, items: Tensor, times: Tensor, positives: Tensor, negatives: Tensor) -> Tensor:
        """The training loss."""
        return sampled_softmax_loss(
            self.encode(items, times).flatten(0, 1),
            self.embedding.weight,
            positives.flatten(),
            negatives.flatten(0, 1),
            (positives != PADDING).flatten().float(),
            self.table_first,
        )
