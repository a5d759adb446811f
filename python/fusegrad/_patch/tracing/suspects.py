"""Picks the modules that are worth a trace, by a glance at their code and their parameters.

A glance proves nothing, and decides nothing but that. It keeps other models from paying for one.
"""

import dis
import itertools
import re
from types import CodeType

import torch
from torch.nn import Module

from ..bytecode import names_in
from .reach import Reach

LAYER, ATTENTION, LOSS = "hstu_layer", "hstu_attention", "sampled_softmax_loss"

_PRODUCT = re.compile(r"\b(einsum|matmul|bmm|baddbmm)\b")
_GATE = re.compile("silu|swish")
_JAGGED = re.compile("jagged|offsets|fbgemm")
_OTHER_MIXING = re.compile("softmax|scaled_dot_product|conv")
_SOFTMAX_LOSS = re.compile("log_?softmax|logsumexp|cross_?entropy")
_SAMPLING = re.compile(
    r"sampler|sampled|negative|\bnegs?\b|\bneg_|_negs?\b|randint|multinomial|temperature|jagged"
)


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


def _suspected(codes: list[CodeType], words: str, has_weights: bool) -> bool:
    mixes_plainly = has_weights and not _OTHER_MIXING.search(words)
    signs = sum(map(bool, (_GATE.search(words), _JAGGED.search(words), mixes_plainly)))
    return signs >= 2 and bool(_PRODUCT.search(words) or _uses_matmul_operator(codes))


class Suspects:
    """It looks at a class's code once, so one serves for a pass over a model and no longer."""

    def __init__(self) -> None:
        self._code: dict[type, list[CodeType]] = {}
        # For a class and its children's: the operator, without a layer's weights and with them.
        self._operators: dict[tuple[type, ...], tuple[str | None, str | None]] = {}

    def operator_of(self, module: Module) -> str | None:
        """The operator that the module may compute. One with a layer's weights may use children."""
        if not self._code_of(module):
            return None
        key = type(module), *map(type, module.children())
        if key not in self._operators:
            self._operators[key] = self._glance(module)
        without, with_weights = self._operators[key]
        if with_weights and not without and _projects_to_four_parts(matrices(module)):
            return with_weights
        return without

    def _glance(self, module: Module) -> tuple[str | None, str | None]:
        own, children = self._code_of(module), list(module.children())
        words = " ".join([names_in(own), *(type(each).__name__.lower() for each in children)])
        if _SOFTMAX_LOSS.search(words) and _SAMPLING.search(words):
            return LOSS, LOSS
        inner = [code for each in children for code in self._code_of(each)]
        return (
            LAYER if _suspected(own, words, False) else None,
            LAYER if _suspected(own + inner, f"{words} {names_in(inner)}", True) else None,
        )

    def _code_of(self, module: Module) -> list[CodeType]:
        if type(module) not in self._code:
            (reach := Reach()).module(module)
            self._code[type(module)] = reach.codes
        return self._code[type(module)]
