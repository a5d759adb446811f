"""The operators that the benchmark knows, and which of their cases a run takes."""

from collections.abc import Sequence

import torch

from ._model import Case, Operator
from ._norm_multiply_dropout import NORM_MULTIPLY_DROPOUT
from ._norms import NORMS

OPERATORS = {operator.name: operator for operator in (NORM_MULTIPLY_DROPOUT, *NORMS)}

_SWEEP_WIDTHS = sorted(
    [2**power for power in range(4, 19)]
    + [3 * 2**power for power in (3, 5, 6, 7, 8, 9, 10, 12, 13, 15, 16)]
    + [50, 127, 1023, 4099, 5120, 50_257]
)
# On a GPU, far more than the cache holds.
_SWEEP_ELEMENTS = {"cuda": 2**27, "cpu": 2**22}


def sweep_shapes(device: torch.device) -> list[tuple[int, int]]:
    return [(_SWEEP_ELEMENTS[device.type] // width, width) for width in _SWEEP_WIDTHS]


def select(
    device: torch.device,
    operators: Sequence[str],
    substrings: Sequence[str],
    shapes: Sequence[tuple[int, int]],
    dtype: torch.dtype,
) -> list[tuple[Operator, Case]]:
    """An empty filter keeps everything; `shapes` replace the operators' own cases."""
    custom = [Case(shape, dtype=dtype) for shape in shapes]
    return [
        (operator, case)
        for operator in OPERATORS.values()
        if not operators or operator.name in operators
        for case in custom or (operator.gpu_cases if device.type == "cuda" else operator.cpu_cases)
        if not substrings or any(substring in case.name for substring in substrings)
    ]
