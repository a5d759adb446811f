"""Looks through the module in which Hugging Face's `kernels` package wraps a function.

The wrapper calls the function until `kernelize` gives the model another. It finds that out through
a context variable, which no sandbox can follow.
"""

from types import FunctionType
from typing import Any

from torch.nn import Module

from ..sandbox import home_of
from .calling import only_runs_forward

_ACTIVE = "_ACTIVE_KERNEL_FUNCS"


def wrapped_function(value: Any) -> Any:
    """None if `value` is no such wrapper, or is of a version that chooses in another way."""
    forward = type(value).forward if issubclass(type(value), Module) else None
    if type(forward) is not FunctionType or not home_of(forward).startswith("kernels."):
        return None
    code = forward.__code__
    if "func" not in code.co_freevars or (code.co_names and _ACTIVE not in code.co_names):
        return None
    return (forward.__closure__ or ())[code.co_freevars.index("func")].cell_contents


def calls_its_function(wrapper: Any) -> bool:
    forward = type(wrapper).forward
    active = forward.__globals__.get(_ACTIVE)
    chosen = ((active and active.get()) or {}).get(id(wrapper), (wrapper,))[0]
    return all(
        getattr(each.forward, "__func__", None) is forward and only_runs_forward(each)
        for each in (wrapper, chosen)
    )
