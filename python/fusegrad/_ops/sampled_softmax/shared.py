"""The loss against negatives that all queries share, whose logits are a matrix product."""

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from ..._core.declare import SymInt, declare
from ..._core.dtypes import HALVES, in_own_dtype, widen
from ..._core.fields import FLOAT, IDS, Sizes, like, result, tensor, wide
from ..._core.reductions import MEAN
from ..embedding import Embedding
from ..embedding.sparse import TableGradients
from ..embedding_dot.backward import inverse_lengths
from .loss import Loss, zeroed


@declare("shared_softmax_forward")
class SharedSoftmax(Loss):
    queries: Tensor = tensor("t d", FLOAT, grad=True)
    weight: Tensor = tensor("vocabulary d", like("queries"), grad=True)
    positives: Tensor = tensor("t", IDS)
    negatives: Tensor = tensor("n", like("positives"))
    weights: Tensor | None = tensor("t", wide("queries"))
    temperature: float = 1.0
    normalize: bool = False
    padding_idx: SymInt = -1
    eps: float = 1e-6
    positive_rows: Tensor | None = tensor("t d", like("queries"), grad=True, default=None)
    log_q: Tensor | None = tensor("vocabulary", wide("queries"), default=None)
    remove_hits: bool = True
    hit_logit: float | None = None
    reduction: int = MEAN
    # Autocast's, to which the GPU's kernels may round float32 factors.
    product_dtype: torch.dtype | None = None
    sparse: bool = False

    loss: Tensor = result("*losses", wide("queries"))
    # The positive's slope; the greatest logit of a negative, times the temperature; and its slope.
    slopes: Tensor = result("t summary", wide("queries"), grad=False)

    class Backward(TableGradients):
        takes = """d_loss slopes queries weight positives negatives weights temperature
                   normalize padding_idx eps positive_rows log_q remove_hits hit_logit reduction
                   product_dtype wanted sparse"""

    def formula(self) -> Any:
        # Widened once, so that the terms of each gradient are added before it is rounded.
        call = self.but(queries=widen(self.queries), weight=widen(self.weight))
        losses, logits, log_probabilities, _ = call.softmax()
        return call.reduced(losses), self._summary(logits.detach(), log_probabilities.detach())

    def check_options(self) -> None:
        super().check_options()
        if self.product_dtype not in (None, *HALVES):
            raise self.check.error("product_dtype must be float16, bfloat16 or None")

    def sizes(self) -> Sizes:
        return super().sizes() | {"summary": 3}

    def dots(self, ignored: Tensor | None) -> tuple[Tensor, Tensor]:
        if self.positive_rows is None:
            first, _ = self.dots_with_table(self.positives[:, None], ignored)
        else:
            first, _ = self.dots_with_rows(self.positive_rows, ignored)
        rows = Embedding(self.weight, self.negatives, self.padding_idx, sparse=self.sparse).run()
        if self.normalize:
            rows = rows * inverse_lengths(rows, self.eps)[0]
        with in_own_dtype(rows):
            rest = zeroed(self.queries, ignored) @ rows.mT
        return torch.cat([first, rest], 1), rest.new_empty(0)

    def _summary(self, logits: Tensor, log_probabilities: Tensor) -> Tensor:
        top = functional.pad(logits[:, 1:], (1, 0), value=-torch.inf).amax(1, keepdim=True)
        negative = functional.pad(log_probabilities[:, 1:].exp(), (1, 0))
        slopes = self.slopes_of(torch.stack([-negative.sum(1), negative.amax(1)], 1)).detach()
        score = top.masked_fill(top == -torch.inf, 0) * self.temperature
        return zeroed(torch.cat([slopes[:, :1], score, slopes[:, 1:]], 1), self.ignored())
