"""Finds out whether a module's own `forward` computes an RMS norm, by running it on symbols."""

from typing import NamedTuple

import torch
from torch.nn import Module

from .assumptions import Assumptions
from .readings import Reading, reading_by
from .refusal import Refusal, require
from .sandbox import Sandbox
from .symbols import Symbol, SymbolicTorch, term_of
from .terms import INPUT, MEAN_SQUARE, WEIGHT, Call, Factor, Progress, Term

NO_MEAN = "it takes no mean of squares"


class Norm(NamedTuple):
    """The kernel saves its input and weight. Where the module's code does not, it gets a copy."""

    eps: float
    weight_offset: float
    output_dtype: torch.dtype
    copies_input: bool
    copies_weight: bool
    weight_reads: int


def _as_norm(result: Term | None, progress: Progress, weight_reads: int) -> Norm:
    require(progress.took_a_mean, NO_MEAN)
    if result is None:
        raise Refusal("it returns something other than one tensor")
    powers = {factor.name: power for factor, power in result.powers.items()}
    require(
        len(result.powers) == 3
        and powers == {INPUT.name: 1, MEAN_SQUARE.name: -0.5, WEIGHT.name: 1},
        "its result is not x * rsqrt(mean square + eps) * (weight + offset)",
    )
    constants = {factor.name: float(factor.constant) for factor in result.powers}
    require(constants[MEAN_SQUARE.name] >= 0, "its eps is negative")
    return Norm(
        eps=constants[MEAN_SQUARE.name],
        weight_offset=constants[WEIGHT.name],
        output_dtype=result.dtype,
        copies_input=result.requires_grad and INPUT not in result.saved,
        copies_weight=result.requires_grad and WEIGHT not in result.saved,
        weight_reads=weight_reads,
    )


def _read(
    kind: type, module: Module, weight_name: str, call: Call, assumptions: Assumptions
) -> Norm:
    progress = Progress(call, call.autocasts)
    symbolic_torch = SymbolicTorch(progress, assumptions)
    weight_reads = 0

    def given(factor: Factor, dtype: torch.dtype, requires_grad: bool) -> Symbol:
        tracked = requires_grad and call.grad_enabled
        return Symbol(
            Term({factor: 1}, dtype, progress, tracked, frozenset([factor])), symbolic_torch
        )

    def own_attribute(name: str) -> Symbol | None:
        nonlocal weight_reads
        require(name != "training", "it looks at self.training")
        if name != weight_name:
            return None
        weight_reads += 1
        return given(WEIGHT, call.weight_dtype, call.weight_requires_grad)

    sandbox = Sandbox(module, assumptions, symbolic_torch.substitute, own_attribute)
    result = sandbox.run_forward(kind, given(INPUT, call.input_dtype, call.input_requires_grad))
    return _as_norm(term_of(result), progress, weight_reads)


def read_norm(kind: type, module: Module, weight_name: str, call: Call) -> Reading[Norm]:
    """Reads `kind.forward`, with `module` as its `self`. None of the code's effects take place."""
    return reading_by(lambda assumptions: _read(kind, module, weight_name, call, assumptions))
