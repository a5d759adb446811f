"""Gives a module its patched class, and its original class back."""

import functools
import sys
from collections.abc import Callable
from types import MethodType
from typing import Any

import torch
from torch.nn import Module
from torch.nn.modules.lazy import LazyModuleMixin

from .. import nn
from .._layers.scripting import Run, scriptable_forward
from .._layers.yielding import HEAD, PATCHED
from .decoders.gates import gated_run
from .decoders.substitution import rotating_run
from .rms_norms import fused_run
from .tracing.running import PLANS, traced_run

_HOME = "fusegrad._patch"
_REPLACEMENTS: dict[type, type] = {
    torch.nn.Embedding: nn.Embedding,
    torch.nn.EmbeddingBag: nn.EmbeddingBag,
    torch.nn.LayerNorm: nn.LayerNorm,
    torch.nn.Linear: nn.Linear,
    torch.nn.RMSNorm: nn.RMSNorm,
}
_REPLACED = {ours: theirs for theirs, ours in _REPLACEMENTS.items()}
# The original of each class that was made here.
_originals: dict[type, type] = {}
# A rebuilt wrapper holds the one from which it was made under this name.
_REBUILT_FROM = "_fusegrad_rebuilt_from"


def definer(kind: type, name: str) -> type:
    return next(base for base in kind.__mro__ if name in vars(base))


def _is_wrapper(kind: type) -> bool:
    """Whether PyTorch made the class around its last base, as parametrizations and FSDP do."""
    home = kind.__module__
    # A metaclass lends its own module to a class that is made by a call.
    if not (home.startswith("torch.") or home == "abc"):
        return False
    is_importable = getattr(sys.modules.get(home), kind.__name__, None) is kind
    return not is_importable and issubclass(kind.__bases__[-1], Module)


def unwrapped(kind: type) -> type:
    return unwrapped(kind.__bases__[-1]) if _is_wrapper(kind) else kind


def original_class(module: Module) -> type:
    """The class under any wrappers, as it was before `patch`."""
    kind = unwrapped(type(module))
    if PATCHED in vars(module) and kind in _REPLACED:
        return _REPLACED[kind]
    return _originals.get(kind, kind)


def is_patched(module: Module) -> bool:
    return original_class(module) is not unwrapped(type(module))


def blank_module(original: type, weight_name: str | None) -> Any:
    """Saved models name this function: its module, name and arguments must never change."""
    return object.__new__(_patched_class(original, weight_name))


def blank_traced_module(original: type) -> Any:
    """Saved models name this one too."""
    return object.__new__(_traced_class(original))


def blank_fused_module(original: type, operator: str) -> Any:
    """An empty fused module. Pickles call this function by name, so it must keep its name."""
    return object.__new__(_fused_class(original, operator))


blank_module.__module__ = blank_traced_module.__module__ = blank_fused_module.__module__ = _HOME


def _own_members(original: type, blank: Callable[..., Any], *arguments: object) -> dict[str, Any]:
    def reduce(module: Any, protocol: int) -> Any:
        # This class cannot be imported, so a pickle says how to make it.
        return blank, (original, *arguments), module.__getstate__()

    return {"__module__": _HOME, "__doc__": original.__doc__, "__reduce_ex__": reduce}


def _running(original: Any, run: Run, members: dict[str, Any]) -> type:
    kind = type(original.__name__, (original,), members | scriptable_forward(original, run))
    _originals[kind] = original
    return kind


@functools.cache
def _traced_class(original: Any) -> type:
    return _running(original, traced_run(original), _own_members(original, blank_traced_module))


@functools.cache
def _fused_class(original: Any, operator: str) -> type:
    run = {"gated": gated_run, "rope": rotating_run}[operator](original)
    return _running(original, run, _own_members(original, blank_fused_module, operator))


@functools.cache
def _patched_class(original: Any, weight_name: str | None) -> type:
    """`weight_name` is given for a model's own RMS norm."""
    if original in _REPLACEMENTS:
        return _REPLACEMENTS[original]
    members = _own_members(original, blank_module, weight_name)
    if weight_name is not None:
        members |= scriptable_forward(original, fused_run(original, weight_name))
        bases: tuple[type, ...] = (original,)
    elif replacement := _REPLACEMENTS.get(definer(original, "forward")):
        if issubclass(original, LazyModuleMixin) and original.cls_to_become in _REPLACEMENTS:
            members["cls_to_become"] = _REPLACEMENTS[original.cls_to_become]
        bases = (original, replacement)
    else:
        return original  # The class has gained a `forward` since the model was saved.
    kind = type(original.__name__, bases, members)
    _originals[kind] = original
    return kind


def _members(kind: type) -> dict[str, object]:
    """The class's own attributes, without the notes that `abc`, `copyreg` and we leave there."""
    notes = ("_abc_impl", "__slotnames__", _REBUILT_FROM)
    return {name: value for name, value in vars(kind).items() if name not in notes}


def _rewrapped(kind: type, inner: type, rebuild: Callable[[type, type], type]) -> type:
    """Wrappers stay outermost, since PyTorch finds the class under them by its position."""
    if not _is_wrapper(kind):
        return inner
    return rebuild(kind, _rewrapped(kind.__bases__[-1], inner, rebuild))


def _rebuilt(wrapper: type, wrapped: type) -> type:
    earlier = vars(wrapper).get(_REBUILT_FROM)
    # A parametrization that came or went in the meantime has changed the members.
    if earlier and earlier.__bases__[-1] is wrapped and _members(earlier) == _members(wrapper):
        return earlier
    members = _members(wrapper)
    if unwrapped(wrapped) in (*_REPLACED, *_originals):
        members[_REBUILT_FROM] = wrapper
    return type(wrapper.__name__, (*wrapper.__bases__[:-1], wrapped), members)


class Changer:
    """Modules that shared a wrapper class still do after one changer has been through them."""

    def __init__(self) -> None:
        self._rebuild = functools.cache(_rebuilt)

    def patch(self, module: Module, weight_name: str | None) -> None:
        original = original_class(module)
        self._set_class(module, _patched_class(original, weight_name))
        if weight_name is None:
            vars(module)[PATCHED] = True
            # `torch.fx` keeps a layer whole, hooks included, if this says that it is PyTorch's.
            vars(module)["__module__"] = original.__module__

    def trace(self, module: Module) -> None:
        self._set_class(module, _traced_class(original_class(module)))

    def fuse(self, module: Module, operator: str) -> None:
        self._set_class(module, _fused_class(original_class(module), operator))

    def unpatch(self, module: Module) -> None:
        state = vars(module)
        state.pop(PLANS, None)
        state.pop(HEAD, None)
        if is_patched(module):
            ours = type(module).forward
            self._set_class(module, original_class(module))
            # Libraries that wrap `forward` on the instance keep the method that they found.
            for name, value in list(state.items()):
                if type(value) is MethodType and value == MethodType(ours, module):
                    state[name] = MethodType(type(module).forward, module)
        if PATCHED in state and not isinstance(module, tuple(_REPLACED)):
            del state[PATCHED]
            state.pop("__module__", None)

    def _set_class(self, module: Module, inner: type) -> None:
        # The module's own `__setattr__` is not to run.
        object.__setattr__(module, "__class__", _rewrapped(type(module), inner, self._rebuild))
