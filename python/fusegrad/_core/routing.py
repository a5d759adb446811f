"""Decides who serves a call: the kernels, the portable formulas or PyTorch's own functions."""

import contextlib
import functools
import sys
import warnings
from collections.abc import Iterator

import torch
from torch import Tensor
from torch.nn import Parameter

from . import native
from .torch_private import is_exporting, tracing_forward_mode, transforms_active

PLAIN_TYPES = frozenset((Tensor, Parameter))
# PyTorch is retiring TorchScript.
is_jit_tracing = getattr(torch.jit, "is_tracing", lambda: False)
_portable_depth = 0


@contextlib.contextmanager
def portable() -> Iterator[None]:
    """Runs the operators from plain ATen calls, as on a device that has no kernels here.

    It helps to rule the kernels out while debugging, and holds for all the threads of the process.
    Results are the kernels' up to rounding, and masks bit for bit.

    >>> with fusegrad.portable():
    ...     fusegrad.dot(torch.ones(3), torch.ones(3))
    tensor(3.)
    """
    global _portable_depth
    _portable_depth += 1
    try:
        yield
    finally:
        _portable_depth -= 1


def portable_requested() -> bool:
    return _portable_depth > 0


def traces_formulas() -> bool:
    """Whether a graph that is being traced must hold the formulas, and not the operators."""
    return portable_requested() or tracing_forward_mode() or is_exporting()


def _has_own_hook(kind: type) -> bool:
    for base in kind.__mro__:
        if "__torch_function__" in base.__dict__:
            # Parameter's is the marker with which a subclass turns the protocol off.
            hook = base.__dict__["__torch_function__"]
            return base is not Tensor and hook is not Parameter.__torch_function__
    return False


def overrides_pytorch(*arguments: object) -> bool:
    """Whether one gives PyTorch's functions its own meaning, as a quantised weight does."""
    for argument in arguments:
        kind = type(argument)
        is_usual = kind in PLAIN_TYPES or argument is None
        # A DTensor has no hook, and Dynamo cannot look through its class for one.
        if not is_usual and not is_dtensor(argument) and _has_own_hook(kind):
            return True
    return False


def is_dtensor(argument: object) -> bool:
    """Without the slow import of its module: until that has happened, there is none."""
    if type(argument) in PLAIN_TYPES:
        return False
    kind = getattr(sys.modules.get("torch.distributed.tensor"), "DTensor", None)
    return kind is not None and isinstance(argument, kind)


def is_captured(tensor: Tensor) -> bool:
    """Whether a CUDA graph is recording the calls on it, so that none may wait for the GPU."""
    return tensor.is_cuda and torch.cuda.is_current_stream_capturing()


def _has_own_operators(kind: type) -> bool:
    """Such a subclass knows ATen's operators only, unless it is a tracer's."""
    for base in kind.__mro__:
        if base is not Tensor and "__torch_dispatch__" in base.__dict__:
            return not base.__module__.startswith("torch._subclasses.")
    return False


def _is_ordinary(tensor: Tensor) -> bool:
    """Whether it is dense, and leaves PyTorch's functions as they are."""
    kind = type(tensor)
    is_known = kind in PLAIN_TYPES or is_dtensor(tensor)
    if not is_known and (
        not issubclass(kind, Tensor) or overrides_pytorch(tensor) or _has_own_operators(kind)
    ):
        return False
    return tensor.layout == torch.strided and not tensor.is_nested


def are_ordinary(input: Tensor, *parameters: Tensor | None) -> bool:
    """Whether a module may hand them to our operators in place of PyTorch's."""
    # `torch.jit.trace`, and the ONNX export built on it, need PyTorch's own operators.
    if is_jit_tracing() or not _is_ordinary(input):
        return False
    for parameter in parameters:
        if parameter is None:
            continue
        if not _is_ordinary(parameter) or parameter.device != input.device:
            return False
        is_plain = type(parameter) in PLAIN_TYPES and type(input) in PLAIN_TYPES
        if not is_plain and is_dtensor(parameter) != is_dtensor(input):
            return False
    return True


@functools.cache
def _gpu_has_kernels(index: int) -> bool:
    obstacle = native.cuda_obstacle(index)
    if obstacle:
        warnings.warn(
            f"fusegrad takes its slow portable path on cuda:{index}: {obstacle}. "
            "See `python -m fusegrad info`.",
            stacklevel=2,
        )
    return not obstacle


def needs_formula(tensor: Tensor) -> bool:
    """The kernels give values and first reverse-mode derivatives; the formulas give the rest."""
    if _portable_depth > 0 or transforms_active():
        return True
    return not (tensor.is_cpu or (tensor.is_cuda and _gpu_has_kernels(tensor.get_device())))


def kernel_suffices(first: Tensor) -> bool:
    """Whether a call with this first argument needs neither autograd nor a formula."""
    return type(first) in PLAIN_TYPES and not torch.is_grad_enabled() and not needs_formula(first)
