"""What an optimiser's step is told: its rule, and each parameter with its gradient and state."""

from typing import NamedTuple

import torch
from torch import Tensor

from ..._core.checks import Check
from ..._core.torch_private import stored_indices, stored_values


class Rule(NamedTuple):
    """AdamW's has two `betas`, and row-wise Adagrad's has none."""

    lr: float | Tensor
    betas: tuple[float, ...]
    eps: float
    weight_decay: float
    seed: int

    @property
    def check(self) -> Check:
        return Check("LazyAdamW" if self.betas else "RowwiseAdagrad")

    def validate(self) -> None:
        """In the kernels' words. An `lr` on a device is not read, since that would wait."""
        check, lr = self.check, self.lr
        if isinstance(lr, Tensor) and lr.numel() != 1:
            raise check.error(f"lr must have one element, but has {lr.numel()}")
        for name, given in (("lr", lr), ("weight_decay", self.weight_decay)):
            if (not isinstance(given, Tensor) or given.is_cpu) and not given >= 0:
                raise check.error(f"{name} must not be negative or NaN, but is {float(given):g}")
        check.eps(self.eps)
        for beta in self.betas:
            if not 0 <= beta < 1:
                raise check.error(f"betas must be in [0, 1), but one is {beta:g}")
        if not -(2**63) <= self.seed < 2**63:
            raise check.error(f"seed must fit in int64, but is {self.seed}")


class Update(NamedTuple):
    """As `TrainedParameter` in optimizers.h. `grad` may be sparse."""

    weight: Tensor
    grad: Tensor
    step: Tensor
    squares: Tensor
    mean: Tensor | None
    number: int
    first_row: int = 0


class Rows(NamedTuple):
    """A gradient as rows. `ids` is None for a dense one."""

    values: Tensor
    ids: Tensor | None = None
    are_distinct: bool = True


def rows_of(grad: Tensor) -> Rows:
    if not grad.is_sparse:
        return Rows(grad)
    if grad.sparse_dim() == 1:
        return Rows(stored_values(grad), stored_indices(grad)[0], grad.is_coalesced())
    if grad.sparse_dim() == 0:
        return Rows(grad.to_dense())
    # It names elements, as that of `gather` does. The rest of their rows is zero.
    grad = grad.coalesce()
    ids, ranks = grad.indices()[0].unique(return_inverse=True)
    values = torch.zeros(len(ids), *grad.shape[1:], dtype=grad.dtype, device=grad.device)
    return Rows(values.index_put_((ranks, *grad.indices()[1:]), grad.values()), ids)
