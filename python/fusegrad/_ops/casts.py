"""The dtypes and layouts in which the operators take and return tensors, autocast's included."""

import contextlib
from typing import Any

import torch
from torch import Tensor

from .._torch_private import any_autocast_enabled, base_of
from .checks import AUTOCAST_DTYPES, accumulation_dtype


def widen(tensor: Tensor) -> Tensor:
    return tensor.to(accumulation_dtype(tensor.dtype))


def beside(tensor: Tensor | None, dtype: torch.dtype) -> Any:
    """Autocast mixes dtypes freely. This is `tensor` in one that may go with input of `dtype`."""
    if tensor is None or tensor.dtype == dtype or not tensor.is_floating_point():
        return tensor
    return tensor.to(accumulation_dtype(dtype))


def autocasts(tensor: Tensor) -> bool:
    if not any_autocast_enabled() or tensor.dtype not in AUTOCAST_DTYPES or tensor.is_meta:
        return False
    return torch.is_autocast_enabled(tensor.device.type)


def narrowed(tensor: Tensor) -> Tensor:
    """As autocast hands it to a matrix product."""
    return tensor.to(torch.get_autocast_dtype(tensor.device.type)) if autocasts(tensor) else tensor


def narrowed_unless_parameter(tensor: Tensor) -> Tensor:
    """A float32 parameter, or a view of one, stays as it is. To keep an activation costs memory."""
    if tensor.dtype == torch.float32 and (torch.compiler.is_compiling() or base_of(tensor).is_leaf):
        return tensor
    return narrowed(tensor)


def in_own_dtype(tensor: Tensor) -> contextlib.AbstractContextManager[Any]:
    """Keeps autocast from a formula's products, as it is kept from the kernels."""
    if autocasts(tensor):
        return torch.autocast(tensor.device.type, enabled=False)
    return contextlib.nullcontext()


def empty_gradient(like: Tensor, wanted: int) -> Tensor:
    return like.new_empty(like.shape if wanted else 0)


def shaped_as(values: Tensor, like: Tensor) -> Tensor:
    """`values` as the kernel would return them: contiguous, in the shape and dtype of `like`."""
    return values.reshape(like.shape).to(like.dtype).contiguous()
