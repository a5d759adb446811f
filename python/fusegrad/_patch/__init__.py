"""Moves a model's modules onto the kernels by changing their classes."""

import functools
import sys
from typing import Any, TypeVar

import torch
from torch.nn import Module
from torch.nn.modules.lazy import LazyModuleMixin

from .. import nn
from .._ops.checks import Check
from .rms_norms import fused_forward, rms_weight_name

_Model = TypeVar("_Model", bound=Module)
_REPLACEMENTS: dict[type, type] = {
    torch.nn.Embedding: nn.Embedding,
    torch.nn.LayerNorm: nn.LayerNorm,
    torch.nn.Linear: nn.Linear,
    torch.nn.RMSNorm: nn.RMSNorm,
}


def _definer(kind: type, name: str) -> type:
    return next(base for base in kind.__mro__ if name in vars(base))


def _is_wrapper(kind: type) -> bool:
    """Whether PyTorch made the class around its last base, as parametrizations and FSDP do."""
    home = kind.__module__
    # A metaclass lends its own module to a class that is made by a call.
    if not (home.startswith("torch.") or home == "abc"):
        return False
    is_importable = getattr(sys.modules.get(home), kind.__name__, None) is kind
    return not is_importable and issubclass(kind.__bases__[-1], Module)


def blank_module(original: type, weight_name: str | None) -> Any:
    """Saved models name this function: its module, name and arguments must never change."""
    return object.__new__(_patched_class(original, weight_name))


@functools.cache
def _patched_class(original: Any, weight_name: str | None) -> type:
    """`weight_name` is given for a model's own RMS norm."""
    if original in _REPLACEMENTS:
        return _REPLACEMENTS[original]

    def reduce(module: Any, protocol: int) -> Any:
        # This class cannot be imported, so a pickle says how to make it.
        return blank_module, (original, weight_name), module.__getstate__()

    members = {"__module__": __name__, "__doc__": original.__doc__, "__reduce_ex__": reduce}
    if weight_name is not None:
        members["forward"] = fused_forward(original, weight_name)
        return type(original.__name__, (original,), members)
    if issubclass(original, LazyModuleMixin) and original.cls_to_become in _REPLACEMENTS:
        members["cls_to_become"] = _REPLACEMENTS[original.cls_to_become]
    replacement = _REPLACEMENTS.get(_definer(original, "forward"))
    # A class may have gained a `forward` since the model was saved.
    if replacement is None:
        return original
    return type(original.__name__, (original, replacement), members)


def _rewrapped(kind: type, weight_name: str | None, made: dict[Any, type]) -> type:
    """Wrappers stay outermost, since PyTorch finds the class under them by its position."""
    if not _is_wrapper(kind):
        return _patched_class(kind, weight_name)
    if (kind, weight_name) not in made:
        *mixins, wrapped = kind.__bases__
        bases = (*mixins, _rewrapped(wrapped, weight_name, made))
        made[kind, weight_name] = type(kind.__name__, bases, dict(vars(kind)))
    return made[kind, weight_name]


def _may_change_class(module: Module) -> bool:
    """Code that pickles a class or registers its subclasses would meet one that it cannot name."""
    hooks = ("__reduce__", "__reduce_ex__", "__init_subclass__")
    homes = {_definer(type(module), name).__module__ for name in hooks}
    return "forward" not in vars(module) and homes <= {"builtins", "typing"}


def _align_parameters(module: Module) -> None:
    """A file that is mapped into memory may start them at any byte, and each call would copy."""
    for parameter in module.parameters(recurse=False):
        is_plain = type(parameter) is torch.nn.Parameter and parameter.layout == torch.strided
        if is_plain and parameter.is_cpu and parameter.data_ptr() % parameter.itemsize:
            parameter.data = parameter.data.clone()


def patch(model: _Model) -> _Model:
    """Moves the model's norms, embeddings and linear layers onto fusegrad's kernels, in place.

    Modules and parameters stay the same objects. One with a `forward` of its own is left alone,
    unless that computes an RMS norm, as Llama's, Gemma's and T5's do. Returns `model`.
    """
    if not isinstance(model, Module):
        raise Check("patch").error(
            f"model must be a torch.nn.Module, but is {type(model).__name__}"
        )
    wrappers: dict[Any, type] = {}
    for module in filter(_may_change_class, model.modules()):
        kind = type(module)
        if _definer(kind, "forward") in _REPLACEMENTS:
            module.__class__ = _rewrapped(kind, None, wrappers)
            vars(module)[nn.PATCHED] = True
            _align_parameters(module)
        elif not isinstance(module, tuple(_REPLACEMENTS)) and (name := rms_weight_name(module)):
            module.__class__ = _rewrapped(kind, name, wrappers)
            _align_parameters(module)
    return model
