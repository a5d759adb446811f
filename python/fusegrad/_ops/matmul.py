"""Matrix products of any rank, and their gradients."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from .._routing import overrides_pytorch
from .._torch_private import any_autocast_enabled
from .aliases import aliases
from .casts import autocasts, in_own_dtype, narrowed, narrowed_unless_parameter
from .checks import Check, is_known, shapes_differ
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
    masked_gradients,
    second_derivatives,
    shapes_error,
)

_check = Check("matmul")
_check_dot = Check("dot")


def _product_shape(a: Tensor, b: Tensor) -> list[int]:
    _check.has_dimensions("a", a)
    _check.has_dimensions("b", b)
    longer, shorter = (a, b) if a.dim() >= b.dim() else (b, a)
    batch = list(longer.shape[:-2])
    fits = not is_known(a.shape[-1] != b.shape[-min(b.dim(), 2)])
    for index in range(-1, 1 - shorter.dim(), -1):
        size = shorter.shape[index - 2]
        if is_known(size == batch[index]) or is_known(size == 1):
            continue
        if is_known(batch[index] == 1):
            batch[index] = size
        elif is_known(size != batch[index]):
            fits = False
    if not fits:
        raise shapes_error(_check, "a and b must be multipliable", a, b)
    return [*batch, *a.shape[-2:-1], *(b.shape[-1:] if b.dim() > 1 else ())]


def _checked_shape(a: Tensor, b: Tensor, grad: Tensor | None = None) -> list[int]:
    check_operands(_check, a=a, b=b, grad=grad)
    shape = _product_shape(a, b)
    if grad is not None:
        _check.shape("grad", grad, shape)
    return shape


def _of_rank(rank: int, *tensors: Tensor) -> list[Tensor]:
    return [tensor[(None,) * (rank - tensor.dim())] for tensor in tensors]


def _folded_product(a: Tensor, b: Tensor) -> Tensor:
    """`a @ b` for one rank, with the axes that only one has folded into its rows or columns.

    PyTorch would expand the other, and round each term of its gradient before summing them.
    """
    m, n = a.dim() - 2, a.dim() - 1
    rows = [axis for axis in range(m) if is_known(b.shape[axis] == 1)]
    columns = [axis for axis in range(m) if axis not in rows and is_known(a.shape[axis] == 1)]
    shared = [axis for axis in range(m) if axis not in rows + columns]
    left = a.permute(*shared, *columns, *rows, m, n).flatten(len(shared), -2)
    right = b.permute(*shared, m, *rows, *columns, n).flatten(len(shared) + 1)
    of_a, of_b = [*shared, *rows, m], [*columns, n]
    sizes = [a.shape[axis] for axis in of_a] + [b.shape[axis] for axis in of_b]
    return (left @ right).reshape(sizes).movedim(list(range(n + 1)), of_a + of_b)


def _forward_formula(a: Tensor, b: Tensor, *_: int) -> Tensor:
    rank = len(_checked_shape(a, b))
    with in_own_dtype(a):
        # Folding an axis whose size depends on data makes strides that autograd cannot compare.
        are_known = all(is_known(x.numel() == 0) or is_known(x.numel() != 0) for x in (a, b))
        if a.dim() <= 2 or b.dim() <= 2 or not are_known:
            return torch.matmul(a, b).contiguous()
        return _folded_product(*_of_rank(rank, a, b)).contiguous()


def _fake_backward(grad: Tensor, a: Tensor, b: Tensor, *options: int) -> tuple[Tensor, Tensor]:
    _checked_shape(a, b, grad)
    return GradientOptions(*options).empty(0, a), GradientOptions(*options).empty(1, b)


def _summed_product(left: Tensor, right: Tensor, like: Tensor) -> Tensor:
    """`left @ right`, summed over the batch axes that `like` lacks. All three have one rank.

    Those axes join the inner one, so the sum is rounded once and its terms are never stored.
    """
    rank = like.dim()
    summed = [axis for axis in range(rank - 2) if is_known(like.shape[axis] == 1)]
    kept = [axis for axis in range(rank - 2) if axis not in summed]
    left = left.permute(*kept, rank - 2, *summed, rank - 1).flatten(len(kept) + 1)
    right = right.permute(*kept, *summed, rank - 2, rank - 1).flatten(len(kept), -2)
    return _folded_product(left, right)


def _backward_formula(grad: Tensor, a: Tensor, b: Tensor, *given: int) -> tuple[Tensor, Tensor]:
    options = GradientOptions(*given)
    d_a, d_b = _fake_backward(grad, a, b, *given)
    grad, right = (grad[..., None], b[:, None]) if b.dim() == 1 else (grad, b)
    grad = grad.unsqueeze(-2) if a.dim() == 1 else grad
    left, right = _of_rank(grad.dim(), a, right)
    with in_own_dtype(a):
        if options.wanted & 1:
            first, second = options.factors(0, grad, right.mH)
            d_a = laid_out(_summed_product(first, second, left), a, options.transposed & 1)
        if options.wanted & 2:
            first, second = options.factors(1, left.mH, grad)
            d_b = laid_out(_summed_product(first, second, right), b, options.transposed & 2)
    return d_a, d_b


class Matmul(Product):
    inputs = 2

    @staticmethod
    def backward(ctx: Any, grad: Tensor | None) -> tuple[Any, ...]:
        return first_derivatives(ctx, grad, _backward)


class MatmulGradients(ProductGradients):
    @staticmethod
    def backward(ctx: Any, *incoming: Tensor | None) -> tuple[Any, ...]:
        return second_derivatives(ctx, incoming, _forward, _backward)


_forward = Operator(
    "matmul_forward(Tensor a, Tensor b, int conjugated=0) -> Tensor",
    fake=lambda a, b, *_: a.new_empty(_checked_shape(a, b)),
    formula=_forward_formula,
    node=Matmul,
)
_backward = Operator(
    "matmul_backward(Tensor grad, Tensor a, Tensor b, int wanted=3, int transposed=0, "
    "int conjugated=0, int wide=0) -> (Tensor d_a, Tensor d_b)",
    fake=_fake_backward,
    formula=_backward_formula,
    node=MatmulGradients,
    unless=gives_wide_gradients,
)
_mixed = MixedProduct(
    "_mixed_matmul(Tensor a, Tensor b, ScalarType dtype) -> Tensor", _forward, _backward
)
register_flops(_forward, _backward)


@aliases(input="a", other="b")
def matmul(a: Tensor, b: Tensor, *, out: Tensor | None = None) -> Tensor:
    """As `torch.matmul`. No operand is expanded in memory, forward or backward."""
    if out is not None:
        _check.storages(a=a, b=b, out=out)
        return torch.matmul(a, b, out=out)
    if overrides_pytorch(a, b):
        return torch.matmul(a, b)
    _check.tensor("a", a)
    _check.tensor("b", b)
    if is_for_pytorch(a, b):
        if not (a.is_nested or b.is_nested):
            _product_shape(a, b)
        return torch.matmul(a, b)
    if not any_autocast_enabled():
        return _forward(a, b)
    _check.storages(a=a, b=b)
    if autocasts(a) and autocasts(b):
        dtype = torch.get_autocast_dtype(a.device.type)
        return _mixed.multiply(dtype, narrowed_unless_parameter(a), narrowed_unless_parameter(b))
    return _forward(narrowed(a), narrowed(b))


@aliases(input="a", tensor="b")
def dot(a: Tensor, b: Tensor, *, out: Tensor | None = None) -> Tensor:
    """As `torch.dot`: the sum of `a * b` for two vectors, neither of them conjugated."""
    if out is not None:
        _check_dot.storages(a=a, b=b, out=out)
        return torch.dot(a, b, out=out)
    if overrides_pytorch(a, b):
        return torch.dot(a, b)
    _check_dot.tensor("a", a)
    _check_dot.tensor("b", b)
    if a.dim() != 1 or shapes_differ(a.shape, b.shape):
        raise shapes_error(_check_dot, "a and b must be vectors of one length", a, b)
    if is_for_pytorch(a, b):
        return torch.dot(a, b)
    if a.dtype != b.dtype or a.device != b.device:
        # Autocast never narrows a dot product. It widens operands that differ.
        if autocasts(a) and autocasts(b):
            _check_dot.storages(a=a, b=b)
            a, b = a.float(), b.float()
        check_operands(_check_dot, a=a, b=b)
    return _forward(a, b)


@aliases(self="a", other="b")
def matmul_backward(
    grad: Tensor, a: Tensor, b: Tensor, mask: Sequence[bool] = (True, True)
) -> tuple[Tensor | None, Tensor | None]:
    """The gradients of `a` and `b`, in their shapes, given that of `a @ b`.

    One that `mask` leaves out is None, and costs nothing.
    """
    for name, tensor in (("grad", grad), ("a", a), ("b", b)):
        _check.tensor(name, tensor)
        if tensor.layout != torch.strided or tensor.is_nested:
            raise _check.error(f"{name} must be a dense tensor, but is sparse or nested")
    if not isinstance(mask, (tuple, list)) or len(mask) != 2:
        raise _check.error(f"mask must be a pair of booleans, but is {mask!r}")
    if any_autocast_enabled():
        _check.storages(grad=grad, a=a, b=b)
        grad, a, b = narrowed(grad), narrowed(a), narrowed(b)
    d_a, d_b = masked_gradients(_backward, (bool(mask[0]), bool(mask[1])), grad, a, b, 0)
    return d_a, d_b
