"""Finds a norm of a sum, with or without dropout of one term."""

import functools
from collections.abc import Iterator, Sequence

import torch
from torch.fx import Node

from ..._graph.precision import Precision
from ..._graph.rewrite import Builder, Pattern, Rewrite, Stage
from ..._graph.spellings import dropout_at, either_way, unwidened
from ..._graph.values import dtype_of, has_shape, shape_of
from ..layer_norm.patterns import norm_shortfall
from ..layer_norm.recognition import Norm, norm_at
from . import AddNorm

# As the gate's gain in dropout, by the bytes of an element.
_GAIN_IN_DROPOUT = {2: 3, 4: 0.5, 8: 0.5}


def _add_norm(norm: Norm, x: Node, residual: Node, ratio: float | None) -> Rewrite:
    """`ratio` is None where there is no dropout."""
    total = norm.x
    precision = Precision.of(norm.result, [x])
    if dtype_of(total) not in (precision.rows, torch.float32) or precision.rows == torch.float64:
        precision = Precision(dtype_of(total), dtype_of(norm.result))

    def build(builder: Builder) -> Sequence[Node]:
        call = builder.run(
            AddNorm,
            x=builder.cast(x, precision.rows),
            residual=builder.cast(residual, dtype_of(total)),
            **norm.arguments(builder, precision),
            dropout_ratio=ratio or 0.0,
            rms=norm.rms,
        )
        y, new_total = builder.parts(2, call)
        return [new_total, builder.cast(y, dtype_of(norm.result))]

    reads = [x, residual, norm.weight, norm.bias]
    rewrite = Rewrite("add_norm", [total, norm.result], reads, build, norm.mismatch)
    casts = precision.casts(norm.result, [x])
    rewrite.draws, gain = ratio is not None, _GAIN_IN_DROPOUT[dtype_of(x).itemsize] if ratio else 0
    rewrite.no_gain = functools.partial(norm_shortfall, rewrite, [x, residual], casts, gain)
    return rewrite


def _add_norms(node: Node) -> Iterator[Rewrite]:
    norm = norm_at(node)
    if not norm or norm.rank != 1 or norm.groups is not None:
        return
    shape, dtype = shape_of(norm.x), dtype_of(norm.x)
    terms = [
        (x, residual)
        for x, residual in either_way(norm.x, "add")
        if has_shape(x, shape) and has_shape(residual, shape) and dtype_of(residual) == dtype
    ]
    for x, residual in terms:
        if (dropout := dropout_at(unwidened(x))) and x is not residual:
            yield _add_norm(norm, unwidened(dropout[0]), residual, dropout[1])
    # The kernel reads x in 16 bits beside a float32 residual, but not the other way round.
    for x, residual in sorted(terms, key=lambda pair: dtype_of(unwidened(pair[0])).itemsize)[:1]:
        yield _add_norm(norm, unwidened(x), residual, None)


PATTERNS = [Pattern(("add_norm",), _add_norms, Stage.NORMS, priority=1)]
