"""Finds the cross-entropy of some logits against class indices, in its several forms."""

import contextlib
from dataclasses import dataclass
from typing import Any

import torch
from torch.fx import Node

from ...._graph.axes import Axis, Placed, axes_in, moved_from, runs_over
from ...._graph.rewrite import NearMiss
from ...._graph.source import mention
from ...._graph.spellings import cast_source, name_of, read, subject
from ...._graph.values import equal_sizes, example, is_float, number, shape_of
from ...sampled_softmax.recognition.softmaxes import softmax_at

# For the forms in which every target must name a class.
NO_INDEX = torch.iinfo(torch.int64).min


@dataclass(frozen=True)
class Loss:
    """`node` is `sign` times the cross-entropy of `logits`."""

    node: Node
    logits: Placed
    rows: list[Axis]
    classes: list[Axis]
    # None where each row's class is its own number.
    target: Node | None
    sign: int = 1
    weight: Node | None = None
    reduction: str = "none"
    ignore_index: int = NO_INDEX
    label_smoothing: float = 0.0


def same_values(placed: Placed) -> Placed | None:
    """The input of the last step, if that step only moves the values or rounds them."""
    source = cast_source(placed.node)
    return placed.operand(source) if source else moved_from(placed)


def _framed(scores: Node, class_dim: int) -> tuple[Placed, list[Axis], list[Axis]]:
    placed = Placed.anew(scores)
    rows = list(placed.dims)
    classes = rows.pop(class_dim)
    return placed, axes_in(*rows), axes_in(classes)


def _log_softmax_at(node: Node) -> Any:
    logarithm = read(node, "log")
    call = read(logarithm.input, "softmax") if logarithm else read(node, "log_softmax")
    return call if call and type(call.dim) is int else None


def _before_log_softmax(placed: Placed, classes: list[Axis]) -> Placed | None:
    while earlier := same_values(placed):
        placed = earlier
    if not (call := _log_softmax_at(placed.node)):
        return None
    if not runs_over(placed.dims[call.dim], classes):
        raise NearMiss(f"{mention(placed.node)} does not run over just the loss's classes")
    return placed.operand(call.input)


def _reduction(call: Any) -> str:
    if call.size_average is None and call.reduce is None:
        return call.reduction
    if call.reduce is not None and not call.reduce:
        return "none"
    return "mean" if call.size_average is None or call.size_average else "sum"


def _of_function(node: Node) -> Loss | None:
    if not (call := read(node, "cross_entropy") or read(node, "nll_loss")):
        return None
    scores, rows, classes = _framed(call.input, int(example(call.input).dim() > 1))
    is_nll = name_of(node) == "nll_loss"
    if not (logits := _before_log_softmax(scores, classes) if is_nll else scores):
        return None
    if is_float(call.target):
        raise NearMiss(f"the targets of {mention(node)} are probabilities")
    ignored, smoothing = number(call.ignore_index), 0 if is_nll else number(call.label_smoothing)
    if ignored is None or smoothing is None:
        raise NearMiss(f"an option of {mention(node)} depends on data")
    options = call.weight, _reduction(call), ignored, float(smoothing)
    return Loss(node, logits, rows, classes, call.target, 1, *options)


def _of_diagonal(node: Node) -> Loss | None:
    if name_of(node) not in ("diag", "diagonal") or len(node.args) + len(node.kwargs) > 1:
        return None
    sizes, source = shape_of(subject(node)), subject(node)
    while earlier := cast_source(source):
        source = earlier
    if not equal_sizes(sizes[:1], sizes[1:]) or not (call := _log_softmax_at(source)):
        return None
    return Loss(node, *_framed(call.input, call.dim), target=None, sign=-1)


def _of_gathered(node: Node) -> Loss | None:
    with contextlib.suppress(NearMiss):
        found = softmax_at(node)
        if found and found.target and found.ignore_index is None:
            return Loss(node, *_framed(found.parts[0], -1), found.target, found.sign)
    return None


def loss_at(node: Node) -> Loss | None:
    """The loss at `node`, if it is the first step to hold the rows' losses, or their total."""
    if not is_float(node):
        return None
    return _of_function(node) or _of_diagonal(node) or _of_gathered(node)
