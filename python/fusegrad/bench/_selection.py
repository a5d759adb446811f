"""The operators that the benchmark knows, and which of their cases a run takes."""

from collections.abc import Sequence

import torch

from ._embeddings import EMBEDDINGS
from ._model import Case, Operator
from ._norm_multiply_dropout import NORM_MULTIPLY_DROPOUT
from ._norms import NORMS
from ._product_sweep import PRODUCT_SWEEP
from ._products import LINEAR, MATMUL
from ._slices import SLICES

# To these a shape means the same thing, so they take `--shape` and `--sweep` without being named.
_ROW_OPERATORS = (NORM_MULTIPLY_DROPOUT, *NORMS)
OPERATORS = {
    operator.name: operator
    for operator in (*_ROW_OPERATORS, *EMBEDDINGS, *SLICES, MATMUL, LINEAR, PRODUCT_SWEEP)
}

_SWEEP_WIDTHS = sorted(
    [2**power for power in range(4, 19)]
    + [3 * 2**power for power in (3, 5, 6, 7, 8, 9, 10, 12, 13, 15, 16)]
    + [50, 127, 1023, 4099, 5120, 50_257]
)
# On a GPU, far more than the cache holds.
_SWEEP_ELEMENTS = {"cuda": 2**27, "cpu": 2**22}


def sweep_shapes(device: torch.device) -> list[tuple[int, int]]:
    return [(_SWEEP_ELEMENTS[device.type] // width, width) for width in _SWEEP_WIDTHS]


class ShapeError(ValueError):
    """A shape with too many or too few sizes for an operator."""


def select(
    device: torch.device,
    operators: Sequence[str],
    substrings: Sequence[str],
    shapes: Sequence[tuple[int, ...]],
    dtype: torch.dtype,
) -> list[tuple[Operator, Case]]:
    """An empty filter keeps everything; `shapes` replace the operators' own cases."""
    named = [operator for operator in OPERATORS.values() if operator.name in operators]
    usual = [operator for operator in OPERATORS.values() if not operator.by_name_only]
    return [
        (operator, case)
        for operator in named or (_ROW_OPERATORS if shapes else usual)
        for case in _custom_cases(operator, shapes, dtype)
        or (operator.gpu_cases if device.type == "cuda" else operator.cpu_cases)
        if not substrings or any(substring in case.name for substring in substrings)
    ]


def _custom_cases(
    operator: Operator, shapes: Sequence[tuple[int, ...]], dtype: torch.dtype
) -> list[Case]:
    if any(len(shape) != len(operator.sizes) for shape in shapes):
        raise ShapeError(f"{operator.name} takes --shape {'x'.join(operator.sizes)}")
    return [
        Case(shape, dtype=dtype, variant=each) for shape in shapes for each in operator.variants
    ]
