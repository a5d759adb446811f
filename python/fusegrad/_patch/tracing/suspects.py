"""Picks the modules that are worth a trace, by a glance at their code and their parameters.

A glance proves nothing, and decides nothing but that. It keeps other models from paying for one.
"""

import dis
import itertools
import re
from types import CodeType

import torch
from torch.nn import Module

from .reach import Reach

LAYER, ATTENTION, LOSS = "hstu_layer", "hstu_attention", "sampled_softmax_loss"

_PRODUCT = re.compile(r"\b(einsum|matmul|bmm|baddbmm)\b")
_GATE = re.compile("silu|swish")
_JAGGED = re.compile("jagged|offsets|fbgemm")
_OTHER_MIXING = re.compile("softmax|scaled_dot_product|conv")
_SOFTMAX_LOSS = re.compile("log_?softmax|logsumexp|cross_?entropy")
_SAMPLING = re.compile(r"sampler|sampled|negative|\bnegs?\b|\bneg_|_negs?\b|randint|multinomial")


def _words(codes: list[CodeType]) -> str:
    names = (name for code in codes for name in (*code.co_names, *code.co_varnames))
    return " ".join(names).lower()


def _uses_matmul_operator(codes: list[CodeType]) -> bool:
    steps = (step for code in codes for step in dis.get_instructions(code))
    return any(step.argrepr == "@" or "MATRIX_MULTIPLY" in step.opname for step in steps)


def matrices(module: Module) -> list[torch.Size]:
    """The shapes of its own matrices, and of its linear layers'."""
    owners = [module, *(each for each in module.children() if isinstance(each, torch.nn.Linear))]
    parameters = (each for owner in owners for each in owner.parameters(recurse=False))
    shapes = (each.shape for each in parameters if not torch.nn.parameter.is_lazy(each))
    return [shape for shape in shapes if len(shape) == 2]


def _projects_to_four_parts(shapes: list[torch.Size]) -> bool:
    """Whether one matrix could make u, v, q and k, and another could take u's width back."""
    for first, second in itertools.permutations(shapes, 2):
        for (width, made), (back, gated) in itertools.product(
            (first, first[::-1]), (second, second[::-1])
        ):
            values = [gated, gated // 3] if gated % 3 == 0 else [gated]
            if width == back and any(made > 2 * each and made % 2 == 0 for each in values):
                return True
    return False


class Suspects:
    """It looks at a class's code once, so one serves for a pass over a model and no longer."""

    def __init__(self) -> None:
        self._code: dict[type, tuple[list[CodeType], str]] = {}

    def operator_of(self, module: Module) -> str | None:
        """The operator that the module itself may compute, not counting its children."""
        if type(module) not in self._code:
            reach = Reach()
            reach.module(module)
            self._code[type(module)] = reach.codes, _words(reach.codes)
        codes, words = self._code[type(module)]
        if not codes:
            return None
        words = " ".join([words, *(type(each).__name__.lower() for each in module.children())])
        if _SOFTMAX_LOSS.search(words) and _SAMPLING.search(words):
            return LOSS
        signs = bool(_GATE.search(words)) + bool(_JAGGED.search(words))
        if signs == 1:
            signs += not _OTHER_MIXING.search(words) and _projects_to_four_parts(matrices(module))
        multiplies = signs == 2 and (_PRODUCT.search(words) or _uses_matmul_operator(codes))
        return LAYER if multiplies else None
