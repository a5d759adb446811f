"""A head's logits, which are computed only if something other than cross-entropy reads them."""

import torch
from torch import Tensor
from torch.nn import functional

from ..._core.dtypes import FLOATS, product_dtype
from ..._core.routing import PLAIN_TYPES, are_ordinary, is_captured
from ..._core.torch_private import any_requires_grad, transforms_active
from ..interception import is_own_function
from .tensor import LazyLogits, unevaluated

__all__ = ["LazyLogits", "fusing_pays", "lazy_linear", "suit_lazy_logits"]

# The copies of a weight with fewer elements than this cost little at any batch size.
_LARGE_WEIGHT = 2**22


def suit_lazy_logits(input: Tensor, weight: Tensor, bias: Tensor | None) -> bool:
    operands = [input, weight] if bias is None else [input, weight, bias]
    if not {*map(type, operands)} <= PLAIN_TYPES or not are_ordinary(input, weight, bias):
        return False
    if not (input.is_cpu or input.is_cuda) or input.dtype not in FLOATS:
        return False
    if weight.dim() != 2 or input.dim() < 2 or input.shape[-1] != weight.shape[1]:
        return False
    if bias is not None and bias.shape != weight.shape[:1]:
        return False
    if len({*map(product_dtype, operands)}) > 1 or not input.numel() or weight.shape[0] < 2:
        return False
    # Logits that were computed once would not follow a CUDA graph's replays.
    if transforms_active() or is_captured(input) or torch.is_inference_mode_enabled():
        return False
    # PyTorch would hand a subclass the replacement, which would then run twice.
    if not is_own_function(functional.cross_entropy, "cross_entropy"):
        return False
    is_training = torch.is_grad_enabled() and any_requires_grad(*operands)
    # With few rows, as in generation, the logits are smaller than a copy of the weight.
    return is_training or input.shape[:-1].numel() > input.shape[-1]


def fusing_pays(input: Tensor, weight: Tensor) -> bool:
    """With few rows, the weight's copy and its float32 gradient outweigh the logits' copies."""
    return weight.numel() < _LARGE_WEIGHT or 2 * input.shape[:-1].numel() >= input.shape[-1]


def lazy_linear(input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """`F.linear`, as `LazyLogits` wherever that is safe.

    They hold copies of the operands, since nothing tells of every change to the originals: a fused
    optimiser and a write through `.data` are not counted, and FSDP frees a weight's memory.
    """
    if not suit_lazy_logits(input, weight, bias):
        return functional.linear(input, weight, bias)
    dtype = product_dtype(input)

    def copied(tensor: Tensor) -> Tensor:
        return tensor.to(dtype, copy=True, memory_format=torch.contiguous_format)

    return unevaluated((copied(input), copied(weight), None if bias is None else copied(bias)))
