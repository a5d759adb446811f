"""The operators that the benchmark knows, and which of their cases a run takes."""

from collections.abc import Sequence

import torch

from .._core.benchmark import Benchmark, Case
from .._ops import gathered

_FOUND: list[Benchmark] = sorted(gathered("bench", "BENCHMARKS"), key=lambda each: not each.is_norm)
OPERATORS = {operator.name: operator for operator in _FOUND}

_SWEEP_WIDTHS = sorted(
    [2**power for power in range(4, 19)]
    + [3 * 2**power for power in (3, 5, 6, 7, 8, 9, 10, 12, 13, 15, 16)]
    + [50, 127, 1023, 4099, 5120, 50_257]
)
# On a GPU, far more than the cache holds.
_SWEEP_ELEMENTS = {"cuda": 2**27, "cpu": 2**22}


def sweep_shapes(device: torch.device, operators: Sequence[str] = ()) -> list[tuple[int, ...]]:
    if own := next((OPERATORS[name].sweep for name in operators if OPERATORS[name].sweep), None):
        return own[device.type]
    return [(_SWEEP_ELEMENTS[device.type] // width, width) for width in _SWEEP_WIDTHS]


class ShapeError(ValueError):
    """A shape with too many or too few sizes for an operator."""


def select(
    device: torch.device,
    operators: Sequence[str],
    substrings: Sequence[str],
    shapes: Sequence[tuple[int, ...]],
    dtype: torch.dtype,
) -> list[tuple[Benchmark, Case]]:
    """An empty filter keeps everything; `shapes` replace the operators' own cases."""
    named = [operator for operator in OPERATORS.values() if operator.name in operators]
    usual = [each for each in _FOUND if (each.is_norm if shapes else not each.by_name_only)]
    return [
        (operator, case)
        for operator in named or usual
        for case in _custom_cases(operator, shapes, dtype)
        or (operator.gpu_cases if device.type == "cuda" else operator.cpu_cases)
        if not substrings or any(substring in case.name for substring in substrings)
    ]


def _custom_cases(
    operator: Benchmark, shapes: Sequence[tuple[int, ...]], dtype: torch.dtype
) -> list[Case]:
    if any(len(shape) != len(operator.sizes) for shape in shapes):
        raise ShapeError(f"{operator.name} takes --shape {'x'.join(operator.sizes)}")
    return [
        Case(shape, dtype=dtype, variant=each) for shape in shapes for each in operator.variants
    ]
