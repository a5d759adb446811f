"""Builds a rewrite outside the graph, and compares its results with those that it replaces."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.fx import Graph, Node
from torch.fx.experimental.symbolic_shapes import statically_known_true

from .._core.checks import ArgumentError
from .._core.dtypes import dtype_name
from .._graph.effects import Effects
from .._graph.rewrite import Builder, Rewrite
from .._graph.source import mention
from .._graph.torch_private import size_seen
from .._graph.values import (
    depends_on_data,
    equal_sizes,
    example,
    holds_tensors,
    is_tensor,
    tensors_in,
)
from .failures import described
from .torch_private import UnprovenCondition, assuming_nothing


def _lies_otherwise(new: Tensor, old: Tensor) -> bool:
    """Whether `view` or `as_strided` could tell them apart in the traced call."""
    if any(statically_known_true(size == 0) for size in old.shape):
        return False
    axes = zip(old.shape, new.stride(), old.stride(), strict=True)
    pairs = [(a, b) for size, a, b in axes if not statically_known_true(size == 1)]
    seen = [(size_seen(a), size_seen(b)) for a, b in pairs]
    return any(a != b for a, b in seen if None not in (a, b))


def _has_same_sizes(new: Tensor, old: Tensor) -> bool:
    """One that depends on data must keep its name: PyTorch does not chain their equalities."""
    names = ([str(size) for size in each.shape if depends_on_data(size)] for each in (new, old))
    return equal_sizes(new.shape, old.shape) and next(names) == next(names)


def _difference(new: Tensor, old: Tensor) -> str | None:
    if not _has_same_sizes(new, old):
        return f"shape {list(new.shape)} for {list(old.shape)}"
    if new.dtype != old.dtype:
        return f"{dtype_name(new.dtype)} for {dtype_name(old.dtype)}"
    if new.device != old.device:
        return f"a tensor on {new.device} for one on {old.device}"
    if _lies_otherwise(new, old):
        return f"strides {list(new.stride())} for {list(old.stride())}"
    return None


def _wrong_result(rewrite: Rewrite, results: Sequence[Node]) -> str | None:
    given = Effects.storages(rewrite.inputs)
    earlier: set[object] = set()
    for new, old in zip(results, rewrite.replaces, strict=True):
        difference, memory = _difference(example(new), example(old)), Effects.storages([new])
        if rewrite.makes_views:
            offsets = ([example(each).storage_offset()] for each in (new, old))
            if not (memory <= given and equal_sizes(*offsets)):
                difference = difference or "other memory"
        elif memory & given or memory & earlier:
            difference = difference or "a tensor that shares its memory"
        if difference:
            return f"in place of {mention(old)}, it would give {difference}"
        earlier |= memory
    return None


def _try(rewrite: Rewrite) -> str | None:
    scratch, stand_ins = Graph(), {}
    # Backward is traced only after the graph is settled, and may trip over such a size too.
    sizes = (size for each in tensors_in([*map(example, rewrite.inputs)]) for size in each.shape)
    differentiates = any(map(depends_on_data, sizes))

    def stand_in(node: Node) -> Node:
        if node.graph is scratch:
            return node
        if holds_tensors(node) and node not in rewrite.inputs:
            raise ArgumentError(f"it would also read the result of {mention(node)}")
        if node not in stand_ins:
            value = example(node)
            if differentiates and is_tensor(value):
                value = value.detach().requires_grad_(value.requires_grad)
            stand_ins[node] = scratch.placeholder(node.name)
            stand_ins[node].meta = {"example_value": value}
        return stand_ins[node]

    builder = Builder(scratch, rewrite.replaces[-1], stand_in, differentiates)
    results = rewrite.build(builder)
    if reason := _wrong_result(rewrite, results):
        return reason
    if differentiates:
        _differentiate(results, list(stand_ins.values()))
    return None


def _differentiate(results: Sequence[Node], inputs: Sequence[Node]) -> None:
    outputs, leaves = (
        [each for each in tensors_in([*map(example, nodes)]) if each.requires_grad]
        for nodes in (results, inputs)
    )
    if outputs:
        # The tracer's settings belong to this thread.
        with torch.autograd.set_multithreading_enabled(False):
            incoming = [torch.empty_like(each) for each in outputs]
            torch.autograd.grad(outputs, leaves, incoming, allow_unused=True)


def rejection(rewrite: Rewrite) -> str | None:
    """Why the operator's calls cannot stand in, if they fail or give another kind of result."""
    try:
        with assuming_nothing(next(tensors_in(example(rewrite.replaces[-1])))):
            return _try(rewrite)
    except ArgumentError as error:
        return str(error)
    except UnprovenCondition as error:
        return f"it needs {error}, which depends on data"
    except Exception as error:  # PyTorch's own steps still work, whatever went wrong with ours.
        return f"a trial of it raised {described(error)}"
