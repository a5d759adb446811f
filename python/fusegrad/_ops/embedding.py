"""The lookup of table rows and its transpose, which are each other's derivative."""

from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_compiling

from .._torch_private import outside_compile, unchecked_sparse_tensor
from .aliases import aliases
from .casts import widen
from .checks import Check, is_known
from .ids import (
    check_ids,
    check_padding,
    check_range,
    gather,
    is_concrete,
    occurrences,
    padding_row,
    without_gradient,
)
from .operator import Node, Operator, composite, records_gradients

_check = Check("embedding")
_check_backward = Check("embedding_dense_backward")


def _fake_forward(weight: Tensor, indices: Tensor, padding_idx: int, *_: bool) -> Tensor:
    _check.floating("weight", weight)
    _check.dimensions("weight", weight, 2)
    check_ids(_check, "indices", indices, weight)
    check_padding(_check, padding_idx, weight.shape[0])
    return weight.new_empty(*indices.shape, weight.shape[1])


def _frequencies(indices: Tensor, rows: int) -> Tensor:
    return torch.embedding(occurrences(indices, rows), indices)


def with_divided_gradient(rows: Tensor, counts: Tensor) -> Tensor:
    """The same values and tangents, whose gradient is divided by `counts` at any order.

    ATen's second derivative forgets the frequency, and its `vmap` counts over the whole batch.
    An `autograd.Function` with a `jvp` would break a compiled graph.
    """
    fixed = without_gradient(rows)
    exact = fixed - (fixed - rows) / counts
    # That would turn an infinity into NaN. A mean keeps it, though it would round other values.
    mean = (fixed.masked_fill(counts == 1, 0) * (counts - 1) + rows) / counts
    return torch.where(rows.isfinite(), exact, mean)


def _looked_up_by_aten(weight: Tensor, indices: Tensor, *options: Any) -> Tensor:
    """With our backward."""
    return Embedding.apply(weight, indices, (options, torch.embedding(weight.detach(), indices)))


def _forward_formula(weight: Tensor, indices: Tensor, *options: Any) -> Tensor:
    padding_idx, by_frequency, sparse = options
    _fake_forward(weight, indices, padding_idx)
    check_range(_check, "indices", indices, weight.shape[0])
    if is_concrete(indices):
        if not records_gradients([weight]):
            return torch.embedding(weight, indices)
        if sparse:
            return _looked_up_by_aten(weight, indices, *options)
    # Widened first, so that backward sums in float32.
    rows = gather(widen(weight), indices, padding_idx)
    if by_frequency:
        rows = with_divided_gradient(rows, _frequencies(indices, weight.shape[0]))
    return rows.to(weight.dtype)


def _fake_backward(
    grad: Tensor, indices: Tensor, num_weights: int, padding_idx: int, _: bool
) -> Tensor:
    check = _check_backward
    check.floating("grad", grad)
    check_ids(check, "indices", indices, grad)
    check.dimensions("grad", grad, indices.dim() + 1)
    check.shape("grad", grad, (*indices.shape, grad.shape[-1]))
    if is_known(num_weights < 0):
        raise check.error(f"num_weights must not be negative, but is {num_weights}")
    size = num_weights * grad.shape[-1] * grad.dtype.itemsize
    # Not of a symbolic size, which may depend on data.
    if isinstance(size, int) and size >= 2**63:
        raise check.error(
            f"num_weights must give a table of under 2^63 bytes, but is {num_weights}"
        )
    check_padding(check, padding_idx, num_weights)
    return grad.new_empty(num_weights, grad.shape[-1])


def _backward_formula(grad: Tensor, indices: Tensor, *options: Any) -> Tensor:
    num_weights, padding_idx, by_frequency = options
    _fake_backward(grad, indices, *options)
    check_range(_check_backward, "indices", indices, num_weights)
    # Counted in any case: this refuses a bad id on every device, and ATen's sum would not.
    counts = occurrences(indices, num_weights)
    rows = widen(grad).reshape(indices.numel(), grad.shape[-1])
    ids = indices.reshape(-1)
    if is_known(rows.numel() != 0):
        sums = torch.ops.aten.embedding_dense_backward(rows, ids, num_weights, padding_idx, False)
    else:
        # The derivative of ATen's operator fails on a gradient that is empty, or might be.
        rows = rows.masked_fill((ids == padding_idx)[:, None], 0)
        sums = rows.new_zeros(num_weights, rows.shape[1]).index_add(0, ids, rows)
    return (sums / counts.clamp(min=1) if by_frequency else sums).to(grad.dtype)


def _sparse_backward(
    grad: Tensor, indices: Tensor, num_weights: int, padding_idx: int, by_frequency: bool
) -> Tensor:
    """The dense gradient of a table that has only the rows that occur."""
    rows, ranks = torch.unique(indices, return_inverse=True)
    sums = _backward(grad, ranks, len(rows), -1, by_frequency)
    if padding_idx >= 0:
        kept = rows != padding_idx
        rows, sums = rows[kept], sums[kept]
    shape = (num_weights, grad.shape[-1])
    return unchecked_sparse_tensor(rows[None].long(), sums, shape, is_coalesced=True)


class Embedding(Node):
    inputs = 2

    @staticmethod
    def forward(ctx: Any, *arguments: Any) -> Tensor:
        weight, indices, (ctx.options, output) = arguments
        ctx.num_weights = weight.shape[0]
        ctx.save_for_backward(indices)
        ctx.set_materialize_grads(False)
        return output

    @staticmethod
    def backward(ctx: Any, grad: Tensor | None) -> tuple[Tensor | None, None, None]:
        if grad is None:
            return None, None, None
        padding_idx, by_frequency, sparse = ctx.options
        (indices,) = ctx.saved_tensors
        arguments = (grad, indices, ctx.num_weights, padding_idx, by_frequency)
        if not sparse:
            return _backward(*arguments), None, None
        gradient = _sparse_backward(*arguments)
        if not torch.is_grad_enabled():
            # Autograd forgets that a gradient is coalesced when it takes its memory over for
            # `.grad`. One that is still held it copies instead, and the copy remembers.
            ctx.held = gradient
        return gradient, None, None


class EmbeddingDenseBackward(Node):
    inputs = 2

    @staticmethod
    def forward(ctx: Any, *arguments: Any) -> Tensor:
        _, indices, (ctx.options, table) = arguments
        ctx.save_for_backward(indices)
        ctx.set_materialize_grads(False)
        return table

    @staticmethod
    def backward(ctx: Any, d_table: Tensor | None) -> tuple[Tensor | None, None, None]:
        if d_table is None:
            return None, None, None
        (indices,), (num_weights, padding_idx, by_frequency) = ctx.saved_tensors, ctx.options
        rows = _forward(d_table, indices, -1, False, False)
        if by_frequency:
            rows = (widen(rows) / _frequencies(indices, num_weights)).to(rows.dtype)
        if padding_idx >= 0:
            rows = rows.masked_fill((indices == padding_idx)[..., None], 0)
        return rows, None, None


_forward = Operator(
    "embedding_forward(Tensor weight, Tensor indices, SymInt padding_idx=-1, "
    "bool scale_grad_by_freq=False, bool sparse=False) -> Tensor",
    fake=_fake_forward,
    formula=_forward_formula,
    node=Embedding,
)
_backward = Operator(
    "embedding_dense_backward(Tensor grad, Tensor indices, SymInt num_weights, "
    "SymInt padding_idx, bool scale_grad_by_freq) -> Tensor",
    fake=_fake_backward,
    formula=_backward_formula,
    node=EmbeddingDenseBackward,
)
# For the compile backend: Inductor fuses a lookup that it can see into what reads the rows.
composite(
    "_lookup(Tensor weight, Tensor indices, SymInt padding_idx, bool scale_grad_by_freq) -> Tensor",
    lambda *arguments: _looked_up_by_aten(*arguments, False),
)


@outside_compile
def _uncompiled_forward(*arguments: Any) -> Tensor:
    return _forward(*arguments)


def embedding(
    input: Tensor,
    weight: Tensor,
    padding_idx: int | None = None,
    max_norm: float | None = None,
    norm_type: float = 2.0,
    scale_grad_by_freq: bool = False,
    sparse: bool = False,
) -> Tensor:
    """As `torch.nn.functional.embedding`, with a gradient that has the same bits every run.

    With `sparse`, that gradient is coalesced and has no row for `padding_idx`. `max_norm` shortens
    the rows in place first.
    """
    _check.tensor("input", input)
    padding = -1 if padding_idx is None else padding_row(_check, padding_idx, weight)
    if max_norm is not None:
        _check.tensor("weight", weight)
        _check.storages(input=input, weight=weight)
        input = input.contiguous()
        torch.embedding_renorm_(weight.detach(), input, max_norm, norm_type)
    if sparse and is_compiling() and records_gradients([weight]):
        # A compiled graph cannot return a sparse gradient.
        return _uncompiled_forward(weight, input, padding, scale_grad_by_freq, sparse)
    return _forward(weight, input, padding, scale_grad_by_freq, sparse)


@aliases(grad_output="grad")
def embedding_dense_backward(
    grad: Tensor, indices: Tensor, num_weights: int, padding_idx: int, scale_grad_by_freq: bool
) -> Tensor:
    """As `torch.ops.aten.embedding_dense_backward`: the rows of `grad`, summed by their id.

    A `padding_idx` of -1 means that there is none.
    """
    _check_backward.tensor("indices", indices)
    if not (isinstance(num_weights, int) and isinstance(padding_idx, int)):
        _check_backward.integer("num_weights", num_weights)
        _check_backward.integer("padding_idx", padding_idx)
    return _backward(grad, indices, num_weights, padding_idx, scale_grad_by_freq)
