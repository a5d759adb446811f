"""Recognises a norm, native or written out, with its casts, weight and bias."""

from dataclasses import dataclass, replace
from typing import Any

import torch
from torch.fx import Node

from ..._core.dtypes import accumulation_dtype
from ..._graph.memo import once
from ..._graph.precision import Precision
from ..._graph.rewrite import Builder
from ..._graph.spellings import (
    cast_source,
    either_way,
    name_of,
    read,
    sole_reader,
    subject,
    unwidened,
)
from ..._graph.values import (
    dtype_of,
    equal_sizes,
    example,
    has_shape,
    is_float,
    is_last_dim,
    is_literal,
    is_tensor,
    number,
    shape_of,
)
from . import default_rms_eps


@dataclass(frozen=True)
class Norm:
    """`result = norm(x) * weight + bias`, over `rank` dimensions or `groups` of columns."""

    result: Node
    x: Node
    eps: float
    rms: bool = False
    weight: Node | None = None
    bias: Node | None = None
    rank: int = 1
    groups: int | None = None
    mismatch: str | None = None

    def arguments(self, builder: Builder, precision: Precision) -> dict[str, Any]:
        """Those that every operator around a norm takes."""
        rows, wide = precision.rows, accumulation_dtype(precision.rows)
        weight, bias = (
            None if each is None else builder.cast(each, rows if dtype_of(each) == rows else wide)
            for each in (self.weight, self.bias)
        )
        return {"weight": weight, "bias": bias, "eps": float(self.eps)}


def _native(node: Node) -> Norm | None:
    call = read(node, "layer_norm") or read(node, "rms_norm")
    if not call or not is_float(call.input):
        return None
    rms, eps = name_of(node) == "rms_norm", number(call.eps)
    if call.eps is None:
        eps = default_rms_eps(dtype_of(call.input))
    weight, bias = unwidened(call.weight), None if rms else unwidened(call.bias)
    rank = len(sizes) if isinstance(sizes := example(call.normalized_shape), (tuple, list)) else 1
    return Norm(node, unwidened(call.input), eps, rms, weight, bias, rank)


def _grouped(node: Node) -> Norm | None:
    """`group_norm` of `[rows, columns]`, or of a view of that as `[rows, groups, columns]`."""
    call = read(node, "group_norm")
    if not call or not is_float(call.input):
        return None
    groups, x, result = number(call.num_groups), call.input, node
    if example(x).dim() != 2:
        back = sole_reader(node)
        if name_of(x) != "view" or back is None or name_of(back) not in ("view", "flatten"):
            return None
        viewed, x, result = shape_of(x), subject(x), back
        if len(viewed) != 3 or not has_shape(x, shape_of(result)):
            return None
        if not equal_sizes([viewed[1], viewed[1] * viewed[2]], [groups, *shape_of(x)[-1:]]):
            return None
    weight, bias = unwidened(call.weight), unwidened(call.bias)
    return Norm(result, unwidened(x), number(call.eps), False, weight, bias, groups=groups)


def _power_base(node: Any, exponent: float) -> Any:
    """What `node` is that power of, or None."""
    if call := read(node, "pow"):
        return call.input if is_literal(call.other, exponent) else None
    names = {2: "square", 0.5: "sqrt", -0.5: "rsqrt", -1: "reciprocal"}
    if call := read(node, names[exponent]):
        return call.input
    if exponent == 2 and (call := read(node, "mul")):
        return call.input if _same(call.input, call.other) else None
    if exponent == -1 and (call := read(node, "div")):
        return call.other if is_literal(call.input, 1) else None
    if exponent == -0.5 and (inverse := _power_base(node, -1)):
        return _power_base(inverse, 0.5)
    return None


def _without_last_dim(node: Any) -> Any:
    """What `node` adds a last dimension to, or None."""
    if call := read(node, "unsqueeze"):
        return call.input if is_last_dim(call.dim, node) else None
    call = read(node, "getitem")
    return call.input if call and call.other == (..., None) else None


def _along_rows(node: Any, name: str) -> Any:
    """The call, if it reduces the last dimension and keeps it, or `node` puts that back."""
    reduced = _without_last_dim(node)
    call = read(reduced or node, name)
    fits = call and is_float(call.input) and is_last_dim(call.dim, call.input)
    # A sum into an integer dtype drops the fractions.
    keeps_fractions = name != "sum" or is_float(node)
    return call if fits and keeps_fractions and call.keepdim is (reduced is None) else None


def _part_of_var_mean(node: Any, index: int) -> Any:
    call = read(node, "getitem")
    return _along_rows(call.input, "var_mean") if call and is_literal(call.other, index) else None


def _averaged(node: Any) -> Any:
    """The tensor whose rows `node` is the mean of, or None."""
    node = cast_source(node) or node
    if call := _along_rows(node, "mean") or _part_of_var_mean(node, 1):
        return unwidened(call.input)
    if (quotient := read(node, "div")) and (call := _along_rows(quotient.input, "sum")):
        count = example(quotient.other)
        if isinstance(count, (int, float, torch.SymInt)):
            return call.input if equal_sizes([count], shape_of(call.input)[-1:]) else None
    return None


def _centred(node: Any) -> Any:
    """x, if `node` is `x - mean(x)`."""
    call = read(unwidened(node), "sub")
    x = unwidened(call.input) if call else None
    return x if x is not None and _averaged(call.other) is x else None


def _same(first: Any, second: Any) -> bool:
    """Models often write `x - mean` twice."""
    if unwidened(first) is unwidened(second):
        return isinstance(first, Node)
    return (x := _centred(first)) is not None and x is _centred(second)


def _from_variance(result: Node, scaled: Any, variance: Any, eps: Any) -> Norm | None:
    """`scaled` is what the deviation divides."""
    variance, x = cast_source(variance) or variance, _centred(scaled)
    if call := _along_rows(variance, "var") or _part_of_var_mean(variance, 0):
        if x is None or not (unwidened(call.input) is x or _same(call.input, scaled)):
            return None
        correction = call.unbiased if call.correction is None else call.correction
        unbiased = "it divides the variance by fewer than all the columns"
        return Norm(result, x, number(eps), mismatch=None if number(correction) == 0 else unbiased)
    if not _same(scaled, _power_base(_averaged(variance), 2)):
        return None
    return Norm(result, x or unwidened(scaled), number(eps), rms=x is None)


def _written_out(node: Node) -> Norm | None:
    products = [(scaled, factor, -0.5) for scaled, factor in either_way(node, "mul")]
    if call := read(node, "div"):
        products = [(call.input, call.other, 0.5)]
    for scaled, factor, exponent in products:
        shifted = _power_base(cast_source(factor) or factor, exponent)
        for variance, eps in either_way(shifted, "add"):
            if not (is_float(scaled) and is_float(variance)) or is_tensor(eps):
                continue
            if norm := _from_variance(node, scaled, variance, eps):
                return norm
            # Python reads `weight * (x - mean) / deviation` from the left.
            for inner, weight in either_way(scaled, "mul"):
                norm = _from_variance(node, inner, variance, eps)
                if norm and has_shape(weight, shape_of(norm.x)[-1:]):
                    return replace(norm, weight=unwidened(weight))
    return None


def _extended(norm: Norm) -> Norm | None:
    """With the next step, if that is its weight, its bias or a cast back to the dtype of x."""
    user, shape = sole_reader(norm.result), shape_of(norm.x)[-norm.rank :]
    if user is None:
        return None
    if cast_source(user) is norm.result and dtype_of(user) == dtype_of(norm.x):
        return replace(norm, result=user)
    if norm.groups is not None or norm.bias is not None:
        return None
    for first, other in either_way(user, "add"):
        if first is norm.result is not other and has_shape(other, shape):
            return replace(norm, result=user, bias=unwidened(other))
    for first, other in either_way(user, "mul"):
        if first is norm.result is not other and has_shape(other, shape) and norm.weight is None:
            return replace(norm, result=user, weight=unwidened(other))
    return None


@once
def norm_at(node: Node) -> Norm | None:
    """The norm that `node` takes, or whose division by the deviation it is."""
    norm = _native(node) or _grouped(node) or _written_out(node)
    if norm is None or norm.eps is None or not norm.eps >= 0 or not is_float(norm.result):
        return None
    while longer := _extended(norm):
        norm = longer
    return norm
