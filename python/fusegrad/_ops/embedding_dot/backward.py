"""The gradients of the dots, which have kernels for their own gradients too."""

import math
from typing import Any

import torch
from torch import Tensor

from ..._core.dtypes import widen
from ..._core.gradients import unwanted
from ..._core.node import as_bits, only
from ..embedding import EmbeddingDenseBackward
from ..embedding.ids import check_range, gather, occurrences
from ..embedding.sparse import TableGradients
from ..layer_norm.normalize import rough_distances


def inverse_lengths(rows: Tensor, eps: float) -> tuple[Tensor, Tensor]:
    """`1 / max(‖row‖, eps)`, and whether that is the row's length. Both keep the last dimension."""
    shrunk, _, unit = rough_distances(rows, centered=False)
    squares = (shrunk * shrunk).sum(-1, keepdim=True)
    short = squares.detach().sqrt() * unit <= eps
    # The root must not see a zero: its infinite slope would pass through the mask as NaN.
    inverse = 1 / squares.masked_fill(short, 1).sqrt() / unit
    return inverse.masked_fill(short, 1 / eps if eps > 0 else math.inf), ~short


class DotGradients(TableGradients):
    """Without `normalize`, the dots and their two gradients are the three partial derivatives of
    `Σ d_out[t, n] * (queries[t] · weight[indices[t, n]])`. It is linear in each tensor, so a
    derivative of one of them is another, with the incoming gradient in place of a factor."""

    takes = "d_out queries weight indices scales normalize eps padding_idx wanted sparse"
    differentiable = ("d_out", "queries", "weight")
    saves = (*differentiable, "indices", "scales")

    def forward_call(self, **_: Any) -> Any:
        return super().forward_call(wide=self.d_out.dtype != self.queries.dtype)

    def formula(self) -> tuple[Tensor | None, Tensor | None]:
        ids, padding = self.indices, self.padding_idx
        check_range(self.check, "indices", ids, self.weight.shape[0])
        if self.normalize:
            return self._through_unit_rows()
        factors, d_queries, d_weight = widen(self.d_out)[..., None], None, None
        if self.wanted & 1:
            d_queries = (factors * gather(widen(self.weight), ids, padding)).sum(1)
        if self.wanted & 2:
            terms, rows = factors * widen(self.queries)[:, None], self.weight.shape[0]
            d_weight = EmbeddingDenseBackward(terms, ids, rows, padding, False).run()
        return d_queries, d_weight

    def _through_unit_rows(self) -> tuple[Tensor, Tensor | None]:
        """The plain backward on a table of unit rows, then that of the rows' scaling."""
        # Whatever a row holds that no id names, its gradient is zero.
        unnamed = occurrences(self.indices, self.weight.shape[0]) == 0
        table = widen(self.weight).masked_fill(unnamed, 1)
        inverse, is_length = inverse_lengths(table, self.eps)
        unit = table * inverse
        d_queries, d_unit = self.but(
            d_out=widen(self.d_out),
            queries=widen(self.queries),
            weight=unit,
            scales=self.scales.new_empty(0),
            normalize=False,
        ).run()
        if not self.wanted & 2:
            return d_queries, None
        along = (d_unit * unit).sum(-1, keepdim=True) * is_length
        return d_queries, (d_unit - along * unit) * inverse

    def uses_node(self) -> bool:
        return not (self.normalize or self.sparse)

    def remember(self, ctx: Any, outputs: Any) -> None:
        ctx.mark_non_differentiable(*unwanted(outputs, self.wanted))

    @classmethod
    def backward(cls, ctx: Any, *incoming: Any) -> Any:
        call = cls.node.restore(ctx)
        (as_queries, as_weight), needs = incoming, ctx.needs_input_grad
        if as_weight is not None and call.padding_idx >= 0:
            rows = torch.arange(call.weight.shape[0], device=call.weight.device)
            as_weight = as_weight.masked_fill((rows == call.padding_idx)[:, None], 0)

        d_d_out, forward = None, call.forward_call()
        for queries, weight in ((as_queries, call.weight), (call.queries, as_weight)):
            if needs[0] and queries is not None and weight is not None:
                dots, _ = forward.but(queries=queries, weight=weight, wide=True).run()
                d_d_out = dots if d_d_out is None else d_d_out + dots
        needs = (needs[1] and as_weight is not None, needs[2] and as_queries is not None)
        gradients = call.but(
            queries=call.queries if as_queries is None else as_queries,
            weight=call.weight if as_weight is None else as_weight,
            wanted=as_bits(needs),
        ).run()
        return d_d_out if d_d_out is None else d_d_out.to(call.d_out.dtype), *only(needs, gradients)
