"""Lets a checkpoint's second pass go the way that its first did.

Both must save the same tensors and draw the same dropout masks. But a hook or a mode may be there
for only one of them, and a fused call differs from the original in both respects.
"""

import inspect
import weakref
from collections.abc import Iterator
from types import FunctionType
from typing import Any

import torch
from torch.autograd.function import BackwardCFunction


def in_backward() -> bool:
    return torch._C._current_graph_task_id() != -1


def unpack_hook() -> object | None:
    """What autograd will ask for the tensors that are saved now. A checkpoint sets one."""
    hooks = torch._C._autograd._top_saved_tensors_default_hooks(True)
    return hooks[1] if hooks else None


def _held_by_pack_hook(name: str) -> Any:
    """PyTorch names the record of a checkpoint that is not reentrant nowhere else."""
    hooks = torch._C._autograd._top_saved_tensors_default_hooks(True)
    if not hooks or type(hook := inspect.unwrap(hooks[0])) is not FunctionType:
        return None
    names = hook.__code__.co_freevars
    if hook.__module__ != "torch.utils.checkpoint" or name not in names or not hook.__closure__:
        return None
    return hook.__closure__[names.index(name)].cell_contents


def _is_reentrant_checkpoint(node: object) -> bool:
    return isinstance(node, BackwardCFunction) and "Checkpoint" in type(node).__name__


def in_first_pass() -> object | None:
    """The innermost checkpoint whose first pass is running, if it is not reentrant."""
    return _held_by_pack_hook("frame")


def in_second_pass() -> object | None:
    """The same for a second pass."""
    reference = _held_by_pack_hook("target_frame_ref")
    return None if reference is None else reference()


def _repeated_checkpoint() -> object | None:
    node = torch._C._current_autograd_node()
    return in_second_pass() or (node if _is_reentrant_checkpoint(node) else None)


def _first_passes() -> Iterator[object]:
    if (checkpoint := in_first_pass()) is not None:
        yield checkpoint
    # An autograd function turns forward mode off. Its node is the first argument of its `forward`.
    frame = None if torch._C._is_fwd_grad_enabled() else inspect.currentframe()
    while frame is not None:
        code = frame.f_code
        # Reading a frame's locals keeps them alive, so those of modules are passed over.
        if code.co_name == "forward" and code.co_argcount > 0 and code.co_varnames[0] != "self":
            node = frame.f_locals.get(code.co_varnames[0])
            if _is_reentrant_checkpoint(node):
                yield node
        frame = frame.f_back


class _Note:
    def __init__(self, module: weakref.ref[Any]) -> None:
        self.module = module
        # Of its latest call: whether it held, and whether that was in a checkpoint that was seen.
        self.held_last = self.was_placed = False
        self.checkpoints = weakref.WeakSet[object]()


class Condition:
    """Something that seldom holds for a module. A second pass finds it as the first did."""

    def __init__(self) -> None:
        # By the module's `id`. A `WeakKeyDictionary` is slower to ask.
        self.notes: dict[int, _Note] = {}

    def holds_for(self, module: object, holds_now: bool) -> bool:
        key = id(module)
        if (note := self.notes.get(key)) is None:
            if not holds_now:
                return False
            note = _Note(weakref.ref(module, lambda _: self.notes.pop(key, None)))
        if (checkpoint := _repeated_checkpoint()) is not None:
            # A first pass may go unseen, and a hook that has been there since must then still run.
            is_unseen = note.held_last and not note.was_placed
            holds = checkpoint in note.checkpoints or (holds_now and is_unseen)
        else:
            holds = note.held_last if in_backward() and unpack_hook() is not None else holds_now
        around = [*_first_passes()] if holds else []
        note.checkpoints.update(around)
        if checkpoint is None:
            note.held_last, note.was_placed = holds, bool(around)
        if note.held_last or note.checkpoints:
            self.notes[key] = note
        else:
            self.notes.pop(key, None)
        return holds
