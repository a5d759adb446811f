"""Takes a product apart, whatever the order of its factors and the views between them."""

from collections.abc import Collection
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch.fx import Node

from ...._graph.axes import Dim, Placed, moved_from
from ...._graph.effects import changes_later
from ...._graph.evaluation import for_real
from ...._graph.spellings import (
    is_in_place,
    name_of,
    read,
    selection_at,
    subject,
    uniform_value,
)
from ...._graph.values import dtype_of, example, is_float, is_tensor, number, trains
from .candidates import follows_product

MOST_STEPS = 100


class Factor(NamedTuple):
    """A tensor or a scalar."""

    placed: Placed
    divides: bool = False
    # Whether a mask selects from its product, which would drop an infinity.
    is_selected: bool = False


class Mask(NamedTuple):
    """A pair is seen where it is not 0, or if it `hides` where it is."""

    placed: Placed
    hides: bool = False


class Triangle(NamedTuple):
    """What `tril` or `triu` keeps."""

    rows: Dim
    columns: Dim
    is_lower: bool
    diagonal: Any


def triangle_at(placed: Placed) -> Triangle | None:
    call = read(placed.node, "tril") or read(placed.node, "triu")
    is_lower = name_of(placed.node) == "tril"
    return Triangle(placed.dims[-2], placed.dims[-1], is_lower, call.diagonal) if call else None


def fill_of(argument: Any) -> float | None:
    """The one number that it holds, as its dtype has rounded it."""
    if not is_tensor(argument):
        return None if isinstance(example(argument), torch.SymInt) else number(argument)
    if changes_later(argument) or (value := uniform_value(argument)) is None:
        return None
    with for_real():
        return float(torch.tensor(value, dtype=torch.float64, device="cpu").to(dtype_of(argument)))


def is_cast(node: Node) -> bool:
    return name_of(node) in ("cast", "bool", "int", "long") and is_tensor(subject(node))


def same_values(placed: Placed) -> Placed | None:
    """One step earlier, if that step only moves the values or rounds them."""
    node = placed.node
    if not is_cast(node) or changes_later(node):
        return moved_from(placed)
    source = subject(node)
    keeps = (is_float(node) or dtype_of(source) == torch.bool) and trains(source) == trains(node)
    is_here = example(source).device == example(node).device
    return placed.operand(source) if keeps and is_here else None


def source_of(placed: Placed) -> Placed:
    while earlier := same_values(placed):
        placed = earlier
    return placed


@dataclass
class Factors:
    others: list[Factor] = field(default_factory=list)
    masks: list[Mask | Triangle] = field(default_factory=list)

    def _before(self, factor: Factor) -> list[Factor] | None:
        """The factors of its last step."""
        placed, node = factor.placed, factor.placed.node

        def part(argument: Any, **changes: bool) -> Factor:
            return factor._replace(placed=placed.operand(argument), **changes)

        if not isinstance(node, Node) or (is_tensor(node) and changes_later(node)):
            return None
        # If such a step stays for another user, what it started from is gone.
        if is_in_place(node) and not follows_product(node):
            return None
        if earlier := same_values(placed):
            return [factor._replace(placed=earlier)]
        if call := read(node, "mul") or _conjunction(node):
            return [part(call.input), part(call.other)]
        if call := read(node, "div"):
            return [part(call.input), part(call.other, divides=not factor.divides)]
        if call := read(node, "reciprocal"):
            return [part(call.input, divides=not factor.divides)]
        if call := read(node, "neg"):
            return [part(call.input), part(-1)] if is_float(node) else None
        if factor.divides:
            return None
        if triangle := triangle_at(placed):
            self.masks.append(triangle)
            return [part(subject(node))]
        if (chosen := selection_at(node)) and 0 in (fills := [*map(fill_of, chosen[1:])]):
            hides = fills[0] == 0
            self.masks.append(Mask(placed.operand(chosen[0]), hides))
            return [part(chosen[2 if hides else 1], is_selected=True)]
        return None


def _conjunction(node: Node) -> Any:
    call = read(node, "logical_and") or read(node, "bitwise_and")
    operands: tuple[Any, ...] = (call.input, call.other) if call else (None,)
    return call if all(is_tensor(x) and dtype_of(x) == torch.bool for x in operands) else None


def factors_of(placed: Placed, whole: Collection[Node] = ()) -> Factors:
    """It leaves the nodes in `whole` as they are."""
    found, pending = Factors(), [Factor(placed)]
    for step, factor in enumerate(pending):
        stays = step > MOST_STEPS or factor.placed.node in whole
        if not stays and (earlier := found._before(factor)):
            pending += earlier
        else:
            found.others.append(factor)
    return found
