"""The rewrite of a product and its cross-entropy, which keeps the logits out of memory."""

import contextlib
import functools
import math
from collections import defaultdict
from collections.abc import Iterator, Sequence

import torch
from torch.fx import Node

from ..._graph.axes import Axis
from ..._graph.memo import once
from ..._graph.products import layer_at
from ..._graph.reductions import Reduced, reductions
from ..._graph.reshapes import shaped_as
from ..._graph.rewrite import Builder, NearMiss, Pattern, Rewrite, Stage
from ..._graph.spellings import cast_source, is_in_place, name_of, operands, subject, value_readers
from ..._graph.torch_private import size_seen
from ..._graph.values import dtype_of, example, is_tensor, trains
from .arguments import FoundLoss
from .recognition.heads import comes_from_product, head_of
from .recognition.losses import NO_INDEX, loss_at

_NAME = "linear_cross_entropy"
# Fewer logits stay in a cache, and on a GPU take less memory than our temporaries.
_FEWEST_LOGITS = {"cuda": 2**24, "cpu": 2**20}
# Up to this width, a product costs less than the passes over its result.
_WIDEST_TO_REPEAT = 256
# From here on, the logits' memory counts for more than a little time.
_MANY_LOGITS = 2**28


@once
def _found_at(node: Node) -> FoundLoss | None:
    with contextlib.suppress(NearMiss):
        if loss := loss_at(node):
            return FoundLoss(loss, head_of(loss))
    return None


@once
def _by_product(first: Node) -> dict[Node, list[FoundLoss]]:
    losses = defaultdict(list)
    for found in filter(None, map(_found_at, first.graph.nodes)):
        losses[found.product].append(found)
    return losses


def _losses_of(product: Node) -> list[FoundLoss]:
    """A product may feed several losses, such as both directions of a contrastive one."""
    return _by_product(next(iter(product.graph.nodes)))[product]


@once
def _steps_of_losses(product: Node) -> set[Node]:
    losses = _losses_of(product)
    alone = (Rewrite(_NAME, [each.loss.node], each.reads, lambda _: []) for each in losses)
    return {step for rewrite in alone for step in rewrite.covered}


def _needed_for(results: Sequence[Node], steps: set[Node]) -> list[Node]:
    """The `steps` that the `results` depend on, in the graph's order."""
    needed = set(results)
    for step in sorted(steps, reverse=True):
        if step in needed:
            needed.update(operands(step))
    return sorted(needed & steps)


def _returned_casts(steps: set[Node]) -> set[Node]:
    """Such as the one with which Accelerate widens a model's results under mixed precision."""
    casts = (user for step in steps for user in value_readers(step) if cast_source(user) is step)
    return {cast for cast in casts if [each.op for each in cast.users] == ["output"]}


def _share_steps(rewrite: Rewrite, found: FoundLoss) -> None:
    """Lets the rewrite go ahead although some of the steps that it covers have other readers.

    That is allowed for two kinds of reader. Another loss of the same product will be rewritten too.
    Logits that the graph returns become `late_steps`, to be computed when they are read.
    """
    steps, losses = (
        _steps_of_losses(found.product),
        {each.loss.node for each in _losses_of(found.product)},
    )
    steps = steps | _returned_casts(steps - losses)
    others = [
        (step, user) for step in steps - losses for user in value_readers(step) if user not in steps
    ]
    late = _needed_for([step for step, _ in others], steps)
    is_returned = len(others) == 1 and others[0][1].op == "output"
    # Autocast would give a softmax that runs later another dtype.
    if others and (not is_returned or any("softmax" in str(name_of(each)) for each in late)):
        return
    own = rewrite.covered & (steps - losses)
    shared = [step for step in own if not rewrite.covered.issuperset(value_readers(step))]
    rewrite.repeats, rewrite.reserves_repeats = _needed_for(shared, own), True
    rewrite.late_steps = late


def _count(axes: list[Axis]) -> float:
    """The number of elements along the axes. A size that depends on data counts as large."""
    sizes = [size_seen(axis.size) for axis in axes]
    return math.prod(2**16 if size is None else size for size in sizes)


def _logits(found: FoundLoss) -> float:
    return _count(found.loss.rows) * _count(found.loss.classes)


def _can_wait(steps: Sequence[Node]) -> bool:
    """Whether their result is computed only when it is read, and not after every call."""
    product, *rest = steps
    tensors = (sum(map(is_tensor, operands(step))) for step in rest)
    is_plain = all(count == 1 for count in tensors) and not any(map(is_in_place, rest))
    return is_plain and layer_at(product) is not None


def _no_gain(found: FoundLoss, rewrite: Rewrite) -> str | None:
    logits, width = _logits(found), _count(found.head.summed)
    if logits < _FEWEST_LOGITS[example(found.product).device.type]:
        return "there are so few logits that Inductor is as fast"
    if logits < (_count(found.loss.rows) + _count(found.loss.classes)) * width:
        return "the logits are smaller than their factors, so Inductor is as fast"
    if rewrite.late_steps and not trains(found.loss.node):
        return "the logits are returned without a gradient, so they are likely to be read"
    whole = size_seen(example(found.product).numel()) or logits
    if width <= _WIDEST_TO_REPEAT:
        return None
    if sum(map(_logits, _losses_of(found.product))) > whole and logits < _MANY_LOGITS:
        return "several losses share its wide product, which each would repeat"
    if rewrite.late_steps and not _can_wait(rewrite.late_steps):
        return "its wide product would be repeated for the logits that are returned"
    if example(found.product).is_cpu and logits < _MANY_LOGITS:
        return "on a CPU its wide products take nearly all the time, so Inductor is as fast"
    return None


def _rewrite(found: FoundLoss, reduced: Reduced) -> Rewrite:
    def build(builder: Builder) -> Sequence[Node]:
        loss = found.call(builder, reduced.reduction)
        loss = loss if reduced.factor == 1 else builder.call("mul", loss, reduced.factor)
        loss = shaped_as(builder, loss, reduced.node, found.size_holders)
        return [builder.cast(loss, dtype_of(reduced.node))]

    rewrite = Rewrite(_NAME, [reduced.node], found.reads, build)
    rewrite.no_gain = functools.partial(_no_gain, found, rewrite)
    if found.head.steps.scale.variables and found.dtype == torch.float16:
        rewrite.mismatch = "its temperature is not a constant, and could overflow the float16 input"
    _share_steps(rewrite, found)
    return rewrite


def _rewrites(node: Node) -> Iterator[Rewrite]:
    """Prefers a rewrite that includes a later sum or mean, since backward then needs no logits."""
    if found := _found_at(node):
        first = Reduced(node, found.loss.sign, found.loss.reduction)
        for reduced in reductions(first, found.loss.ignore_index != NO_INDEX):
            if not reduced.weights:
                yield _rewrite(found, reduced)


def _near_miss(node: Node) -> str | None:
    if name_of(node) not in ("cross_entropy", "nll_loss") or not comes_from_product(subject(node)):
        return None
    try:
        if loss := loss_at(node):
            head_of(loss)
    except NearMiss as miss:
        return str(miss)
    return None


PATTERNS = [Pattern((_NAME,), _rewrites, Stage.LOSSES, priority=-1, near_miss=_near_miss)]
