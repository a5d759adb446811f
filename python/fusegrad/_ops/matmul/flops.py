"""The products' arithmetic, for `FlopCounterMode` and for compile's choice of what to recompute."""

import math
from collections.abc import Sequence
from typing import Any

from torch.utils.flop_counter import register_flop_formula

Shape = Sequence[int]


def _forward(a: Shape, *_: Any, out_shape: Shape, **__: Any) -> int:
    return 2 * math.prod(out_shape) * a[-1]


def _backward(grad: Shape, a: Shape, _b: Shape, wanted: int = 3, *_: Any, **__: Any) -> int:
    """As in PyTorch, a bias counts for nothing."""
    return (wanted & 3).bit_count() * _forward(a, out_shape=grad)


def register_flops(forward: Any, backward: Any) -> None:
    register_flop_formula(forward.overloadpacket)(_forward)
    register_flop_formula(backward.overloadpacket)(_backward)
