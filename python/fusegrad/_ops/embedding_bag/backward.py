"""The gradients of the table and of the sample weights. Higher orders come from their formulas."""

from typing import Any

import torch
from torch import Tensor

from ..._core.declare import SymInt, declare
from ..._core.dtypes import widen
from ..._core.fields import FLOAT, IDS, Sizes, beside, like, one_of, result, tensor, wide
from ..._core.operator import Operator
from ..embedding import EmbeddingDenseBackward, EmbeddingSparseBackward
from ..embedding.ids import check_padding
from ..embedding.sparse import without_rows
from .bags import CHECK, MAX, MEAN, check_mode, count_bags, members_of

_OF_SUMS = wide("weight")


def wide_if_asked(call: Any) -> tuple[torch.dtype, ...]:
    return _OF_SUMS(call) if call.wide else (call.weight.dtype,)


@declare("embedding_bag_backward")
class BagTableGradient(Operator):
    d_out: Tensor = tensor("bags d", FLOAT)
    indices: Tensor = tensor("*positions", IDS)
    offsets: Tensor | None = tensor(None, IDS)
    per_sample_weights: Tensor | None = tensor("*positions", beside("d_out"))
    scales: Tensor = tensor("*scales", wide("d_out"))
    winners: Tensor = tensor("*winners", one_of(torch.int64))
    num_weights: SymInt
    mode: int = MEAN
    include_last_offset: bool = False
    padding_idx: SymInt = -1
    scale_grad_by_freq: bool = False
    sparse: bool = False
    has_gaps: bool = False

    d_weight: Tensor = result("vocabulary d", like("d_out"))

    check = CHECK

    def sizes(self) -> Sizes:
        self.check.dimensions("d_out", self.d_out, 2)
        bags = count_bags(self)
        return {
            "bags": bags,
            "vocabulary": self.num_weights,
            "*scales": [bags if self.mode == MEAN else 0],
            "*winners": [bags, self.d_out.shape[1]] if self.mode == MAX else [0],
        }

    def check_options(self) -> None:
        check_mode(self, self.num_weights)

    def formula(self) -> Tensor:
        """The first row of the sums takes all that belongs to none of the table's."""
        rows = self.num_weights
        if self.mode == MAX:
            cells = rows * self.d_out.shape[1]
            terms, places = self.d_out[..., None], self.winners + 1
            return EmbeddingDenseBackward(terms, places, cells + 1, 0, False).run()[1:]
        terms, ids, counted = self._terms()
        ids = (ids + 1).masked_fill(~counted, 0)
        return EmbeddingDenseBackward(terms, ids, rows + 1, 0, self.scale_grad_by_freq).run()[1:]

    def evaluate(self) -> Any:
        if not self.sparse:
            return super().evaluate()
        self.outputs()
        terms, ids, counted = self._terms()
        options = self.num_weights, -1, self.scale_grad_by_freq
        sums = EmbeddingSparseBackward(terms[counted], ids[counted], *options).run()
        return sums.to(self.d_out.dtype)

    def fake(self) -> Tensor:
        return without_rows(super().fake()) if self.sparse else super().fake()

    def _terms(self) -> tuple[Tensor, Tensor, Tensor]:
        members, d_out = members_of(self, self.num_weights), widen(self.d_out)
        terms = members.spread(d_out * self.scales[:, None] if self.mode == MEAN else d_out)
        if self.per_sample_weights is not None:
            terms = terms * members.column(self.per_sample_weights)
        return terms, members.ids, members.counted


@declare("embedding_bag_weights_backward")
class SampleWeightsGradient(Operator):
    weight: Tensor = tensor("vocabulary d", FLOAT)
    d_out: Tensor = tensor("bags d", like("weight"))
    indices: Tensor = tensor("*positions", IDS)
    offsets: Tensor | None = tensor(None, IDS)
    include_last_offset: bool = False
    padding_idx: SymInt = -1
    # It acts only on the table's gradient of this gradient.
    scale_grad_by_freq: bool = False
    wide: bool = False
    has_gaps: bool = False

    d_per_sample_weights: Tensor = result("*positions", wide_if_asked)

    check = CHECK

    def sizes(self) -> Sizes:
        return {"bags": count_bags(self)}

    def check_options(self) -> None:
        check_padding(self.check, self.padding_idx, self.weight.shape[0])

    def formula(self) -> Tensor:
        members = members_of(self, self.weight.shape[0])
        rows = members.rows(self.weight, self.scale_grad_by_freq)
        return (rows * members.spread(self.d_out)).sum(1)
