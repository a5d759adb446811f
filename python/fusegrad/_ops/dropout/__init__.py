"""What the operators with dropout share."""

import math
from typing import Any

import torch
from torch import Tensor

from ..._core.checks import Check
from ..._core.declaration import Labels
from ..._core.gradients import Gradients
from ..._core.operator import Operator, Shards
from ..._core.routing import is_dtensor
from .mask import apply_mask, bytes_of_row, check_seed, draw_mask, mask_size, seed_or_draw

# 2^64 over the golden ratio. Its multiples keep the shards of consecutive seeds apart.
_SHARD_STRIDE = 0x9E3779B97F4A7C15


class Dropping(Operator):
    """An operator whose last result is a `mask`, with a bit for each element of its first."""

    dropout_ratio: float
    seed: Tensor | None
    mask: Tensor

    def check_options(self) -> None:
        self.check.dropout_ratio(self.dropout_ratio)
        if self.seed is not None:
            check_seed(self.check, self.seed, self.first_tensor())

    def mask_size(self, columns: int) -> int:
        return mask_size(math.prod(self.first_tensor().shape[:-1]), columns, self.dropout_ratio)

    def drop(self, values: Tensor) -> tuple[Tensor, Tensor]:
        """For the formula: what is left, and the mask. The backward pass has that already."""
        mask = draw_mask(values, self.dropout_ratio, self.seed) if self.mask is None else self.mask
        return apply_mask(values, mask, self.dropout_ratio), mask

    def prepare_for_tracing(self) -> None:
        self.seed = seed_or_draw(self.seed, self.dropout_ratio, self.first_tensor())

    def labels(self) -> dict[str, Labels]:
        labels = super().labels()
        return labels | {"mask": labels[self.names[0]] if self.dropout_ratio > 0 else ()}

    def on_shards(self, shards: Shards) -> Any:
        """A DTensor mask keeps the rows' dimensions, so that it can be split with them."""
        outline, seed = shards.outline(self), self.seed
        self.seed = None
        local = shards.split(self, outline)
        if not self.dropout_ratio > 0:
            *outputs, mask = local.run()
            return *shards.join([*outputs, mask])[:-1], shards.replicated(mask)
        local.seed = seed_of_shard(shards, seed, self.dropout_ratio, local.first_tensor())
        *outputs, mask = local.run()
        shards.shapes["mask"] = _mask_shape(next(iter(shards.shapes.values())))
        return shards.join([*outputs, mask.view(_mask_shape(outputs[0].shape))])


class DroppingGradients(Gradients):
    widens = ("weight", "bias")
    mask: Tensor

    def on_shards(self, shards: Shards) -> Any:
        outline = shards.outline(self)
        outline.mask = outline.mask.flatten()
        local = shards.split(self, outline)
        local.mask = local.mask.flatten()
        return shards.join(local.run())


def seed_of_shard(shards: Shards, given: Tensor | None, ratio: float, local: Tensor) -> Tensor:
    """The same on the ranks that hold the same rows, and different on the others."""
    # Only a DTensor is known to be the same on every rank.
    if given is not None and is_dtensor(given):
        seed = shards.local("seed", given)
    else:
        drawn: Any = seed_or_draw(given, ratio, local)
        seed = shards.of_first_replica(drawn)
    shard = 0
    for axis, label in enumerate(shards.splits):
        if label is not None:
            shard = shard * shards.mesh.size(axis) + shards.coordinate[axis]
    return seed ^ (shard * _SHARD_STRIDE % 2**63)


def _mask_shape(shape: torch.Size) -> torch.Size:
    return torch.Size([*shape[:-1], bytes_of_row(shape[-1])])


def ratio_in_effect(check: Check, dropout_ratio: float, training: bool) -> float:
    if training:
        return dropout_ratio
    check.dropout_ratio(dropout_ratio)
    return 0.0
