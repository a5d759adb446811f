"""Questions about sizes that may be symbolic, or may depend on data."""

from collections.abc import Sequence
from typing import Any

import torch


def is_known(condition: Any) -> bool:
    """False where it depends on data that a trace has not got. The kernels check again."""
    if isinstance(condition, bool) and not torch.compiler.is_dynamo_compiling():
        return condition
    # The import is slow, and a trace has already paid for it.
    from torch.fx.experimental.symbolic_shapes import guard_or_false

    return guard_or_false(condition)


def is_certain(condition: Any) -> bool:
    """Whether it holds in every call that a trace serves. It adds no guard."""
    if isinstance(condition, bool) and not torch.compiler.is_dynamo_compiling():
        return condition
    from torch.fx.experimental.symbolic_shapes import statically_known_true

    return statically_known_true(condition)


def shapes_differ(first: Sequence[int], second: Sequence[int]) -> bool:
    """Whether the shapes are known to differ."""
    pairs = zip(first, second, strict=False)
    return len(first) != len(second) or any(is_known(a != b) for a, b in pairs)


def greater(first: Any, second: Any) -> Any:
    """Dynamo makes the built-in symbolic itself, and some versions refuse PyTorch's on integers."""
    return (max if torch.compiler.is_dynamo_compiling() else torch.sym_max)(first, second)
