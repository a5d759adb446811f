"""Modules over fusegrad's operators."""

import torch
from torch import Tensor
from torch.nn import functional

from ._core.checks import Check
from ._core.symbolic import shapes_differ
from ._layers.hstu import HSTULayer
from ._layers.logits import fusing_pays, lazy_linear, suit_lazy_logits
from ._layers.suitability import (
    as_bags_are_saved,
    as_rms_norm_saves,
    suit_bags,
    suit_layer_norm,
    suit_lookup,
    suit_product,
    suit_rms_norm,
)
from ._layers.yielding import (
    HEAD,
    PATCHED,
    is_small_norm,
    is_small_product,
    is_small_unless_head,
    yields_to_pytorch,
)
from ._ops.embedding import embedding
from ._ops.embedding_bag import embedding_bag
from ._ops.layer_norm import layer_norm, rms_norm
from ._ops.matmul.linear import linear
from ._ops.norm_multiply_dropout import norm_multiply_dropout

# Saved models name these classes, so they must stay importable from here.
__all__ = [
    "Embedding",
    "EmbeddingBag",
    "HSTULayer",
    "LayerNorm",
    "Linear",
    "NormMultiplyDropout",
    "RMSNorm",
]

_GATE_OPTIONS = ("u_activation", "concat_u", "concat_u_activation", "concat_x")


@yields_to_pytorch()
class Embedding(torch.nn.Embedding):
    """`torch.nn.Embedding` on fusegrad's kernels."""

    def forward(self, input: Tensor) -> Tensor:
        weight = self.weight  # A parametrization makes a new tensor at every read.
        look_up = embedding if suit_lookup(input, weight) else functional.embedding
        options = self.max_norm, self.norm_type, self.scale_grad_by_freq, self.sparse
        return look_up(input, weight, self.padding_idx, *options)


@yields_to_pytorch()
class EmbeddingBag(torch.nn.EmbeddingBag):
    """`torch.nn.EmbeddingBag` on fusegrad's kernels."""

    def forward(
        self, input: Tensor, offsets: Tensor | None = None, per_sample_weights: Tensor | None = None
    ) -> Tensor:
        weight, factors, is_patched = self.weight, per_sample_weights, PATCHED in self.__dict__
        suits = suit_bags(self, input, weight, offsets, factors, is_patched)
        if suits and is_patched:
            input, offsets, factors = as_bags_are_saved(input, offsets, factors)
        pool = embedding_bag if suits else functional.embedding_bag
        options = self.max_norm, self.norm_type, self.scale_grad_by_freq, self.mode, self.sparse
        return pool(
            input, weight, offsets, *options, factors, self.include_last_offset, self.padding_idx
        )


@yields_to_pytorch(is_small_norm)
class LayerNorm(torch.nn.LayerNorm):
    """`torch.nn.LayerNorm` on fusegrad's kernels."""

    def forward(self, input: Tensor) -> Tensor:
        weight, bias = self.weight, self.bias
        if suit_layer_norm(input, weight, bias, self.eps, PATCHED in self.__dict__):
            return layer_norm(input, self.normalized_shape, weight, bias, self.eps)
        return functional.layer_norm(input, self.normalized_shape, weight, bias, self.eps)


@yields_to_pytorch(is_small_unless_head)
class Linear(torch.nn.Linear):
    """`torch.nn.Linear` on fusegrad's kernels."""

    def forward(self, input: Tensor) -> Tensor:
        weight, bias = self.weight, self.bias
        if HEAD in self.__dict__:
            if suit_lazy_logits(input, weight, bias) and fusing_pays(input, weight):
                return lazy_linear(input, weight, bias)
            if input.is_cuda and is_small_product(self, input):
                return functional.linear(input, weight, bias)
        if suit_product(input, weight, bias, PATCHED in self.__dict__):
            return linear(input, weight, bias)
        return functional.linear(input, weight, bias)


@yields_to_pytorch(is_small_norm)
class RMSNorm(torch.nn.RMSNorm):
    """`torch.nn.RMSNorm` on fusegrad's kernels."""

    def forward(self, x: Tensor) -> Tensor:
        weight: Tensor | None = self.weight
        is_patched = PATCHED in self.__dict__
        if not suit_rms_norm(x, weight, self.eps, is_patched):
            return functional.rms_norm(x, self.normalized_shape, weight, self.eps)
        if is_patched:
            x, weight = as_rms_norm_saves(x, weight)
        return rms_norm(x, self.normalized_shape, weight, self.eps)


class NormMultiplyDropout(torch.nn.Module):
    """`fusegrad.norm_multiply_dropout` with the parameters and `state_dict` of a `LayerNorm`.

    Call it as `module(x, u, seed=None)`. It drops out in training mode only. With
    `affine_per_group`, `weight` and `bias` have a value per group instead of per column.
    """

    weight: Tensor | None
    bias: Tensor | None

    def __init__(
        self,
        width: int,
        eps: float = 1e-5,
        dropout_ratio: float = 0.0,
        *,
        elementwise_affine: bool = True,
        bias: bool = True,
        u_activation: str | None = None,
        groups: int = 1,
        affine_per_group: bool = False,
        concat_u: bool = False,
        concat_u_activation: str | None = None,
        concat_x: bool = False,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        check = Check("NormMultiplyDropout")
        check.eps(eps)
        check.dropout_ratio(dropout_ratio)
        self.width, self.eps, self.dropout_ratio = width, eps, dropout_ratio
        self.u_activation, self.groups, self.concat_x = u_activation, groups, concat_x
        self.concat_u, self.concat_u_activation = concat_u, concat_u_activation

        def parameter(present: bool) -> torch.nn.Parameter | None:
            values = torch.empty(groups if affine_per_group else width, device=device, dtype=dtype)
            return torch.nn.Parameter(values) if present else None

        self.register_parameter("weight", parameter(elementwise_affine))
        self.register_parameter("bias", parameter(elementwise_affine and bias))
        self.reset_parameters()

    def reset_parameters(self) -> None:
        if self.weight is not None:
            torch.nn.init.ones_(self.weight)
        if self.bias is not None:
            torch.nn.init.zeros_(self.bias)

    def forward(self, x: Tensor, u: Tensor, seed: Tensor | None = None) -> Tensor:
        if shapes_differ(x.shape[-1:], [self.width]):
            raise Check("NormMultiplyDropout").error(
                f"x must have {self.width} columns, but has shape {list(x.shape)}"
            )
        arguments = x, u, self.weight, self.bias, self.eps, self.dropout_ratio
        options = {name: getattr(self, name) for name in (*_GATE_OPTIONS, "groups")}
        return norm_multiply_dropout(*arguments, training=self.training, seed=seed, **options)

    def extra_repr(self) -> str:
        chosen = [name for name in _GATE_OPTIONS if getattr(self, name)]
        chosen += ["groups"] if self.groups != 1 else []
        shown = [f"{name}={getattr(self, name)!r}" for name in ("eps", "dropout_ratio", *chosen)]
        return ", ".join([str(self.width), *shown])
