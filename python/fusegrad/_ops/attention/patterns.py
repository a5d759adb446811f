"""The rewrites of attention that is written out: two products, with SiLU between them."""

from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch.fx import Node

from ..._graph.arranging import arranged, calls_of
from ..._graph.axes import Axis, Placed, along, axes_in
from ..._graph.effects import is_pure
from ..._graph.memo import once
from ..._graph.rewrite import Builder, Pattern, Rewrite, Stage
from ..._graph.spellings import (
    cast_source,
    is_in_place,
    name_of,
    operands,
    sole_reader,
    subject,
)
from ..._graph.values import (
    dtype_of,
    equal_sizes,
    example,
    holds_tensors,
    is_tensor,
    memory_order,
    shape_of,
)
from ..jagged import Pad
from ..jagged.padding import unpadding_at
from . import Attention
from .recognition.candidates import weights_of
from .recognition.frame import Mismatch
from .recognition.site import Site
from .recognition.whole import Reading, read_attention

_NAME = "hstu_attention"
_KEEP_ALL = ["view", "flatten", "unflatten", "squeeze", "unsqueeze", "transpose", "mT", "permute"]
_KEEP_ALL += ["movedim", "contiguous", "clone"]


def _last_form(product: Node) -> Node:
    """Its result after the views, casts and scalings that follow it."""
    node = product
    while step := sole_reader(node):
        is_scaling = name_of(step) == "mul" or (name_of(step) == "div" and subject(step) is node)
        is_alone = sum(map(is_tensor, operands(step))) == 1 and step.args[:2] != (node, node)
        if not (is_alone and (is_scaling or name_of(step) in _KEEP_ALL or cast_source(step))):
            break
        node = step
    return node


def _unpadded(dense: Node) -> Node | None:
    call = sole_reader(dense)
    results = [call, *call.users] if call else []
    return next((r for r in results if (u := unpadding_at(r)) and u.dense is dense), None)


def _attended(site: Site, reading: Reading) -> Placed:
    """The operator's call."""
    builder, call, frame, masks = site.builder, site.call, reading.frame, reading.masks
    places = frame.query, frame.key, frame.key
    sizes = reading.scores.summed, reading.scores.summed, reading.channels
    given = []
    for operand, place, size, factors in zip(
        reading.operands, places, sizes, reading.factors, strict=False
    ):
        rows = [axes_in(operand.placed.dims[0])] if frame.offsets else [frame.batch, [place]]
        tensor = arranged(call, operand.placed, [*rows, frame.heads, size])
        given.append(builder.cast(site.scaled(tensor, factors, place), site.dtype))
    mask, targets = masks.mask(call, site.device), masks.count_of_targets(call)
    padding = reading.operands[0].padding
    out = builder.run(
        Attention,
        **dict(zip("qkv", given, strict=True)),
        offsets=frame.offsets,
        max_length=padding.length if padding else None,
        alpha=reading.scores.alpha,
        scale=reading.scale,
        causal=masks.rule.causal,
        targets=targets and builder.share(targets),
        window=masks.rule.window,
        context=masks.rule.context,
        mask=mask and builder.share(mask),
        **reading.biases.arguments(site),
    )
    rows = [[Axis(site.total)]] if frame.offsets else [frame.batch, [frame.query]]
    dims = tuple(along(*group) for group in (*rows, frame.heads, reading.channels))
    return Placed(site.scaled(out, reading.factors[3], frame.query), dims)


def _laid_out(site: Site, out: Placed, groups: Sequence[list[Axis]], old: Node) -> Node:
    """With the dimensions, the strides and the dtype of the model's result."""
    order = memory_order(example(old))
    new = arranged(site.call, out, [groups[dim] for dim in order])
    new = site.builder.cast(new, dtype_of(old))
    if memory_order(example(new)) != sorted(order):
        new = site.call("contiguous", new)
    back = [order.index(dim) for dim in range(len(groups))]
    return new if back == sorted(back) else site.call("permute", new, back)


@once
def _size_arguments(first: Node) -> list[Node]:
    arguments = first.graph.find_nodes(op="placeholder")
    return [each for each in arguments if isinstance(example(each), torch.SymInt)]


def _steps(old: Node, stops: set[Node], through: set[Any]) -> tuple[list[Node], list[Node]]:
    """The steps that lead to `old`, in order, and the tensors that they start from."""
    steps, starts, pending = set(), set(), [old]
    while pending:
        if (node := pending.pop()) in steps or not holds_tensors(node):
            continue
        if node in stops or not (node in through or is_pure(node)):
            starts.add(node)
        else:
            steps.add(node)
            pending += operands(node)
    return sorted(steps), sorted(starts)


def _rewrite(reading: Reading, old: Node) -> Rewrite:
    """`old` is the model's padded result, or what it unpads that to."""
    frame, unpadding = reading.frame, unpadding_at(old)
    factors = [each.placed.node for side in reading.factors for each in side]
    needed = [each.placed.node for each in reading.operands] + list(filter(is_tensor, factors))
    needed += [*reading.masks.reads, *reading.biases.reads, *filter(None, [frame.offsets])]
    through = {each.pad for each in reading.operands} | {old, unpadding and unpadding.call}
    steps, starts = _steps(old, {*needed, *reading.leaves}, through)
    reads = list(dict.fromkeys([*needed, *starts]))
    # Masks, biases and views may stay for others, unless a step overwrites what our call reads.
    own = {reading.scores.product}
    for step in steps:
        if not own.isdisjoint(operands(step)) or (is_in_place(step) and subject(step) in reads):
            own.add(step)
    padding, total = reading.operands[0].padding, shape_of(reading.operands[0].placed.node)[0]
    holders = [*_size_arguments(next(iter(old.graph.nodes))), *reads]
    holders += [padding.length] if padding and isinstance(padding.length, Node) else []

    def build(builder: Builder) -> Sequence[Node]:
        call = calls_of(builder, holders)
        site = Site(builder, call, frame, reading.dtype, example(old).device, total)
        out, groups = _attended(site, reading), [axes_in(dim) for dim in reading.result.dims]
        if unpadding:
            groups[:2] = [axes_in(out.dims[0])]
        elif padding:
            dense = call(Pad.kernel.overload, out.node, frame.offsets, padding.length, 0.0)
            out = Placed(dense, (along(*frame.batch), along(frame.query), *out.dims[1:]))
        return [_laid_out(site, out, groups, old)]

    repeats = [step for step in steps if step not in own]
    return Rewrite(_NAME, [old], reads, build, repeats=repeats, keeps_layout=True)


def _rewrites(product: Node, which: int) -> Iterator[Rewrite]:
    """Best first. It raises a mismatch only if not even the last can be read."""
    end = _last_form(product)
    rows = _unpadded(end)
    unpadding = unpadding_at(rows)
    forms: list[tuple[Node, Node | None]] = [(end, unpadding.offsets)] if unpadding else []
    forms += [(each, None) for each in dict.fromkeys([end, product])]
    for node, offsets in forms:
        try:
            reading = read_attention(product, which, node, offsets)
        except Mismatch:
            if (node, offsets) == forms[-1]:
                raise
            continue
        # Otherwise the model's unpadding stays, and finds out how many rows it gives.
        given = reading.operands[0].placed.node
        if offsets and rows and equal_sizes(shape_of(rows)[:1], shape_of(given)[:1]):
            yield _rewrite(reading, rows)
        yield _rewrite(reading, node)


def _find(node: Node) -> Iterator[Rewrite]:
    failures = []
    for which in weights_of(node):
        try:
            yield from _rewrites(node, which)
        except Mismatch as failure:
            failures.append(str(failure))
    if failures:
        yield Rewrite(_NAME, [node], list(operands(node)), lambda _: [], failures[0])


PATTERNS = [Pattern((_NAME,), _find, Stage.ATTENTION)]
