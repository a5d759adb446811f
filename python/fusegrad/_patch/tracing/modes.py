"""The nodes that stand for a `with` statement's start and end."""

import contextlib
import threading
from collections.abc import Iterator
from typing import Any

import torch


class _Entered(threading.local):
    def __init__(self) -> None:
        self.contexts: list[Any] = []


_entered = _Entered()


def _enter(context: Any) -> None:
    context.__enter__()
    _entered.contexts.append(context)


def _leave() -> None:
    _entered.contexts.pop().__exit__(None, None, None)


# The backend's rules tell by a node's name whether it concerns them.
def enter_autocast(*options: Any) -> None:
    _enter(torch.autocast(*options))


def leave_autocast() -> None:
    _leave()


def enter_no_grad() -> None:
    _enter(torch.no_grad())


def leave_no_grad() -> None:
    _leave()


@contextlib.contextmanager
def leaving_all() -> Iterator[None]:
    """Leaves the modes that a graph entered, should it raise before it leaves them itself."""
    depth = len(_entered.contexts)
    try:
        yield
    finally:
        while len(_entered.contexts) > depth:
            _leave()
