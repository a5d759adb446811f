"""What the two operators share: the loss's formula, but for the negatives' dot products."""

from typing import Any, ClassVar, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from ..._core.checks import Check
from ..._core.declaration import Labels
from ..._core.dtypes import widen
from ..._core.operator import Shards, records_gradients
from ..._core.reductions import MEAN, NONE, SUM
from ..._core.torch_private import transforms_active
from ..embedding import Embedding
from ..embedding.ids import check_padding, check_range
from ..embedding.used_rows import TableReader, UsedRows
from ..embedding_dot import EmbeddingDot
from ..embedding_dot.backward import inverse_lengths

CHECK = Check("sampled_softmax_loss")


class Softmax(NamedTuple):
    """All but the first are `[T, N + 1]`, and mean nothing for a query that is ignored."""

    losses: Tensor
    logits: Tensor
    log_probabilities: Tensor
    scales: Tensor


class Loss(TableReader):
    """A subclass declares these as its fields, and gives `dots`."""

    queries: Tensor
    weight: Tensor
    positives: Tensor
    negatives: Tensor
    weights: Tensor | None
    temperature: float
    normalize: bool
    padding_idx: int
    eps: float
    positive_rows: Tensor | None
    log_q: Tensor | None
    remove_hits: bool
    hit_logit: float | None
    reduction: int

    splits: ClassVar[tuple[str, ...]] = ("t",)
    check = CHECK

    def dots(self, ignored: Tensor | None) -> tuple[Tensor, Tensor]:
        """With each query's positive and negatives; and their scales, as `EmbeddingDot`'s."""
        raise NotImplementedError

    def sizes(self) -> dict[str, Any]:
        self.check.dimensions("queries", self.queries, 2)
        return {"*losses": [self.queries.shape[0]] if self.reduction == NONE else []}

    def labels(self) -> dict[str, Labels]:
        return super().labels() | {"loss": [("t", 0)] if self.reduction == NONE else []}

    def check_options(self) -> None:
        check_padding(self.check, self.padding_idx, self.weight.shape[0])
        self.check.eps(self.eps)
        if not self.temperature > 0:
            raise self.check.error(f"temperature must be positive, but is {self.temperature:g}")
        if self.hit_logit is not None and not self.hit_logit < torch.inf:
            raise self.check.error(f"hit_logit must be finite or -inf, but is {self.hit_logit:g}")
        if self.reduction not in (NONE, MEAN, SUM):
            raise self.check.error(f"reduction must be 0, 1 or 2, but is {self.reduction}")

    def uses_node(self) -> bool:
        """The formula gives the gradients of `weights` and `log_q`."""
        return not records_gradients(self.weights, self.log_q)

    def run_on_used_rows(self) -> Any:
        return self.on_used_rows()[0].run()

    def on_used_rows(self) -> tuple["Loss", UsedRows]:
        """Checks the ids first."""
        ids, ignored = {"positives": self.positives, "negatives": self.negatives}, self.ignored()
        counted = dict(ids)
        for name in ["positives", "negatives"][: self.negatives.dim()]:
            counted[name] = ids[name] if ignored is None else ids[name][~ignored]
        for name in self._table_ids():
            check_range(self.check, name, counted[name], self.weight.shape[0])
        # By way of its weight's gradient, an ignored query's rows matter at the next order.
        trained = ids if records_gradients(self.weights) else counted
        names = ids if self.positive_rows is None else ["negatives"]
        used = UsedRows(self, list(ids.values()), [trained[name] for name in names])
        places = {name: used.places(each) for name, each in ids.items()}
        log_q = None if self.log_q is None else used.entries(self.log_q)
        return self.but(**places, log_q=log_q, **used.options()), used

    def read_in_backward(self) -> tuple[str, ...]:
        return self.names

    def on_shards(self, shards: Shards) -> Any:
        """A mean is 0/0 on a shard with no weight, so the shards only sum."""
        from .sharded import ShardedLoss

        own = ShardedLoss(self, NONE if self.reduction == NONE else SUM, shards)
        local, loss = own.local, own.run()
        if self.reduction == NONE:
            loss = shards.joined("loss", loss)
        elif self.reduction == SUM:
            loss = shards.summed(loss)
        else:
            weights = loss.new_ones(len(local.queries)) if local.weights is None else local.weights
            sums = shards.summed(torch.stack([loss, weights.sum()]))
            loss = _weighted_mean(sums[0], sums[1])
        return shards.alone(loss)

    def ignored(self) -> Tensor | None:
        return None if self.weights is None else self.weights == 0

    def softmax(self) -> Softmax:
        """Checks the ids first."""
        ignored = self.ignored()
        for name, ids in self.counted_ids(ignored).items():
            check_range(self.check, name, ids, self.weight.shape[0])
        # The derivative by a weight of 0 is still its query's loss, if that has one.
        if ignored is not None and (records_gradients(self.weights) or transforms_active()):
            ignored = ignored & self._unusable()
        return self.softmax_without(ignored)

    def softmax_without(self, ignored: Tensor | None) -> Softmax:
        return self.softmax_of(*self.dots(ignored), ignored)

    def softmax_of(self, dots: Tensor, scales: Tensor, ignored: Tensor | None) -> Softmax:
        logits = self.corrected(dots / self.temperature, ignored)
        if self.remove_hits:
            fill = -torch.inf if self.hit_logit is None else self.hit_logit
            logits = torch.where(functional.pad(self.is_hit(), (1, 0)), fill, logits)
        log_probabilities = zeroed(logits, ignored).log_softmax(1)
        return Softmax(zeroed(-log_probabilities[:, 0], ignored), logits, log_probabilities, scales)

    def corrected(self, logits: Tensor, ignored: Tensor | None) -> Tensor:
        if self.log_q is None:
            return logits
        own, others = zeroed(self.positives, ignored), self.negatives
        others = others if others.dim() == 1 else zeroed(others, ignored)
        # Our lookup, whose gradient has the same bits every run.
        first, rest = [Embedding(self.log_q[:, None], ids).run() for ids in (own, others)]
        return logits - torch.cat([first, rest[..., 0].expand(first.shape[0], -1)], 1)

    def slopes_of(self, derivatives: Tensor) -> Tensor:
        """The reduced loss's by dot products, from each query's own by its logits."""
        slopes, weights = derivatives / self.temperature, self.weights
        if weights is None:
            return slopes / slopes.shape[0] if self.reduction == MEAN else slopes
        if self.reduction == MEAN:
            weights = (weights / weights.sum()).masked_fill(weights == 0, 0)
        return slopes * weights[:, None]

    def is_hit(self) -> Tensor:
        return self.negatives == self.positives[:, None]

    def reduced(self, losses: Tensor) -> Tensor:
        if self.weights is not None:
            losses = losses * self.weights
        if self.reduction != MEAN:
            return losses if self.reduction == NONE else losses.sum()
        if self.weights is None:
            return losses.mean()
        return _weighted_mean(losses.sum(), self.weights.sum())

    def dots_with_table(self, ids: Tensor, ignored: Tensor | None) -> tuple[Tensor, Tensor]:
        factors = zeroed(self.queries, ignored), self.weight, stand_ins(ids, ignored)
        options = self.normalize, self.eps, self.padding_idx
        return EmbeddingDot(*factors, *options, wide=True, sparse=self.sparse).run()

    def dots_with_rows(self, rows: Tensor, ignored: Tensor | None) -> tuple[Tensor, Tensor]:
        """Both are `[T, 1]`."""
        rows = widen(rows if ignored is None else rows.masked_fill(ignored[:, None], 1))
        dots = (rows * widen(zeroed(self.queries, ignored))).sum(1, keepdim=True)
        scales = inverse_lengths(rows, self.eps)[0] if self.normalize else torch.ones_like(dots)
        return dots * scales, scales.detach()

    def _table_ids(self) -> dict[str, Tensor]:
        """Those that must lie in the table."""
        if self.positive_rows is not None and self.log_q is None:
            return {"negatives": self.negatives}
        return {"positives": self.positives, "negatives": self.negatives}

    def counted_ids(self, ignored: Tensor | None) -> dict[str, Tensor]:
        """The same, with zeros for a query that is ignored."""
        return {
            name: ids if name == "negatives" and ids.dim() == 1 else zeroed(ids, ignored)
            for name, ids in self._table_ids().items()
        }

    def names_no_row(self) -> Tensor:
        """Which queries have an id outside the table."""
        outside = torch.zeros_like(self.positives, dtype=torch.bool)
        for name, ids in self._table_ids().items():
            bad = (ids < 0) | (ids.long() >= self.weight.shape[0])
            outside = outside | (bad if name == "positives" else bad.any(-1))
        return outside

    def _unusable(self) -> Tensor:
        """Those, and the queries whose loss is not finite."""
        outside = self.names_no_row()
        given = {name: getattr(self, name) for name in self.tensors}
        fixed = self.but(**{name: t.detach() for name, t in given.items() if t is not None})
        return outside | ~fixed.softmax_without(outside).losses.isfinite()


def zeroed(tensor: Tensor, ignored: Tensor | None) -> Tensor:
    if ignored is None:
        return tensor
    return tensor.masked_fill(ignored if tensor.dim() == 1 else ignored[:, None], 0)


def stand_ins(ids: Tensor, ignored: Tensor | None) -> Tensor:
    """With an id that others read in the `ignored` rows, since any other row may hold NaN."""
    if ignored is None:
        return ids
    read = functional.pad(zeroed(ids[:, :1], ignored).flatten(), (0, 1)).amax()
    return torch.where(ignored[:, None], read, ids)


def _weighted_mean(weighted_sum: Tensor, total_weight: Tensor) -> Tensor:
    """Of nothing it is NaN, with zero gradients, as in `cross_entropy`."""
    is_empty = (total_weight == 0) & (weighted_sum == 0)
    return (weighted_sum / total_weight.masked_fill(is_empty, 1)).masked_fill(is_empty, torch.nan)
