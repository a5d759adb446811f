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
from .product import Product, asked_for, operand_gradients, save_operands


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
    # The operands as they were multiplied.
    rounded: list[Any]

    @classmethod
    def multiply(cls, dtype: torch.dtype, *operands: Tensor | None) -> Tensor:
        wide = {name: t for name, t in zip(cls.names, operands, strict=False) if _is_wide(t)}
        cls.check.storages(**wide)
        if records_gradients(*wide.values()):
            return cls(*operands, dtype).run()  # type: ignore[call-arg]
        return cls.Plain.compute(*_rounded(operands, dtype))

    @classmethod
    def wide_gradients(
        cls, wide: int, grad: Tensor, a: Tensor, b: Tensor, wanted: int, transposed: int
    ) -> Any:
        """As the plain ones. Bit i of `wide` is set if operand i was float32."""
        kind: Any = cls.Plain.Derivative
        options = wanted, transposed, 0, wide
        with torch.no_grad():
            outputs = kind.compute(grad, *_rounded((a, b), grad.dtype), *options)
        if records_gradients(grad, a, b):
            kind(grad, a, b, *options).attach(outputs)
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
        given = self._operands()
        rounded = [None if t is None else _with_history(t.to(self.dtype), t) for t in given]
        return self.Plain.compute(*rounded)

    def route(self) -> Any:
        if is_dtensor(self.first_tensor()):
            return self.run_on_shards()
        if transforms_active():
            return self.evaluate()
        with torch.no_grad():
            self.rounded = _rounded(self._operands(), self.dtype)
            # The formula's result may be a view, which could then not be changed in place.
            y = self.Plain.compute(*self.rounded).detach()
        return self.attach(y) if records_gradients(*self._operands()) else y

    def remember(self, ctx: Any, outputs: Any) -> None:
        # As under autocast the copies are saved, so a parameter may be stepped before backward.
        save_operands(ctx, *self.rounded[:2])
        ctx.parameters = [each if _is_wide(each) else None for each in self._operands()]

    @classmethod
    def backward(cls, ctx: Any, *incoming: Any) -> Any:
        operands, wide = list(ctx.saved_tensors), as_bits(tuple(map(_is_wide, ctx.parameters)))
        for index in range(2) if torch.is_grad_enabled() else ():
            if operands[index] is not None and wide >> index & 1:
                operands[index] = _with_history(operands[index], ctx.parameters[index])
        backward = functools.partial(cls.wide_gradients, wide)
        return operand_gradients(ctx, backward, asked_for(ctx), incoming[0], *operands)
