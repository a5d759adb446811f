"""Builds the operator's call for a sampled softmax that was found in a graph."""

import functools
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch.fx import Node

from ..._core.dtypes import accumulation_dtype
from ..._core.reductions import REDUCTIONS
from ..._graph.reductions import Reduced
from ..._graph.reshapes import as_rows, as_vector, has_width, origin
from ..._graph.rewrite import Builder, NearMiss
from ..._graph.source import mention
from ..._graph.values import dtype_of, example, is_tensor, trains
from ..embedding_dot.patterns import factors_dtype
from . import SampledSoftmax, SharedSoftmax
from .recognition.candidates import Candidates, Items, candidates_in
from .recognition.columns import Ids, Side
from .recognition.corrections import Corrections, corrections_of, may_be_negative
from .recognition.softmaxes import Softmax


def _with_target_first(builder: Builder, rows: Node, target: Node) -> Node:
    """Exchanges each row's first element with the one in the column `target`."""
    first = builder.call("narrow", rows, 1, 0, 1)
    others = Ids(builder.call("scatter", rows, 1, target, first), Side.NEGATIVES).build(builder)
    return builder.call(torch.cat, [builder.call("gather", rows, 1, target), others], 1)


@dataclass(frozen=True)
class FoundLoss:
    softmax: Softmax
    candidates: Candidates
    corrections: Corrections

    @property
    def query(self) -> Node:
        return origin(self.candidates.source.dots.query)

    @property
    def positive_rows(self) -> Node | None:
        positives = self.candidates.source.positives
        return None if isinstance(positives, Items) else positives

    @property
    def dtype(self) -> torch.dtype:
        """Of the operator's queries and table."""
        factors = [self.query, self.candidates.source.lookup.table, self.positive_rows]
        return factors_dtype(list(filter(None, factors)), self.candidates.negatives.dots)

    def reads(self, reduced: Reduced) -> list[Node | None]:
        source, scalings = self.candidates.source, self.candidates.negatives.scalings
        return [
            *(self.query, source.lookup.table, self.positive_rows, *source.repeated),
            *self.corrections.reads(),
            *(factor for _, factor in scalings),
            *(weight.node for weight in reduced.weights),
            self.softmax.target_to_read(),
        ]

    def _queries(self, builder: Builder) -> Node:
        queries = self._rows(builder, self.query)
        # The operator's temperature is a constant, so one that varies scales the queries instead.
        for name, factor in self.candidates.negatives.scalings:
            queries = builder.call(name, queries, factor)
        return queries

    def _rows(self, builder: Builder, node: Node) -> Node:
        width = builder.size(self.candidates.source.lookup.table, 1)
        return builder.cast(as_rows(builder, node, width), self.dtype)

    def _row_numbers(self, builder: Builder, ids: Ids, items: Items | Node) -> Node:
        lookup = self.candidates.source.lookup
        wraps = may_be_negative(items)
        return replace(lookup, ids=ids.build(builder), counts_from_end=wraps).row_numbers(builder)

    def _ids(self, builder: Builder, queries: Node) -> tuple[Node, Node]:
        source, given, count = self.candidates.source, self.corrections, self.candidates.count
        negatives = self._row_numbers(builder, given.negatives, source.negatives)
        if given.is_shared:
            negatives = as_vector(builder, negatives)
        elif isinstance(count, int) or has_width(negatives, count):
            negatives = as_rows(builder, negatives, count)
        else:
            negatives = builder.call("reshape", negatives, [builder.size(queries, 0), -1])
        if given.positives is None:
            return builder.call("new_zeros", negatives, [builder.size(queries, 0)]), negatives
        positives = self._row_numbers(builder, given.positives, source.positives)
        dtype = torch.promote_types(dtype_of(positives), dtype_of(negatives))
        return builder.cast(as_vector(builder, positives), dtype), builder.cast(negatives, dtype)

    def _corrections(self, builder: Builder, negatives: Node) -> dict[str, Any]:
        given, dtype = self.corrections, accumulation_dtype(self.dtype)
        is_finite = given.fill is not None and given.fill >= torch.finfo(dtype).min
        found: dict[str, Any] = {
            "remove_hits": given.fill is not None,
            "hit_logit": float(given.fill or 0) if is_finite else None,
        }
        if given.masks:
            found["hits"] = given.hits(builder, negatives)
        if given.terms or given.offset:
            found["candidate_log_q"] = given.candidate_log_q(builder, negatives, dtype)
        if given.by_id:
            found["log_q"] = given.log_q(builder, self.candidates.source.lookup.table, dtype)
        return found

    def _obey_targets(self, builder: Builder, arguments: dict[str, Any]) -> list[Node]:
        """Makes each row's target its positive. Returns the weights that `ignore_index` gives."""
        softmax, weights = self.softmax, []
        if softmax.target is None or (softmax.is_of_first_column() and not softmax.ignores_rows()):
            return []
        target = as_vector(builder, softmax.target)
        if softmax.ignores_rows():
            weights.append(builder.call("ne", target, softmax.ignore_index))
        if softmax.is_of_first_column():
            return weights
        target = builder.call("mul", target, weights[0]) if weights else target
        column = as_rows(builder, builder.cast(target, torch.int64), 1)
        sides = [as_rows(builder, arguments["positives"], 1), arguments["negatives"]]
        ids = _with_target_first(builder, builder.call(torch.cat, sides, 1), column)
        arguments["positives"] = Ids(ids, Side.POSITIVE).build(builder)
        arguments["negatives"] = Ids(ids, Side.NEGATIVES).build(builder)
        if terms := arguments.get("candidate_log_q"):
            arguments["candidate_log_q"] = _with_target_first(builder, terms, column)
        return weights

    def call(self, builder: Builder, reduced: Reduced) -> Node:
        """Returns the operator's loss."""
        logits, lookup = self.candidates.negatives, self.candidates.source.lookup
        queries = self._queries(builder)
        positives, negatives = self._ids(builder, queries)
        arguments = {"positives": positives, "negatives": negatives}
        arguments |= self._corrections(builder, negatives)
        weights = self._obey_targets(builder, arguments)
        for node, is_inverted in reduced.weights:
            flat = as_vector(builder, node)
            weights.append(builder.call("logical_not", flat) if is_inverted else flat)
        weights = [builder.cast(each, accumulation_dtype(self.dtype)) for each in weights]
        common: dict[str, Any] = arguments | {
            "queries": queries,
            "weight": lookup.table_as(builder, self.dtype),
            "weights": None,
            "temperature": 1 / logits.scale,
            "normalize": lookup.eps is not None,
            "padding_idx": lookup.padding_row(builder),
            "eps": lookup.eps or 0.0,
            "positive_rows": self.positive_rows and self._rows(builder, self.positive_rows),
            "reduction": REDUCTIONS[reduced.reduction],
            "sparse": lookup.sparse,
        }
        if weights:
            common["weights"] = functools.reduce(functools.partial(builder.call, "mul"), weights)
        if self.corrections.is_shared:
            return builder.parts(1, builder.run(SharedSoftmax, **common))[0]
        sources = filter(is_tensor, [self.query, *(factor for _, factor in logits.scalings)])
        ahead = example(queries).is_cuda and trains(reduced.node) and any(map(trains, sources))
        call = builder.run(SampledSoftmax, **common, differentiates_queries=ahead)
        return builder.parts(1, call)[0]


def _with_corrections(softmax: Softmax, found: Candidates) -> FoundLoss:
    is_first = softmax.is_of_first_column()
    corrections = corrections_of(found, may_share=is_first)
    # Only then can any candidate take the positive's place.
    are_alike = isinstance(found.source.positives, Items) and not corrections.is_shared
    if softmax.target and not is_first and not (are_alike and corrections.fill is None):
        raise NearMiss(f"the targets from {mention(softmax.target)} may not be the first column")
    return FoundLoss(softmax, found, corrections)


def losses_of(softmax: Softmax) -> list[FoundLoss]:
    """The calls that compute it, best first. Raises if there is none."""
    losses, misses = [], []
    for found in candidates_in(softmax):
        try:
            losses.append(_with_corrections(softmax, found))
        except NearMiss as miss:
            misses.append(miss)
    if not losses:
        raise misses[0]
    return losses
