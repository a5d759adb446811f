"""Hands PyTorch's quantisers the layers that they know.

They look a layer up by its exact class, so they would skip a patched one without a word. They offer
no hook, so the private functions through which they first meet a layer are wrapped.
"""

import functools
import sys
from collections.abc import Callable
from typing import Any

from torch.nn import Module

from .classes import Changer


def _wrap(file: str, name: str, wrapper: Callable[..., Any]) -> None:
    # PyTorch is retiring these quantisers. As long as it has them, `import torch` loads them.
    home = sys.modules.get(f"torch.ao.quantization.{file}")
    if function := getattr(home, name, None):
        setattr(home, name, functools.wraps(function)(functools.partial(wrapper, function)))


def _visit(function: Callable[..., Any], module: Module, *args: Any, **kwargs: Any) -> Any:
    Changer().unpatch(module)
    return function(module, *args, **kwargs)


def _fetch(function: Callable[..., Module], *args: Any, **kwargs: Any) -> Module:
    Changer().unpatch(module := function(*args, **kwargs))
    return module


def unpatch_before_quantising() -> None:
    _wrap("quantize", "_propagate_qconfig_helper", _visit)
    _wrap("fuse_modules", "_get_module", _fetch)
