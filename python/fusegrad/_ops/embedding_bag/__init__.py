"""Sums, means and maxima of bags of a table's rows, which are never gathered."""

from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_compiling

from ..._core.declaration import Labels
from ..._core.declare import SymInt, declare
from ..._core.fields import FLOAT, IDS, Sizes, beside, one_of, result, tensor, wide
from ..._core.operator import Operator, Shards, records_gradients
from ..._core.routing import is_dtensor
from ..._core.torch_private import outside_compile
from ..embedding.ids import is_concrete, padding_row
from ..embedding.sparse import keep_coalesced, stays_sparse
from .backward import BagTableGradient, SampleWeightsGradient, wide_if_asked
from .bags import CHECK, MAX, MEAN, MODES, check_mode, count_bags, members_of
from .formula import maxima, means, sums

_OF_SUMS, _PLACES = wide("weight"), one_of(torch.int64)


@declare("embedding_bag_forward")
class EmbeddingBag(Operator):
    weight: Tensor = tensor("vocabulary d", FLOAT, grad=True)
    indices: Tensor = tensor("*positions", IDS)
    offsets: Tensor | None = tensor(None, IDS, default=None)
    per_sample_weights: Tensor | None = tensor(
        "*positions", beside("weight"), grad=True, default=None
    )
    mode: int = MEAN
    include_last_offset: bool = False
    padding_idx: SymInt = -1
    scale_grad_by_freq: bool = False
    sparse: bool = False
    # These two make `pooled` one rank's term of a sum: it is not rounded, and an id of -1, which
    # stands for a row that another rank holds, is in no bag.
    wide: bool = False
    has_gaps: bool = False

    pooled: Tensor = result("bags d", wide_if_asked)
    scales: Tensor = result("bags", _OF_SUMS, grad=False, only_if=lambda call: call.mode == MEAN)
    winners: Tensor = result("bags d", _PLACES, grad=False, only_if=lambda call: call.mode == MAX)

    check = CHECK
    splits = ("d", "bags")
    saves = ("weight", "per_sample_weights", "indices", "offsets", "scales", "winners")

    def sizes(self) -> Sizes:
        return {"bags": count_bags(self)}

    def check_options(self) -> None:
        check_mode(self, self.weight.shape[0])

    def formula(self) -> Any:
        if self.sparse and is_concrete(self.indices) and records_gradients(self.weight):
            # Only our backward gives a sparse gradient.
            with torch.no_grad():
                outputs = self.evaluate()
            return self.attach(outputs)
        members = members_of(self, self.weight.shape[0])
        rows = members.rows(self.weight, self.scale_grad_by_freq)
        if self.mode == MAX:
            pooled, winners = maxima(members, rows)
            return pooled, None, winners
        if self.mode == MEAN:
            return *means(members, rows), None
        if self.per_sample_weights is not None:
            rows = rows * members.column(self.per_sample_weights)
        return sums(members, rows), None, None

    def read_in_backward(self) -> tuple[str, ...]:
        """Each factor only for the other's gradient, so the table may change in the meantime."""
        both = {"weight": self.per_sample_weights, "per_sample_weights": self.weight}
        unread = [name for name, other in both.items() if other is None or not other.requires_grad]
        return tuple(name for name in self.saves if name not in unread)

    def remember(self, ctx: Any, outputs: Any) -> None:
        weight, factors = self.weight, self.per_sample_weights
        trains_factors = factors is not None and factors.requires_grad
        kept = weight if trains_factors else None, factors if weight.requires_grad else None
        ctx.save_for_backward(*kept, self.indices, self.offsets, *outputs[1:])
        ctx.num_weights = weight.shape[0]
        ctx.has_wide_factors = factors is not None and factors.dtype != weight.dtype

    @classmethod
    def backward(cls, ctx: Any, *incoming: Any) -> Any:
        weight, factors, indices, offsets, scales, winners = ctx.saved_tensors
        mode, *options, sparse, is_wide, has_gaps = ctx.options
        d_out, needs, d_weight, d_factors = incoming[0], ctx.needs_input_grad, None, None
        if needs[0]:
            if is_wide and factors is not None:
                factors = factors.to(d_out.dtype)
            saved = indices, offsets, factors, scales, winners, ctx.num_weights, mode
            d_weight = BagTableGradient.compute(d_out, *saved, *options, sparse, has_gaps)
            if sparse:
                keep_coalesced(ctx, d_weight)
        if needs[1]:
            tensors = weight, d_out.to(weight.dtype), indices, offsets
            d_factors = SampleWeightsGradient.compute(
                *tensors, *options, ctx.has_wide_factors, has_gaps
            )
        return d_weight, d_factors

    def labels(self) -> dict[str, Labels]:
        """Ranks cannot share out bags that offsets delimit, nor count an id's frequency apart."""
        labels, bags = super().labels(), ("bags", 0)
        if self.offsets is None and not self.scale_grad_by_freq:
            return labels | dict.fromkeys(("indices", "per_sample_weights"), (bags, None))
        return {name: [None if x == bags else x for x in each] for name, each in labels.items()}

    def on_shards(self, shards: Shards) -> Any:
        from .sharded import bags_in_shards

        return bags_in_shards(self, shards)


_run_uncompiled = outside_compile(lambda *arguments: EmbeddingBag(*arguments).apply())


@outside_compile
def _shorten_in_shards(call: EmbeddingBag, max_norm: float, norm_type: float) -> None:
    from .sharded import shorten_members

    shorten_members(call, max_norm, norm_type)


def _shorten(call: EmbeddingBag, max_norm: float, norm_type: float) -> None:
    call.check_tensors()
    call.outputs()
    ids = call.indices
    if call.offsets is not None and call.include_last_offset:
        # An id that is left over may be anything.
        is_read = torch.arange(ids.shape[0], device=ids.device) < call.offsets[-1]
        ids = ids[is_read]
    torch.embedding_renorm_(call.weight.detach(), ids.contiguous(), max_norm, norm_type)


def embedding_bag(
    input: Tensor,
    weight: Tensor,
    offsets: Tensor | None = None,
    max_norm: float | None = None,
    norm_type: float = 2.0,
    scale_grad_by_freq: bool = False,
    mode: str = "mean",
    sparse: bool = False,
    per_sample_weights: Tensor | None = None,
    include_last_offset: bool = False,
    padding_idx: int | None = None,
) -> Tensor:
    """As `torch.nn.functional.embedding_bag`, with a gradient that has the same bits every run.

        y[b] = the sum, mean or max of weight[input[p]] over the positions p of bag b

    The rows are never gathered, and an empty bag gives zeros. The result has the table's dtype,
    under autocast too.

    - `offsets` start at 0, never fall and are at most N. With `include_last_offset`, the ids after
      the last one are not read, so N can be a fixed capacity under a CUDA graph.
    - `per_sample_weights` multiply the rows of a sum, and get a gradient. They may be float32
      beside a 16-bit table.
    - The row `padding_idx` is neither summed nor counted.
    - In a maximum, the first of equal values gets the gradient, and only a NaN in a bag's first row
      shows, as in PyTorch. It takes neither `sparse` nor `scale_grad_by_freq`.
    - `max_norm` and `sparse` are as in `embedding`.

    Shapes: `input` is `[B, L]`, a jagged nested tensor, or `[N]` with the `offsets` `[B]` at which
    the bags start; with `include_last_offset` those are `[B + 1]`. `weight` is `[V, D]`, and `y` is
    `[B, D]`.

    >>> ids, offsets = torch.tensor([0, 1, 1]), torch.tensor([0, 2, 2])
    >>> fusegrad.embedding_bag(ids, torch.tensor([[5.0], [7.0]]), offsets)
    tensor([[6.],
            [0.],
            [7.]])
    """
    CHECK.tensors(input=input, weight=weight)
    if mode not in MODES:
        raise CHECK.error(f"mode must be 'sum', 'mean' or 'max', but is {mode!r}")
    if input.is_nested:
        input, offsets, per_sample_weights = _unnested(input, offsets, per_sample_weights)
        include_last_offset = True
    tensors = weight, input, offsets, per_sample_weights
    options = include_last_offset, padding_row(CHECK, padding_idx, weight), scale_grad_by_freq
    arguments = *tensors, MODES.index(mode), *options, stays_sparse(sparse, weight)
    call = EmbeddingBag(*arguments)
    if max_norm is not None:
        (_shorten_in_shards if is_dtensor(weight) else _shorten)(call, max_norm, norm_type)
    if call.sparse and is_compiling():
        # Not every version of PyTorch can return a sparse gradient from a compiled graph.
        return _run_uncompiled(*arguments)[0]
    return call.apply()[0]


def _unnested(ids: Any, offsets: Tensor | None, factors: Any) -> tuple[Tensor, Tensor, Any]:
    """A jagged nested tensor has its own offsets."""
    if ids.layout != torch.jagged or ids.dim() != 2 or ids.lengths() is not None:
        raise CHECK.error("a nested input must be jagged, with 2 dimensions and no holes")
    if offsets is not None:
        raise CHECK.error("offsets must be None for a nested input, but is given")
    if factors is not None and not (factors.is_nested and factors.shape == ids.shape):
        raise CHECK.error(
            f"per_sample_weights must be nested as input is, but has shape {list(factors.shape)}"
        )
    return ids.values(), ids.offsets(), None if factors is None else factors.values()
