"""The loss against each query's own negatives, whose rows are never gathered."""

from typing import Any

import torch
from torch import Tensor

from ..._core.declaration import Labels
from ..._core.declare import SymInt, declare
from ..._core.dtypes import widen
from ..._core.fields import FLOAT, IDS, Sizes, bind, like, one_of, result, tensor, wide
from ..._core.node import as_bits, only
from ..._core.operator import Operator, records_gradients
from ..._core.reductions import MEAN, NONE
from ..embedding.sparse import TableGradients
from ..embedding_dot.backward import DotGradients, inverse_lengths
from .loss import CHECK, Loss, stand_ins, zeroed

# What `candidates` holds for a query of weight 0, and for one of the positive rows.
_IGNORED, _OWN_ROW = -1, -2


@declare("sampled_softmax_forward")
class SampledSoftmax(Loss):
    queries: Tensor = tensor("t d", FLOAT, grad=True)
    weight: Tensor = tensor("vocabulary d", like("queries"), grad=True)
    positives: Tensor = tensor("t", IDS)
    negatives: Tensor = tensor("t n", like("positives"))
    weights: Tensor | None = tensor("t", wide("queries"))
    temperature: float = 1.0
    normalize: bool = False
    padding_idx: SymInt = -1
    differentiates_queries: bool = False
    eps: float = 1e-6
    positive_rows: Tensor | None = tensor("t d", like("queries"), grad=True, default=None)
    log_q: Tensor | None = tensor("vocabulary", wide("queries"), default=None)
    remove_hits: bool = True
    hit_logit: float | None = None
    reduction: int = MEAN
    # For models that find the hits, or look up log Q, in a way of their own.
    hits: Tensor | None = tensor("t n", one_of(torch.bool), default=None)
    candidate_log_q: Tensor | None = tensor("t c", wide("queries"), default=None)
    sparse: bool = False

    loss: Tensor = result("*losses", wide("queries"))
    candidates: Tensor = result("t c", like("positives"), grad=False)
    slopes: Tensor = result("t c", wide("queries"), grad=False)
    scales: Tensor = result("t c", wide("queries"), grad=False, only_if=lambda call: call.normalize)
    query_slopes: Tensor = result(
        "t d", wide("queries"), grad=False, only_if=lambda call: call.differentiates_queries
    )

    saves = ("positives", "weights", "log_q", "hits", "candidate_log_q")

    class Backward(TableGradients):
        takes = """d_loss queries weight candidates slopes scales query_slopes normalize
                   padding_idx wanted eps positive_rows reduction sparse"""
        gives = ("queries", "weight")

        def forward_call(self, **_: Any) -> Any:
            ids, ahead = self.candidates, self.query_slopes
            bind(self.check, "candidates", ids, ("t", "c"), {"t": self.queries.shape[0]})
            return super().forward_call(
                positives=ids.new_empty(ids.shape[0]),
                negatives=ids[:, 1:],
                weights=None,
                # The rank first: whether T is 0 may depend on data.
                differentiates_queries=ahead.dim() != 1 or ahead.shape[0] != 0,
            )

        def formula(self) -> Any:
            ignored = self.candidates[:, 0] == _IGNORED
            d_dots = zeroed(self.d_loss[..., None] * self.slopes, ignored)
            return _through_dots(self, d_dots, ignored, self.wanted)

    def formula(self) -> Any:
        """Also the way to a gradient for `weights`; the dots then still come from their kernels."""
        losses, _, log_probabilities, scales = self.softmax()
        ignored, has_rows = self.ignored(), self.positive_rows is not None
        first = torch.full_like(self.positives, _OWN_ROW) if has_rows else self.positives
        candidates = torch.cat([first[:, None], self.negatives], 1)
        if ignored is not None:
            candidates = candidates.masked_fill(ignored[:, None], _IGNORED)
        scales = zeroed(scales, ignored) if self.normalize else scales
        slopes, query_slopes = self._slopes(log_probabilities).detach(), None
        if self.differentiates_queries:
            given = {name: getattr(self, name) for name in ("queries", "weight", "positive_rows")}
            fixed = self.but(**{n: widen(t.detach()) for n, t in given.items() if t is not None})
            fixed.candidates, fixed.scales = candidates, scales
            query_slopes, _ = _through_dots(fixed, slopes, ignored, 1)
        return self.reduced(losses), candidates, slopes, scales, query_slopes

    def dots(self, ignored: Tensor | None) -> tuple[Tensor, Tensor]:
        if self.positive_rows is None:
            ids = torch.cat([self.positives[:, None], self.negatives], 1)
            return self.dots_with_table(ids, ignored)
        # Widened once, the queries get the sum of their two gradients before that is rounded.
        call = self.but(queries=widen(self.queries), weight=widen(self.weight))
        first, scale = call.dots_with_rows(self.positive_rows, ignored)
        rest, scales = call.dots_with_table(self.negatives, ignored)
        scales = torch.cat([scale, scales], 1) if self.normalize else scales
        return torch.cat([first, rest], 1), scales

    def is_hit(self) -> Tensor:
        return super().is_hit() if self.hits is None else self.hits

    def corrected(self, logits: Tensor, ignored: Tensor | None) -> Tensor:
        logits = super().corrected(logits, ignored)
        return logits if self.candidate_log_q is None else logits - self.candidate_log_q

    def uses_node(self) -> bool:
        return super().uses_node() and not records_gradients(self.candidate_log_q)

    def sizes(self) -> Sizes:
        self.check.dimensions("negatives", self.negatives, 2)
        return super().sizes() | {"c": self.negatives.shape[1] + 1}

    def attach(self, outputs: Any, arguments: tuple[Any, ...] = ()) -> Any:
        """Saves no positives if `candidates` has them, so the caller may change its ids."""
        queries, weight, positives, *rest = arguments or self.kernel.arguments_of(self)
        positives = None if self.positive_rows is None else positives
        return super().attach(outputs, (queries, weight, positives, *rest))

    def run_on_used_rows(self) -> Any:
        call, used = self.on_used_rows()
        loss, candidates, *saved = call.run()
        return loss, used.ids_at(candidates), *saved

    @classmethod
    def restored(cls, ctx: Any) -> Any:
        call = cls.node.restore(ctx)
        call.negatives = call.candidates[:, 1:]
        if call.positive_rows is None:
            call.positives = call.candidates[:, 0]
        return call

    @classmethod
    def gradients(cls, ctx: Any, *incoming: Any) -> Any:
        has_order, needs = torch.is_grad_enabled(), ctx.needs_input_grad
        call = cls.restored(ctx) if has_order else cls.node.restore(ctx)
        if has_order:
            # The kernel's slopes have no history, and the next order needs theirs.
            call.slopes = call._slopes(call.softmax_without(call.ignored()).log_probabilities)
        given = vars(call) | {"d_loss": incoming[0], "wanted": as_bits(needs[:2])}
        gradients: list[Tensor | None] = [None, None, None]
        if needs[0] or needs[1]:
            found = cls.Backward.compute(*[given[name] for name in cls.Backward.names])
            gradients[:2] = only(needs, found)
        if needs[2]:
            gradients[2] = RowsGradient.compute(*[given[name] for name in RowsGradient.names])
        return gradients

    def _slopes(self, log_probabilities: Tensor) -> Tensor:
        negative = log_probabilities[:, 1:].exp()
        # The positive's probability less one, without the cancellation.
        positive = -negative.sum(1, keepdim=True)
        negative = negative.masked_fill(self.is_hit(), 0) if self.remove_hits else negative
        return self.slopes_of(torch.cat([positive, negative], 1))


@declare("sampled_softmax_rows_backward")
class RowsGradient(Operator):
    d_loss: Tensor = tensor("*losses", wide("queries"))
    queries: Tensor = tensor("t d", FLOAT)
    positive_rows: Tensor = tensor("t d", like("queries"))
    slopes: Tensor = tensor("t c", wide("queries"))
    normalize: bool = False
    eps: float = 1e-6
    reduction: int = MEAN

    d_positive_rows: Tensor = result("t d", like("queries"))

    splits = ("t",)
    check = CHECK

    def sizes(self) -> Sizes:
        self.check.dimensions("queries", self.queries, 2)
        return {"*losses": [self.queries.shape[0]] if self.reduction == NONE else []}

    def labels(self) -> dict[str, Labels]:
        return super().labels() | {"d_loss": [("t", 0)] if self.reduction == NONE else []}

    def check_options(self) -> None:
        self.check.eps(self.eps)

    def formula(self) -> Tensor:
        ignored = self.slopes[:, 0] == 0
        d_dots = (self.d_loss * self.slopes[:, 0])[:, None]
        d_unit = zeroed(d_dots, ignored) * widen(zeroed(self.queries, ignored))
        if not self.normalize:
            return d_unit
        rows = widen(self.positive_rows.masked_fill(ignored[:, None], 1))
        inverse, is_length = inverse_lengths(rows, self.eps)
        unit = rows * inverse
        return (d_unit - (d_unit * unit).sum(1, keepdim=True) * is_length * unit) * inverse


def _through_dots(call: Any, d_dots: Tensor, ignored: Tensor | None, wanted: int) -> Any:
    """The gradients of the queries and the table, from those of the dot products."""
    queries, weight, rows = zeroed(call.queries, ignored), call.weight, call.positive_rows
    options = call.normalize, call.eps, call.padding_idx, wanted
    if rows is None:
        ids = stand_ins(call.candidates, ignored)
        return DotGradients(d_dots, queries, weight, ids, call.scales, *options).run()
    ids = stand_ins(call.candidates[:, 1:], ignored)
    scales = call.scales[:, 1:] if call.normalize else call.scales
    factors = widen(queries), widen(weight)
    d_queries, d_weight = DotGradients(d_dots[:, 1:], *factors, ids, scales, *options).run()
    if wanted & 1:
        rows = widen(rows if ignored is None else rows.masked_fill(ignored[:, None], 1))
        unit = rows * inverse_lengths(rows, call.eps)[0] if call.normalize else rows
        d_queries = d_queries + d_dots[:, :1] * unit
    return d_queries, d_weight
