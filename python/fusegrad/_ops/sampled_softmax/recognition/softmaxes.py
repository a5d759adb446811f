"""Finds the cross-entropy of rows of logits, in its several algebraic forms."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from torch.fx import Node

from ...._graph.known import possible_values
from ...._graph.memo import once
from ...._graph.moves import permutation
from ...._graph.reshapes import has_width, same_rows, unshaped
from ...._graph.rewrite import NearMiss
from ...._graph.source import mention
from ...._graph.spellings import ZEROS, cast_source, either_way, name_of, read, subject
from ...._graph.values import (
    equal_sizes,
    example,
    has_shape,
    is_float,
    is_last_dim,
    number,
    shape_of,
)
from .columns import Side, cut

_MOST_STEPS = 6


@dataclass(frozen=True)
class Softmax:
    """`sign` times each row's cross-entropy against its first column, or against `target`."""

    # All the logits, or the positive's and the negatives'.
    parts: Sequence[Node]
    sign: int = 1
    # What the model takes for the positive's logit, where it names that a second time.
    positive: Node | None = None
    target: Node | None = None
    ignore_index: int | None = None
    reduction: str = "none"

    def targets(self) -> frozenset[float] | None:
        return possible_values(self.target) if self.target else frozenset([0])

    def target_to_read(self) -> Node | None:
        """Plain zeros go with the softmax, which they may take their shape from."""
        is_plain = self.is_of_first_column() and not self.ignores_rows()
        return None if is_plain and name_of(self.target) in ZEROS else self.target

    def ignores_rows(self) -> bool:
        targets = self.targets()
        return self.ignore_index is not None and (targets is None or self.ignore_index in targets)

    def is_of_first_column(self) -> bool:
        targets = self.targets()
        return targets is not None and targets <= {0, self.ignore_index}


def _picked(node: Any) -> tuple[Node, Node | None] | None:
    """The rows of which `node` takes one element each, and their columns unless the first."""
    if (call := read(node, "gather")) and is_last_dim(call.dim, call.input):
        takes_one = has_shape(node, [*shape_of(call.input)[:-1], 1])
        return (call.input, call.index) if takes_one else None
    whole = cut(node)
    return (whole[0], None) if whole and whole[1] is Side.POSITIVE else None


def _along_rows(node: Any, name: str) -> Any:
    call = read(node, name)
    return (
        call.input if call and is_float(call.input) and is_last_dim(call.dim, call.input) else None
    )


def _log_probabilities(node: Any) -> Softmax | None:
    """The logits and a sign, if each element of `node` is that times its own cross-entropy."""
    sign = -1
    for _ in range(_MOST_STEPS):
        node = same_rows(node)
        if logits := _along_rows(node, "log_softmax"):
            return Softmax([logits], sign)
        if (call := read(node, "log")) and (logits := _along_rows(call.input, "softmax")):
            return Softmax([logits], sign)
        if (call := read(node, "sub")) and has_width(call.other, 1):
            is_same = _along_rows(unshaped(call.other), "logsumexp") is call.input
            is_by_row = is_same and has_shape(call.other, [*shape_of(node)[:-1], 1])
            return Softmax([call.input], sign) if is_by_row else None
        if call := read(node, "neg"):
            node, sign = call.input, -sign
        elif not (node := cast_source(node)):
            return None
    return None


def _classes_last(scores: Node) -> Node | None:
    """`cross_entropy` wants them second, which makes people transpose."""
    rank = example(scores).dim()
    if rank == 2:
        return scores
    return subject(scores) if permutation(scores) == [0, rank - 1, *range(1, rank - 1)] else None


def _of_targets(node: Node) -> Softmax | None:
    call = read(node, "cross_entropy") or read(node, "nll_loss")
    scores = _classes_last(call.input) if call else None
    if not scores:
        return None
    is_nll = not hasattr(call, "label_smoothing")
    found = _log_probabilities(scores) if is_nll else Softmax([scores], -1)
    if not found:
        return None
    is_plain = call.weight is None and call.size_average is None and call.reduce is None
    is_plain &= is_nll or number(call.label_smoothing) == 0
    ignored = number(call.ignore_index)
    if not is_plain or is_float(call.target) or ignored is None:
        raise NearMiss(f"{mention(node)} has class weights, smoothing or soft targets")
    if call.reduction not in ("none", "mean", "sum"):
        return None
    return Softmax(found.parts, -found.sign, None, call.target, ignored, call.reduction)


def _exponents(total: Any, steps: int = 3) -> list[Node]:
    """The tensors whose exponentials `total` adds up for each row."""
    total = unshaped(total)
    if call := read(total, "exp"):
        return [call.input]
    if call := read(_along_rows(total, "sum"), "exp"):
        return [call.input]
    call = read(total, "add")
    if not steps or not call or not all(has_shape(x, shape_of(total)) for x in vars(call).values()):
        return []
    left, right = _exponents(call.input, steps - 1), _exponents(call.other, steps - 1)
    return left + right if left and right else []


def _summands(total: Any) -> list[Node]:
    """Likewise, if `total` is the logarithm of that sum."""
    total = unshaped(total)
    if logits := _along_rows(total, "logsumexp"):
        return [logits]
    if call := read(total, "log"):
        return _exponents(call.input)
    for first, rest in either_way(total, "logaddexp"):
        logits = _along_rows(unshaped(rest), "logsumexp")
        if logits and all(has_shape(each, shape_of(total)) for each in (first, rest)):
            return [first, logits]
    return []


def _against(parts: list[Node], positive: Node, sign: int) -> Softmax | None:
    """`positive` has one value for each row."""

    def is_wider(part: Node) -> bool:
        return not equal_sizes([example(part).numel()], [example(positive).numel()])

    if len(parts) == 2:
        return Softmax(sorted(parts, key=is_wider), sign, positive)
    if len(parts) != 1 or not is_wider(parts[0]):
        return None
    picked = _picked(unshaped(positive))
    if picked and same_rows(picked[0]) is same_rows(parts[0]):
        return Softmax(parts, sign, target=picked[1])
    return Softmax(parts, sign, positive)


def _differences(node: Node) -> list[tuple[Any, Any]]:
    if call := read(node, "sub"):
        return [(call.input, call.other)]
    return [(a, minus.input) for a, b in either_way(node, "add") if (minus := read(b, "neg"))]


def _of_totals(node: Node) -> Softmax | None:
    """The logarithm of a row's total, less its positive's logit."""
    for pair in _differences(node):
        if all(has_shape(each, shape_of(node)) for each in pair):
            for (total, positive), sign in ((pair, 1), (pair[::-1], -1)):
                if found := _against(_summands(total), positive, sign):
                    return found
    return None


def _of_share(share: Any) -> Softmax | None:
    """For the logarithm of `share`, if that is the positive's probability."""
    if (picked := _picked(share)) and (logits := _along_rows(picked[0], "softmax")):
        return Softmax([logits], -1, target=picked[1])
    call = read(share, "div")
    if not call or not all(has_shape(each, shape_of(share)) for each in vars(call).values()):
        return None
    power = read(unshaped(call.input), "exp")
    return _against(_exponents(call.other), power.input, -1) if power else None


@once
def softmax_at(node: Node) -> Softmax | None:
    """If `node` is the first step that holds the rows' losses, or their mean or sum."""
    if not is_float(node):
        return None
    if (picked := _picked(node)) and (found := _log_probabilities(picked[0])):
        return replace(found, target=picked[1])
    if call := read(node, "log"):
        return _of_share(unshaped(call.input))
    return _of_targets(node) or _of_totals(node)
