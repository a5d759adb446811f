"""The dtypes and layouts in which the operators take and return tensors, autocast's included."""

import contextlib
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from .torch_private import any_autocast_enabled, base_of

HALVES = (torch.float16, torch.bfloat16)
AUTOCAST_DTYPES = (*HALVES, torch.float32)
FLOATS = (*AUTOCAST_DTYPES, torch.float64)
ID_DTYPES = (torch.int32, torch.int64)


def accumulation_dtype(dtype: torch.dtype) -> torch.dtype:
    return torch.float64 if dtype == torch.float64 else torch.float32


def widens_to(dtype: torch.dtype, wider: torch.dtype) -> bool:
    return dtype in HALVES and wider == torch.float32


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def widen(tensor: Tensor) -> Tensor:
    return tensor.to(accumulation_dtype(tensor.dtype))


def cast_beside(tensor: Tensor | None, dtype: torch.dtype) -> Any:
    """Autocast mixes dtypes freely. This is `tensor` in one that may go with input of `dtype`."""
    if tensor is None or tensor.dtype == dtype or not tensor.is_floating_point():
        return tensor
    return tensor.to(accumulation_dtype(dtype))


def autocasts(tensor: Tensor) -> bool:
    if not any_autocast_enabled() or tensor.dtype not in AUTOCAST_DTYPES or tensor.is_meta:
        return False
    return torch.is_autocast_enabled(tensor.device.type)


def product_dtype(tensor: Tensor) -> torch.dtype:
    """The dtype in which a matrix product reads it: autocast's if that applies, or else its own."""
    return torch.get_autocast_dtype(tensor.device.type) if autocasts(tensor) else tensor.dtype


def narrowed(tensor: Tensor) -> Tensor:
    """`tensor`, cast as autocast would cast it for a matrix product."""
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


def shaped_as(values: Tensor, shape: Sequence[int], dtype: torch.dtype) -> Tensor:
    """`values` in the form that a kernel returns: contiguous, in this shape and dtype."""
    return values.reshape(shape).to(dtype).contiguous()
