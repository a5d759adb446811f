"""The cross-entropy of a positive row of a table against sampled negative ones."""

from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.compiler import is_compiling
from torch.nn import functional

from ..._core.checks import Check
from ..._core.declaration import Output
from ..._core.declare import SymInt, declare
from ..._core.dtypes import ID_DTYPES, accumulation_dtype, widen
from ..._core.fields import FLOAT, IDS, Sizes, bind, like, result, tensor, wide
from ..._core.gradients import Gradients
from ..._core.node import as_bits, only
from ..._core.operator import Operator, Shards, records_gradients
from ..._core.routing import needs_formula
from ..._core.torch_private import transforms_active
from ..embedding.ids import check_padding, check_range, padding_row
from ..embedding_dot import EmbeddingDot, in_one_dtype
from ..embedding_dot.backward import DotGradients

# What `candidates` holds for a query of weight 0.
_IGNORED = -1


class _Rows(NamedTuple):
    """`queries` and `candidates` are those that were read, with stand-ins for the ignored."""

    losses: Tensor
    queries: Tensor
    candidates: Tensor
    log_probabilities: Tensor
    scales: Tensor


@declare("sampled_softmax_forward")
class SampledSoftmax(Operator):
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

    loss: Tensor = result("", wide("queries"))
    candidates: Tensor = result("t c", like("positives"), grad=False)
    slopes: Tensor = result("t c", wide("queries"), grad=False)
    scales: Tensor = result("t c", wide("queries"), grad=False, only_if=lambda call: call.normalize)
    query_slopes: Tensor = result(
        "t d", wide("queries"), grad=False, only_if=lambda call: call.differentiates_queries
    )

    splits = ("t",)
    saves = ("weights",)
    check = Check("sampled_softmax_loss")

    class Backward(Gradients):
        takes = """d_loss queries weight candidates slopes scales query_slopes normalize
                   padding_idx wanted eps"""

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
            queries, ids = _stand_ins(self.queries, self.candidates, _is_ignored(self.candidates))
            options = self.normalize, self.eps, self.padding_idx, self.wanted
            d_dots = self.d_loss * self.slopes
            return DotGradients(d_dots, queries, self.weight, ids, self.scales, *options).run()

    def formula(self) -> Any:
        """Also the way to a gradient for `weights`; the dots then still come from their kernels."""
        losses, queries, candidates, log_probabilities, scales = self._rows()
        slopes, query_slopes = self._slopes(log_probabilities).detach(), None
        if self.differentiates_queries:
            factors = widen(queries.detach()), widen(self.weight.detach())
            options = self.normalize, self.eps, self.padding_idx
            query_slopes, _ = DotGradients(slopes, *factors, candidates, scales, *options, 1).run()
        if self.weights is None:
            return losses.mean(), candidates, slopes, scales, query_slopes
        ignored = self.weights[:, None] == 0
        loss = _weighted_mean((losses * self.weights).sum(), self.weights.sum())
        scales = scales.masked_fill(ignored, 0) if self.normalize else scales
        return loss, candidates.masked_fill(ignored, _IGNORED), slopes, scales, query_slopes

    def sizes(self) -> Sizes:
        self.check.dimensions("negatives", self.negatives, 2)
        return {"c": self.negatives.shape[1] + 1}

    def check_options(self) -> None:
        check_padding(self.check, self.padding_idx, self.weight.shape[0])
        self.check.eps(self.eps)
        if not self.temperature > 0:
            raise self.check.error(f"temperature must be positive, but is {self.temperature:g}")

    def uses_node(self) -> bool:
        return self.weights is None or not self.weights.requires_grad

    @classmethod
    def backward(cls, ctx: Any, *incoming: Any) -> Any:
        if not torch.is_grad_enabled():
            return super().backward(ctx, *incoming)
        # The kernel's slopes have no history, and the next order needs theirs.
        call, needs = cls.node.restore(ctx), ctx.needs_input_grad
        read = _stand_ins(call.queries, call.candidates, _is_ignored(call.candidates))
        slopes = call._slopes(call._log_probabilities(call.weight, *read)[0])
        given = vars(call) | {"d_loss": incoming[0], "slopes": slopes, "wanted": as_bits(needs)}
        return only(needs, cls.Backward.compute(*[given[name] for name in cls.Backward.names]))

    def on_shards(self, shards: Shards) -> Any:
        """The fused kernel's mean is 0/0 on a shard with no weight, so this sums the losses."""
        local = shards.split(self)
        losses = local._rows().losses
        weights = torch.ones_like(losses) if local.weights is None else local.weights
        sums = shards.summed(torch.stack([(losses * weights).sum(), weights.sum()]))
        # The other results serve only the fused backward, which does not run.
        others = [local.empty(Output(None, each.dtype)) for each in local.outputs()[1:]]
        return _weighted_mean(sums[0], sums[1]), *map(shards.replicated, others)

    def read_in_backward(self) -> tuple[str, ...]:
        return self.names

    def _rows(self) -> _Rows:
        """Each query's loss, which is 0 if it is ignored."""
        queries, candidates = self.queries, torch.cat([self.positives[:, None], self.negatives], 1)
        ignored = None if self.weights is None else self.weights == 0
        counted = candidates if ignored is None else candidates.masked_fill(ignored[:, None], 0)
        check_range(self.check, "positives", counted[:, 0], self.weight.shape[0])
        check_range(self.check, "negatives", counted[:, 1:], self.weight.shape[0])
        if ignored is not None:
            # The derivative by a weight of 0 is still its query's loss, if that has one.
            if records_gradients(self.weights) or transforms_active():
                ignored = ignored & self._unusable(candidates)
            queries, candidates = _stand_ins(queries, candidates, ignored)
        log_probabilities, scales = self._log_probabilities(self.weight, queries, candidates)
        losses = -log_probabilities[:, 0]
        losses = losses if ignored is None else losses.masked_fill(ignored, 0)
        return _Rows(losses, queries, candidates, log_probabilities, scales)

    def _unusable(self, candidates: Tensor) -> Tensor:
        """Which rows have an id outside the table, or a loss that is not finite."""
        outside = ((candidates < 0) | (candidates.long() >= self.weight.shape[0])).any(1)
        read = _stand_ins(self.queries.detach(), candidates, outside)
        return outside | ~self._log_probabilities(self.weight.detach(), *read)[0][:, 0].isfinite()

    def _log_probabilities(
        self, weight: Tensor, queries: Tensor, ids: Tensor
    ) -> tuple[Tensor, Tensor]:
        """Of each candidate; and the rows' scales."""
        options = self.normalize, self.eps, self.padding_idx
        dots, scales = EmbeddingDot(queries, weight, ids, *options, wide=True).run()
        left_out = functional.pad(ids[:, 1:] == ids[:, :1], (1, 0))
        return (dots / self.temperature).masked_fill(left_out, -torch.inf).log_softmax(1), scales

    def _slopes(self, log_probabilities: Tensor) -> Tensor:
        negative, weights = log_probabilities[:, 1:].exp(), self.weights
        # The positive's probability less one, without the cancellation.
        slopes = torch.cat([-negative.sum(1, keepdim=True), negative], 1) / self.temperature
        if weights is None:
            return slopes / slopes.shape[0]
        return slopes * (weights / weights.sum()).masked_fill(weights == 0, 0)[:, None]


def _is_ignored(candidates: Tensor) -> Tensor:
    return candidates[:, 0] == _IGNORED


def _stand_ins(queries: Tensor, candidates: Tensor, ignored: Tensor) -> tuple[Tensor, Tensor]:
    """With harmless values in the `ignored` rows: a query of zeros, and an id that others read."""
    ignored = ignored[:, None]
    read = functional.pad(candidates[:, :1].masked_fill(ignored, 0), (0, 0, 0, 1)).amax()
    return queries.masked_fill(ignored, 0), torch.where(ignored, read, candidates)


def _weighted_mean(weighted_sum: Tensor, total_weight: Tensor) -> Tensor:
    """Of nothing it is NaN, with zero gradients, as in `cross_entropy`."""
    is_empty = (total_weight == 0) & (weighted_sum == 0)
    return (weighted_sum / total_weight.masked_fill(is_empty, 1)).masked_fill(is_empty, torch.nan)


def sampled_softmax_loss(
    queries: Tensor,
    weight: Tensor,
    positives: Tensor,
    negatives: Tensor,
    *,
    temperature: float = 1.0,
    normalize: bool = False,
    weights: Tensor | None = None,
    padding_idx: int | None = None,
    eps: float = 1e-6,
) -> Tensor:
    """The cross-entropy of a positive row of a table against sampled negative ones.

        logits[t] = embedding_dot(queries, weight, [positives[t], *negatives[t]]) / temperature
        loss = sum(weights * -log_softmax(logits)[:, 0]) / sum(weights)

    A negative that equals its positive is left out. A query of weight 0 plays no part, whatever it
    or its ids hold. `normalize`, `padding_idx` and `eps` are as in `embedding_dot`.

    Shapes: `queries` is `[T, D]`, `weight` is `[V, D]`, `positives` and `weights` are `[T]`, and
    `negatives` is `[T, N]`. `loss` is one float32 number, or float64 for float64 input.

    >>> ids = torch.tensor([0]), torch.tensor([[1, 0]])
    >>> fusegrad.sampled_softmax_loss(torch.zeros(1, 2), torch.eye(2), *ids)
    tensor(0.6931)
    """
    check = SampledSoftmax.check
    queries, weight = in_one_dtype(check, queries, weight)
    check.tensors(positives=positives, negatives=negatives)
    check.number("temperature", temperature)
    check.number("eps", eps)
    if positives.dtype != negatives.dtype:
        check.dtype("positives", positives, *ID_DTYPES)
        check.dtype("negatives", negatives, *ID_DTYPES)
        check.storages(positives=positives, negatives=negatives)
        positives, negatives = positives.long(), negatives.long()
    if weights is not None:
        check.tensor("weights", weights)
        if not weights.is_complex():
            check.storages(weights=weights)
            weights = weights.to(accumulation_dtype(queries.dtype))
    call = SampledSoftmax(
        queries, weight, positives, negatives, weights, temperature, normalize, eps=eps
    )
    call.padding_idx = padding_row(check, padding_idx, weight)
    # The GPU kernel takes the queries' gradient while it holds the rows.
    if queries.is_cuda and records_gradients(queries) and call.uses_node():
        call.differentiates_queries = is_compiling() or not needs_formula(queries)
    return call.run()[0]
