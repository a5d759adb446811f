"""What `matmul` and `linear` share: dtypes, conjugates and derivatives of every order.

A product and its two gradients are the three partial derivatives of `Σ grad * (a @ b)`. That is
linear in each tensor, so a derivative of one is another, with the incoming gradient as a factor.
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, ClassVar

import torch
from torch import Tensor
from torch.utils.flop_counter import register_flop_formula

from ..._core.checks import Check
from ..._core.declaration import Output
from ..._core.declare import library
from ..._core.dtypes import FLOATS, HALVES, dtype_name
from ..._core.gradients import unwanted
from ..._core.node import as_bits, only
from ..._core.operator import Operator
from ..._core.routing import PLAIN_TYPES
from ..._core.symbolic import is_known
from ..._core.torch_private import gradients_asked_for

# Below this product of the operands' sizes, a gradient costs less than asking whether it is needed.
_WORTH_ASKING = 2**16
_DTYPES = frozenset((*FLOATS, torch.complex64, torch.complex128))


def lack_kernels(a: Tensor, b: Tensor) -> bool:
    """Integer, sparse and nested products are PyTorch's."""
    if a.layout != torch.strided or b.layout != torch.strided or a.is_nested or b.is_nested:
        return True
    return a.dtype not in _DTYPES and a.dtype == b.dtype


def check_operands(check: Check, **operands: Tensor | None) -> None:
    """The first sets the dtype and the device."""
    (first_name, first), *others = [
        (name, tensor) for name, tensor in operands.items() if tensor is not None
    ]
    if first.dtype not in _DTYPES:
        raise check.error(
            f"{first_name} must be a floating-point or complex tensor, "
            f"but is {dtype_name(first.dtype)}"
        )
    for name, tensor in others:
        check.device(name, tensor, first)
        check.dtype(name, tensor, first.dtype)


def shapes_error(check: Check, requirement: str, a: Tensor, b: Tensor) -> Exception:
    return check.error(f"{requirement}, but have shapes {list(a.shape)} and {list(b.shape)}")


class _Conjugating(Operator):
    """Bit i of `conjugated` stands for the conjugate bit of argument i.

    The stable ABI cannot read those bits, and resolving them would copy the tensors.
    """

    conjugated: int

    @classmethod
    def from_dispatcher(cls, *arguments: Any) -> Any:
        call = cls(*arguments)
        for index, name in enumerate(call.tensors):
            if call.conjugated >> index & 1:
                setattr(call, name, getattr(call, name).conj())
        call.conjugated = 0
        return call

    @classmethod
    def with_conjugate_bits(cls, *arguments: Any) -> Any:
        call = cls(*arguments)
        for index, name in enumerate(call.tensors):
            if (given := getattr(call, name)) is not None and given.is_conj():
                setattr(call, name, given.conj())
                call.conjugated ^= 1 << index
        return call.kernel.dispatch(*call.arguments().values())


class Product(_Conjugating):
    """Its first two arguments are the operands. A third tensor is a bias."""

    Derivative: ClassVar[type["ProductGradients"]]

    def operands(self) -> tuple[Tensor, Tensor]:
        return getattr(self, self.names[0]), getattr(self, self.names[1])

    def remember(self, ctx: Any, outputs: Any) -> None:
        save_operands(ctx, *self.operands())

    @classmethod
    def backward(cls, ctx: Any, *incoming: Any) -> Any:
        backward = cls.Derivative.compute
        return operand_gradients(ctx, backward, asked_for(ctx), incoming[0], *ctx.saved_tensors)

    def read_in_backward(self) -> tuple[str, ...]:
        a, b = self.operands()
        return self.names[:1] * b.requires_grad + self.names[1:2] * a.requires_grad


class ProductGradients(_Conjugating):
    """Its first arguments are `grad` and the operands. In the options, bit i is for gradient i."""

    Forward: ClassVar[type[Product]]
    # Takes the place of `Forward` in the derivatives of `wide` gradients.
    Mixed: ClassVar[Any]
    grad: Tensor
    wanted: int
    # The gradient's last two dimensions are exchanged in memory.
    transposed: int
    # It is float32, if its operand has 16 bits.
    wide: int

    def operands(self) -> tuple[Tensor, Tensor]:
        return getattr(self, self.names[1]), getattr(self, self.names[2])

    def shapes(self) -> list[Sequence[int]]:
        """Checks the arguments, and gives the shape of each gradient."""
        raise NotImplementedError

    def outputs(self) -> list[Output]:
        return [
            Output(shape if self.wanted >> index & 1 else None, self.dtype_of(index))
            for index, shape in enumerate(self.shapes())
        ]

    def dtype_of(self, index: int) -> torch.dtype:
        is_wide = self.wide >> index & 1 and self.grad.dtype in HALVES
        return torch.float32 if is_wide else self.grad.dtype

    def factors(self, index: int, *tensors: Tensor) -> list[Tensor]:
        """For the formula, in the dtype of that gradient."""
        return [each.to(self.dtype_of(index)) for each in tensors]

    def fake(self) -> tuple[Tensor, ...]:
        return self._laid_out(super().fake())

    def evaluate(self) -> tuple[Tensor, ...]:
        return self._laid_out(super().evaluate())

    def _laid_out(self, gradients: Any) -> tuple[Tensor, ...]:
        exchanges = [
            self.transposed >> i & 1 and each.dim() >= 2 for i, each in enumerate(gradients)
        ]
        pairs = zip(gradients, exchanges, strict=True)
        return tuple([each.mT.contiguous().mT if turns else each for each, turns in pairs])

    def uses_node(self) -> bool:
        return self.wide == 0

    def remember(self, ctx: Any, outputs: Any) -> None:
        of_grad, of_a, of_b, _ = ctx.needs_input_grad
        (a, b), wanted = self.operands(), self.wanted
        ctx.save_for_backward(
            self.grad if (of_a and wanted & 2) or (of_b and wanted & 1) else None,
            a if of_grad and wanted & 2 else None,
            b if of_grad and wanted & 1 else None,
        )
        _describe_operands(ctx, a, b)
        ctx.grad_shape, ctx.dtype, ctx.wide = self.grad.shape, self.grad.dtype, self.wide
        ctx.mark_non_differentiable(*unwanted(outputs, wanted))

    @classmethod
    def backward(cls, ctx: Any, *incoming: Any) -> Any:
        forward, backward = cls.Forward.compute, cls.compute
        if ctx.wide:
            forward = functools.partial(cls.Mixed.multiply, ctx.dtype)
            backward = functools.partial(cls.Mixed.wide_gradients, ctx.wide)
        (grad, a, b), (as_a, as_b, *as_bias) = ctx.saved_tensors, incoming
        of_grad, of_a, of_b = asked_for(ctx)

        d_grad = None
        if of_grad:
            if as_a is not None:
                d_grad = forward(as_a, b, *as_bias)
                as_bias = [None] * len(as_bias)
            if as_b is not None:
                term = forward(a, as_b, *as_bias)
                d_grad = term if d_grad is None else d_grad + term
            if d_grad is None and as_bias and as_bias[0] is not None:
                d_grad = as_bias[0].expand(ctx.grad_shape)

        mask = of_a and as_b is not None, of_b and as_a is not None
        if not any(mask):
            return d_grad, None, None
        return d_grad, *operand_gradients(ctx, backward, mask, grad, as_a, as_b)


def link(forward: type[Product], backward: type[ProductGradients], mixed: Any) -> None:
    """Makes the first two each other's derivative, and the third their form for mixed dtypes."""
    forward.Derivative, backward.Forward = backward, forward
    mixed.Plain, mixed.check, backward.Mixed = forward, forward.check, mixed
    for kind in (forward, backward):
        library.impl(kind.kernel.overload, kind.with_conjugate_bits, "Conjugate")
    # For `FlopCounterMode`, and for compile's choice of what to recompute.
    register_flop_formula(forward.kernel.overload.overloadpacket)(_flops)
    register_flop_formula(backward.kernel.overload.overloadpacket)(_flops_of_gradients)


def _flops(a: Sequence[int], *_: Any, out_shape: Sequence[int], **__: Any) -> int:
    return 2 * math.prod(out_shape) * a[-1]


def _flops_of_gradients(grad: Any, a: Any, _b: Any, wanted: int = 3, *_: Any, **__: Any) -> int:
    """As in PyTorch, a bias counts for nothing."""
    return (wanted & 3).bit_count() * _flops(a, out_shape=grad)


def _is_transposed(tensor: Tensor) -> bool:
    if type(tensor) in PLAIN_TYPES and tensor.is_contiguous():
        return False
    strides = tensor.stride()
    return len(strides) >= 2 and is_known(strides[-1] != 1) and is_known(strides[-2] == 1)


def _describe_operands(ctx: Any, a: Tensor, b: Tensor) -> None:
    ctx.shapes = a.shape, b.shape
    # A gradient laid out as its operand is becomes a parameter's `.grad` without a copy.
    ctx.transposed = _is_transposed(a) + 2 * _is_transposed(b)


def save_operands(ctx: Any, a: Tensor, b: Tensor) -> None:
    """An operand is read only for the other's gradient, so a frozen weight keeps no activations."""
    needs = ctx.needs_input_grad
    ctx.save_for_backward(a if needs[1] else None, b if needs[0] else None)
    _describe_operands(ctx, a, b)


def asked_for(ctx: Any) -> tuple[bool, ...]:
    """Which of the node's tensors need a gradient in this backward pass."""
    a, b = ctx.shapes
    # A symbolic size gives no bool.
    is_small = (math.prod((*a, *b)) < _WORTH_ASKING) is True
    return tuple(ctx.needs_input_grad if is_small else gradients_asked_for(ctx))[:-1]


def operand_gradients(
    ctx: Any, backward: Callable[..., Any], needs: tuple[bool, ...], grad: Tensor, a: Any, b: Any
) -> list[Tensor | None]:
    """An operand that is not read may be None."""
    a_shape, b_shape = ctx.shapes
    if a is None:
        a = grad.new_empty_strided(a_shape, [0] * len(a_shape))
    if b is None:
        b = grad.new_empty_strided(b_shape, [0] * len(b_shape))
    return only(needs, backward(grad, a, b, as_bits(needs), ctx.transposed))
