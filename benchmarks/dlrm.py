"""A small DLRM in plain PyTorch: bags of ids and dense features, and their pairwise products."""

import itertools

import torch
from torch import Tensor, nn
from torch.nn import functional

TABLES, WIDTH, DENSE_FEATURES = 10, 64, 13


def _perceptron(*widths: int) -> nn.Sequential:
    layers = [(nn.Linear(a, b), nn.ReLU()) for a, b in itertools.pairwise(widths)]
    return nn.Sequential(*itertools.chain(*layers))[:-1]


class DLRM(nn.Module):
    pairs: Tensor

    def __init__(self, rows: int) -> None:
        super().__init__()
        self.tables = nn.ModuleList(nn.EmbeddingBag(rows, WIDTH, mode="sum") for _ in range(TABLES))
        for table in self.tables.parameters():
            nn.init.uniform_(table, -(rows**-0.5), rows**-0.5)
        self.register_buffer("pairs", torch.triu_indices(TABLES + 1, TABLES + 1, offset=1))
        self.bottom = _perceptron(DENSE_FEATURES, 256, WIDTH)
        self.top = _perceptron(WIDTH + self.pairs.shape[1], 512, 256, 1)

    def forward(self, dense: Tensor, bags: list[tuple[Tensor, Tensor]], clicks: Tensor) -> Tensor:
        """The loss. `bags` has the ids and the offsets for each table."""
        own = self.bottom(dense).relu()
        pooled = [table(*each) for table, each in zip(self.tables, bags, strict=True)]
        features = torch.stack([own, *pooled], 1)
        products = (features @ features.mT)[:, self.pairs[0], self.pairs[1]]
        logits = self.top(torch.cat([own, products], 1)).squeeze(1)
        return functional.binary_cross_entropy_with_logits(logits, clicks)
