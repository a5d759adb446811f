"""HSTU: a stack of gated attention layers over a user's items."""

from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from hstu.operators import Operators
from hstu.sequences import PADDING

TIME_BUCKETS = 129
TEMPERATURE = 0.05
NORM_EPS = 1e-5
INITIAL_STD = 0.02


@dataclass(frozen=True)
class ModelConfig:
    """The defaults suit a minute on a small CPU."""

    length: int = 50
    width: int = 64
    layers: int = 2
    heads: int = 2
    dropout: float = 0.2


def time_buckets(times: Tensor) -> Tensor:
    """`[batch, i, j]`: the seconds from item j to item i, in four buckets to a doubling."""
    gaps = (times[:, :, None] - times[:, None, :]).clamp(min=0)
    return (4 * torch.log2(1.0 + gaps)).long().clamp(max=TIME_BUCKETS - 1)


class Layer(nn.Module):
    """`x + output(gate(attention(q, k, v), u))`, with u, v, q and k from one projection.

    A layer takes and returns the two terms of that sum apart, so that the addition can share
    a pass with the next layer's norm.
    """

    def __init__(self, config: ModelConfig, operators: Operators) -> None:
        super().__init__()
        self.heads = config.heads
        # Not the input's length: an item's output must not depend on how many follow it.
        self.length = config.length
        self.norm = operators.layer_norm(config.width, NORM_EPS)
        self.add_norm = operators.add_norm
        self.quarters = operators.quarters
        self.projection = nn.Linear(config.width, 4 * config.width, bias=False)
        self.position_bias = operators.embedding(config.length, 1)
        self.time_bias = operators.embedding(TIME_BUCKETS, 1)
        self.gate = operators.gate(config.width, NORM_EPS, config.dropout)
        self.output = nn.Linear(config.width, config.width)
        for module in (self.projection, self.position_bias, self.time_bias):
            nn.init.normal_(module.weight, std=INITIAL_STD)

    def forward(
        self, x: Tensor, update: Tensor | None, distances: Tensor, buckets: Tensor
    ) -> tuple[Tensor, Tensor]:
        if update is None:
            normed = self.norm(x)
        else:
            normed, x = self.add_norm(update, x, self.norm.weight, self.norm.bias, self.norm.eps)
        # Four column slices of one tensor: the gate reads u where it lies.
        u, v, q, k = self.quarters(F.silu(self.projection(normed)))
        v, q, k = (part.unflatten(-1, (self.heads, -1)).transpose(1, 2) for part in (v, q, k))
        bias = (self.position_bias(distances) + self.time_bias(buckets)).squeeze(-1)
        scores = F.silu(q @ k.mT + bias[:, None].to(q.dtype)) / self.length
        attention = (scores.tril() @ v).transpose(1, 2).flatten(2)
        return x, self.output(self.gate(attention, u))


class Recommender(nn.Module):
    """Predicts each next item. Padding comes last, so causality keeps it from real items."""

    def __init__(self, item_count: int, config: ModelConfig, operators: Operators) -> None:
        super().__init__()
        self.config = config
        self.loss = operators.loss
        self.embedding = operators.embedding(item_count + 1, config.width)
        self.dropout = nn.Dropout(config.dropout)
        self.layers = nn.ModuleList(Layer(config, operators) for _ in range(config.layers))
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
        return self.loss(
            self.encode(items, times).flatten(0, 1),
            self.embedding.weight,
            positives.flatten(),
            negatives.flatten(0, 1),
            temperature=TEMPERATURE,
            normalize=True,
            weights=(positives != PADDING).flatten().float(),
        )

    def score_next(self, items: Tensor, times: Tensor) -> Tensor:
        """`[batch, item_count + 1]`: how well each item would follow each row of `items`."""
        last = (items != PADDING).sum(dim=1) - 1
        queries = self.encode(items, times)[torch.arange(len(items), device=items.device), last]
        return queries @ F.normalize(self.embedding.weight, dim=-1).T
