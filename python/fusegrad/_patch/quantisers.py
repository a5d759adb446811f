"""Hands PyTorch's quantisers the layers that they know.

They look a layer up by its exact class, so they would skip a patched one without a word. They offer
no hook, but all of them first walk the model with one private function.
"""

import functools
import sys
from typing import Any

from torch.nn import Module

from .classes import Changer


def unpatch_before_quantising() -> None:
    # PyTorch is retiring these quantisers. As long as it has them, `import torch` loads them.
    home: Any = sys.modules.get("torch.ao.quantization.quantize")
    visit = getattr(home, "_propagate_qconfig_helper", None)
    if visit is None:
        return

    @functools.wraps(visit)
    def unpatch_and_visit(module: Module, *args: Any, **kwargs: Any) -> Any:
        Changer().unpatch(module)
        return visit(module, *args, **kwargs)

    home._propagate_qconfig_helper = unpatch_and_visit
