"""The lookup of table rows and its transpose, which are each other's derivative."""

from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_compiling

from ..._core.aliases import aliases
from ..._core.declare import SymInt, composite, declare
from ..._core.dtypes import widen
from ..._core.fields import FLOAT, IDS, Sizes, like, result, tensor
from ..._core.operator import Operator, Shards, records_gradients
from ..._core.routing import is_dtensor
from ..._core.symbolic import is_known
from ..._core.torch_private import outside_compile
from .ids import (
    check_padding,
    check_range,
    gather,
    is_concrete,
    occurrences,
    padding_row,
    without_gradient,
)
from .sparse import keep_coalesced, sparse_rows, without_rows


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


@declare("embedding_forward")
class Embedding(Operator):
    weight: Tensor = tensor("vocabulary d", FLOAT, grad=True)
    indices: Tensor = tensor("*positions", IDS)
    padding_idx: SymInt = -1
    scale_grad_by_freq: bool = False
    sparse: bool = False

    rows: Tensor = result("*positions d", like("weight"))

    splits = ("d", "*positions")
    saves = ("indices",)

    def formula(self) -> Tensor:
        weight, indices = self.weight, self.indices
        check_range(self.check, "indices", indices, weight.shape[0])
        if is_concrete(indices):
            if not records_gradients(weight):
                return torch.embedding(weight, indices)
            if self.sparse:
                return self.looked_up_by_aten()
        # Widened first, so that backward sums in float32.
        rows = gather(widen(weight), indices, self.padding_idx)
        if self.scale_grad_by_freq:
            return with_divided_gradient(rows, _frequencies(indices, weight.shape[0]))
        return rows

    def looked_up_by_aten(self) -> Tensor:
        """With our backward."""
        return self.attach(torch.embedding(self.weight.detach(), self.indices))

    def check_options(self) -> None:
        check_padding(self.check, self.padding_idx, self.weight.shape[0])

    def remember(self, ctx: Any, outputs: Any) -> None:
        ctx.num_weights = self.weight.shape[0]

    @classmethod
    def backward(cls, ctx: Any, *incoming: Any) -> Any:
        call = cls.node.restore(ctx)
        options = ctx.num_weights, call.padding_idx, call.scale_grad_by_freq
        if not call.sparse:
            return (EmbeddingDenseBackward(incoming[0], call.indices, *options).run(),)
        gradient = EmbeddingSparseBackward.compute(incoming[0], call.indices, *options)
        keep_coalesced(ctx, gradient)
        return (gradient,)

    def on_shards(self, shards: Shards) -> Any:
        from .sharded import look_up_in_shards

        return look_up_in_shards(self, shards)


@declare("embedding_dense_backward")
class EmbeddingDenseBackward(Operator):
    grad: Tensor = tensor("*positions d", FLOAT, grad=True)
    indices: Tensor = tensor("*positions", IDS)
    num_weights: SymInt
    padding_idx: SymInt
    scale_grad_by_freq: bool

    sums: Tensor = result("vocabulary d", like("grad"))

    splits = ("d", "*positions")
    saves = ("indices",)

    def formula(self) -> Tensor:
        count, padding = self.num_weights, self.padding_idx
        check_range(self.check, "indices", self.indices, count)
        # Counted in any case: this refuses a bad id on every device, and ATen's sum would not.
        counts, ids = occurrences(self.indices, count), self.indices.reshape(-1)
        rows = widen(self.grad).reshape(ids.numel(), self.grad.shape[-1])
        if is_known(rows.numel() != 0):
            sums = torch.ops.aten.embedding_dense_backward(rows, ids, count, padding, False)
        else:
            # The derivative of ATen's operator fails on a gradient that is empty, or might be.
            rows = rows.masked_fill((ids == padding)[:, None], 0)
            sums = rows.new_zeros(count, rows.shape[1]).index_add(0, ids, rows)
        return sums / counts.clamp(min=1) if self.scale_grad_by_freq else sums

    def sizes(self) -> Sizes:
        return {"*positions": list(self.indices.shape), "vocabulary": self.num_weights}

    def check_options(self) -> None:
        check, count = self.check, self.num_weights
        if is_known(count < 0):
            raise check.error(f"num_weights must not be negative, but is {count}")
        size = count * self.grad.shape[-1] * self.grad.dtype.itemsize
        # Not of a symbolic size, which may depend on data.
        if isinstance(size, int) and size >= 2**63:
            raise check.error(f"num_weights must give a table of under 2^63 bytes, but is {count}")
        check_padding(check, self.padding_idx, count)

    @classmethod
    def backward(cls, ctx: Any, *incoming: Any) -> Any:
        call = cls.node.restore(ctx)
        rows = Embedding(incoming[0], call.indices).run()
        if call.scale_grad_by_freq:
            rows = (widen(rows) / _frequencies(call.indices, call.num_weights)).to(rows.dtype)
        if call.padding_idx >= 0:
            rows = rows.masked_fill((call.indices == call.padding_idx)[..., None], 0)
        return (rows,)

    def on_shards(self, shards: Shards) -> Any:
        local = shards.split(self)
        if not self.scale_grad_by_freq or all(each in (None, ("d", 0)) for each in shards.splits):
            return shards.join(local.run())
        local.grad, local.scale_grad_by_freq = widen(local.grad), False
        ids = shards.local("indices", self.indices)
        check_range(self.check, "indices", ids, self.num_weights)
        counts = occurrences(ids, self.num_weights).clamp(min=1)
        return shards.join((local.run() / counts).to(self.grad.dtype))


@declare("embedding_sparse_backward")
class EmbeddingSparseBackward(EmbeddingDenseBackward):
    """The same sums, as a coalesced tensor of the rows that occur."""

    def evaluate(self) -> Tensor:
        """The dense gradient of a table that has only those rows."""
        self.checked_sizes()
        check_range(self.check, "indices", self.indices, self.num_weights)
        rows, ranks = torch.unique(self.indices, return_inverse=True)
        options = len(rows), -1, self.scale_grad_by_freq
        sums = EmbeddingDenseBackward(self.grad, ranks, *options).run()
        if self.padding_idx >= 0:
            kept = rows != self.padding_idx
            rows, sums = rows[kept], sums[kept]
        return sparse_rows(rows, sums, (self.num_weights, self.grad.shape[-1]))

    def fake(self) -> Tensor:
        return without_rows(super().fake())

    def uses_node(self) -> bool:
        return False


# For the compile backend: Inductor fuses a lookup that it can see into what reads the rows.
visible_lookup = composite(
    "_lookup(Tensor weight, Tensor indices, SymInt padding_idx, bool scale_grad_by_freq) -> Tensor",
    lambda *arguments: Embedding(*arguments).looked_up_by_aten(),
)
_run_uncompiled = outside_compile(lambda *arguments: Embedding(*arguments).run())


@outside_compile
def _shorten_in_shards(call: Embedding, max_norm: float, norm_type: float) -> None:
    from .sharded import shorten_in_shards

    shorten_in_shards(call, max_norm, norm_type)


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

        y[..., :] = weight[input[...], :]

    The row `padding_idx` is read like any other, but gets no gradient. `max_norm` shortens the rows
    in place first. An id outside the table, a negative one included, is an error.

    With `sparse`, the gradient is a coalesced sparse tensor of the rows that the call used. Its
    backward waits for the GPU to count them, so a CUDA graph cannot hold it, and the call breaks a
    compiled graph. Under `torch.func` the gradient is dense.

    Shapes: `input` is int32 or int64 of any shape, `weight` is `[V, D]`, and `y` is `[..., D]`.

    >>> fusegrad.embedding(torch.tensor([1, 1]), torch.tensor([[5.0], [7.0]]))
    tensor([[7.],
            [7.]])
    """
    check = Embedding.check
    check.tensors(input=input, weight=weight)
    padding = padding_row(check, padding_idx, weight)
    if max_norm is not None and is_dtensor(weight):
        _shorten_in_shards(Embedding(weight, input), max_norm, norm_type)
    elif max_norm is not None:
        check.storages(input=input, weight=weight)
        input = input.contiguous()
        torch.embedding_renorm_(weight.detach(), input, max_norm, norm_type)
    if sparse and is_compiling() and records_gradients(weight):
        # A compiled graph cannot return a sparse gradient.
        return _run_uncompiled(weight, input, padding, scale_grad_by_freq, sparse)
    return Embedding(weight, input, padding, scale_grad_by_freq, sparse).run()


@aliases(grad_output="grad")
def embedding_dense_backward(
    grad: Tensor, indices: Tensor, num_weights: int, padding_idx: int, scale_grad_by_freq: bool
) -> Tensor:
    """As `torch.ops.aten.embedding_dense_backward`: the rows of `grad`, summed by their id.

        sums[v] = sum of grad[p] over the positions p where indices[p] == v

    The row `padding_idx` is zero; -1 means that there is none. `scale_grad_by_freq` makes each sum
    a mean.

    Shapes: `grad` is `[*indices.shape, D]`, and `sums` is `[num_weights, D]`.

    >>> fusegrad.embedding_dense_backward(torch.ones(2, 1), torch.tensor([1, 1]), 2, -1, False)
    tensor([[0.],
            [2.]])
    """
    EmbeddingDenseBackward.check.integer("num_weights", num_weights)
    EmbeddingDenseBackward.check.integer("padding_idx", padding_idx)
    return EmbeddingDenseBackward(grad, indices, num_weights, padding_idx, scale_grad_by_freq).run()
