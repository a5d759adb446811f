"""Reads a product of two tensors, as `einsum` would spell it."""

import re
from collections.abc import Sequence
from typing import Any, NamedTuple

from torch.fx import Node

from .axes import Axis, Dim, Placed, axes_in, new_dim
from .memo import once
from .spellings import name_of, read
from .values import equal_sizes, example, is_float, is_literal, shape_of

# One for each dimension: a letter, or for one of an ellipsis its place from the end.
_Labels = list[str | int]


class _Equation(NamedTuple):
    operands: Sequence[Node]
    inputs: Sequence[_Labels]
    output: _Labels


def _labels(text: str, of: Node) -> _Labels:
    before, _, after = text.partition("...")
    return [*before, *range(len(before + after) - example(of).dim(), 0), *after]


def _spelt_out(node: Node) -> tuple[str, Sequence[Any]] | None:
    if call := read(node, "matmul"):
        return "...ij,...jk->...ik", (call.input, call.other)
    if call := read(node, "baddbmm"):
        return "bij,bjk->bik", (call.batch1, call.batch2)
    if name_of(node) != "einsum" or node.kwargs or not isinstance(text := node.args[0], str):
        return None
    operands = node.args[1] if isinstance(node.args[1], (list, tuple)) else node.args[1:]
    text = re.sub(r"\s", "", text)
    if "->" not in text:
        text += "->..." + "".join(sorted(c for c in text if c.isalpha() and text.count(c) == 1))
    return text, operands


@once
def equation_of(node: Node) -> _Equation | None:
    """Of a product that takes no diagonal, and sums only over what both operands have."""
    text, operands = _spelt_out(node) or ("", ())
    if len(operands) != 2 or not all(
        is_float(each) and example(each).dim() > 1 for each in operands
    ):
        return None
    inputs, _, output = text.partition("->")
    first, second = map(_labels, inputs.split(","), operands)
    kept = _labels(output, node)
    has_diagonal = any(len(set(each)) < len(each) for each in (first, second))
    if has_diagonal or not (set(first) ^ set(second)).issubset(kept):
        return None
    return _Equation(operands, (first, second), kept)


def operands_of(product: Placed) -> tuple[Placed, Placed, list[Axis]] | None:
    """Its two operands, and the axes that it sums over. Of `baddbmm`, only its product is read."""
    if not (equation := equation_of(product.node)):
        return None
    dims: dict[str | int, Dim] = dict(zip(equation.output, product.dims, strict=True))
    found = []
    for node, labels in zip(equation.operands, equation.inputs, strict=True):
        sizes = dict(zip(labels, shape_of(node), strict=True))
        for label, size in sizes.items():
            dims[label] = dims.get(label) or new_dim(size)
        found.append(
            Placed(node, tuple(() if is_literal(sizes[c], 1) else dims[c] for c in labels))
        )
    summed = axes_in(*(dim for label, dim in dims.items() if label not in equation.output))
    is_shared = all(axis in each.axes for each in found for axis in summed)
    return (found[0], found[1], summed) if is_shared else None


class Layer(NamedTuple):
    """The arguments of `F.linear`, whose `weight` is this one's transpose if it `is_transposed`."""

    input: Node
    weight: Node
    is_transposed: bool
    bias: Node | None = None


def layer_at(node: Node) -> Layer | None:
    if call := read(node, "linear"):
        return Layer(call.input, call.weight, False, call.bias)
    if (call := read(node, "addmm")) and equal_sizes(shape_of(call.input), shape_of(node)[1:]):
        return Layer(call.mat1, call.other, True, call.input)
    if name_of(node) == "baddbmm" or not (equation := equation_of(node)):
        return None
    ((*rows, summed), table), (input, weight) = equation.inputs, equation.operands
    if equation.output[:-1] != rows or len(table) != 2 or {*table} != {summed, equation.output[-1]}:
        return None
    return Layer(input, weight, table[0] == summed)
