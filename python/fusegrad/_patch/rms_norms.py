"""RMS norms that models define for themselves: which they are, and their faster `forward`."""

import functools
import inspect
from collections.abc import Callable
from types import FunctionType
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_compiling
from torch.nn import Module, functional
from torch.nn.utils import parametrize

from .._ops.casts import beside, in_own_dtype
from .._ops.checks import FLOATS
from .._ops.layer_norm import rms_norm
from .._routing import are_ordinary
from .reading import Norm, Reading, read, stand_in
from .symbols import Call, NotANorm, promoted

# Instances of one class may differ in `eps`. One that changes every step must not fill memory.
_READINGS_KEPT = 8


def _only_vector(module: Module) -> tuple[str, int] | None:
    """The name and length of the module's one parameter. No parametrization is run."""
    parameters: dict[str, Tensor | None] = dict(module.named_parameters(recurse=False))
    children: dict[str, Any] = dict(module.named_children())
    if parametrize.is_parametrized(module):
        for name, steps in children.pop("parametrizations").items():
            parameters[name] = next(steps.parameters(recurse=False), None)
    if children or len(parameters) != 1:
        return None
    ((name, weight),) = parameters.items()
    if weight is None or torch.nn.parameter.is_lazy(weight) or weight.dim() != 1:
        return None
    return name, weight.shape[0]


def _takes_one_argument(forward: object) -> bool:
    if not isinstance(forward, FunctionType):
        return False
    parameters = inspect.signature(forward, follow_wrapped=False).parameters.values()
    return [each.kind <= each.POSITIONAL_OR_KEYWORD for each in parameters] == [True, True]


def _agrees_on_tensors(module: Module, weight_name: str, width: int, norm: Norm) -> bool:
    """Symbols miss a step that only a true tensor takes, such as one that scales its gradient."""
    with torch.inference_mode(False), torch.enable_grad(), torch.autocast("cpu", enabled=False):
        values = torch.arange(1, 1 + 5 * width, dtype=torch.float32, device="cpu").sin()
        x, d_out, weight = values.view(5, width).split(2)
        inputs = x.clone().requires_grad_(), weight[0].clone().requires_grad_()
        x, weight = inputs
        expected = functional.rms_norm(x, (width,), weight + norm.weight_offset, norm.eps)
        try:
            actual = type(module).forward(stand_in(module, weight_name, weight, {}), x)
            results = [(y, *torch.autograd.grad(y, inputs, d_out)) for y in (actual, expected)]
            return all(torch.allclose(a, b, 1e-4, 1e-4) for a, b in zip(*results, strict=True))
        except (NotANorm, Exception):
            return False


def rms_weight_name(module: Module) -> str | None:
    """The name of the module's weight if it computes an RMS norm, and otherwise None."""
    forward = inspect.getattr_static(type(module), "forward")
    vector = _only_vector(module) if _takes_one_argument(forward) else None
    if vector is None:
        return None
    name, width = vector
    call = Call(torch.float32, torch.float32, torch.device("cpu"), width, None, True)
    with torch.enable_grad():
        norm = read(forward, module, name, call).norm
    return name if norm and _agrees_on_tensors(module, name, width, norm) else None


def _describe(x: Tensor, weight: Tensor) -> Call | None:
    """None for a call that is not for the kernels."""
    if weight is None or not are_ordinary(x, weight) or not (x.is_cuda or x.is_cpu):
        return None
    if x.dtype not in FLOATS or weight.dtype not in FLOATS:
        return None
    if weight.dim() != 1 or x.shape[-1:] != weight.shape:
        return None
    kind = "cuda" if x.is_cuda else "cpu"
    autocast_dtype = torch.get_autocast_dtype(kind) if torch.is_autocast_enabled(kind) else None
    return Call(
        x.dtype, weight.dtype, x.device, weight.shape[0], autocast_dtype, torch.is_grad_enabled()
    )


def _normalized(x: Tensor, weight: Tensor, norm: Norm) -> Tensor:
    dtype = promoted(x.dtype, norm.output_dtype)
    if x.dtype != dtype:
        x = x.to(dtype)
    with in_own_dtype(x):
        y = rms_norm(
            x, weight.shape, beside(weight, dtype), norm.eps, weight_offset=norm.weight_offset
        )
    return y if dtype == norm.output_dtype else y.to(norm.output_dtype)


def _normalized_in_order(x: Tensor, weight: Tensor, norm: Norm) -> Tensor | None:
    """Elementwise code keeps the order of its input's strides, on which a later `view` may rely."""
    if x.is_contiguous():
        return _normalized(x, weight, norm)
    dims = range(x.dim())
    order = sorted(dims, key=x.stride, reverse=True)
    if order[-1] != dims[-1]:
        return None
    if order == list(dims):
        return _normalized(x, weight, norm)
    y = _normalized(x.permute(order), weight, norm)
    return y.permute([order.index(dim) for dim in dims])


def fused_forward(original: type[Module], weight_name: str) -> Callable[..., Any]:
    """Runs the kernel in calls for which the class's own code is an RMS norm, else that code."""
    readings: dict[tuple[object, Call], list[Reading]] = {}

    def norm_for(module: Module, call: Call) -> Norm | None:
        own_forward = original.forward  # Libraries replace it on the class.
        known = readings.get((own_forward, call), [])
        for reading in known:
            if reading.holds_for(module):
                return reading.norm
        reading = read(own_forward, module, weight_name, call)
        readings[own_forward, call] = [reading, *known][:_READINGS_KEPT]
        return reading.norm

    @functools.wraps(original.forward)
    def forward(self: Module, *args: Any, **kwargs: Any) -> Any:
        # A compiler fuses the module's own code.
        if not is_compiling() and len(args) == 1 and not kwargs:
            x, weight = args[0], getattr(self, weight_name)
            call = _describe(x, weight)
            norm = call and norm_for(self, call)
            if norm and (y := _normalized_in_order(x, weight, norm)) is not None:
                return y
        return original.forward(self, *args, **kwargs)

    return forward
