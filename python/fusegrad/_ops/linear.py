"""A linear layer, whose three gradients come from one call."""

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from .._routing import overrides_pytorch
from .casts import autocasts, in_own_dtype, narrowed, widen
from .checks import HALVES, Check, is_certain, is_known, shapes_differ
from .flops import register_flops
from .mixed_product import MixedProduct
from .operator import Operator
from .product import (
    GradientOptions,
    Product,
    ProductGradients,
    check_operands,
    first_derivatives,
    gives_wide_gradients,
    is_for_pytorch,
    laid_out,
    second_derivatives,
    shapes_error,
)

_check = Check("linear")


def _check_multipliable(input: Tensor, weight: Tensor, weight_rank: int) -> None:
    _check.has_dimensions("input", input)
    if weight.dim() != weight_rank or is_known(weight.shape[-1] != input.shape[-1]):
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
    return is_certain(rows == 1) or is_certain(columns < 8)


def _forward_formula(input: Tensor, weight: Tensor, bias: Tensor | None, *_: int) -> Tensor:
    shape = _checked_shape(input, weight, bias)
    # Only to a matrix, and from a contiguous bias, does PyTorch add before it rounds.
    rows, bias = _rows(input), None if bias is None else bias.contiguous()
    if bias is not None and _is_thin(rows.shape[0], weight.shape[0]) and input.dtype in HALVES:
        rows, weight, bias = widen(rows), widen(weight), widen(bias)
    with in_own_dtype(input):
        return functional.linear(rows, weight, bias).to(input.dtype).reshape(shape).contiguous()


def _fake_backward(grad: Tensor, input: Tensor, weight: Tensor, *given: int) -> tuple[Tensor, ...]:
    _checked_shape(input, weight, grad=grad)
    operands = input, weight, weight.new_empty(weight.shape[0])
    return tuple([GradientOptions(*given).empty(i, each) for i, each in enumerate(operands)])


def _backward_formula(
    grad: Tensor, input: Tensor, weight: Tensor, *given: int
) -> tuple[Tensor, ...]:
    options = GradientOptions(*given)
    d_input, d_weight, d_bias = _fake_backward(grad, input, weight, *given)
    grad = _rows(grad)
    with in_own_dtype(input):
        if options.wanted & 1:
            d_input = torch.mm(*options.factors(0, grad, weight.conj()))
            d_input = laid_out(d_input, input, options.transposed & 1)
        if options.wanted & 2:
            d_weight = torch.mm(*options.factors(1, grad.mT, _rows(input).conj()))
            d_weight = laid_out(d_weight, weight, options.transposed & 2)
        if options.wanted & 4:
            d_bias = grad.sum(0, dtype=d_bias.dtype)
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
    "linear_forward(Tensor input, Tensor weight, Tensor? bias, int conjugated=0) -> Tensor",
    fake=lambda input, weight, bias, *_: input.new_empty(_checked_shape(input, weight, bias)),
    formula=_forward_formula,
    node=Linear,
)
_backward = Operator(
    "linear_backward(Tensor grad, Tensor input, Tensor weight, int wanted=7, int transposed=0, "
    "int conjugated=0, int wide=0) -> (Tensor d_input, Tensor d_weight, Tensor d_bias)",
    fake=_fake_backward,
    formula=_backward_formula,
    node=LinearGradients,
    unless=gives_wide_gradients,
)
_mixed = MixedProduct(
    "_mixed_linear(Tensor input, Tensor weight, Tensor? bias, ScalarType dtype) -> Tensor",
    _forward,
    _backward,
)
register_flops(_forward, _backward)


def _composed(input: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """For a weight that is a vector, or a bias that is broadcast."""
    _check_multipliable(input, weight, min(max(weight.dim(), 1), 2))
    if weight.dim() == 1:
        product = _multiply(input, weight[None], None).squeeze(-1)
    else:
        product = _multiply(input, weight, None)
    if bias is None:
        return product
    dtype = input.dtype
    _check.storages(bias=bias)
    _check.device("bias", bias, input)
    _check.dtype("bias", bias, dtype, torch.float32 if dtype in HALVES else dtype)
    sizes = zip(bias.shape[::-1], product.shape[::-1], strict=False)
    if bias.dim() > product.dim() or any(
        is_known(size != 1) and is_known(size != full) for size, full in sizes
    ):
        raise _check.error(
            f"bias must broadcast to shape {list(product.shape)}, but has {list(bias.shape)}"
        )
    return (product.to(bias.dtype) + bias).to(dtype).contiguous()


def _multiply(input: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    if input.dtype in HALVES:
        return _mixed.multiply(input.dtype, input, weight, bias)
    return _forward(input, weight, bias)


def _autocast_parameter(parameter: Tensor) -> Tensor:
    return parameter if parameter.dtype == torch.float32 else narrowed(parameter)


def linear(input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """As `torch.nn.functional.linear`.

    Beside 16-bit `input`, float32 parameters are rounded to its dtype, as autocast would round
    them. Their gradients are summed and returned in float32.
    """
    if overrides_pytorch(input, weight, bias):
        return functional.linear(input, weight, bias)
    _check.tensor("input", input)
    _check.tensor("weight", weight)
    if bias is not None:
        _check.tensor("bias", bias)
    if is_for_pytorch(input, weight):
        return functional.linear(input, weight, bias)
    if autocasts(input):
        _check.storages(input=input, weight=weight, bias=bias)
        input, weight = narrowed(input), _autocast_parameter(weight)
        bias = None if bias is None else _autocast_parameter(bias)
    if weight.dim() == 1 or (bias is not None and shapes_differ(bias.shape, weight.shape[:1])):
        return _composed(input, weight, bias)
    return _multiply(input, weight, bias)
