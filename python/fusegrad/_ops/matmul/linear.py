"""A linear layer, whose three gradients come from one call."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_compiling
from torch.nn import functional

from ..._core.checks import Check
from ..._core.declaration import Labels, Output
from ..._core.declare import declare
from ..._core.dtypes import HALVES, autocasts, in_own_dtype, narrowed, widen
from ..._core.fields import result, tensor
from ..._core.operator import Shards
from ..._core.routing import PLAIN_TYPES, overrides_pytorch
from ..._core.symbolic import is_certain, is_known, shapes_differ
from ..._core.torch_private import any_autocast_enabled
from .mixed import MixedProduct
from .product import Product, ProductGradients, check_operands, lack_kernels, link, shapes_error

_check = Check("linear")


def _check_multipliable(input: Tensor, weight: Tensor, weight_rank: int) -> None:
    _check.at_least_dimensions("input", input)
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


def _on_shards(call: Any, shards: Shards) -> Any:
    local = shards.split(call.but(bias=None), shards.outline(call))
    if call.bias is not None:
        # One term of a partial sum gets the bias. All get its whole gradient, so none is sent.
        axes = shards.axes("inner")
        bias = shards.local("bias", call.bias, ("column",), same_along=axes)
        is_first = not any(shards.coordinate[axis] for axis in axes)
        local.bias = bias if is_first else bias - bias.detach().nan_to_num()
    return shards.join(local.run())


@declare("linear_forward")
class Linear(Product):
    input: Tensor = tensor(grad=True)
    weight: Tensor = tensor(grad=True)
    bias: Tensor | None = tensor(grad=True)
    conjugated: int = 0

    y: Tensor = result()

    def formula(self) -> Tensor:
        # Only to a matrix, and from a contiguous bias, does PyTorch add before it rounds.
        rows, weight = _rows(self.input), self.weight
        bias = None if self.bias is None else self.bias.contiguous()
        if bias is not None and _is_thin(rows.shape[0], weight.shape[0]) and rows.dtype in HALVES:
            rows, weight, bias = widen(rows), widen(weight), widen(bias)
        with in_own_dtype(self.input):
            return functional.linear(rows, weight, bias)

    def outputs(self) -> list[Output]:
        return [Output(_checked_shape(self.input, self.weight, self.bias), self.input.dtype)]

    def labels(self) -> dict[str, Labels]:
        rows = range(self.input.dim() - 1)
        return {"input": (*rows, "inner"), "weight": ("column", "inner"), "y": (*rows, "column")}

    on_shards = _on_shards


@declare("linear_backward")
class LinearGradients(ProductGradients):
    grad: Tensor = tensor(grad=True)
    input: Tensor = tensor(grad=True)
    weight: Tensor = tensor(grad=True)
    wanted: int = 7
    transposed: int = 0
    conjugated: int = 0
    wide: int = 0

    d_input: Tensor = result()
    d_weight: Tensor = result()
    d_bias: Tensor = result()

    check = _check

    def formula(self) -> tuple[Tensor | None, ...]:
        grad, d_input, d_weight, d_bias = _rows(self.grad), None, None, None
        with in_own_dtype(self.input):
            if self.wanted & 1:
                d_input = torch.mm(*self.factors(0, grad, self.weight.conj()))
            if self.wanted & 2:
                d_weight = torch.mm(*self.factors(1, grad.mT, _rows(self.input).conj()))
            if self.wanted & 4:
                d_bias = grad.sum(0, dtype=self.dtype_of(2))
        return d_input, d_weight, d_bias

    def shapes(self) -> list[Sequence[int]]:
        _checked_shape(self.input, self.weight, grad=self.grad)
        return [self.input.shape, self.weight.shape, self.weight.shape[:1]]


@declare("_mixed_linear")
class MixedLinear(MixedProduct):
    input: Tensor = tensor(grad=True)
    weight: Tensor = tensor(grad=True)
    bias: Tensor | None = tensor(grad=True)
    dtype: torch.dtype

    y: Tensor = result()

    on_shards = _on_shards


link(Linear, LinearGradients, MixedLinear)


def _composed(input: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """For a weight that is a vector, or a bias that is broadcast."""
    _check_multipliable(input, weight, min(max(weight.dim(), 1), 2))
    product = _multiply(input, weight[None] if weight.dim() == 1 else weight, None)
    product = product.squeeze(-1) if weight.dim() == 1 else product
    if bias is None:
        return product
    dtype = input.dtype
    _check.storages(bias=bias)
    _check.device("bias", bias, input)
    _check.dtype("bias", bias, dtype, torch.float32 if dtype in HALVES else dtype)
    _check.broadcasts("bias", bias, product.shape)
    return (product.to(bias.dtype) + bias).to(dtype).contiguous()


def _multiply(input: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    if input.dtype in HALVES:
        return MixedLinear.multiply(input.dtype, input, weight, bias)
    return Linear(input, weight, bias).run()


def _autocast_parameter(parameter: Tensor) -> Tensor:
    return parameter if parameter.dtype == torch.float32 else narrowed(parameter)


def _are_usual(input: Tensor, weight: Tensor, bias: Tensor | None) -> bool:
    """Spares the commonest eager call the questions that the others need."""
    if is_compiling() or any_autocast_enabled():
        return False
    if not {type(input), type(weight), Tensor if bias is None else type(bias)} <= PLAIN_TYPES:
        return False
    if input.dtype != weight.dtype or lack_kernels(input, weight):
        return False
    is_fitting = bias is None or (bias.dtype == input.dtype and bias.shape == weight.shape[:1])
    return is_fitting and weight.dim() == 2


def linear(input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """As `torch.nn.functional.linear`.

        y = input @ weight.T + bias

    Beside 16-bit `input`, float32 parameters are rounded to its dtype, as autocast would round
    them. Their gradients are summed and returned in float32. What `matmul` says of operands holds
    here too.

    Shapes: `input` is `[..., K]`, `weight` is `[N, K]`, `bias` is `[N]`, and `y` is `[..., N]`. A
    `weight` of shape `[K]` also works, and so does any `bias` that broadcasts to the result.

    >>> fusegrad.linear(torch.tensor([1.0, 2.0]), torch.tensor([[3.0, 4.0]]), torch.tensor([5.0]))
    tensor([16.])
    """
    if _are_usual(input, weight, bias):
        return Linear(input, weight, bias).run()
    if overrides_pytorch(input, weight, bias):
        return functional.linear(input, weight, bias)
    _check.tensors(input=input, weight=weight, bias=weight if bias is None else bias)
    if lack_kernels(input, weight):
        return functional.linear(input, weight, bias)
    if autocasts(input):
        _check.storages(input=input, weight=weight, bias=bias)
        input, weight = narrowed(input), _autocast_parameter(weight)
        bias = None if bias is None else _autocast_parameter(bias)
    if weight.dim() == 1 or (bias is not None and shapes_differ(bias.shape, weight.shape[:1])):
        return _composed(input, weight, bias)
    return _multiply(input, weight, bias)
