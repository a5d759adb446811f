"""The faster `forward` of an RMS norm that a model defines for itself."""

from collections import defaultdict
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_compiling
from torch.nn import Module

from .._core.dtypes import FLOATS, cast_beside, in_own_dtype
from .._core.routing import PLAIN_TYPES, are_ordinary, is_dtensor
from .._layers.interception import is_watched
from .._layers.scripting import Run
from .._ops.layer_norm import rms_norm
from .norm_reading import Norm, read_norm
from .readings import Reading, recall_or_read
from .sandbox import MODULE_GETATTR
from .terms import Call, promoted


def stored_weight(module: Module, name: str) -> tuple[Any, bool]:
    """The weight, and whether that is only the tensor from which a parametrization computes it.

    It runs none of the module's code. The weight is None if other code would compute it.
    """
    state, kind = module.__dict__, type(module)
    if kind.__getattr__ is not MODULE_GETATTR:
        return None, False
    if not hasattr(kind, name):
        return state[name] if name in state else state["_parameters"].get(name), False
    steps = getattr(state["_modules"].get("parametrizations"), name, None)
    return steps and next(steps.parameters(recurse=False), None), True


def _describe(x: Any, weight: Any) -> tuple[Any, ...] | None:
    """The fields of a `Call`, or None for a call that is not for the kernels."""
    # Any other subclass may have methods of its own.
    are_plain = type(x) in PLAIN_TYPES and type(weight) in PLAIN_TYPES
    if not (are_plain or (is_dtensor(x) and is_dtensor(weight))) or not are_ordinary(x, weight):
        return None
    kind = "cuda" if x.is_cuda else "cpu" if x.is_cpu else None
    dtype, weight_dtype, shape = x.dtype, weight.dtype, weight.shape
    if kind is None or dtype not in FLOATS or weight_dtype not in FLOATS:
        return None
    if len(shape) != 1 or x.dim() == 0 or x.shape[-1] != shape[0]:
        return None
    modes = torch.is_autocast_enabled(kind), torch.is_grad_enabled()
    return dtype, weight_dtype, x.device, shape[0], *modes, x.requires_grad, weight.requires_grad


def _normalized(x: Tensor, weight: Tensor, norm: Norm) -> Tensor:
    dtype = promoted(x.dtype, norm.output_dtype)
    if x.dtype != dtype:
        x = x.to(dtype)
    elif norm.copies_input:
        x = x.clone()
    scale = cast_beside(weight, dtype)
    if norm.copies_weight and scale is weight:
        scale = weight.clone()
    with in_own_dtype(x):
        y = rms_norm(x, weight.shape, scale, norm.eps, weight_offset=norm.weight_offset)
    return y if dtype == norm.output_dtype else y.to(norm.output_dtype)


def _has_dense_rows(x: Tensor) -> bool:
    """Whether the last dimension has the smallest stride, as in the kernel's output."""
    return x.is_contiguous() or x.stride(-1) == min(x.stride())


def _normalized_in_order(x: Tensor, weight: Tensor, norm: Norm) -> Tensor:
    """Elementwise code keeps the order of its input's strides, on which a later `view` may rely."""
    if x.is_contiguous():
        return _normalized(x, weight, norm)
    dims = range(x.dim())
    order = sorted(dims, key=x.stride, reverse=True)
    if order == list(dims):
        return _normalized(x, weight, norm)
    y = _normalized(x.permute(order), weight, norm)
    return y.permute([order.index(dim) for dim in dims])


def fused_run(original: type[Module], weight_name: str) -> Run:
    """Runs the kernel in calls for which the class's own code is an RMS norm, else that code."""
    readings: dict[tuple[Any, ...], list[Reading[Norm]]] = defaultdict(list)

    def norm_for(module: Module, call: tuple[Any, ...]) -> Norm | None:
        return recall_or_read(
            readings[call], module, lambda: read_norm(original, module, weight_name, Call(*call))
        )

    def fused(module: Module, x: Tensor) -> Tensor | None:
        weight, is_computed = stored_weight(module, weight_name)
        call = _describe(x, weight)
        norm = norm_for(module, call) if call and _has_dense_rows(x) else None
        # A parametrization may draw random numbers, so it must run as often as it did.
        if norm and is_computed:
            if norm.weight_reads != 1:
                return None
            weight = getattr(module, weight_name)
            call = _describe(x, weight)
            norm = norm_for(module, call) if call else None
        return _normalized_in_order(x, weight, norm) if norm else None

    def run(module: Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        # A compiler fuses the module's own code.
        is_plain = not is_compiling() and len(args) == 1 and not kwargs and not is_watched(module)
        if is_plain and (y := fused(module, args[0])) is not None:
            return y
        return original.forward(module, *args, **kwargs)

    return run
