"""Products of float32 parameters with 16-bit activations.

The parameters are rounded to be multiplied, as autocast would round them. But their gradients come
from the kernels in float32, where a cast's backward would have them pass through 16 bits.
"""

import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from .._routing import is_dtensor
from .._torch_private import gradients_asked_for, transforms_active
from .casts import widen
from .operator import Operator, records_gradients
from .product import ProductGradients, describe_operands, operand_gradients, second_derivatives


def _is_wide(operand: Tensor | None) -> bool:
    return operand is not None and operand.dtype == torch.float32


def _rounded(operands: Sequence[Any], dtype: torch.dtype) -> list[Any]:
    return [each.to(dtype) if _is_wide(each) else each for each in operands]


def _with_history(rounded: Tensor, wide: Tensor) -> Tensor:
    """The values of `rounded` in float32, whose gradient goes to `wide`."""
    wide = widen(wide)
    return widen(rounded.detach()) + (wide - wide.detach()).masked_fill(~wide.isfinite(), 0)


class MixedProduct(Operator):
    """`forward` of operands that are float32 or of `dtype`, which is its last argument."""

    def __init__(self, schema: str, forward: Operator, backward: Operator) -> None:
        def fake(*arguments: Any) -> Tensor:
            return forward.fake(*_rounded(arguments[:-1], arguments[-1]))

        super().__init__(schema, fake=fake, formula=self._formula)
        self.forward, self.backward = forward, backward

    def multiply(self, dtype: torch.dtype, *operands: Tensor | None) -> Tensor:
        wide = {
            name: each for name, each in zip(self.names, operands, strict=False) if _is_wide(each)
        }
        self.forward.check.storages(**wide)
        if records_gradients([*wide.values()]):
            return self(*operands, dtype)
        return self.forward(*_rounded(operands, dtype))

    def differentiate(self, wide: int, grad: Tensor, *arguments: Any) -> tuple[Tensor, ...]:
        """As `backward`. Bit i of `wide` is set if operand i was float32."""
        a, b, wanted, transposed, *_ = arguments
        with torch.no_grad():
            outputs = self.backward(
                grad, *_rounded((a, b), grad.dtype), wanted, transposed, 0, wide
            )
        if records_gradients((grad, a, b)):
            _Gradients.apply(grad, a, b, ((wanted, self, wide), outputs))
        return outputs

    def _formula(self, *arguments: Any) -> Tensor:
        *operands, dtype = arguments
        self.fake(*arguments)
        wide = [None if each is None else _with_history(each.to(dtype), each) for each in operands]
        return self.forward(*wide).to(dtype)

    def _route(self, arguments: Sequence[Any]) -> Any:
        if is_dtensor(arguments[0]):
            return self.on_shards(arguments)
        if transforms_active():
            return self._formula(*arguments)
        return _Product.apply(*arguments[:-1], (self, arguments[-1]))


class _Product(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, *arguments: Any) -> Tensor:
        *operands, (ctx.product, dtype) = arguments
        rounded, needs = _rounded(operands, dtype), ctx.needs_input_grad
        # As under autocast the copies are saved, so a parameter may be stepped before backward.
        ctx.save_for_backward(rounded[0] if needs[1] else None, rounded[1] if needs[0] else None)
        ctx.parameters = [each if _is_wide(each) else None for each in operands]
        describe_operands(ctx, *operands[:2])
        return ctx.product.forward(*rounded)

    @staticmethod
    def backward(ctx: Any, grad: Tensor | None) -> tuple[Any, ...]:
        if grad is None:
            return (None,) * len(ctx.needs_input_grad)
        operands = list(ctx.saved_tensors)
        wide = sum(_is_wide(each) << index for index, each in enumerate(ctx.parameters))
        for index in range(2) if torch.is_grad_enabled() else ():
            if operands[index] is not None and wide >> index & 1:
                operands[index] = _with_history(operands[index], ctx.parameters[index])
        backward = functools.partial(ctx.product.differentiate, wide)
        mask = gradients_asked_for(ctx)[:-1]
        return *operand_gradients(ctx, backward, mask, grad, *operands), None


class _Gradients(ProductGradients):
    @staticmethod
    def forward(ctx: Any, *arguments: Any) -> tuple[Tensor, ...]:
        (_, ctx.product, ctx.wide), ctx.dtype = arguments[-1][0], arguments[0].dtype
        return ProductGradients.forward(ctx, *arguments)

    @staticmethod
    def backward(ctx: Any, *incoming: Tensor | None) -> tuple[Any, ...]:
        forward = functools.partial(ctx.product.multiply, ctx.dtype)
        backward = functools.partial(ctx.product.differentiate, ctx.wide)
        return second_derivatives(ctx, incoming, forward, backward)
