"""The rewrite of PyTorch's bags, for which Inductor has no kernels of its own."""

import operator
from collections.abc import Iterator, Sequence
from typing import Any

from torch.fx import Node

from ..._graph.rewrite import Builder, Pattern, Rewrite
from ..._graph.spellings import read
from ..._graph.values import equal_sizes, is_float, is_tensor, number, shape_of, trains
from ..embedding.patterns import Lookup
from . import EmbeddingBag
from .bags import FREQUENCIES_DIFFER, MODES


def _mismatch(call: Any) -> str | None:
    if call.max_norm is not None:
        return "`max_norm` changes the table in place"
    if call.padding_idx is not None and number(call.padding_idx) is None:
        return "its `padding_idx` depends on data"
    if not (is_tensor(call.input) and is_float(call.weight)):
        return "its ids are nested, or its table is not of floats"
    return FREQUENCIES_DIFFER if call.scale_grad_by_freq else None


def _starts_of(builder: Builder, ids: Node) -> Node:
    """The number of bags, as PyTorch's `arange` words it. A trace cannot tell that it is B."""
    length = builder.size(ids, 1)
    end = builder.sum(builder.sum(builder.call("numel", ids), length), -1)
    return builder.call(operator.floordiv, end, length)


def _bags(node: Node) -> Iterator[Rewrite]:
    call = read(node, "functional_embedding_bag")
    if not call:
        return
    sparse = bool(call.sparse) and trains(call.weight)
    tensors = {
        "weight": call.weight,
        "indices": call.input,
        "offsets": call.offsets,
        "per_sample_weights": call.per_sample_weights,
    }

    def build(builder: Builder) -> Sequence[Node]:
        lookup = Lookup(call.weight, call.input, number(call.padding_idx))
        outputs = builder.run(
            EmbeddingBag,
            **tensors,
            mode=MODES.index(call.mode),
            include_last_offset=bool(call.include_last_offset),
            padding_idx=lookup.padding_row(builder),
            sparse=sparse,
        )
        (pooled,) = builder.parts(1, outputs)
        if call.offsets is not None or equal_sizes(shape_of(pooled), shape_of(node)):
            return [pooled]
        count, width = _starts_of(builder, call.input), builder.size(pooled, 1)
        return [builder.call("as_strided", pooled, (count, width), (width, 1))]

    reads = list(tensors.values())
    yield Rewrite("embedding_bag", [node], reads, build, _mismatch(call), is_sparse=sparse)


PATTERNS = [Pattern(("embedding_bag",), _bags)]
