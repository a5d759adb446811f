"""Optimisers whose step, given a sparse gradient, touches only the rows that it names."""

import torch
from torch import Tensor
from torch.optim.optimizer import ParamsT

from ._core.checks import Check
from ._ops.optimizers.averaging import sparse_allreduce_hook
from ._ops.optimizers.base import RowOptimizer, State, state_dtype, zeros_for_rows
from ._ops.optimizers.clipping import clip_grad_norm_

__all__ = ["LazyAdamW", "RowwiseAdagrad", "clip_grad_norm_", "sparse_allreduce_hook"]


class LazyAdamW(RowOptimizer):
    """`torch.optim.AdamW`, except that a sparse gradient changes only the rows that it names.

        m = beta1 * m + (1 - beta1) * g
        v = beta2 * v + (1 - beta2) * g**2
        w = (1 - lr * weight_decay) * w - lr * m / (1 - beta1**t) / (sqrt(v / (1 - beta2**t)) + eps)

    `t` counts the parameter's steps, not the row's. Any other row keeps its `w`, `m` and `v`.
    Unlike AdamW's, `weight_decay` defaults to 0. `lr` may be a tensor.

    It takes a whole model, with dense and sparse gradients mixed. A row that a gradient names
    several times gets one update, from the sum. `step()` never waits for the GPU, so a CUDA graph
    can capture it once the state exists. Under `torch.compile` it runs outside the graph.

    The state is float32, or float64 for float64. AdamW's `state_dict` loads too, unless it has
    `amsgrad` or `maximize`. A 16-bit parameter is rounded stochastically, by bits that follow from
    `seed`, the parameter's place among the optimiser's, `t` and the element's place.

    >>> table = fusegrad.nn.Embedding.from_pretrained(torch.ones(2, 1), freeze=False, sparse=True)
    >>> table(torch.tensor([1])).sum().backward()
    >>> fusegrad.optim.LazyAdamW(table.parameters(), lr=0.25, weight_decay=1.0).step()
    >>> table.weight.data
    tensor([[1.0000],
            [0.5000]])
    """

    _check, _squares, _mean = Check("LazyAdamW"), "exp_avg_sq", "exp_avg"

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0.0,
        *,
        seed: int = 0,
    ) -> None:
        options = {"lr": lr, "betas": betas, "eps": eps, "weight_decay": weight_decay}
        super().__init__(params, options | {"seed": seed})

    def _new_state(self, parameter: Tensor) -> State:
        dtype, layout = self._state_dtype(parameter), torch.contiguous_format
        names = "exp_avg", "exp_avg_sq"
        return {
            name: torch.zeros_like(parameter, dtype=dtype, memory_format=layout) for name in names
        }


class RowwiseAdagrad(RowOptimizer):
    """Adagrad with one number of state for each row, that is, each index of the first dimension.

        s = s + mean(g**2)
        w = (1 - lr * weight_decay) * w - lr * g / (sqrt(s) + eps)

    A sparse gradient changes only the rows that it names. Without weight decay, sparse and dense
    gradients therefore give the same steps. A vector's rows are its elements. The state's dtype,
    `seed` and the use with graphs are as in `LazyAdamW`.

    >>> table = fusegrad.nn.Embedding.from_pretrained(torch.ones(2, 1), freeze=False, sparse=True)
    >>> table(torch.tensor([1])).sum().backward()
    >>> fusegrad.optim.RowwiseAdagrad(table.parameters(), lr=0.25).step()
    >>> table.weight.data
    tensor([[1.0000],
            [0.7500]])
    """

    _check, _squares = Check("RowwiseAdagrad"), "sum"

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1e-2,
        eps: float = 1e-10,
        weight_decay: float = 0.0,
        *,
        seed: int = 0,
    ) -> None:
        super().__init__(params, {"lr": lr, "eps": eps, "weight_decay": weight_decay, "seed": seed})

    def _state_dtype(self, parameter: Tensor) -> torch.dtype:
        return state_dtype(parameter).to_real()

    def _new_state(self, parameter: Tensor) -> State:
        return {"sum": zeros_for_rows(parameter, self._state_dtype(parameter))}
