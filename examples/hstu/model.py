"""The HSTU recommender of Zhai et al., "Actions Speak Louder than Words", ICML 2024."""

import torch.nn.functional as F
from torch import Tensor, nn

from hstu.config import ModelConfig
from hstu.operators import Operators
from hstu.sequences import Sequences

TEMPERATURE = 0.05
EPS = 1e-6
ITEM_STD = 0.02


class Recommender(nn.Module):
    """Predicts the item that follows each item of a jagged batch."""

    def __init__(
        self, item_count: int, config: ModelConfig, operators: Operators, sparse: bool = False
    ) -> None:
        super().__init__()
        self.config = config
        self.loss = operators.loss
        self.items = operators.embedding(item_count, config.width, sparse=sparse)
        self.positions = operators.embedding(config.positions, config.width)
        self.dropout = nn.Dropout(config.dropout)
        self.layers = nn.ModuleList(operators.layer(config) for _ in range(config.layers))
        nn.init.trunc_normal_(self.items.weight, std=ITEM_STD, a=-2 * ITEM_STD, b=2 * ITEM_STD)
        nn.init.xavier_normal_(self.positions.weight)

    def encode(self, batch: Sequences) -> Tensor:
        """`[T, width]`: a unit query for each of `batch.next_items`, which it never reads."""
        x = self.items(batch.items) * self.config.width**0.5 + self.positions(batch.positions)
        x = self.dropout(x)
        for layer in self.layers:
            x = layer(x, batch.offsets, times=batch.times, query_times=batch.next_times)
        return F.normalize(x, dim=-1, eps=EPS)

    def forward(self, batch: Sequences, negatives: Tensor) -> Tensor:
        """The training loss, against the items `negatives [T, N]`."""
        return self.loss(
            self.encode(batch),
            self.items.weight,
            batch.next_items,
            negatives,
            temperature=TEMPERATURE,
            normalize=True,
            sparse=self.items.sparse,
        )

    def unit_items(self) -> Tensor:
        """`[item_count, width]`. An item's score is the product of its row with a query."""
        return F.normalize(self.items.weight, dim=-1, eps=EPS)
