"""Modules over fusegrad's operators."""

from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch.compiler import is_compiling
from torch.nn import Module, functional

from ._interception import ROUTES, function_modes, is_watched
from ._ops.checks import HALVES, Check, shapes_differ
from ._ops.embedding import embedding
from ._ops.layer_norm import layer_norm, rms_norm
from ._ops.linear import linear
from ._ops.norm_multiply_dropout import norm_multiply_dropout
from ._scripting import scriptable_forward
from ._suitability import (
    as_rms_norm_saves,
    suit_layer_norm,
    suit_lookup,
    suit_product,
    suit_rms_norm,
)
from ._torch_private import any_autocast_enabled

# Saved models name these classes, so they must stay importable from here.
__all__ = ["Embedding", "LayerNorm", "Linear", "NormMultiplyDropout", "RMSNorm"]

_Layer = TypeVar("_Layer", bound=type[Module])
_SizeTest = Callable[[Any, Tensor], bool]

# The attribute with which `patch` marks a module. Saved models hold it.
PATCHED = "_fusegrad_patched"

# Below these many elements and multiplications, a kernel gains less than its call costs the host.
_SMALL_NORM, _SMALL_PRODUCT = 2**23, 2**35
# A product with fewer outputs than this waits for memory, and takes no less time.
_THIN = 512


def _is_small_norm(_: Module, input: Tensor) -> bool:
    return input.numel() < _SMALL_NORM


def _is_small_product(module: torch.nn.Linear, input: Tensor) -> bool:
    return input.numel() * max(module.out_features, _THIN) < _SMALL_PRODUCT


def _needs_widening(module: Module, input: object) -> bool:
    """Our operators take float32 parameters beside 16-bit input. Not all of PyTorch's do."""
    if not isinstance(input, Tensor) or input.dtype not in HALVES or any_autocast_enabled():
        return False
    dtypes = {parameter.dtype for parameter in module.parameters()}
    return dtypes == {torch.float32}


def _yields_to_pytorch(is_small: _SizeTest | None = None) -> Callable[[_Layer], _Layer]:
    """Makes a layer run its base's `forward` whenever other code intercepts that.

    The user of `patch` asked for speed, and not for these kernels. So with `is_small`, a patched
    layer also yields to a compiler, which can fuse the steps, and in a small call on a GPU.
    """

    def decorate(kind: _Layer) -> _Layer:
        base: Any = kind.__base__
        fused, replaced_step = kind.forward, ROUTES[base].replaced_step

        def run(module: Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
            forward, is_patched = base.forward, PATCHED in module.__dict__
            # Somebody may have put our `forward` on PyTorch's class.
            if forward is kind.forward:
                return fused(module, *args, **kwargs)
            input = args[0] if args else next(iter(kwargs.values()), None)
            if is_patched and is_small is not None and isinstance(input, Tensor):
                # A mode would see us measure the input.
                yields = is_compiling() or (function_modes() > 0 and is_watched(module))
                if yields or (input.is_cuda and is_small(module, input)):
                    return forward(module, *args, **kwargs)
            if not is_watched(module) and replaced_step() is None:
                return fused(module, *args, **kwargs)
            if not is_patched and args and _needs_widening(module, input):
                return forward(module, args[0].float(), *args[1:], **kwargs).to(args[0].dtype)
            return forward(module, *args, **kwargs)

        for name, member in scriptable_forward(base, run).items():
            setattr(kind, name, member)
        return kind

    return decorate


@_yields_to_pytorch()
class Embedding(torch.nn.Embedding):
    """`torch.nn.Embedding` on fusegrad's kernels."""

    def forward(self, input: Tensor) -> Tensor:
        weight = self.weight  # A parametrization makes a new tensor at every read.
        look_up = embedding if suit_lookup(input, weight, self.sparse) else functional.embedding
        options = self.max_norm, self.norm_type, self.scale_grad_by_freq, self.sparse
        return look_up(input, weight, self.padding_idx, *options)


@_yields_to_pytorch(_is_small_norm)
class LayerNorm(torch.nn.LayerNorm):
    """`torch.nn.LayerNorm` on fusegrad's kernels."""

    def forward(self, input: Tensor) -> Tensor:
        weight, bias = self.weight, self.bias
        if suit_layer_norm(input, weight, bias, self.eps, PATCHED in self.__dict__):
            return layer_norm(input, self.normalized_shape, weight, bias, self.eps)
        return functional.layer_norm(input, self.normalized_shape, weight, bias, self.eps)


@_yields_to_pytorch(_is_small_product)
class Linear(torch.nn.Linear):
    """`torch.nn.Linear` on fusegrad's kernels."""

    def forward(self, input: Tensor) -> Tensor:
        weight, bias = self.weight, self.bias
        if suit_product(input, weight, bias, PATCHED in self.__dict__):
            return linear(input, weight, bias)
        return functional.linear(input, weight, bias)


@_yields_to_pytorch(_is_small_norm)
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
        if shapes_differ(x.shape[-1:], [self.width]):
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
