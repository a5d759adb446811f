"""The rewrite of a whole sampled softmax, whose kernel reads each candidate's row only once."""

import math
from collections.abc import Iterator, Sequence

import torch
from torch.fx import Node

from ..._core.dtypes import accumulation_dtype
from ..._graph.rewrite import Builder, Pattern, Rewrite, Stage
from ..._graph.spellings import squeezed
from ..._graph.values import dtype_of, example, is_float, is_tensor, shape_of, trains
from ..embedding_dot.patterns import as_matrix, cast_factors
from . import SampledSoftmax
from .near_misses import near_miss
from .recognition import Candidates, before_flattening, candidates_in, means


def _rewrite(node: Node, found: Candidates, sign: int, weights: Node | None) -> Rewrite:
    # The positives' own dots may have reshaped these in another way.
    query, positives, lookup = squeezed(found.query), squeezed(found.positives), found.lookup
    # The operator's temperature is a constant, so one that varies scales the queries instead.
    variable = [each for each in found.scalings if isinstance(each[1], Node)]
    constant = [each for each in found.scalings if not isinstance(each[1], Node)]
    temperature = math.prod(each if name == "div" else 1 / each for name, each in constant)
    factors = [factor for _, factor in variable]
    tensors = list(filter(is_tensor, factors))

    def build(builder: Builder) -> Sequence[Node]:
        def flat(tensor: Node, dtype: torch.dtype) -> Node:
            return builder.cast(builder.call("flatten", tensor), dtype)

        rows = builder.call("reshape", query, -1, builder.call("size", lookup.table, 1))
        queries, table = cast_factors(builder, rows, lookup.table, node)
        for name, factor in variable:
            queries = builder.call(name, queries, factor)
        ids = torch.promote_types(dtype_of(positives), dtype_of(found.negatives))
        trains_queries = trains(node) and any(map(trains, [query, *tensors]))
        call = builder.run(
            SampledSoftmax,
            queries=queries,
            weight=table,
            positives=flat(positives, ids),
            negatives=builder.cast(as_matrix(builder, found.negatives), ids),
            weights=weights and flat(weights, accumulation_dtype(dtype_of(table))),
            temperature=float(temperature),
            normalize=lookup.eps is not None,
            padding_idx=lookup.padding_row(builder),
            differentiates_queries=example(node).is_cuda and trains_queries,
            eps=lookup.eps or 0.0,
        )
        (loss,) = builder.parts(1, call)
        return [builder.cast(loss if sign > 0 else builder.call("neg", loss), dtype_of(node))]

    mismatch = lookup.mismatch
    if lookup.counts_from_end:
        mismatch = "in `table[ids]`, a negative id can name the positive's row unnoticed"
    elif trains(weights):
        mismatch = "its weights need a gradient"
    elif variable and torch.promote_types(dtype_of(query), dtype_of(lookup.table)).itemsize == 2:
        mismatch = "its temperature is not a constant, and would round the 16-bit queries"
    reads = [query, lookup.table, positives, found.negatives, weights, *factors]
    return Rewrite("sampled_softmax_loss", [node], reads, build, mismatch)


def _losses(node: Node) -> Iterator[Rewrite]:
    for source, sign, weights in means(node) if is_float(node) and not shape_of(node) else ():
        for found in candidates_in(before_flattening(source)):
            yield _rewrite(node, found, sign, weights)


PATTERNS = [Pattern(("sampled_softmax_loss",), _losses, Stage.LOSSES, near_miss=near_miss)]
