"""Padding a jagged batch and the reverse, which are each other's derivative."""

from typing import Any

import torch
from torch import Tensor

from ..._core.checks import Check
from ..._core.declare import SymInt, declare
from ..._core.dtypes import FLOATS, ID_DTYPES, dtype_name
from ..._core.fields import IDS, Sizes, like, result, tensor
from ..._core.operator import Operator
from ..._core.routing import is_dtensor
from ..._core.symbolic import is_known
from .offsets import check_max_length, check_offsets, lengths_of, padded, unpadded

_KERNEL_DTYPES = (*FLOATS, *ID_DTYPES, torch.uint8)


class _Move(Operator):
    """The kernels take the usual dtypes, and the formulas any other."""

    splits = ("*row",)
    saves = ("offsets",)

    def suits_kernel(self) -> bool:
        return self.first_tensor().dtype in _KERNEL_DTYPES

    def run(self) -> Any:
        self.check.tensor(self.names[0], first := self.first_tensor())
        if self.suits_kernel():
            return super().run()
        self.check_tensors()
        return self.run_on_shards() if is_dtensor(first) else self.evaluate()


@declare("jagged_pad")
class Pad(_Move):
    values: Tensor = tensor("t *row", grad=True)
    offsets: Tensor = tensor("edges", IDS)
    max_length: SymInt
    fill: float = 0.0

    dense: Tensor = result("b n *row", like("values"))

    check = Check("pad")

    def formula(self) -> Tensor:
        lengths_of(self.check, self.offsets, self.values.shape[0], self.max_length)
        return padded(self.values, self.offsets, self.max_length, self.fill)

    def sizes(self) -> Sizes:
        self.check.dimensions("offsets", self.offsets, 1)
        return {"b": self.offsets.shape[0] - 1, "n": self.max_length}

    def check_options(self) -> None:
        check_offsets(self.check, self.offsets)
        check_max_length(self.check, "max_length", self.max_length)
        dtype, fill = self.values.dtype, self.fill
        if not (dtype.is_floating_point or dtype.is_complex or dtype == torch.bool):
            limits = torch.iinfo(dtype)
            if not limits.min <= fill <= limits.max or fill % 1 != 0:
                name = dtype_name(dtype)
                raise self.check.error(f"fill must be a value of {name}, but is {fill:g}")

    def suits_kernel(self) -> bool:
        # The dispatcher would round a larger integer to a float.
        is_exact = isinstance(self.fill, float) or abs(self.fill) <= 2**53
        return is_exact and super().suits_kernel()

    def remember(self, ctx: Any, outputs: Any) -> None:
        ctx.total = self.values.shape[0]

    @classmethod
    def backward(cls, ctx: Any, *incoming: Any) -> Any:
        return (Unpad.compute(incoming[0], *ctx.saved_tensors, ctx.total),)


@declare("jagged_unpad")
class Unpad(_Move):
    dense: Tensor = tensor("b n *row", grad=True)
    offsets: Tensor = tensor("edges", IDS)
    total: SymInt

    values: Tensor = result("t *row", like("dense"))

    check = Check("unpad")

    def formula(self) -> Tensor:
        lengths_of(self.check, self.offsets, self.total, self.dense.shape[1])
        return unpadded(self.dense, self.offsets, self.total)

    def sizes(self) -> Sizes:
        self.check.at_least_dimensions("dense", self.dense, 2)
        self.check.dimensions("offsets", self.offsets, 1)
        return {"edges": self.dense.shape[0] + 1, "t": self.total}

    def check_options(self) -> None:
        check_max_length(self.check, "the length of dense", self.dense.shape[1])
        if is_known(self.total < 0):
            raise self.check.error(f"total must not be negative, but is {self.total}")

    def remember(self, ctx: Any, outputs: Any) -> None:
        ctx.max_length = self.dense.shape[1]

    @classmethod
    def backward(cls, ctx: Any, *incoming: Any) -> Any:
        return (Pad.compute(incoming[0], *ctx.saved_tensors, ctx.max_length, 0.0),)


def pad(values: Tensor, offsets: Tensor, max_length: int, fill: float = 0) -> Tensor:
    """Pads sequences that lie end to end to one length. It does not wait for a GPU.

        dense[b, n] = values[offsets[b] + n] if n < offsets[b + 1] - offsets[b], else fill

    A sequence that is longer than `max_length` is an error, and is never cut short. Floats, int32,
    int64 and uint8 have kernels, and other dtypes go through ATen's indexing.

    Shapes: `values` is `[T, ...]` of any dtype, `offsets` is `[B + 1]`, and `dense` is
    `[B, max_length, ...]`.

    >>> fusegrad.jagged.pad(torch.tensor([1, 2, 3]), torch.tensor([0, 1, 3]), 2)
    tensor([[1, 0],
            [2, 3]])
    """
    Pad.check.number("fill", fill)
    return Pad(values, offsets, Pad.check.integer("max_length", max_length), fill).run()


def unpad(dense: Tensor, offsets: Tensor, total: int) -> Tensor:
    """The reverse of `pad`. Rows that belong to no sequence are zeros.

        values[offsets[b] + n] = dense[b, n]

    Shapes: `dense` is `[B, N, ...]` of any dtype, `offsets` is `[B + 1]`, and `values` is
    `[total, ...]`.

    >>> fusegrad.jagged.unpad(torch.tensor([[1, 9], [2, 3]]), torch.tensor([0, 1, 3]), 4)
    tensor([1, 2, 3, 0])
    """
    return Unpad(dense, offsets, Unpad.check.integer("total", total)).run()
