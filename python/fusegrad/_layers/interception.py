"""Notices code that stands between a layer and PyTorch's kernels, and so must see its calls."""

from types import FunctionType
from typing import Any

import torch
from torch.compiler import is_dynamo_compiling
from torch.nn import Module, functional
from torch.utils._device import DeviceContext

from .._core.torch_private import is_exporting
from .checkpoints import Condition
from .torch_private import GLOBAL_HOOKS, HOOKS

# What `torch.rsqrt` and its kin are until somebody replaces them.
builtin_functions: Any = torch._C._VariableFunctions
function_modes = torch._C._len_torch_function_stack
_dispatch_modes = torch._C._len_torch_dispatch_stack
_ALIASES = {"__neg__": "neg", "__pos__": "positive", "__abs__": "abs"}
_watched, _hooked = Condition(), Condition()


def _is_written_in(function: object, module_name: str) -> bool:
    """`functools.wraps` copies a function's names, but not its globals."""
    return type(function) is FunctionType and function.__globals__.get("__name__") == module_name


def _own_forward(layer: type[Module]) -> object:
    """The `forward` that PyTorch gave the class, or None if it has been replaced."""
    forward = layer.forward
    is_own = _is_written_in(forward, layer.__module__)
    return forward if is_own and forward.__qualname__ == f"{layer.__name__}.forward" else None


def is_own_function(function: Any, name: str) -> bool:
    """Whether it is the one that PyTorch wrote as `torch.nn.functional.<name>`."""
    return _is_written_in(function, functional.__name__) and function.__name__ == name


def is_own_method(method: object, name: str) -> bool:
    """Whether it is the one that PyTorch wrote as `torch.Tensor.<name>`."""
    builtin = getattr(torch._C.TensorBase, _ALIASES.get(name, name), None)
    return method is builtin or _is_written_in(method, "torch._tensor")


class Route:
    """The replaceable steps from one of PyTorch's layers to its operator."""

    def __init__(self, layer: type[Module], name: str) -> None:
        self.layer, self.name = layer, name
        self.forward = _own_forward(layer)
        function = getattr(functional, name)
        # `F.linear` is written in C++. The others are Python, and call their namesake in `torch`.
        self.builtin = getattr(builtin_functions, name, None)
        if self.builtin is None:
            self.function = getattr(torch._C._nn, name)
        else:
            self.function = function if is_own_function(function, name) else None

    def replaced_step(self) -> str | None:
        if self.layer.forward is not self.forward:
            return f"torch.nn.{self.layer.__name__}.forward"
        if getattr(functional, self.name) is not self.function:
            return f"torch.nn.functional.{self.name}"
        if self.builtin is not None and getattr(torch, self.name) is not self.builtin:
            return f"torch.{self.name}"
        return None


ROUTES: dict[type, Route] = {
    torch.nn.Embedding: Route(torch.nn.Embedding, "embedding"),
    torch.nn.EmbeddingBag: Route(torch.nn.EmbeddingBag, "embedding_bag"),
    torch.nn.LayerNorm: Route(torch.nn.LayerNorm, "layer_norm"),
    torch.nn.Linear: Route(torch.nn.Linear, "linear"),
    torch.nn.RMSNorm: Route(torch.nn.RMSNorm, "rms_norm"),
}


def _has_function_mode() -> bool:
    """A default device is a mode too, but only changes where new tensors are made."""
    count = function_modes()
    return count > 1 or (
        count == 1 and type(torch._C._get_function_stack_at(0)) is not DeviceContext
    )


def default_device() -> torch.device | None:
    """The default device, if one is set. In a call that is not watched, no other mode is on."""
    return torch._C._get_function_stack_at(0).device if function_modes() else None


def is_watched(module: Module) -> bool:
    """Whether a mode or an exporter follows this call. They know PyTorch's operators only."""
    if is_dynamo_compiling():
        return is_exporting() or _has_function_mode()
    watched = _dispatch_modes() > 0 or (function_modes() > 0 and _has_function_mode())
    if not watched and not _watched.notes:
        return False
    return _watched.holds_for(module, watched)


def has_hooks(module: Module) -> bool:
    shared, names = GLOBAL_HOOKS
    found = any(map(module.__dict__.get, HOOKS)) or any(map(shared.get, names))
    return _hooked.holds_for(module, found)
