"""How to compute logits, and the tensors that were made from them, when the time comes."""

import math
import weakref
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from ..._core.dtypes import FLOATS, in_own_dtype
from ..checkpoints import unpack_hook

aten = torch.ops.aten
# A linear layer's input, weight and bias: contiguous, and of one dtype.
Operands = tuple[Tensor, Tensor, Tensor | None]

PRODUCTS, QUOTIENTS = (aten.mul.Tensor, aten.mul.Scalar), (aten.div.Tensor, aten.div.Scalar)
TANH, CAST, CLONE = aten.tanh.default, aten._to_copy.default, aten.clone.default


class View(NamedTuple):
    """Where a tensor's elements lie in a contiguous one."""

    shape: Sequence[int]
    strides: Sequence[int]
    offset: int

    @classmethod
    def of(cls, tensor: Tensor) -> "View":
        return cls(tensor.shape, tensor.stride(), int(tensor.storage_offset()))

    def of_values(self, values: Tensor) -> Tensor:
        return values.as_strided(*self)

    def has_whole_rows(self, classes: int) -> bool:
        """Whether its last dimension is the classes, all of them and in order."""
        if not self.shape or self.shape[-1] != classes or self.strides[-1] != 1:
            return False
        steps = (
            step for size, step in zip(self.shape[:-1], self.strides, strict=False) if size > 1
        )
        return all(step % classes == 0 for step in (self.offset, *steps))

    def of_inputs(self, inputs: Tensor, classes: int) -> Tensor:
        """The inputs from which these whole rows of logits come."""
        width = inputs.shape[-1]
        strides = [step // classes * width for step in self.strides[:-1]]
        shape, offset = (*self.shape[:-1], width), self.offset // classes * width
        # Those that an earlier step took may start anywhere in their memory.
        rows = inputs.as_strided(shape, (*strides, 1), inputs.storage_offset() + offset)
        is_all = rows.is_contiguous() and rows.numel() == inputs.numel()
        # The gradient of a plain view takes no pass.
        return inputs.view(shape) if is_all else rows.contiguous()


class Step(NamedTuple):
    """An elementwise operator, on a view of what the step before gave."""

    view: View
    operator: Any
    # A number, or for a cast the dtype.
    argument: Any

    def run(self, values: Tensor) -> Tensor:
        values = self.view.of_values(values)
        if self.operator is CAST:
            return values.to(self.argument, copy=True, memory_format=torch.contiguous_format)
        arguments = () if self.argument is None else (self.argument,)
        return self.operator(values, *arguments).contiguous()


def evaluated(operands: Operands, steps: Sequence[Step] = ()) -> Tensor:
    with in_own_dtype(operands[0]):
        return _after(steps, functional.linear(*operands).contiguous())


def _after(steps: Sequence[Step], values: Tensor) -> Tensor:
    for step in steps:
        values = step.run(values)
    return values


def scale_and_cap(steps: Sequence[Step], dtype: torch.dtype) -> tuple[float, float | None] | None:
    """The `logit_scale` and `softcap` that the steps come to, if the loss has a form for them."""
    inner, outer = None, 1.0
    for _, operator, argument in steps:
        if operator in PRODUCTS:
            outer *= argument
        elif operator in QUOTIENTS:
            outer *= 1 / argument if argument else math.inf
        elif operator is TANH:
            if inner is not None:
                return None
            inner, outer = outer, 1.0
        elif operator is CAST and not _loses_nothing(dtype, argument):
            return None
    scale = outer if inner is None else inner * outer
    if not all(2.0**-30 < abs(each) < 2.0**30 for each in (scale, outer)):
        return None
    return scale, None if inner is None else abs(outer)


def _loses_nothing(dtype: torch.dtype, cast: torch.dtype) -> bool:
    """Whether the loss, which is in float32 unless its input is wider, serves for this cast."""
    return cast == dtype or (cast == torch.float32 and dtype in FLOATS and dtype.itemsize == 2)


@dataclass
class Tracked:
    """The operands with their history, until the logits are computed."""

    operands: Operands | None


class Product:
    """One call of a head. Its buffers are all computed at once, so none sees another's changes."""

    def __init__(self, operands: Operands, tracked: Tracked) -> None:
        input, weight, bias = operands
        self.rows, (self.classes, self.width) = input.shape[:-1].numel(), weight.shape
        self.dtype = input.dtype
        self._operands: Operands | None = (
            input.detach(),
            weight.detach(),
            None if bias is None else bias.detach(),
        )
        self._tracked, self._hook = weakref.ref(tracked), id(unpack_hook())
        self.buffers = weakref.WeakSet[Buffer]()
        # What became of it, for `explain_patch`.
        self.reader: str | None = None
        self.has_fused_loss = False

    def operands(self) -> Operands:
        assert self._operands is not None
        return self._operands

    def is_outside_checkpoint(self) -> bool:
        """Whether the running code may be run again without it, when it has been computed."""
        hook = unpack_hook()
        return hook is not None and id(hook) != self._hook

    def evaluate(self, reader: str) -> None:
        with torch.inference_mode(False), torch.no_grad():
            logits = evaluated(self.operands())
            with in_own_dtype(logits):
                results = [(each, _after(each.steps, logits)) for each in self.buffers]
        for buffer, values in results:
            buffer.values = values
        self._operands, self.reader = None, reader
        if tracked := self._tracked():
            tracked.operands = None


class Buffer:
    """The memory that a lazy tensor and its views share. `values` is None until it is read."""

    def __init__(self, product: Product, steps: tuple[Step, ...] = ()) -> None:
        self.product, self.steps = product, steps
        self.values: Tensor | None = None
        product.buffers.add(self)

    def read(self, reader: str) -> Tensor:
        if self.values is None:
            self.product.evaluate(reader)
        assert self.values is not None
        return self.values
