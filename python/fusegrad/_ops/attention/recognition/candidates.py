"""A quick look for two products with an activation between them."""

import torch
from torch.fx import Node

from ...._graph.axes import MOVES
from ...._graph.memo import from_first_node
from ...._graph.products import equation_of
from ...._graph.spellings import is_pointwise, name_of, operands, subject
from ...._graph.values import example, is_float

_ACTIVATIONS = ("silu", "sigmoid", "exp", "relu", "gelu", "tanh", "elu", "softplus", "mish")
_OTHER_STEPS = (*MOVES, *_ACTIVATIONS, "cast", "dropout", "tril", "triu", "where", "masked_fill")


def earlier_steps(node: Node) -> list[Node]:
    """Its operands, if it works on each element alone."""
    is_step = is_float(node) and (name_of(node) in _OTHER_STEPS or is_pointwise(node))
    return list(operands(node)) if is_step else []


@from_first_node
def follows_product(node: Node) -> bool:
    return equation_of(node) is not None or any(map(follows_product, earlier_steps(node)))


@from_first_node
def _is_weight(node: Node) -> bool:
    if name_of(node) in (*MOVES, "cast") and is_float(subject(node)):
        return _is_weight(subject(node))
    return isinstance(example(node), torch.nn.Parameter)


@from_first_node
def _follows_pairing(node: Node) -> bool:
    """As `follows_product`, for one that is not a layer's product with its weight."""
    if equation := equation_of(node):
        return not any(map(_is_weight, equation.operands))
    return any(map(_follows_pairing, earlier_steps(node)))


@from_first_node
def is_activated_product(node: Node) -> bool:
    if name_of(node) in _ACTIVATIONS:
        return _follows_pairing(node)
    return any(map(is_activated_product, earlier_steps(node)))


def weights_of(node: Node) -> list[int]:
    """Which of a product's operands may be the weights of an attention."""
    equation = equation_of(node)
    if not equation or name_of(node) == "baddbmm" or any(map(_is_weight, equation.operands)):
        return []
    return [which for which, each in enumerate(equation.operands) if is_activated_product(each)]
