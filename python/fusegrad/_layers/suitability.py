"""Which calls of a layer are for the kernels.

A patched layer is held to more: it takes only the dtypes that PyTorch's takes, and saves for
backward no tensor of the caller's that PyTorch's does not, since the caller may overwrite that.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from .._core.dtypes import AUTOCAST_DTYPES, FLOATS, HALVES, ID_DTYPES, widens_to
from .._core.routing import are_ordinary, is_captured
from .._core.torch_private import any_autocast_enabled
from .._ops.layer_norm import LAYER_NORM_AUTOCASTS


def _mixes(input: Tensor, parameter: Tensor | None, under_autocast: Sequence[torch.dtype]) -> bool:
    """Whether the operators take this pair of dtypes. PyTorch's take some more."""
    if parameter is None or parameter.dtype == input.dtype:
        return True
    is_cast = input.dtype in under_autocast and parameter.dtype in under_autocast
    is_wider = widens_to(input.dtype, parameter.dtype)
    return is_wider or (is_cast and any_autocast_enabled())


def _both_are(dtype: torch.dtype, weight: Tensor | None, bias: Tensor | None) -> bool:
    return (weight is None or weight.dtype == dtype) and (bias is None or bias.dtype == dtype)


def _autocast_unites(*tensors: Tensor | None) -> bool:
    """Whether autocast gives them one dtype, in an operator that it has a rule for."""
    present = [each for each in tensors if each is not None]
    kind = present[0].device.type
    is_on = torch.amp.is_autocast_available(kind) and torch.is_autocast_enabled(kind)
    return is_on and all(each.dtype in AUTOCAST_DTYPES for each in present)


def suit_lookup(input: Tensor, weight: Tensor) -> bool:
    return are_ordinary(input, weight) and weight.dtype in FLOATS


def suit_product(input: Tensor, weight: Tensor, bias: Tensor | None, is_patched: bool) -> bool:
    if not are_ordinary(input, weight, bias):
        return False
    if not is_patched:
        return _mixes(input, weight, AUTOCAST_DTYPES) and _mixes(input, bias, AUTOCAST_DTYPES)
    # PyTorch may copy such a batch to make it a matrix, and then saves the copy.
    if not input.is_contiguous() and input.dim() > 2 and torch.is_grad_enabled():
        return False
    return _both_are(input.dtype, weight, bias) or _autocast_unites(input, weight, bias)


def _suit_norm(
    input: Tensor, weight: Tensor | None, bias: Tensor | None, eps: float | None
) -> bool:
    if not are_ordinary(input, weight, bias) or input.dtype not in FLOATS:
        return False
    are_mixable = _mixes(input, weight, FLOATS) and _mixes(input, bias, FLOATS)
    return are_mixable and (eps is None or eps >= 0)


def suit_layer_norm(
    input: Tensor, weight: Tensor | None, bias: Tensor | None, eps: float, is_patched: bool
) -> bool:
    if not _suit_norm(input, weight, bias, eps):
        return False
    if not is_patched or _both_are(input.dtype, weight, bias):
        return True
    if input.device.type in LAYER_NORM_AUTOCASTS and _autocast_unites(input, weight, bias):
        return True
    return input.is_cpu and input.dtype in HALVES and _both_are(torch.float32, weight, bias)


def suit_rms_norm(x: Tensor, weight: Tensor | None, eps: float | None, is_patched: bool) -> bool:
    # PyTorch's result may keep the order of the strides, on which a later `view` can rely.
    return _suit_norm(x, weight, None, eps) and (not is_patched or is_in_order(x))


def is_in_order(x: Tensor) -> bool:
    return x.is_contiguous() or list(x.stride()) == sorted(x.stride(), reverse=True)


def suit_bags(
    layer: torch.nn.EmbeddingBag,
    input: Tensor,
    weight: Tensor,
    offsets: Tensor | None,
    factors: Tensor | None,
    is_patched: bool,
) -> bool:
    if not are_ordinary(input, weight, offsets, factors) or weight.dtype not in FLOATS:
        return False
    # PyTorch promotes narrower integers.
    if input.dtype not in ID_DTYPES or (offsets is not None and offsets.dtype not in ID_DTYPES):
        return False
    if not is_patched:
        return True
    # PyTorch refuses these.
    if factors is not None and (factors.dtype != weight.dtype or layer.mode != "sum"):
        return False
    # It may have been set since `patch` looked.
    if layer.scale_grad_by_freq:
        return False
    # To coalesce a gradient waits for the GPU, which no compiled or captured graph can do.
    return not layer.sparse or not (torch.compiler.is_compiling() or is_captured(input))


def as_bags_are_saved(
    input: Tensor, offsets: Tensor | None, factors: Tensor | None
) -> tuple[Tensor, Tensor | None, Tensor | None]:
    """Copies whichever `F.embedding_bag` would save a copy of."""
    if offsets is None:
        if factors is not None:
            factors = factors.reshape(-1).view(factors.shape)
        return input.contiguous(), None, factors
    if input.dtype != offsets.dtype:
        input, offsets = input.long(), offsets.long()
    return input.contiguous(), offsets.contiguous(), factors


def as_rms_norm_saves(x: Tensor, weight: Tensor | None) -> tuple[Tensor, Tensor | None]:
    """Copies whichever `F.rms_norm` would not save. Only its fused GPU kernel saves both."""
    if not torch.is_grad_enabled() or (x.is_cuda and _both_are(x.dtype, weight, None)):
        return x, weight
    if x.requires_grad:
        return x.clone() if x.dtype in HALVES else x, weight
    if weight is not None and weight.requires_grad:
        return x.clone(), weight.clone()
    return x, weight
