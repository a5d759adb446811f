"""Decides which of a model's modules `patch` takes, and why it leaves those that come close."""

import abc
import inspect
import re
from collections.abc import Iterator
from types import FunctionType
from typing import Any, NamedTuple

import torch
from torch.nn import Module

from .. import nn
from .._layers.interception import ROUTES
from .._ops.embedding_bag.bags import FREQUENCIES_DIFFER
from .classes import definer, original_class
from .norm_reading import NO_MEAN, read_norm
from .refusal import Refusal, require
from .rms_norms import stored_weight
from .terms import Call

_NORM_NAME = re.compile("Norm(?![a-z])|RMS|rms_?norm")


class Verdict(NamedTuple):
    """`reason` is None for a module that is taken. `weight_name` is for a model's own RMS norm."""

    operator: str
    reason: str | None
    weight_name: str | None = None


def obstacle(module: Module, kind: type) -> str | None:
    """What keeps any module from getting another class."""
    if "forward" in vars(module):
        return "its forward has been replaced on the instance"
    # Code that pickles a class or registers its subclasses would meet one that it cannot name.
    for name in ("__reduce__", "__reduce_ex__", "__init_subclass__"):
        if (owner := definer(kind, name)).__module__ not in ("builtins", "typing"):
            return f"{owner.__name__} defines {name}, which would meet a class that it cannot name"
    if type(kind) not in (type, abc.ABCMeta):
        return f"its metaclass {type(kind).__name__} would run for a new subclass"
    return None


def layer_verdict(module: Module, kind: type, layer: type) -> Verdict:
    route, owner = ROUTES[layer], definer(kind, "forward")
    if owner.__module__ == nn.__name__:
        return Verdict(route.name, "it is a fusegrad.nn module, and on the kernels already")
    if owner is not layer:
        return Verdict(route.name, f"{owner.__name__} has a forward of its own")
    if step := route.replaced_step():
        return Verdict(route.name, f"{step} has been replaced")
    if layer is torch.nn.EmbeddingBag and module.scale_grad_by_freq:
        return Verdict(route.name, FREQUENCIES_DIFFER)
    return Verdict(route.name, obstacle(module, kind))


def _parts(module: Module) -> tuple[list[str], list[str]]:
    """The names of its parameters and of its children. No parametrization is run."""
    children: dict[str, Any] = dict(module.named_children())
    computed = list(children.pop("parametrizations", ()))
    return [name for name, _ in module.named_parameters(recurse=False)] + computed, list(children)


def _only_vector(module: Module) -> tuple[str, int]:
    """The name and length of the module's one parameter."""
    names, children = _parts(module)
    require(not children, f"it holds other modules: {', '.join(children)}")
    require(len(names) == 1, f"it has {len(names)} parameters, where an RMS norm has one weight")
    weight, _ = stored_weight(module, names[0])
    require(weight is not None, f"it reads its {names[0]} through code that patch cannot follow")
    is_vector = not torch.nn.parameter.is_lazy(weight) and weight.dim() == 1
    require(is_vector, f"its {names[0]} is not a vector")
    return names[0], weight.shape[0]


def takes_one_argument(forward: FunctionType) -> bool:
    code = forward.__code__
    takes_any = code.co_flags & (inspect.CO_VARARGS | inspect.CO_VARKEYWORDS)
    return code.co_argcount == 2 and not code.co_kwonlyargcount and not takes_any


def _own_norm_verdict(module: Module, kind: type) -> Verdict | None:
    """None for a module that nobody would take for a norm."""
    owner = definer(kind, "forward")
    if owner.__module__.startswith(("torch.", nn.__name__)):
        return None
    is_named_as_norm = _NORM_NAME.search(kind.__name__)
    try:
        name, width = _only_vector(module)
    except Refusal as refusal:
        operator = "layer_norm" if "LayerNorm" in kind.__name__ else "rms_norm"
        is_block = _parts(module)[1] and not kind.__name__.endswith("Norm")
        return Verdict(operator, str(refusal)) if is_named_as_norm and not is_block else None
    forward = vars(owner)["forward"]
    if isinstance(forward, FunctionType) and not takes_one_argument(forward):
        return Verdict("rms_norm", "its forward does not take exactly one argument")
    call = Call(torch.float32, torch.float32, torch.device("cpu"), width, False, True, True, True)
    reason = read_norm(kind, module, name, call).reason
    if reason == NO_MEAN and not is_named_as_norm:
        return None
    return Verdict("rms_norm", reason or obstacle(module, kind), name)


def _scripted_operator(module: Module) -> str | None:
    if not type(module).__module__.startswith("torch.jit"):
        return None
    name = getattr(module, "original_name", None)
    return next((route.name for layer, route in ROUTES.items() if layer.__name__ == name), None)


def _never_called(model: Module) -> set[Module]:
    """The layers whose only owners read their parameters instead of calling them."""
    read_only: set[Module] = set()
    called: set[Module] = set()
    for owner in model.modules():
        is_attention = definer(type(owner), "forward") is torch.nn.MultiheadAttention
        for name, child in owner.named_children():
            (read_only if is_attention and name == "out_proj" else called).add(child)
    return read_only - called


def verdicts(model: Module) -> Iterator[tuple[str, Module, Verdict]]:
    """Yields a path, its module and a verdict. A patched module is judged by its former class."""
    never_called = _never_called(model)
    for path, module in model.named_modules():
        kind = original_class(module)
        layer = next((base for base in kind.__mro__ if base in ROUTES), None)
        if operator := _scripted_operator(module):
            verdict: Verdict | None = Verdict(operator, "TorchScript has compiled it")
        elif layer is None:
            verdict = _own_norm_verdict(module, kind)
        elif module in never_called:
            reason = "MultiheadAttention reads its parameters and never calls it"
            verdict = Verdict(ROUTES[layer].name, reason)
        else:
            verdict = layer_verdict(module, kind, layer)
        if verdict is not None:
            yield path, module, verdict
