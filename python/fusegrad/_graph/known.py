"""Works out, from the graph alone, which values a tensor of labels, ids or fills can hold."""

import array
import operator
from typing import Any

import torch
from torch.fx import Node

from .effects import Effects, is_pure
from .memo import from_last_node
from .moves import broadcast_source
from .reshapes import reshape_source
from .spellings import ZEROS, name_of, read, selection_at, spelled_name, subject, value_readers
from .torch_private import writes_arguments
from .values import dtype_of, example, is_tensor, number, trains

Values = frozenset[float] | None

_MOST_STEPS = 6
_CASTS = ("cast", "long", "int", "bool", "clone", "detach")
_ARITHMETIC = {"add": operator.add, "sub": operator.sub, "mul": operator.mul}
# Where each takes the value that it fills in.
_FILLS = {"full": 1, "full_like": 1, "new_full": 2, "tensor": 0, "new_tensor": 1}


def _union(*sets: Values) -> Values:
    return None if None in sets else frozenset().union(*filter(None, sets))


def _literal(value: Any) -> Values:
    return frozenset([value]) if isinstance(value, (int, float)) else None


def is_assignment(user: Node, to: Node) -> bool:
    return spelled_name(user) in ("setitem", "__setitem__") and user.args[0] is to


def _written_by(user: Node, node: Node) -> Values:
    if is_assignment(user, node):
        return _literal(user.args[2])
    if spelled_name(user) == "masked_fill_" and subject(user) is node:
        return _union(_literal(user.kwargs.get("value", user.args[-1])), written(user))
    if is_pure(user) or writes_arguments(user.target) is False:
        is_view = Effects.storages([user]) & Effects.storages([node])
        return written(user) if is_view else frozenset()
    only_reads = user.op == "output" or spelled_name(user) in ("setitem", "__setitem__")
    return frozenset() if only_reads else None


@from_last_node
def written(node: Node) -> Values:
    """What is ever written to it in place, directly or through a view of it."""
    if not is_tensor(node) or trains(node):
        return None
    return _union(*(_written_by(user, node) for user in value_readers(node)))


def _stored(values: Values, dtype: torch.dtype) -> Values:
    """The values as a tensor of `dtype` holds them, or None if some do not fit.

    16-bit floats are taken as float32, since they round no more than the model's logits do.
    """
    if values is None or dtype == torch.float64:
        return values
    if dtype.is_floating_point:
        return frozenset(array.array("f", values))
    is_bool = dtype == torch.bool
    low, high = (0, 1) if is_bool else (torch.iinfo(dtype).min, torch.iinfo(dtype).max)
    return values if all(low <= each <= high and each == int(each) for each in values) else None


def _made(node: Node, steps: int) -> Values:
    name = name_of(node)
    if name in (*ZEROS, "ones", "ones_like", "new_ones"):
        return _literal(name not in ZEROS)
    if name in _FILLS:
        given = node.args[_FILLS[name] :] or [node.kwargs.get("fill_value")]
        return _literal(given[0])
    is_copy = name in _CASTS or (spelled_name(node) == "masked_fill_" and name is None)
    if is_copy or reshape_source(node) or broadcast_source(node):
        return possible_values(subject(node), steps)
    if call := read(node, "masked_fill"):
        return _union(possible_values(call.input, steps), possible_values(call.value, steps))
    if call := read(node, "where"):
        return _union(possible_values(call.input, steps), possible_values(call.other, steps))
    if name in _ARITHMETIC and (call := read(node, name)):
        left, right = possible_values(call.input, steps), possible_values(call.other, steps)
        if left and right and len(left) * len(right) <= 4:
            return frozenset(_ARITHMETIC[name](a, b) for a in left for b in right)
    return None


def possible_values(node: Any, steps: int = _MOST_STEPS) -> Values:
    """The set of values that `node` may ever hold, or None if that is not known."""
    if not isinstance(node, Node):
        return _literal(node)
    if not is_tensor(node) or dtype_of(node).is_complex or not steps:
        return None
    values = _stored(_union(_made(node, steps - 1), written(node)), dtype_of(node))
    return frozenset([0, 1]) if values is None and dtype_of(node) == torch.bool else values


def constant(node: Any) -> float | None:
    """The value of all its elements, or None unless that is known to be a single one."""
    values = possible_values(node)
    return next(iter(values)) if values and len(values) == 1 else None


def filling(node: Any) -> tuple[Any, Node, bool, float] | None:
    """Reads `node` as putting a constant in place of some values.

    Returns the values, the mask, the mask's value where the constant goes, and the constant.
    """
    if not (selection := selection_at(node)):
        return None
    condition, taken, other = selection
    options = [(other, condition, True, taken), (taken, condition, False, other)]
    # Where both are constant, the tensor is what is filled.
    options.sort(key=lambda option: not is_tensor(option[0]))
    for values, mask, marks, value in options:
        fill = constant(value) if is_tensor(value) else number(value)
        if fill is not None and is_tensor(mask) and example(mask).dtype == torch.bool:
            return values, mask, marks, fill
    return None


def is_never_negative(ids: Node, steps: int = _MOST_STEPS) -> bool:
    """Whether they are drawn from zero up, or `F.embedding` would refuse a negative one."""
    name = name_of(ids)
    if not steps or written(ids) != frozenset():
        return False
    if name == "randint":
        sizes_at = len(ids.args) - ("size" not in ids.kwargs)
        has_low = sizes_at + ("high" in ids.kwargs) == 2
        low = ids.kwargs.get("low", ids.args[0] if has_low else 0)
        return isinstance(low, int) and low >= 0
    if source := reshape_source(ids) or broadcast_source(ids):
        return is_never_negative(source, steps - 1)
    is_checked = any(name_of(user) == "functional_embedding" for user in ids.users)
    return is_checked or name in ("multinomial", "randperm")
