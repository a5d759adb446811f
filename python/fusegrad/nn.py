"""Modules over fusegrad's operators."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.compiler import is_compiling
from torch.nn import functional

from ._ops.checks import AUTOCAST_DTYPES, FLOATS, HALVES, Check
from ._ops.embedding import embedding
from ._ops.layer_norm import layer_norm, rms_norm
from ._ops.linear import linear
from ._ops.norm_multiply_dropout import norm_multiply_dropout
from ._routing import are_ordinary, is_dtensor
from ._torch_private import any_autocast_enabled

# Saved models name these classes, so they must stay importable from here.
__all__ = ["Embedding", "LayerNorm", "Linear", "NormMultiplyDropout", "RMSNorm"]

# PyTorch is retiring TorchScript. It skips a branch only if `_is_scripting` is the whole condition.
_is_scripting = getattr(torch.jit, "is_scripting", lambda: False)

# The attribute with which `patch` marks a module. Saved models hold it.
PATCHED = "_fusegrad_patched"

# Below these many elements and multiplications, a kernel gains less than its call costs the host.
_SMALL_NORM, _SMALL_PRODUCT = 2**23, 2**35
# A product with fewer outputs than this waits for memory, and takes no less time.
_THIN = 512


def _mixes(input: Tensor, parameter: Tensor | None, under_autocast: Sequence[torch.dtype]) -> bool:
    """Whether the operators take this pair of dtypes. PyTorch's take some more."""
    if parameter is None or parameter.dtype == input.dtype:
        return True
    if (
        any_autocast_enabled()
        and input.dtype in under_autocast
        and parameter.dtype in under_autocast
    ):
        return True
    return input.dtype in HALVES and parameter.dtype == torch.float32


def _suit_product(input: Tensor, weight: Tensor, bias: Tensor | None) -> bool:
    if not are_ordinary(input, weight, bias):
        return False
    return _mixes(input, weight, AUTOCAST_DTYPES) and _mixes(input, bias, AUTOCAST_DTYPES)


def _suit_norm(
    input: Tensor, weight: Tensor | None, bias: Tensor | None, eps: float | None
) -> bool:
    if not are_ordinary(input, weight, bias) or input.dtype not in FLOATS:
        return False
    return (
        (eps is None or eps >= 0) and _mixes(input, weight, FLOATS) and _mixes(input, bias, FLOATS)
    )


def _suit_lookup(module: torch.nn.Embedding, input: Tensor, weight: Tensor) -> bool:
    if not are_ordinary(input, weight) or weight.dtype not in FLOATS:
        return False
    return not (module.sparse and is_dtensor(weight))


def _pytorch_is_faster(module: torch.nn.Module, input: Tensor, outputs: int = 0) -> bool:
    """For a module that `patch` made, whose user asked for speed and not for these kernels.

    A compiler does better when it sees the steps, and on a GPU a small call waits for the host.
    `outputs` is the number of a linear layer's.
    """
    if PATCHED not in module.__dict__ or not isinstance(input, Tensor):
        return False
    if is_compiling():
        return True
    if not input.is_cuda:
        return False
    if outputs == 0:
        return input.numel() < _SMALL_NORM
    return input.numel() * max(outputs, _THIN) < _SMALL_PRODUCT


def _look_up(module: torch.nn.Embedding, input: Tensor, weight: Tensor) -> Tensor:
    if module.max_norm is not None:
        torch.embedding_renorm_(
            weight.detach(), input.contiguous(), module.max_norm, module.norm_type
        )
    return embedding(
        input,
        weight,
        module.padding_idx,
        scale_grad_by_freq=module.scale_grad_by_freq,
        sparse=module.sparse,
    )


class Embedding(torch.nn.Embedding):
    """`torch.nn.Embedding` on fusegrad's kernels."""

    def forward(self, input: Tensor) -> Tensor:
        weight = self.weight  # A parametrization makes a new tensor at every read.
        if not _is_scripting():  # noqa: SIM102
            if _suit_lookup(self, input, weight):
                return _look_up(self, input, weight)
        options = self.max_norm, self.norm_type, self.scale_grad_by_freq, self.sparse
        return functional.embedding(input, weight, self.padding_idx, *options)


class LayerNorm(torch.nn.LayerNorm):
    """`torch.nn.LayerNorm` on fusegrad's kernels."""

    def forward(self, input: Tensor) -> Tensor:
        weight, bias = self.weight, self.bias
        if not _is_scripting():  # noqa: SIM102
            if not _pytorch_is_faster(self, input) and _suit_norm(input, weight, bias, self.eps):
                return layer_norm(input, self.normalized_shape, weight, bias, self.eps)
        return functional.layer_norm(input, self.normalized_shape, weight, bias, self.eps)


class Linear(torch.nn.Linear):
    """`torch.nn.Linear` on fusegrad's kernels."""

    def forward(self, input: Tensor) -> Tensor:
        weight, bias = self.weight, self.bias
        if not _is_scripting():  # noqa: SIM102
            if not _pytorch_is_faster(self, input, self.out_features) and _suit_product(
                input, weight, bias
            ):
                return linear(input, weight, bias)
        return functional.linear(input, weight, bias)


class RMSNorm(torch.nn.RMSNorm):
    """`torch.nn.RMSNorm` on fusegrad's kernels."""

    def forward(self, x: Tensor) -> Tensor:
        weight = self.weight
        if not _is_scripting():  # noqa: SIM102
            if not _pytorch_is_faster(self, x) and _suit_norm(x, weight, None, self.eps):
                return rms_norm(x, self.normalized_shape, weight, self.eps)
        return functional.rms_norm(x, self.normalized_shape, weight, self.eps)


class NormMultiplyDropout(torch.nn.Module):
    """`fusegrad.norm_multiply_dropout` with the parameters and `state_dict` of a `LayerNorm`.

    With `affine_per_group`, `weight` and `bias` have a value per group instead of per column.
    """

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
        self.width = width
        self.eps = eps
        self.dropout_ratio = dropout_ratio
        self.u_activation = u_activation
        self.groups = groups
        self.concat_u = concat_u
        self.concat_u_activation = concat_u_activation
        self.concat_x = concat_x

        def parameter(present: bool) -> torch.nn.Parameter | None:
            values = torch.empty(groups if affine_per_group else width, device=device, dtype=dtype)
            return torch.nn.Parameter(values) if present else None

        self.weight: Tensor | None
        self.bias: Tensor | None
        self.register_parameter("weight", parameter(elementwise_affine))
        self.register_parameter("bias", parameter(elementwise_affine and bias))
        self.reset_parameters()

    def reset_parameters(self) -> None:
        if self.weight is not None:
            torch.nn.init.ones_(self.weight)
        if self.bias is not None:
            torch.nn.init.zeros_(self.bias)

    def forward(self, x: Tensor, u: Tensor, seed: Tensor | None = None) -> Tensor:
        if x.shape[-1:] != (self.width,):
            raise Check("NormMultiplyDropout").error(
                f"x must have {self.width} columns, but has shape {list(x.shape)}"
            )
        return norm_multiply_dropout(
            x,
            u,
            self.weight,
            self.bias,
            self.eps,
            self.dropout_ratio,
            training=self.training,
            seed=seed,
            u_activation=self.u_activation,
            groups=self.groups,
            concat_u=self.concat_u,
            concat_u_activation=self.concat_u_activation,
            concat_x=self.concat_x,
        )

    def extra_repr(self) -> str:
        options = ("u_activation", "concat_u", "concat_u_activation", "concat_x")
        chosen = [f"{name}={getattr(self, name)!r}" for name in options if getattr(self, name)]
        if self.groups != 1:
            chosen.append(f"groups={self.groups}")
        return ", ".join(
            [f"{self.width}, eps={self.eps}, dropout_ratio={self.dropout_ratio}", *chosen]
        )
