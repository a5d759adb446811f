"""Named sets of flags: the paper's configurations, and the sizes of `make demo`."""

from typing import Any

import torch

_PAPER = {
    "epochs": 101,
    "batch": 128,
    "length": 200,
    "history": "latest",
    "negatives": 128,
    "dropout": 0.2,
}
_SHAPES = {
    "ml-1m": {"width": 50, "layers": 2, "heads": 1},
    "ml-1m-large": {"width": 50, "layers": 8, "heads": 2},
    "ml-20m": {"width": 256, "layers": 4, "heads": 4},
    "ml-20m-large": {"width": 256, "layers": 16, "heads": 8},
}
PRESET_NAMES = (*_SHAPES, "demo")
# Plain PyTorch's loss holds three copies of 200 × 129 rows of 1 KiB for a user. Twice that leaves
# room for the second model, and for blocks that batches of changing size leave in the allocator.
_DEMO_BYTES_PER_USER = 160 << 20


def preset_flags(name: str, device: str) -> dict[str, Any]:
    if name in _SHAPES:
        return _PAPER | _SHAPES[name]
    # A GPU would otherwise pass over a small file hundreds of times, and learn it by heart.
    demo = {"ops": "both", "seconds": 60, "epochs": 40}
    if device == "cpu":
        return demo
    # At the default sizes a GPU only waits for the host.
    fitting = torch.cuda.get_device_properties(device).total_memory // _DEMO_BYTES_PER_USER
    batch = next((batch for batch in (128, 64, 32) if batch <= fitting), 16)
    return _PAPER | _SHAPES["ml-20m"] | demo | {"batch": batch, "history": "whole"}
