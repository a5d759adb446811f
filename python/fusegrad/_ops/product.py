"""What `matmul` and `linear` share: dtypes, autocast and derivatives of every order.

A product and its two gradients are the three partial derivatives of `Σ grad * (a @ b)`. That is
linear in each tensor, so a derivative of one is another, with the incoming gradient as a factor.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._torch_private import gradients_asked_for
from .casts import widen
from .checks import FLOATS, HALVES, Check, dtype_name, is_known
from .operator import Node

_DTYPES = frozenset((*FLOATS, torch.complex64, torch.complex128))


def is_for_pytorch(a: Tensor, b: Tensor) -> bool:
    """Integer, sparse and nested products have no kernels here."""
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
        check.dtype(name, tensor, first.dtype, first.dtype)


def shapes_error(check: Check, requirement: str, a: Tensor, b: Tensor) -> Exception:
    return check.error(f"{requirement}, but have shapes {list(a.shape)} and {list(b.shape)}")


class GradientOptions(NamedTuple):
    """The last arguments of a backward operator. In each, bit i stands for gradient i."""

    wanted: int
    transposed: int
    conjugated: int = 0
    wide: int = 0

    def factors(self, index: int, *tensors: Tensor) -> list[Tensor]:
        """In the dtype of that gradient."""
        is_wide = self.wide >> index & 1
        return [widen(each) if is_wide and each.dtype in HALVES else each for each in tensors]

    def empty(self, index: int, like: Tensor) -> Tensor:
        dtype = torch.float32 if self.wide >> index & 1 and like.dtype in HALVES else like.dtype
        if not self.wanted >> index & 1:
            return like.new_empty(0, dtype=dtype)
        if self.transposed >> index & 1 and like.dim() >= 2:
            return like.new_empty(like.mT.shape, dtype=dtype).mT
        return like.new_empty(like.shape, dtype=dtype)


def gives_wide_gradients(*arguments: Any) -> bool:
    return GradientOptions(*arguments[3:]).wide != 0


def laid_out(gradient: Tensor, like: Tensor, transposed: int) -> Tensor:
    """A formula's result with the shape of `like` and the strides that a kernel would give it."""
    gradient = gradient.reshape(like.shape)
    return gradient.mT.contiguous().mT if transposed and like.dim() >= 2 else gradient.contiguous()


def masked_gradients(
    backward: Callable[..., Any],
    mask: Sequence[bool],
    grad: Tensor,
    a: Tensor,
    b: Tensor,
    transposed: int,
) -> list[Tensor | None]:
    """The results of `backward` that `mask` asks for, and None for the others."""
    wanted = 0
    for index, asked in enumerate(mask):
        wanted |= asked << index
    gradients = backward(grad, a, b, wanted, transposed)
    return [gradients[index] if asked else None for index, asked in enumerate(mask)]


def _is_transposed(tensor: Tensor) -> bool:
    strides = tensor.stride()
    return len(strides) >= 2 and is_known(strides[-1] != 1) and is_known(strides[-2] == 1)


def describe_operands(ctx: Any, a: Tensor, b: Tensor) -> None:
    ctx.shapes = a.shape, b.shape
    # A gradient laid out as its operand is becomes a parameter's `.grad` without a copy.
    ctx.transposed = _is_transposed(a) + 2 * _is_transposed(b)
    ctx.set_materialize_grads(False)


def operand_gradients(
    ctx: Any, backward: Callable[..., Any], mask: Sequence[bool], grad: Tensor, a: Any, b: Any
) -> list[Tensor | None]:
    """An operand is read only for the other's gradient. Without that it may be None."""
    a_shape, b_shape = ctx.shapes
    if a is None:
        a = grad.new_empty_strided(a_shape, [0] * len(a_shape))
    if b is None:
        b = grad.new_empty_strided(b_shape, [0] * len(b_shape))
    return masked_gradients(backward, mask, grad, a, b, ctx.transposed)


class Product(Node):
    """The node of a forward operator, whose inputs are two operands and perhaps a bias."""

    @staticmethod
    def forward(ctx: Any, a: Tensor, b: Tensor, *rest: Any) -> Tensor:
        needs = ctx.needs_input_grad
        # A frozen weight must not keep the activations alive.
        ctx.save_for_backward(a if needs[1] else None, b if needs[0] else None)
        describe_operands(ctx, a, b)
        return rest[-1][1]


def first_derivatives(
    ctx: Any, grad: Tensor | None, backward: Callable[..., Any]
) -> tuple[Any, ...]:
    """The backward of a `Product`."""
    if grad is None:
        return (None,) * len(ctx.needs_input_grad)
    mask = gradients_asked_for(ctx)[:-1]
    return *operand_gradients(ctx, backward, mask, grad, *ctx.saved_tensors), None


class ProductGradients(Node):
    """The node of a backward operator."""

    inputs = 3

    @staticmethod
    def forward(ctx: Any, *arguments: Any) -> tuple[Tensor, ...]:
        grad, a, b, ((wanted, *_), outputs) = arguments
        of_grad, of_a, of_b, _ = ctx.needs_input_grad
        ctx.save_for_backward(
            grad if (of_a and wanted & 2) or (of_b and wanted & 1) else None,
            a if of_grad and wanted & 2 else None,
            b if of_grad and wanted & 1 else None,
        )
        describe_operands(ctx, a, b)
        ctx.grad_shape = grad.shape
        unwanted = [output for index, output in enumerate(outputs) if not wanted >> index & 1]
        ctx.mark_non_differentiable(*unwanted)
        return outputs


def second_derivatives(
    ctx: Any,
    incoming: Sequence[Tensor | None],
    forward: Callable[..., Any],
    backward: Callable[..., Any],
) -> tuple[Any, ...]:
    """The backward of a `ProductGradients`."""
    grad, a, b = ctx.saved_tensors
    as_a, as_b, *as_bias = incoming
    of_grad, of_a, of_b, _ = gradients_asked_for(ctx)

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
        return d_grad, None, None, None
    return d_grad, *operand_gradients(ctx, backward, mask, grad, as_a, as_b), None
