"""Runs steps of a graph on real tensors, while it is being compiled."""

import contextlib
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node
from torch.fx.node import map_arg

from .effects import changes_later, is_pure
from .memo import from_first_node
from .spellings import is_in_place, operands, spelled_name
from .torch_private import without_fakes
from .values import KNOWN_VALUE, RELIED_ON, example, is_tensor, number, shape_of, trains


@contextlib.contextmanager
def for_real() -> Iterator[None]:
    with without_fakes(), torch.no_grad(), torch.autocast("cpu", enabled=False):
        yield


def has_fixed_shape(node: Node) -> bool:
    return is_tensor(node) and all(isinstance(size, int) for size in shape_of(node))


def can_run(node: Node) -> bool:
    """Whether `run` gives its value, once its operands have theirs."""
    is_defined = is_pure(node) and "empty" not in (spelled_name(node) or "")
    return is_defined and has_fixed_shape(node) and not changes_later(node)


def run(node: Node, values: Mapping[Node, Tensor]) -> Tensor:
    """One step. A tensor without a value serves only as a template."""

    def value(each: Node) -> Any:
        if each in values:
            return values[each].clone() if is_in_place(node) else values[each]
        if not is_tensor(each):
            return number(each)
        fake = example(each)
        sizes = fake.shape if has_fixed_shape(each) else []
        return torch.empty([], dtype=fake.dtype, device=fake.device).expand(sizes)

    given: Any = map_arg((node.args, node.kwargs), value)
    function = getattr(Tensor, node.target) if isinstance(node.target, str) else node.target
    return function(*given[0], **given[1])


@from_first_node
def is_constant(node: Node) -> bool:
    """Whether it is the same tensor in every call, which `value_of` can compute."""
    if KNOWN_VALUE in node.meta:
        return not trains(node) and not changes_later(node)
    if not all(is_tensor(each) and is_constant(each) for each in operands(node)):
        return False
    return can_run(node) and not trains(node)


def value_of(node: Node, given: Mapping[Node, Tensor] | None = None) -> Tensor | None:
    """Of a node that follows from constants and those `given`. None if its steps raise."""
    values, steps, pending = dict(given or {}), set(), [node]
    while pending:
        if KNOWN_VALUE in (each := pending.pop()).meta and each not in values:
            values[each], each.meta[RELIED_ON] = each.meta[KNOWN_VALUE], True
        elif each not in values and each not in steps:
            steps.add(each)
            pending += operands(each)
    with for_real(), contextlib.suppress(RuntimeError, IndexError, TypeError):
        for step in sorted(steps):
            values[step] = run(step, values)
            # The model's step may have run under autocast.
            if not given and values[step].dtype != example(step).dtype:
                return None
    return values.get(node)
