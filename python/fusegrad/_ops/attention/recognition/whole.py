"""Reads a whole attention, from its result back to its queries, keys and values."""

import math
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch.fx import Node

from ...._graph.axes import Axis, Placed, along, axes_in, moved_from, runs_over
from ...._graph.products import operands_of
from ...._graph.source import mention
from ...._graph.spellings import cast_source, either_way, read, value_readers
from ...._graph.values import dtype_of, equal_sizes, example, is_tensor, shape_of
from ...jagged.padding import Padding, padding_at
from .biases import Biases, read_biases
from .factors import Factor, Mask, Triangle, factors_of, source_of
from .frame import Frame, Mismatch, setting
from .masks import Masks, read_masks
from .scores import Scores, ScoresReader, constant_of, split_weights
from .terms import Terms

# The axes of the queries and of the keys.
_Places = tuple[Axis, Axis]


class Operand(NamedTuple):
    """q, k or v, times `number`. In a jagged batch, its first dimension runs over the rows."""

    placed: Placed
    number: float = 1.0
    padding: Padding | None = None
    pad: Node | None = None


@dataclass
class Reading:
    frame: Frame
    dtype: torch.dtype
    scores: Scores
    result: Placed
    operands: list[Operand]
    # The axes of a head of v.
    channels: list[Axis]
    # None for one over the length.
    scale: float | None
    # What multiplies q, k, v and the result.
    factors: list[list[Factor]]
    masks: Masks
    biases: Biases
    # The tensors that were not looked into.
    leaves: list[Node]


def _earlier(operand: Operand, dtype: torch.dtype, length: Any, slices: bool) -> Operand | None:
    placed, node = operand.placed, operand.placed.node
    if moved := moved_from(placed, slices=slices):
        return operand._replace(placed=moved)
    if (source := cast_source(node)) and dtype_of(node) in (dtype, torch.float64):
        return operand._replace(placed=placed.operand(source))
    for tensor, scalar in either_way(node, "mul"):
        if value := setting(scalar, length):
            return Operand(placed.operand(tensor), operand.number * value)
    if (call := read(node, "div")) and (value := setting(call.other, length)):
        return Operand(placed.operand(call.input), operand.number / value)
    return None


def _padded(placed: Placed, dtype: torch.dtype, length: Any) -> Operand:
    """Before the copies and scalings that serve only this product."""
    operand = Operand(placed)
    while len(value_readers(operand.placed.node)) == 1:
        earlier = _earlier(operand, dtype, length, slices=False)
        if not earlier or not math.isfinite(earlier.number):
            break
        operand = earlier
    return operand


def _jagged(placed: Placed, dtype: torch.dtype, frame: Frame, place: Axis) -> Operand:
    operand = Operand(placed)
    while earlier := _earlier(operand, dtype, frame.length, slices=True):
        operand = earlier
    (pad, dims), padding = operand.placed, padding_at(operand.placed.node)
    if not padding or padding.offsets is not frame.offsets:
        raise Mismatch("it is not padded by the offsets that unpad its result")
    if not (runs_over(dims[0], frame.batch) and runs_over(dims[1], [place])):
        raise Mismatch(f"the sequences of {mention(pad)} are not those that it attends in")
    rows = Axis(shape_of(padding.values)[0], may_split=False)
    values = Placed(padding.values, (along(rows), *dims[2:]))
    while len(value_readers(values.node)) == 1 and (moved := moved_from(values, slices=False)):
        if len(moved.dims) <= len(values.dims) or not runs_over(moved.dims[0], [rows]):
            break
        values = moved
    return Operand(values, operand.number, padding, pad)


def _places(weights: Placed, values: Placed, summed: list[Axis]) -> _Places:
    own = [axis for axis in weights.axes if axis not in values.axes]
    alike = [axis for axis in own if equal_sizes([axis.size], [key.size for key in summed])]
    if not alike:
        raise Mismatch("it has not as many queries as keys")
    alike[-1].may_split = summed[0].may_split = False
    return alike[-1], summed[0]


def _padded_frame(q: Placed, weights: Placed, masks: list[Placed], places: _Places) -> Frame:
    """Heads must share their masks. Beyond that, the split in which q lies needs no copy."""
    axes = dict.fromkeys([*q.axes, *weights.axes])
    order = [axis for axis in axes if axis in weights.axes and axis not in places]
    heads = [axis for axis in q.axes[q.axes.index(places[0]) :] if axis in order] or order[1:]
    heads = [axis for axis in heads if not any(axis in mask.axes for mask in masks)]
    return Frame([axis for axis in order if axis not in heads], heads, *places)


def _sides(factors: list[Factor], frame: Frame) -> tuple[list[Factor], list[Factor]]:
    """Those that are the same for all keys, and those that are the same for all queries."""
    for factor in factors:
        node = factor.placed.node
        if frame.is_per_pair(factor.placed):
            raise Mismatch(f"{_named(node)} weights each pair, and may hold more than 0 and 1")
        if factor.is_selected and is_tensor(node):
            raise Mismatch(f"{_named(node)} may hold an infinity, which its mask would hide")
    by_query = [each for each in factors if frame.query in each.placed.axes]
    return by_query, [each for each in factors if frame.query not in each.placed.axes]


def _named(node: Node) -> str:
    return "an input of the graph" if node.op in ("placeholder", "get_attr") else mention(node)


def _scale(number: float, factors: list[Factor], length: Any) -> tuple[float | None, list[Factor]]:
    for factor in factors:
        value = example(factor.placed.node)
        if factor.divides and isinstance(value, torch.SymInt) and equal_sizes([value], [length]):
            rest = [each for each in factors if each is not factor]
            return None, rest if number == 1 else [*rest, Factor(Placed(number, ()))]  # type: ignore[arg-type]
    return (None if isinstance(length, int) and number == 1 / length else number), factors


def _jagged_frame(weights: Placed, result: Placed, places: _Places, offsets: Node) -> Frame:
    batch = axes_in(result.dims[0])
    if not runs_over(result.dims[1], places[:1]) or not set(batch) <= set(weights.axes):
        raise Mismatch("its result is not unpadded along its queries")
    heads = [axis for axis in weights.axes if axis not in (*batch, *places)]
    return Frame(batch, heads, *places, offsets)


def read_attention(product: Node, which: int, end: Node, offsets: Node | None) -> Reading:
    """`product` weights the values with its operand `which`, and `end` holds its result."""
    result = Placed.anew(end)
    outer = factors_of(result, whole=[product]).others
    last = [each for each in outer if each.placed.node is product]
    if len(last) != 1 or not (found := operands_of(last[0].placed)):
        raise Mismatch("its result is regrouped")
    weights, v = found[:2] if which == 0 else found[1::-1]
    query, key = places = _places(weights, v, found[2])
    activated, factors, masks = split_weights(weights)
    scores = ScoresReader(query, key).read(activated)
    dtype, length = torch.promote_types(dtype_of(product), dtype_of(scores.product)), key.size
    number, factors = constant_of(factors + [f for f in outer if f is not last[0]], length)
    masks += scores.masks(dtype)
    if offsets is None:
        operands = [_padded(each, dtype, length) for each in (scores.q, scores.k, v)]
        frame = _padded_frame(operands[0].placed, weights, _masking(masks, factors, places), places)
    else:
        frame = _jagged_frame(weights, result, places, offsets)
        sides = zip((scores.q, scores.k, v), (query, key, key), strict=True)
        operands = [_jagged(each, dtype, frame, place) for each, place in sides]
        _check_padding(operands)
    terms = Terms(frame)
    scale, after = _scale(number * operands[2].number, _take_masks(factors, masks, terms), length)
    scores.alpha *= operands[0].number * operands[1].number
    return Reading(
        frame,
        dtype,
        scores,
        result,
        operands,
        [axis for axis in v.axes if axis not in weights.axes],
        scale,
        [*_sides(scores.factors, frame), *_sides(after, frame)[::-1]],
        read_masks(masks, terms),
        read_biases(scores.addends, terms),
        [leaf.node for leaf in terms.leaves.values()],
    )


def _masking(masks: list[Mask | Triangle], factors: list[Factor], places: _Places) -> list[Placed]:
    per_pair = [each.placed for each in factors if set(places) <= set(each.placed.axes)]
    return per_pair + [source_of(each.placed) for each in masks if isinstance(each, Mask)]


def _take_masks(factors: list[Factor], masks: list[Mask | Triangle], terms: Terms) -> list[Factor]:
    """Moves those that hold only 0 and 1 to `masks`, and returns the others."""
    others = []
    for factor in factors:
        placed = factor.placed
        suits = terms.frame.is_per_pair(placed) or not terms.frame.is_per_head(placed)
        if suits and not factor.divides and terms.is_mask(placed):
            masks.append(Mask(placed))
        else:
            others.append(factor)
    return others


def _check_padding(operands: list[Operand]) -> None:
    """The keys past a sequence's end add nothing if their values are 0."""
    fills = [each.padding.fill for each in operands if each.padding]
    are_finite = all(isinstance(fill, (int, float)) and math.isfinite(fill) for fill in fills)
    if not are_finite or fills[2] != 0:
        raise Mismatch("its values are not padded with zeros")
