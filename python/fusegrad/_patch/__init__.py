"""Moves a model's modules onto the kernels by changing their classes, and back."""

import warnings
from typing import TypeVar

import torch
from torch.nn import Module

from .._core.checks import Check
from .._core.report import Finding, Report
from .._layers.yielding import HEAD
from .classes import Changer, blank_fused_module, blank_module, blank_traced_module, is_patched
from .language_models import LOSS, language_model_verdicts
from .quantisers import unpatch_before_quantising
from .traced import traced_findings, worth_tracing
from .verdicts import verdicts

# Saved models import the first three from here.
__all__ = [
    "blank_fused_module",
    "blank_module",
    "blank_traced_module",
    "explain_patch",
    "patch",
    "unpatch",
]

_Model = TypeVar("_Model", bound=Module)

unpatch_before_quantising()


def _check_model(function: str, model: object) -> None:
    if not isinstance(model, Module):
        given = f"the class {model.__name__}" if isinstance(model, type) else type(model).__name__
        raise Check(function).error(f"model must be a torch.nn.Module, but is {given}")


def _align_parameters(module: Module) -> None:
    """A file that is mapped into memory may start them at any byte, and each call would copy."""
    for parameter in module.parameters(recurse=False):
        is_plain = type(parameter) is torch.nn.Parameter and parameter.layout == torch.strided
        if is_plain and parameter.is_cpu and parameter.data_ptr() % parameter.itemsize:
            parameter.data = parameter.data.clone()


def patch(model: _Model) -> _Model:
    """Moves the model's norms, embeddings, bags and linear layers onto the kernels, in place.

    Modules and parameters stay the same objects. One with a `forward` of its own is left alone,
    unless that computes an RMS norm, as Llama's, Gemma's and T5's do, or its code shows it to be an
    HSTU layer or a sampled softmax loss. Returns `model`, and warns if none of it is patched.

    A language model also gets `gated`, `rope` and `linear_cross_entropy`, wherever its code
    computes them. Its logits are then a tensor that is computed when something other than
    `F.cross_entropy` first reads it. Until then it holds copies of the head's input and weight, so
    it has the same values after the optimiser's step.

    >>> type(fusegrad.patch(torch.nn.LayerNorm(8)))
    <class 'fusegrad.nn.LayerNorm'>
    """
    _check_model("patch", model)
    changer = Changer()
    for _, module, verdict in verdicts(model):
        if verdict.reason is None and not is_patched(module):
            changer.patch(module, verdict.weight_name)
            _align_parameters(module)
    for module in (traced := worth_tracing(model)):
        if not is_patched(module):
            changer.trace(module)
            _align_parameters(module)
    for _, module, (operator, reason, _) in language_model_verdicts(model, traced):
        if reason is None and operator == LOSS:
            vars(module)[HEAD] = True
        elif reason is None and not is_patched(module):
            changer.fuse(module, operator)
    if not any(map(is_patched, model.modules())):
        warnings.warn(
            f"fusegrad.patch changed nothing in this {type(model).__name__}. "
            "Print fusegrad.explain_patch(model) to see why.",
            stacklevel=2,
        )
    return model


def unpatch(model: _Model) -> _Model:
    """Gives every module that `patch` changed its original class back, in place.

    A `fusegrad.nn` module that you constructed stays as it is. Returns `model`.

    >>> type(fusegrad.unpatch(fusegrad.patch(torch.nn.LayerNorm(8)))) is torch.nn.LayerNorm
    True
    """
    _check_model("unpatch", model)
    changer = Changer()
    for module in model.modules():
        changer.unpatch(module)
    return model


def explain_patch(model: Module) -> Report:
    """Which modules `patch` puts on the kernels, and why it leaves others. It changes nothing.

    A finding's `source` is the module's path. The model may be patched already.

    >>> fusegrad.explain_patch(torch.nn.LayerNorm(8)).replaced
    ['layer_norm']
    """
    _check_model("explain_patch", model)
    judged = *verdicts(model), *language_model_verdicts(model, worth_tracing(model))
    findings = [Finding(each.operator, path, each.reason) for path, _, each in judged]
    # A head that is taken is named once.
    heads = {
        ("linear", each.source) for each in findings if each.operator == LOSS and not each.reason
    }
    findings = [each for each in findings if (each.operator, each.source) not in heads]
    order = {path: index for index, (path, _) in enumerate(model.named_modules())}
    findings = sorted([*findings, *traced_findings(model)], key=lambda each: order[each.source])
    return Report(findings, None)
