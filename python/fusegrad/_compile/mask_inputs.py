"""Serves a graph that is given its mask as numbers, which may or may not all be 0 or 1."""

import contextlib
import copy
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.fx import GraphModule, Node

from .._core.dtypes import FLOATS, ID_DTYPES
from .._core.routing import is_captured
from .._graph.memo import remembering
from .._graph.values import KNOWN_BITS, RELIED_ON
from .._ops.attention.recognition.candidates import weights_of

Compiled = Callable[..., Any]
_NUMBERS = (*FLOATS, *ID_DTYPES, torch.uint8, torch.int8, torch.int16)


def _holds_bits(tensor: Tensor) -> bool:
    """Whether all its elements are 0 or 1. False during a capture, which must not wait for it."""
    return not is_captured(tensor) and torch.equal(tensor, tensor.bool())


def _may_be_mask(value: Any) -> bool:
    if type(value) not in (Tensor, torch.nn.Parameter):
        return False
    if value.requires_grad or value.dtype not in _NUMBERS:
        return False
    is_plain = value.layout == torch.strided and not (value.is_nested or value.is_meta)
    return is_plain and value.dim() > 1 and _holds_bits(value)


def checking_masks(
    module: GraphModule, inputs: Sequence[Any], compile_it: Callable[[], Compiled]
) -> Compiled:
    """If `compile_it` takes an input for a mask, a call where it is none runs the plain graph."""
    attends = False
    # The pattern will meet the same fault, and report it.
    with remembering(module.graph), contextlib.suppress(Exception):
        attends = any(map(weights_of, module.graph.nodes))
    pairs = zip(module.graph.find_nodes(op="placeholder"), inputs, strict=False) if attends else ()
    masks: dict[int, Node] = {at: node for at, (node, x) in enumerate(pairs) if _may_be_mask(x)}
    if not masks:
        return compile_it()
    plain = GraphModule(module, copy.deepcopy(module.graph))
    for node in masks.values():
        node.meta[KNOWN_BITS] = True
    compiled = compile_it()
    places = [at for at, node in masks.items() if RELIED_ON in node.meta]

    def run(*given: Any) -> Any:
        return (compiled if all(_holds_bits(given[at]) for at in places) else plain)(*given)

    return run if places else compiled
