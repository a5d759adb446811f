"""The choice between plain PyTorch and fusegrad. No other file tells them apart."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from hstu.errors import InputError
from hstu.loss import sampled_softmax_loss

OPERATOR_NAMES = ("torch", "fusegrad")


class Gate(nn.Module):
    """`dropout(layer_norm(x) * u)` in plain PyTorch."""

    def __init__(self, width: int, eps: float, dropout_ratio: float) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.ones(width))
        self.bias = nn.Parameter(torch.zeros(width))
        self.eps = eps
        self.dropout_ratio = dropout_ratio

    def forward(self, x: Tensor, u: Tensor) -> Tensor:
        normed = F.layer_norm(x, self.weight.shape, self.weight, self.bias, self.eps)
        return F.dropout(normed * u, self.dropout_ratio, self.training)


def add_norm(
    x: Tensor, residual: Tensor, weight: Tensor, bias: Tensor, eps: float
) -> tuple[Tensor, Tensor]:
    """`(layer_norm(x + residual), x + residual)` in plain PyTorch."""
    total = x + residual
    return F.layer_norm(total, weight.shape, weight, bias, eps), total


def quarters(x: Tensor) -> Sequence[Tensor]:
    """Four views of equal width, in plain PyTorch."""
    return x.chunk(4, dim=-1)


@dataclass(frozen=True)
class Operators:
    """What the model is built from. The defaults are plain PyTorch."""

    gate: Callable[[int, float, float], nn.Module] = Gate
    layer_norm: type[nn.LayerNorm] = nn.LayerNorm
    add_norm: Callable[..., tuple[Tensor, Tensor]] = add_norm
    quarters: Callable[[Tensor], Sequence[Tensor]] = quarters
    embedding: type[nn.Embedding] = nn.Embedding
    loss: Callable[..., Tensor] = sampled_softmax_loss


def load_operators(name: str) -> Operators:
    """The operators for one of `OPERATOR_NAMES`."""
    if name == "torch":
        return Operators()
    try:
        # Imported here so that the plain model runs where fusegrad is not installed.
        import fusegrad.nn
    except ImportError as error:
        raise InputError(
            f"cannot import fusegrad ({error}); run `pip install .`, or pass --ops torch"
        ) from None
    return Operators(
        gate=fusegrad.nn.NormMultiplyDropout,
        layer_norm=fusegrad.nn.LayerNorm,
        add_norm=fusegrad.add_norm,
        quarters=_sliced_quarters,
        embedding=fusegrad.nn.Embedding,
        loss=fusegrad.sampled_softmax_loss,
    )


def _sliced_quarters(x: Tensor) -> Sequence[Tensor]:
    import fusegrad

    width = x.shape[-1] // 4
    return fusegrad.slices(x, -1, [slice(part * width, (part + 1) * width) for part in range(4)])
