"""When a layer leaves a call to the PyTorch class that it extends."""

from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch.compiler import is_compiling
from torch.nn import Module

from .._core.dtypes import HALVES
from .._core.torch_private import any_autocast_enabled
from .interception import ROUTES, function_modes, is_watched
from .scripting import scriptable_forward

_Layer = TypeVar("_Layer", bound=type[Module])
_SizeTest = Callable[[Any, Tensor], bool]

# The attribute with which `patch` marks a module. Saved models hold it.
PATCHED = "_fusegrad_patched"
# Likewise for a linear layer whose result is a language model's logits.
HEAD = "_fusegrad_head"

# Below these many elements and multiplications, a kernel gains less than its call costs the host.
_SMALL_NORM, _SMALL_PRODUCT = 2**23, 2**35
# A product with fewer outputs than this waits for memory, and takes no less time.
_THIN = 512


def is_small_norm(_: Module, input: Tensor) -> bool:
    return input.numel() < _SMALL_NORM


def is_small_product(module: torch.nn.Linear, input: Tensor) -> bool:
    return input.numel() * max(module.out_features, _THIN) < _SMALL_PRODUCT


def is_small_unless_head(module: torch.nn.Linear, input: Tensor) -> bool:
    """A head decides for itself, since its logits may be lazy even in a small call."""
    return HEAD not in module.__dict__ and is_small_product(module, input)


def _needs_widening(module: Module, input: object) -> bool:
    """Our operators take float32 parameters beside 16-bit input. Not all of PyTorch's do."""
    if not isinstance(input, Tensor) or input.dtype not in HALVES or any_autocast_enabled():
        return False
    dtypes = {parameter.dtype for parameter in module.parameters()}
    return dtypes == {torch.float32}


def yields_to_pytorch(is_small: _SizeTest | None = None) -> Callable[[_Layer], _Layer]:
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
