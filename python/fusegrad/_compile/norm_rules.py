"""The rewrites around a norm: the gate, dropout + residual + norm, and the norm alone."""

import functools
import operator
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import torch
from torch.fx import Node

from .gains import norm_shortfall
from .norms import Norm, norm_at
from .precision import Precision
from .rewrite import Builder, Rewrite
from .spellings import cast_source, either_way, is_in_place, name_of, read, sole_reader, unwidened
from .values import dtype_of, example, has_shape, is_float, is_last_dim, number, shape_of

_ops = torch.ops.fusegrad
_SPLITS = ("chunk", "split", "split_with_sizes", "tensor_split")
# Each gate repeats the split, and its backward joins all the parts again.
_MOST_PARTS = 8


def _dropout(node: Any) -> tuple[Node, float] | None:
    """What it drops from, and the ratio."""
    call = read(node, "dropout")
    ratio = number(call.p) if call and call.training is True else None
    return (call.input, float(ratio)) if ratio is not None and 0 <= ratio <= 1 else None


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


def _activations(node: Node) -> list[_Factor]:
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
    found = _activations(node)
    # HSTU activates one projection and then splits it. The gate can read u from before that.
    if (call := read(node, "getitem")) and name_of(call.input) in _SPLITS and call.input.args:
        whole = call.input.args[0]
        is_activated = name_of(whole) in ("silu", "sigmoid") and not is_in_place(whole)
        if is_activated and len(example(call.input)) <= _MOST_PARTS:
            found = [each._replace(part=node) for each in _activations(whole)]
    return [*found, _Factor(node)]


@dataclass(frozen=True)
class _Gate:
    norm: Norm
    result: Node
    u: _Factor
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
        if not (user and call and isinstance(call.tensors, (tuple, list))):
            return None
        if len(call.tensors) not in (2, 3):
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
        dropout = _dropout(user)
        return replace(self, result=user, ratio=dropout[1]) if user and dropout else None

    def rewrite(self) -> Rewrite:
        norm, rows = self.norm, [self.norm.x, self.u.source]
        precision = Precision.of(self.result, rows)

        def build(builder: Builder) -> Sequence[Node]:
            (y,) = builder.outputs(
                1,
                _ops.norm_multiply_dropout_forward.default,
                builder.cast(norm.x, precision.rows),
                builder.cast(self.u.unactivated(builder), precision.rows),
                *(precision.parameter(builder, each) for each in (norm.weight, norm.bias)),
                *(float(norm.eps), self.ratio, None, self.u.activation, norm.groups or 1),
                *(self.concat_u, self.concat_activation, self.concat_x),
            )
            return [builder.cast(y, dtype_of(self.result))]

        reads = [*rows, norm.weight, norm.bias]
        rewrite = Rewrite("norm_multiply_dropout", [self.result], reads, build, norm.mismatch)
        if self.u.part is not None:
            rewrite.repeats = [self.u.split, *self.u.split.all_input_nodes[:1]]
        casts = precision.casts(self.result, rows)
        rewrite.no_gain = functools.partial(norm_shortfall, rewrite, rows, casts, self.ratio > 0)
        return rewrite


def _gates(norm: Norm, draws: bool) -> Iterator[Rewrite]:
    if norm.rms or norm.rank != 1:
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
                gates.append(((gate.dropped() if draws else None) or gate).cast_back())
    # The one that reaches furthest saves the most passes.
    for gate in sorted(gates, key=lambda gate: gate.result, reverse=True):
        yield gate.rewrite()


def _add_norm(norm: Norm, x: Node, residual: Node, ratio: float) -> Rewrite:
    total = norm.x
    precision = Precision.of(norm.result, [x])
    if dtype_of(total) not in (precision.rows, torch.float32) or precision.rows == torch.float64:
        precision = Precision(dtype_of(total), dtype_of(norm.result))

    def build(builder: Builder) -> Sequence[Node]:
        y, new_total = builder.outputs(
            2,
            _ops.add_norm_forward.default,
            builder.cast(x, precision.rows),
            builder.cast(residual, dtype_of(total)),
            *(precision.parameter(builder, each) for each in (norm.weight, norm.bias)),
            *(float(norm.eps), ratio, None, norm.rms),
        )
        return [new_total, builder.cast(y, dtype_of(norm.result))]

    reads = [x, residual, norm.weight, norm.bias]
    rewrite = Rewrite("add_norm", [total, norm.result], reads, build, norm.mismatch)
    casts = precision.casts(norm.result, [x])
    rewrite.no_gain = functools.partial(norm_shortfall, rewrite, [x, residual], casts, ratio > 0)
    return rewrite


def _add_norms(norm: Norm, draws: bool) -> Iterator[Rewrite]:
    if norm.rank != 1 or norm.groups is not None:
        return
    shape, dtype = shape_of(norm.x), dtype_of(norm.x)
    terms = [
        (x, residual)
        for x, residual in either_way(norm.x, "add")
        if has_shape(x, shape) and has_shape(residual, shape) and dtype_of(residual) == dtype
    ]
    for x, residual in terms if draws else ():
        if (dropout := _dropout(unwidened(x))) and x is not residual:
            yield _add_norm(norm, unwidened(dropout[0]), residual, dropout[1])
    # The kernel reads x in 16 bits beside a float32 residual, but not the other way round.
    for x, residual in sorted(terms, key=lambda pair: dtype_of(unwidened(pair[0])).itemsize)[:1]:
        yield _add_norm(norm, unwidened(x), residual, 0.0)


def _alone(norm: Norm) -> Rewrite:
    precision = Precision.of(norm.result, [norm.x])

    def build(builder: Builder) -> Sequence[Node]:
        sizes = shape_of(norm.x)
        shape = [
            sizes[dim] if isinstance(sizes[dim], int) else builder.call("size", norm.x, dim)
            for dim in range(-norm.rank, 0)
        ]
        (y,) = builder.outputs(
            1,
            _ops.layer_norm_forward.default,
            builder.cast(norm.x, precision.rows),
            *(precision.parameter(builder, each) for each in (norm.weight, norm.bias)),
            *(shape, float(norm.eps), norm.rms),
        )
        return [builder.cast(y, dtype_of(norm.result))]

    name, reads = "rms_norm" if norm.rms else "layer_norm", [norm.x, norm.weight, norm.bias]
    rewrite = Rewrite(name, [norm.result], reads, build, norm.mismatch)
    casts = precision.casts(norm.result, [norm.x])
    rewrite.no_gain = functools.partial(norm_shortfall, rewrite, [norm.x], casts, False)
    return rewrite


def norm_rewrites(node: Node, draws: bool) -> Iterator[Rewrite]:
    """Best first. Without `draws`, dropout stays PyTorch's."""
    if norm := norm_at(node):
        yield from _gates(norm, draws)
        yield from _add_norms(norm, draws)
        if norm.groups is None:
            yield _alone(norm)
