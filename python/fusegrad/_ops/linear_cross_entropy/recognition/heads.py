"""Follows a loss's logits back to their product, through scales, biases and a soft cap."""

import math
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import torch
from torch.fx import Node

from ...._graph.axes import MOVES, Axis, Placed, along, axes_in, new_dim, unmoved
from ...._graph.memo import from_first_node
from ...._graph.products import equation_of, operands_of
from ...._graph.reshapes import long_sizes
from ...._graph.rewrite import NearMiss
from ...._graph.source import mention
from ...._graph.spellings import either_way, is_pointwise, name_of, operands, read, subject
from ...._graph.values import example, has_shape, is_float, is_tensor, number, shape_of
from .losses import Loss, same_values

_STEPS = (*MOVES, "cast", "log_softmax", "masked_fill", "where", "dropout")


class Scale(NamedTuple):
    """A number, and scalars that may differ from call to call, each with "mul" or "div"."""

    number: float = 1.0
    variables: tuple[tuple[str, Node], ...] = ()

    def times(self, step: str, factor: float) -> "Scale":
        return self._replace(number=self.number * factor if step == "mul" else self.number / factor)


class Bias(NamedTuple):
    placed: Placed
    scale: Scale


@dataclass(frozen=True)
class Steps:
    """The logits are `scale * values` plus the `biases`, and then capped."""

    values: Placed
    scale: Scale
    biases: tuple[Bias, ...] = ()
    softcap: float | None = None


@dataclass(frozen=True)
class Head:
    """`steps.values` is the product of `input` and `table`, which sums over `summed`."""

    steps: Steps
    input: Placed
    table: Placed
    summed: list[Axis]


def _is_product(node: Node) -> bool:
    return name_of(node) in ("linear", "addmm") or equation_of(node) is not None


@from_first_node
def comes_from_product(node: Any) -> bool:
    """Whether only views and steps on single elements lie between it and a product."""
    if not is_float(node):
        return False
    is_step = name_of(node) in _STEPS or is_pointwise(node)
    return _is_product(node) or (is_step and any(map(comes_from_product, operands(node))))


def _is_variable(factor: Any) -> bool:
    """Whether it is a scalar that may change, whose value a guard would compile in each time."""
    if is_tensor(factor):
        return not long_sizes(shape_of(factor)) and not example(factor).is_complex()
    return isinstance(example(factor), (torch.SymInt, torch.SymFloat))


def _is_usable(factor: Any) -> bool:
    return isinstance(factor, (int, float)) and 0 < abs(factor) < math.inf


def _unscaled(steps: Steps) -> Steps | None:
    node, scale = steps.values.node, steps.scale
    options = [("mul", *pair) for pair in either_way(node, "mul")]
    if call := read(node, "div"):
        options.append(("div", call.input, call.other))
    if call := read(node, "neg"):
        options.append(("mul", call.input, -1))
    for step, values, given in options:
        if not has_shape(values, shape_of(node)):
            continue
        # Under a cap it is the cap's inverse, which must be a constant anyway.
        factor = number(given) if steps.softcap and not is_tensor(given) else given
        if _is_variable(factor):
            scale = scale._replace(variables=(*scale.variables, (step, factor)))
        elif _is_usable(factor):
            scale = scale.times(step, factor)
        else:
            continue
        return replace(steps, values=steps.values.operand(values), scale=scale)
    return None


def _with_bias(steps: Steps, term: Any, sign: int, loss: Loss) -> Steps | None:
    if not is_float(term):
        return None
    placed = steps.values.operand(term)
    if not set(placed.axes).issubset(_leaves(loss.classes)):
        placed = unmoved(placed)
    if not set(placed.axes).issubset(_leaves(loss.classes)):
        return None
    return replace(steps, biases=(*steps.biases, Bias(placed, steps.scale.times("mul", sign))))


def _unbiased(steps: Steps, loss: Loss) -> Steps | None:
    node = steps.values.node
    options = [(*pair, 1) for pair in either_way(node, "add")]
    if call := read(node, "sub"):
        options.append((call.input, call.other, -1))
    for values, term, sign in options:
        if has_shape(values, shape_of(node)) and (found := _with_bias(steps, term, sign, loss)):
            return replace(found, values=steps.values.operand(values))
    return None


def _uncapped(steps: Steps) -> Steps | None:
    """Reads `c * tanh(z)` as the logits `c * z` under the soft cap `|c|`."""
    node, scale = steps.values.node, Scale(steps.scale.number)
    if name_of(node) != "tanh" or steps.softcap:
        return None
    if steps.biases:
        raise NearMiss(f"a bias is added after {mention(node)}")
    for step, variable in steps.scale.variables:
        if is_tensor(variable) or not _is_usable(factor := number(variable)):
            raise NearMiss(f"{mention(node)} is scaled by a factor that varies")
        scale = scale.times(step, factor)
    return Steps(steps.values.operand(subject(node)), scale, softcap=abs(scale.number))


def _leaves(axes: list[Axis]) -> list[Axis]:
    return axes_in(along(*axes))


def _factors(product: Placed) -> tuple[Placed, Placed, list[Axis], Node | None] | None:
    """The product's two operands, the axes that it sums over, and the bias that it adds."""
    node, dims = product
    if (call := read(node, "linear")) and example(call.weight).dim() == 2:
        inner = new_dim(shape_of(call.weight)[1])
        left, right = (*dims[:-1], inner), (dims[-1], inner)
        return Placed(call.input, left), Placed(call.weight, right), axes_in(inner), call.bias
    if call := read(node, "addmm"):
        inner = new_dim(shape_of(call.mat1)[1])
        left, right = (dims[0], inner), (inner, dims[1])
        return Placed(call.mat1, left), Placed(call.other, right), axes_in(inner), call.input
    found = None if name_of(node) == "baddbmm" else operands_of(product)
    return found and (*found, None)


def head_of(loss: Loss) -> Head:
    steps = Steps(loss.logits, Scale())
    while True:
        if values := same_values(steps.values):
            steps = replace(steps, values=values)
        elif earlier := _unscaled(steps) or _unbiased(steps, loss) or _uncapped(steps):
            steps = earlier
        else:
            break
    step = mention(steps.values.node)
    if not (factors := _factors(steps.values)):
        raise NearMiss(f"{step} is no plain product, scale, soft cap or bias for each class")
    first, second, summed, bias = factors
    if not (whole := steps if bias is None else _with_bias(steps, bias, 1, loss)):
        raise NearMiss(f"what {step} adds differs from row to row")
    rows, classes = set(_leaves(loss.rows)), set(_leaves(loss.classes))
    for input, table in ((first, second), (second, first)):
        if classes.isdisjoint(input.axes) and rows.isdisjoint(table.axes):
            return Head(whole, input, table, summed)
    raise NearMiss(f"the rows of {step} do not share one table of classes")
