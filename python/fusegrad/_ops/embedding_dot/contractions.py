"""Reads a product of two tensors as dot products of queries with rows, however it is spelt."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from torch.fx import Node

from ..._graph.memo import once
from ..._graph.moves import broadcast_source, permutation
from ..._graph.products import equation_of
from ..._graph.spellings import either_way, name_of, read, squeezed, subject
from ..._graph.values import equal_sizes, example, is_float, is_literal, shape_of

# An axis is labelled with the dimension of the result that it becomes, or with this.
_SUMMED = 1 << 16
_MOST_VIEWS = 8


class _Factor(NamedTuple):
    node: Any
    labels: Sequence[int]

    def axes(self) -> list[tuple[int, Any]]:
        """The label and size of the one that is summed, and of each that is longer than one."""
        pairs = zip(self.labels, shape_of(self.node), strict=True)
        return [
            (label, size) for label, size in pairs if label == _SUMMED or not is_literal(size, 1)
        ]

    def width(self) -> list[Any]:
        return [size for label, size in self.axes() if label == _SUMMED]


@dataclass(frozen=True)
class Dots:
    """In the order of their elements, `query` is [T, D] and the result is [T, count].

    `rows` is [T, count, D], or [count, D] if the queries share them.
    """

    rows: Node
    query: Node
    count: Any
    width: Any
    is_shared: bool = False


def _rank(node: Node) -> int:
    return example(node).dim()


def _product_factors(node: Node) -> list[_Factor]:
    equation = equation_of(node) if name_of(node) in ("einsum", "matmul") else None
    if not equation:
        return []
    kept, (first, second) = equation.output, equation.inputs
    if len({*first, *second}.difference(kept)) != 1:
        return []
    return [
        _Factor(operand, [kept.index(each) if each in kept else _SUMMED for each in labels])
        for operand, labels in zip(equation.operands, equation.inputs, strict=True)
    ]


def _summed_factors(node: Node, pair: Sequence[Any], dim: Any, keepdim: Any) -> list[_Factor]:
    dim = dim[0] if isinstance(dim, (tuple, list)) and len(dim) == 1 else dim
    if not all(map(is_float, pair)) or type(dim) is not int:
        return []
    rank = max(map(_rank, pair))
    if not rank:
        return []
    labels = [each for each in range(_rank(node)) if not (keepdim and each == dim % rank)]
    labels.insert(dim % rank, _SUMMED)
    return [_Factor(each, labels[rank - _rank(each) :]) for each in pair]


def _factors(node: Node) -> list[_Factor]:
    """Both, if one sum over their products gives `node`."""
    kept = list(range(_rank(node)))
    if (call := read(node, "sum")) and (pairs := either_way(call.input, "mul")):
        return _summed_factors(node, pairs[0], call.dim, call.keepdim)
    if call := read(node, "vecdot"):
        return _summed_factors(node, (call.input, call.other), call.dim, False)
    if (call := read(node, "linear")) and call.bias is None and _rank(call.weight) == 2:
        return [
            _Factor(call.input, [*kept[:-1], _SUMMED]),
            _Factor(call.weight, [kept[-1], _SUMMED]),
        ]
    return _product_factors(node)


def _before_view(factor: _Factor) -> _Factor | None:
    node, labels = factor
    if order := permutation(node):
        return _Factor(subject(node), [labels[order.index(dim)] for dim in range(len(order))])
    if source := broadcast_source(node):
        earlier = _Factor(source, labels[len(labels) - _rank(source) :])
        return earlier if equal_sizes(earlier.width(), factor.width()) else None
    source = subject(node) if name_of(node) == "contiguous" else squeezed(node)
    # Among other dimensions of size one, a summed one cannot be told.
    if source is node or equal_sizes(factor.width(), [1]):
        return None
    long = (label for label, _ in factor.axes())
    return _Factor(source, [-1 if is_literal(size, 1) else next(long) for size in shape_of(source)])


def _in_order(factor: _Factor) -> list[_Factor]:
    """It and the tensors that it is a view of, earliest first, whose rows are in their order."""
    found: dict[tuple[int, ...], _Factor] = {}
    for _ in range(_MOST_VIEWS):
        labels = [label for label, _ in factor.axes()]
        if labels[-1:] == [_SUMMED] and labels == sorted(set(labels)):
            found[tuple(labels)] = factor
        if not (source := _before_view(factor)):
            break
        factor = source
    return list(found.values())[::-1]


def _spans(factor: _Factor, axes: Sequence[tuple[int, Any]]) -> bool:
    own = factor.axes()
    is_alike = [label for label, _ in own] == [label for label, _ in axes]
    return is_alike and equal_sizes([size for _, size in own], [size for _, size in axes])


def _pairings(node: Node, rows: _Factor, query: _Factor) -> Iterator[Dots]:
    kept, summed = _Factor(node, range(_rank(node))).axes(), rows.axes()[-1]
    has_all_rows = _spans(rows, [*kept, summed])
    if kept and _spans(query, [*kept[:-1], summed]):
        if has_all_rows or _spans(rows, [kept[-1], summed]):
            yield Dots(rows.node, query.node, kept[-1][1], summed[1], is_shared=not has_all_rows)
    elif _spans(query, [*kept, summed]) and (has_all_rows or _spans(rows, [summed])):
        yield Dots(rows.node, query.node, 1, summed[1], is_shared=not has_all_rows)


@once
def dots_at(node: Any) -> list[Dots]:
    """The ways to see `node` as dot products, best first."""
    factors = [_in_order(each) for each in _factors(node)] if is_float(node) else []
    return [
        dots
        for rows_views, query_views in ((factors, factors[::-1]) if factors else ())
        for rows in rows_views
        for query in query_views
        if rows.node is not query.node
        for dots in _pairings(node, rows, query)
    ]
