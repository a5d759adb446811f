"""Runs the operators on the local shards of DTensors. Imported when the first one arrives.

A rule names the dimensions that its operator can split. Autograd sees only the local call and the
steps to and from it, so what a backward pass saves, such as a mask, never leaves its rank.
"""

from collections.abc import Callable, Sequence
from typing import Any

from .._ops.operator import Operator
from . import norms, products, slices, tables
from .call import Call

_RULES: dict[str, Callable[[Call], Any]] = {
    **norms.RULES,
    **products.RULES,
    **slices.RULES,
    **tables.RULES,
}


def _replicated(call: Call) -> Any:
    """For the backward operators that only `torch.ops` can hand a DTensor."""
    call.split({}, [() for _ in call.infer()])
    return call.run()


def run_on_shards(operator: Operator, arguments: Sequence[Any]) -> Any:
    return _RULES.get(operator.name, _replicated)(Call(operator, arguments))
