"""A linear layer, whose three gradients come from one call."""

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from .._routing import overrides_pytorch
from .._torch_private import any_autocast_enabled
from .casts import in_own_dtype, narrowed, widen
from .checks import HALVES, Check
from .flops import register_flops
from .matmul import matmul
from .operator import Operator
from .product import (
    Product,
    ProductGradients,
    check_operands,
    empty_gradients,
    first_derivatives,
    is_for_pytorch,
    laid_out,
    second_derivatives,
    shapes_error,
)

_check = Check("linear")


def _check_multipliable(input: Tensor, weight: Tensor, weight_rank: int) -> None:
    _check.has_dimensions("input", input)
    if weight.dim() != weight_rank or weight.shape[-1] != input.shape[-1]:
        raise shapes_error(_check, "input and weight must be multipliable", input, weight)


def _checked_shape(
    input: Tensor, weight: Tensor, bias: Tensor | None = None, grad: Tensor | None = None
) -> list[int]:
    check_operands(_check, input=input, weight=weight, bias=bias, grad=grad)
    _check_multipliable(input, weight, 2)
    shape = [*input.shape[:-1], weight.shape[0]]
    if bias is not None:
        _check.shape("bias", bias, shape[-1:])
    if grad is not None:
        _check.shape("grad", grad, shape)
    return shape


def _rows(tensor: Tensor) -> Tensor:
    return tensor[None].flatten(0, -2)


def _is_thin(rows: int, columns: int) -> bool:
    """Whether cuBLAS would round a 16-bit result twice. A symbolic size gets no guard."""
    return (isinstance(rows, int) and rows == 1) or (isinstance(columns, int) and columns < 8)


def _forward_formula(input: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    shape = _checked_shape(input, weight, bias)
    # Only to a matrix, and from a contiguous bias, does PyTorch add before it rounds.
    rows, bias = _rows(input), None if bias is None else bias.contiguous()
    if bias is not None and _is_thin(rows.shape[0], weight.shape[0]) and input.dtype in HALVES:
        rows, weight, bias = widen(rows), widen(weight), widen(bias)
    with in_own_dtype(input):
        return functional.linear(rows, weight, bias).to(input.dtype).reshape(shape).contiguous()


def _fake_backward(
    grad: Tensor, input: Tensor, weight: Tensor, wanted: int, transposed: int
) -> tuple[Tensor, ...]:
    _checked_shape(input, weight, grad=grad)
    d_bias = weight.new_empty(weight.shape[0] if wanted & 4 else 0)
    return *empty_gradients(input, weight, wanted, transposed), d_bias


def _backward_formula(
    grad: Tensor, input: Tensor, weight: Tensor, wanted: int, transposed: int
) -> tuple[Tensor, ...]:
    _checked_shape(input, weight, grad=grad)
    d_input, d_weight, d_bias = (input.new_empty(0) for _ in range(3))
    grad = _rows(grad)
    with in_own_dtype(input):
        if wanted & 1:
            d_input = laid_out(grad @ weight.conj(), input, transposed & 1)
        if wanted & 2:
            d_weight = laid_out(grad.mT @ _rows(input).conj(), weight, transposed & 2)
        if wanted & 4:
            d_bias = grad.sum(0)
    return d_input, d_weight, d_bias


class Linear(Product):
    inputs = 3

    @staticmethod
    def backward(ctx: Any, grad: Tensor | None) -> tuple[Any, ...]:
        return first_derivatives(ctx, grad, _backward)


class LinearGradients(ProductGradients):
    @staticmethod
    def backward(ctx: Any, *incoming: Tensor | None) -> tuple[Any, ...]:
        return second_derivatives(ctx, incoming, _forward, _backward)


_forward = Operator(
    "linear_forward(Tensor input, Tensor weight, Tensor? bias) -> Tensor",
    fake=lambda input, *parameters: input.new_empty(_checked_shape(input, *parameters)),
    formula=_forward_formula,
    node=Linear,
    reads_conjugate_views=True,
)
_backward = Operator(
    "linear_backward(Tensor grad, Tensor input, Tensor weight, int wanted=7, int transposed=0) "
    "-> (Tensor d_input, Tensor d_weight, Tensor d_bias)",
    fake=_fake_backward,
    formula=_backward_formula,
    node=LinearGradients,
    reads_conjugate_views=True,
)
register_flops(_forward, _backward)


def _composed(input: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """For a weight that is a vector, or a bias that is broadcast."""
    check_operands(_check, input=input, weight=weight, bias=bias)
    if weight.dim() == 1:
        _check_multipliable(input, weight, 1)
        product = matmul(input, weight)
    else:
        product = _forward(input, weight, None)
    if bias is None:
        return product
    sizes = zip(bias.shape[::-1], product.shape[::-1], strict=False)
    if bias.dim() > product.dim() or any(size != 1 and size != full for size, full in sizes):
        raise _check.error(
            f"bias must broadcast to shape {list(product.shape)}, but has {list(bias.shape)}"
        )
    return (product + bias).contiguous()


def _as_narrow_as(parameter: Tensor, input: Tensor) -> Tensor:
    narrows = parameter.dtype == torch.float32 and input.dtype in HALVES
    return parameter.to(input.dtype) if narrows else parameter


def linear(input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """As `torch.nn.functional.linear`.

    Beside 16-bit `input`, float32 parameters are cast to its dtype, as autocast would cast them.
    """
    if overrides_pytorch(input, weight, bias):
        return functional.linear(input, weight, bias)
    _check.tensor("input", input)
    _check.tensor("weight", weight)
    if bias is not None:
        _check.tensor("bias", bias)
    if is_for_pytorch(input, weight):
        return functional.linear(input, weight, bias)
    if any_autocast_enabled():
        input, weight = narrowed(input), narrowed(weight)
        bias = None if bias is None else narrowed(bias)
    weight = _as_narrow_as(weight, input)
    bias = None if bias is None else _as_narrow_as(bias, input)
    if weight.dim() == 1 or (bias is not None and bias.shape != weight.shape[:1]):
        return _composed(input, weight, bias)
    return _forward(input, weight, bias)
