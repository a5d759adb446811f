"""Finds the gate around a norm."""

import functools
import operator
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from torch.fx import Node

from ..._graph.precision import Precision
from ..._graph.rewrite import Builder, Pattern, Rewrite, Stage
from ..._graph.spellings import (
    cast_source,
    dropout_at,
    either_way,
    is_in_place,
    name_of,
    read,
    sole_reader,
    unwidened,
)
from ..._graph.values import dtype_of, example, has_shape, is_float, is_last_dim, shape_of
from ..layer_norm.patterns import norm_shortfall
from ..layer_norm.recognition import Norm, norm_at
from . import Gate

# Inductor draws random bits for each element apart, which 16-bit traffic does not hide.
_GAIN_IN_DROPOUT = 6
_SPLITS = ("chunk", "split", "split_with_sizes", "tensor_split")
# Each gate repeats the split, and its backward joins all the parts again.
_MOST_PARTS = 8


class _Factor(NamedTuple):
    """`activation(source)`, or of one part of `source` if `part` picks that from a split."""

    source: Node
    activation: str | None = None
    part: Any = None

    @property
    def split(self) -> Node:
        return self.part.args[0]

    def unactivated(self, builder: Builder) -> Node:
        if self.part is None:
            return self.source
        split = self.split
        parts = builder.call(split.target, self.source, *split.args[1:], **split.kwargs)
        return builder.call(operator.getitem, parts, self.part.args[1])


def activations(node: Node) -> list[_Factor]:
    found = [
        _Factor(unwidened(call.input), name)
        for name in ("silu", "sigmoid")
        if (call := read(node, name))
    ]
    for first, second in either_way(node, "mul"):
        if (call := read(second, "sigmoid")) and call.input is first:
            found.append(_Factor(unwidened(first), "silu"))
    return [each for each in found if is_float(each.source)]


def _factors(node: Node) -> list[_Factor]:
    """The ways to see `node` as an activation of something; the last is as itself."""
    node = unwidened(node)
    found = activations(node)
    # HSTU activates one projection and then splits it. The gate can read u from before that.
    if (call := read(node, "getitem")) and name_of(call.input) in _SPLITS and call.input.args:
        whole = call.input.args[0]
        is_activated = name_of(whole) in ("silu", "sigmoid") and not is_in_place(whole)
        if is_activated and len(example(call.input)) <= _MOST_PARTS:
            found = [each._replace(part=node) for each in activations(whole)]
    return [*found, _Factor(node)]


@dataclass(frozen=True)
class _Gate:
    norm: Norm
    result: Node
    u: _Factor
    is_dropped: bool = False
    ratio: float = 0.0
    concat_u: bool = False
    concat_activation: str | None = None
    concat_x: bool = False

    def cast_back(self) -> "_Gate":
        user = sole_reader(self.result)
        if user and cast_source(user) is self.result and dtype_of(user) == dtype_of(self.norm.x):
            return replace(self, result=user)
        return self

    def concatenated(self) -> "_Gate | None":
        user = sole_reader(self.result)
        call = read(user, "cat")
        is_short = call and isinstance(call.tensors, (tuple, list)) and len(call.tensors) in (2, 3)
        if not (user and is_short):
            return None
        *others, last = call.tensors
        if last is not self.result or not is_last_dim(call.dim, user):
            return None
        gate = replace(self, result=user)
        if unwidened(others[-1]) is self.norm.x:
            gate, others = replace(gate, concat_x=True), others[:-1]
        if len(others) != 1:
            return None if others else gate
        for source, activation, part in _factors(others[0]):
            if source is self.u.source and part is self.u.part:
                return replace(gate, concat_u=True, concat_activation=activation)
        return None

    def dropped(self) -> "_Gate | None":
        user = sole_reader(self.result)
        dropout = dropout_at(user)
        if not (user and dropout):
            return None
        return replace(self, result=user, is_dropped=True, ratio=dropout[1])

    def rewrite(self) -> Rewrite:
        norm, rows = self.norm, [self.norm.x, self.u.source]
        precision = Precision.of(self.result, rows)

        def build(builder: Builder) -> Sequence[Node]:
            call = builder.run(
                Gate,
                x=builder.cast(norm.x, precision.rows),
                u=builder.cast(self.u.unactivated(builder), precision.rows),
                **norm.arguments(builder, precision),
                dropout_ratio=self.ratio,
                u_activation=self.u.activation,
                groups=norm.groups or 1,
                concat_u=self.concat_u,
                concat_u_activation=self.concat_activation,
                concat_x=self.concat_x,
            )
            return [builder.cast(builder.parts(1, call)[0], dtype_of(self.result))]

        reads = [*rows, norm.weight, norm.bias]
        rewrite = Rewrite("norm_multiply_dropout", [self.result], reads, build, norm.mismatch)
        if self.u.part is not None:
            rewrite.repeats = [self.u.split, *self.u.split.all_input_nodes[:1]]
        casts = precision.casts(self.result, rows)
        rewrite.draws, gain = self.is_dropped, _GAIN_IN_DROPOUT * (self.ratio > 0)
        rewrite.no_gain = functools.partial(norm_shortfall, rewrite, rows, casts, gain)
        return rewrite


def _gates(node: Node) -> Iterator[Rewrite]:
    norm = norm_at(node)
    if not norm or norm.rms or norm.rank != 1:
        return
    gates = []
    normed = norm.result
    if (widened := sole_reader(normed)) and unwidened(widened) is normed:
        normed = widened
    for product in normed.users:
        for first, factor in either_way(product, "mul"):
            if first is not normed or factor is normed or not has_shape(factor, shape_of(norm.x)):
                continue
            for u in _factors(factor):
                gate = _Gate(norm, product, u).cast_back()
                gate = (gate.concatenated() or gate).cast_back()
                gates += [each.cast_back() for each in (gate.dropped(), gate) if each]
    # The one that reaches furthest saves the most passes.
    for gate in sorted(gates, key=lambda gate: gate.result, reverse=True):
        yield gate.rewrite()


PATTERNS = [Pattern(("norm_multiply_dropout",), _gates, Stage.NORMS, priority=2)]
