"""Keeps PyTorch's compile caches from reusing a graph that another fusegrad traced.

A cached graph holds whatever our autograd nodes, shape rules and formulas did while it was traced,
but its key has only our operators' names.
"""

import functools
import hashlib
from pathlib import Path

import torch.compiler.config

from .native import LIBRARY_PATH, cuda_obstacle


def _digest() -> str:
    digest = hashlib.sha256()
    for path in (*sorted(Path(__file__).parents[1].rglob("*.py")), LIBRARY_PATH):
        digest.update(path.read_bytes())
    return digest.hexdigest()[:16]


# Taken at import, since an upgrade may replace the files while this code is running.
_BUILD = _digest()


@functools.cache
def _tag_for(device: torch.device) -> str:
    # One build traces formulas in place of its kernels on a GPU whose driver cannot run those.
    lacks_kernels = device.type == "cuda" and cuda_obstacle(device.index)
    return f" fusegrad-{_BUILD}" + f"-without-{device}" * bool(lacks_kernels) + ";"


def tag_compile_caches(device: torch.device) -> None:
    """For when an operator is traced, which is before its graph is looked up in the caches."""
    if (tag := _tag_for(device)) not in torch.compiler.config.cache_key_tag:
        torch.compiler.config.cache_key_tag += tag
