"""Puts tensors, Python objects and random generators back as they were before a call."""

import contextlib
import functools
import operator
import random
import sys
import types
from collections import OrderedDict
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
from torch import Tensor

from .reachable import CONTAINERS, Variable, contents, has_own_state, reachable, slots
from .torch_private import saved_autograd_state, without_subclass_hooks

_Undo = Callable[[], object]


def _is_same(first: list[Any], second: list[Any]) -> bool:
    return len(first) == len(second) and all(map(operator.is_, first, second))


def _place(read: Callable[[], Any], write: Callable[[Any], object], delete: _Undo) -> _Undo:
    """Returns a function that restores a variable, a cell or a slot, even to being empty."""
    before = contents(read)

    def undo() -> None:
        if not _is_same(contents(read), before):
            write(*before) if before else delete()

    return undo


def _attribute(owner: object, name: str) -> _Undo:
    return _place(*(functools.partial(step, owner, name) for step in (getattr, setattr, delattr)))


def _class(kind: type) -> _Undo:
    before = dict(vars(kind))

    def undo() -> None:
        for name in {*before, *vars(kind)}:
            # Python and Dynamo keep notes of their own under such names.
            if name.startswith("__"):
                continue
            if name not in before:
                delattr(kind, name)
            elif vars(kind).get(name, undo) is not before[name]:
                setattr(kind, name, before[name])

    return undo


def _container(value: Any) -> _Undo:
    """Through the methods of its standard class, since a subclass may refuse changes."""
    base: Any = next(each for each in (OrderedDict, dict, *CONTAINERS) if isinstance(value, each))
    is_dict = isinstance(value, dict)

    def items() -> list[Any]:
        return [each for pair in base.items(value) for each in pair] if is_dict else list(value)

    before = items()

    def undo() -> None:
        if _is_same(items(), before):
            return
        base.clear(value)
        if is_dict:
            for key, each in zip(before[::2], before[1::2], strict=True):
                base.__setitem__(value, key, each)
        else:
            (base.update if isinstance(value, set) else base.extend)(value, before)

    return undo


def _bytes(storage: torch.UntypedStorage) -> Tensor:
    return torch.empty(0, dtype=torch.uint8, device=storage.device).set_(storage)


def _memory(storage: torch.UntypedStorage) -> _Undo:
    # On the host, since the device may have no room for a second model.
    before = _bytes(storage).to("cpu", copy=True)

    def undo() -> None:
        if storage.nbytes() != len(before):
            storage.resize_(len(before))
        # Memory that maps a file may be read-only.
        if storage.device.type != "cpu" or not torch.equal(_bytes(storage), before):
            _bytes(storage).copy_(before)

    return undo


def _is_dense(tensor: Tensor) -> bool:
    is_wrapper = hasattr(tensor, "__tensor_flatten__")
    return tensor.layout == torch.strided and not (tensor.is_nested or is_wrapper)


def _tensor(tensor: Tensor) -> _Undo:
    """All but the values of a dense one, which its storage has."""
    data = tensor.data.clone() if tensor.is_sparse else tensor.data
    is_leaf, requires_grad = tensor.is_leaf, tensor.requires_grad
    has_grad = is_leaf or tensor.retains_grad
    grad = tensor.grad if has_grad else None
    restore_autograd_state = saved_autograd_state(tensor)

    def undo() -> None:
        if tensor.is_sparse or (_is_dense(tensor) and _placement(tensor) != _placement(data)):
            tensor.data = data
        if is_leaf and not tensor.is_leaf:
            # A view cannot lose its history, and follows its base.
            with contextlib.suppress(RuntimeError):
                tensor.detach_()
        if tensor.is_leaf and tensor.requires_grad != requires_grad:
            tensor.requires_grad_(requires_grad)
        if has_grad and (tensor.is_leaf or tensor.retains_grad) and tensor.grad is not grad:
            tensor.grad = grad
        restore_autograd_state()

    return undo


def _placement(tensor: Tensor) -> tuple[Any, ...]:
    layout = tensor.shape, tensor.stride(), tensor.storage_offset()
    return id(tensor.untyped_storage()), tensor.dtype, *layout


def _numpy(value: Any) -> Iterator[_Undo]:
    if (numpy := sys.modules.get("numpy")) is None:
        return
    if type(value) is numpy.ndarray and value.flags.writeable:
        yield functools.partial(numpy.copyto, value, value.copy())
    elif isinstance(value, numpy.random.RandomState):
        yield functools.partial(value.set_state, value.get_state(legacy=False))
    elif isinstance(value, numpy.random.Generator):
        yield functools.partial(setattr, value.bit_generator, "state", value.bit_generator.state)


def _undos(value: Any) -> Iterator[_Undo]:
    kind = type(value)
    if kind is Variable:
        accesses = operator.getitem, operator.setitem, operator.delitem
        yield _place(*(functools.partial(each, value.scope, value.name) for each in accesses))
        return
    if issubclass(kind, type):
        yield _class(value)
        return
    if issubclass(kind, (dict, *CONTAINERS)):
        yield _container(value)
    elif issubclass(kind, Tensor):
        yield _tensor(value)
    elif kind is types.CellType:
        yield _attribute(value, "cell_contents")
    elif issubclass(kind, torch.Generator):
        yield functools.partial(value.set_state, value.get_state())
    elif issubclass(kind, random.Random) and not issubclass(kind, random.SystemRandom):
        yield functools.partial(value.setstate, value.getstate())
    elif str(kind.__module__).startswith("numpy"):
        yield from _numpy(value)
    if issubclass(kind, (Tensor, torch.nn.Module)):
        # A lazy module and its parameters change their class in their first call.
        yield _attribute(value, "__class__")
    for slot in slots(value) if has_own_state(value) else ():
        steps = slot.__get__, slot.__set__, slot.__delete__
        yield _place(*(functools.partial(step, value) for step in steps))


def _global_generators() -> Iterator[_Undo]:
    yield functools.partial(random.setstate, random.getstate())
    if numpy := sys.modules.get("numpy"):
        yield functools.partial(numpy.random.set_state, numpy.random.get_state(legacy=False))


def _snapshot(roots: Iterable[Any]) -> list[_Undo]:
    values = reachable(roots)
    tensors = [each for each in values if issubclass(type(each), Tensor) and _is_dense(each)]
    storages = {each.untyped_storage() for each in tensors}
    storages = {each for each in storages if each.device.type != "meta"}
    undos = [undo for value in values for undo in _undos(value)]
    return [*map(_memory, storages), *undos, *_global_generators()]


@contextlib.contextmanager
def undoing_changes(*roots: Any) -> Iterator[None]:
    """Afterwards all that could be reached from `roots` is as before, as are the generators."""
    with without_subclass_hooks():
        undos = _snapshot(roots)
    try:
        gpus = range(torch.cuda.device_count() if torch.cuda.is_available() else 0)
        with torch.random.fork_rng(gpus), torch.set_grad_enabled(torch.is_grad_enabled()):
            yield
    finally:
        with without_subclass_hooks():
            for undo in undos:
                undo()
        # It may hold casts of the changed weights.
        torch.clear_autocast_cache()
