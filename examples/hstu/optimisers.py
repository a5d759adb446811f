"""The choice of optimiser. All but Adam change only the rows of the items that a step uses."""

from collections.abc import Iterable

import torch
from torch import nn

from hstu.config import TrainConfig

DEFAULT_RATES = {
    "adam": TrainConfig.learning_rate,
    "lazy-adamw": TrainConfig.learning_rate,
    "rowwise-adagrad": 1e-2,
}
BETAS = (0.9, 0.98)


def new_optimiser(parameters: Iterable[nn.Parameter], config: TrainConfig) -> torch.optim.Optimizer:
    if not config.sparse:
        return torch.optim.Adam(parameters, config.learning_rate, BETAS, fused=True)
    from fusegrad import optim

    if config.optimiser == "lazy-adamw":
        return optim.LazyAdamW(parameters, config.learning_rate, BETAS)
    return optim.RowwiseAdagrad(parameters, config.learning_rate)
