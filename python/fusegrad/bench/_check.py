"""Compares fusegrad's outputs and gradients with the formula in float64."""

import math
from collections.abc import Sequence
from functools import partial
from types import EllipsisType

import torch
from torch import Tensor

from .._core.benchmark import Dropout, Problem
from .._core.declaration import as_list

_CHUNK_ELEMENTS = 2**21
# Rounding dominates in 16 bits; in wider types, the order of summation.
_TOLERANCE = {torch.bfloat16: 2**-6, torch.float16: 2**-9, torch.float32: 1e-4, torch.float64: 1e-9}


class WrongResultError(Exception):
    """fusegrad disagrees with the formula."""


def check(problem: Problem) -> list[Tensor]:
    """Checks every element, a chunk of rows at a time, and returns the output gradients it drew."""
    call, kept = problem.fusegrad, None
    if problem.dropout:
        device = problem.inputs[problem.row_inputs[0]].device
        seed = torch.randint(2**62, (1,), device=device)
        call, kept = partial(call, seed=seed), _kept(problem.dropout, seed)
    outputs = as_list(call(*problem.inputs.values()))
    d_outputs = [torch.randn_like(output) for output in outputs]
    leaves = problem.leaves
    computed = _gradients(outputs, list(leaves.values()), d_outputs)
    gradients = dict(zip(leaves, computed, strict=True))

    compare = partial(_compare, absolute_tolerance=problem.absolute_tolerance)
    sums: dict[str, Tensor] = {}
    for rows in _chunks(problem):
        expected_outputs, expected_gradients = _reference(problem, rows, d_outputs, kept)
        for index, (output, expected) in enumerate(zip(outputs, expected_outputs, strict=True)):
            compare(f"output {index}", output[rows], expected)
        for name, expected in zip(leaves, expected_gradients, strict=True):
            if name in problem.row_inputs:
                compare(f"the gradient of {name}", gradients[name][rows], expected)
            else:
                sums[name] = sums[name] + expected if name in sums else expected
    for name, expected in sums.items():
        compare(f"the gradient of {name}", gradients[name], expected)
    return d_outputs


def _gradients(
    outputs: Sequence[Tensor], leaves: Sequence[Tensor], d_outputs: Sequence[Tensor]
) -> tuple[Tensor, ...]:
    return torch.autograd.grad(outputs, leaves, d_outputs) if leaves else ()


def _kept(dropout: Dropout, seed: Tensor) -> Tensor:
    """The mask comes from fusegrad itself, so dropping too much or nothing must be caught here."""
    kept = dropout.kept(seed)
    count = kept.numel()
    dropped = count - int(kept.count_nonzero())
    deviation = math.sqrt(count * dropout.ratio * (1 - dropout.ratio))
    # The second term allows a ratio held to 16 bits; the third, tiny counts.
    if abs(dropped - count * dropout.ratio) > 6 * deviation + count * 2**-16 + 3:
        raise WrongResultError(f"dropout zeroed {dropped / count:.4f}, not {dropout.ratio}")
    return kept


def _chunks(problem: Problem) -> Sequence[slice | EllipsisType]:
    if not problem.row_inputs:
        return [...]
    tensors = [problem.inputs[name] for name in problem.row_inputs]
    step = max(1, _CHUNK_ELEMENTS // max(tensor[0].numel() for tensor in tensors))
    return [slice(start, start + step) for start in range(0, len(tensors[0]), step)]


def _reference(
    problem: Problem, rows: slice | EllipsisType, d_outputs: Sequence[Tensor], kept: Tensor | None
) -> tuple[list[Tensor], tuple[Tensor, ...]]:
    inputs = []
    for name, tensor in problem.inputs.items():
        part = (tensor[rows] if name in problem.row_inputs else tensor).detach()
        part = part.double() if part.is_floating_point() else part
        inputs.append(part.requires_grad_(tensor.requires_grad))
    formula = problem.definition or problem.formula
    if problem.dropout and kept is not None:
        scale = kept[rows].double() / (1 - problem.dropout.ratio)
        formula = partial(formula, dropout=scale.mul)
    outputs = as_list(formula(*inputs))
    leaves = [tensor for tensor in inputs if tensor.requires_grad]
    return outputs, _gradients(outputs, leaves, [d[rows].double() for d in d_outputs])


@torch.no_grad()
def _compare(what: str, actual: Tensor, expected: Tensor, absolute_tolerance: float) -> None:
    """Element by element, since a norm of the error would hide one bad row in a million."""
    if actual.shape != expected.shape:
        raise WrongResultError(f"{what} has shape {list(actual.shape)}, not {list(expected.shape)}")
    relative = _TOLERANCE[actual.dtype]
    typical = float(expected.norm()) / math.sqrt(expected.numel())
    absolute = relative * (typical + torch.finfo(actual.dtype).tiny) + absolute_tolerance
    # Each piece costs a wait, which on a GPU takes longer than comparing a small one.
    length = _CHUNK_ELEMENTS * (16 if actual.is_cuda else 1)
    pieces = (tensor.flatten().split(length) for tensor in (actual, expected))
    for piece, truth in zip(*pieces, strict=True):
        close = torch.isclose(piece.double(), truth, rtol=relative, atol=absolute)
        if not close.all():
            got, wanted = float(piece[~close][0]), float(truth[~close][0])
            raise WrongResultError(f"{what} has {got:.6g} where the formula gives {wanted:.6g}")
