"""Products of float32 parameters with 16-bit activations.

The parameters are rounded to be multiplied, as autocast would round them. But their gradients come
from the kernels in float32, where a cast's backward would have them pass through 16 bits.
"""

import functools
from collections.abc import Sequence
from typing import Any, ClassVar

import torch
from torch import Tensor

from ..._core.declaration import Labels, Output
from ..._core.dtypes import widen
from ..._core.node import as_bits
from ..._core.operator import Operator, records_gradients
from ..._core.routing import is_dtensor
from ..._core.torch_private import transforms_active
from .product import (
    Product,
    asked_for,
    operand_gradients,
    save_for_second_order,
    save_operands,
    second_derivatives,
)


def _is_wide(operand: Tensor | None) -> bool:
    return operand is not None and operand.dtype == torch.float32


def _rounded(operands: Sequence[Any], dtype: torch.dtype) -> list[Any]:
    return [each.to(dtype) if _is_wide(each) else each for each in operands]


def _with_history(rounded: Tensor, wide: Tensor) -> Tensor:
    """The values of `rounded` in float32, whose gradient goes to `wide`."""
    wide = widen(wide)
    return widen(rounded.detach()) + (wide - wide.detach()).masked_fill(~wide.isfinite(), 0)


class MixedProduct(Operator):
    """`Plain` of tensors that are float32 or of `dtype`, which is its last argument."""

    Plain: ClassVar[type[Product]]
    dtype: torch.dtype

    @classmethod
    def multiply(cls, dtype: torch.dtype, *operands: Tensor | None) -> Tensor:
        wide = {
            name: each for name, each in zip(cls.names, operands, strict=False) if _is_wide(each)
        }
        cls.check.storages(**wide)
        if records_gradients(*wide.values()):
            return cls(*operands, dtype).run()  # type: ignore[call-arg]
        return cls.Plain.compute(*_rounded(operands, dtype))

    @classmethod
    def wide_gradients(
        cls, wide: int, grad: Tensor, a: Tensor, b: Tensor, wanted: int, transposed: int
    ) -> Any:
        """As the plain ones. Bit i of `wide` is set if operand i was float32."""
        with torch.no_grad():
            operands = _rounded((a, b), grad.dtype)
            outputs = cls.Plain.Derivative.compute(grad, *operands, wanted, transposed, 0, wide)
        if records_gradients(grad, a, b):
            _Gradients.apply(grad, a, b, (cls, wide, wanted, outputs))
        return outputs

    def _operands(self) -> list[Any]:
        return [getattr(self, name) for name in self.tensors]

    def _plain(self) -> Product:
        return self.Plain(*_rounded(self._operands(), self.dtype))

    def outputs(self) -> list[Output]:
        return self._plain().outputs()

    def labels(self) -> dict[str, Labels]:
        return self._plain().labels()

    def read_in_backward(self) -> tuple[str, ...]:
        return self.Plain(*self._operands()).read_in_backward()

    def formula(self) -> Tensor:
        operands = self._operands()
        return self.Plain.compute(
            *[
                None if each is None else _with_history(each.to(self.dtype), each)
                for each in operands
            ]
        )

    def route(self) -> Any:
        if is_dtensor(self.first_tensor()):
            return self.run_on_shards()
        if transforms_active():
            return self.evaluate()
        return _Product.apply(*self._operands(), (type(self), self.dtype))


class _Product(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, *arguments: Any) -> Tensor:
        *operands, (ctx.kind, dtype) = arguments
        rounded = _rounded(operands, dtype)
        ctx.set_materialize_grads(False)
        # As under autocast the copies are saved, so a parameter may be stepped before backward.
        save_operands(ctx, *rounded[:2])
        ctx.parameters = [each if _is_wide(each) else None for each in operands]
        return ctx.kind.Plain.compute(*rounded)

    @staticmethod
    def backward(ctx: Any, grad: Tensor | None) -> tuple[Any, ...]:
        if grad is None:
            return (None,) * len(ctx.needs_input_grad)
        operands, wide = list(ctx.saved_tensors), as_bits(tuple(map(_is_wide, ctx.parameters)))
        for index in range(2) if torch.is_grad_enabled() else ():
            if operands[index] is not None and wide >> index & 1:
                operands[index] = _with_history(operands[index], ctx.parameters[index])
        backward = functools.partial(ctx.kind.wide_gradients, wide)
        return *operand_gradients(ctx, backward, asked_for(ctx), grad, *operands), None


class _Gradients(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, grad: Tensor, a: Tensor, b: Tensor, others: Any) -> tuple[Tensor, ...]:
        (ctx.kind, ctx.wide, wanted, outputs), ctx.dtype = others, grad.dtype
        ctx.set_materialize_grads(False)
        save_for_second_order(ctx, grad, a, b, wanted, outputs)
        return outputs

    @staticmethod
    def backward(ctx: Any, *incoming: Tensor | None) -> tuple[Any, ...]:
        forward = functools.partial(ctx.kind.multiply, ctx.dtype)
        backward = functools.partial(ctx.kind.wide_gradients, ctx.wide)
        return *second_derivatives(ctx, incoming, forward, backward), None
