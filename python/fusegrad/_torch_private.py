"""Every use of PyTorch's private interfaces."""

from typing import Any

import torch
from torch.autograd import forward_ad

below_autograd = torch._C._AutoDispatchBelowAutograd
_functorch_active = torch._C._are_functorch_transforms_active


def transforms_active() -> bool:
    """Whether `torch.func` or forward-mode differentiation is watching."""
    return _functorch_active() or forward_ad._current_level >= 0


def defaults_and_written(overload: Any) -> tuple[list[Any], list[int]]:
    """An operator's default arguments, and the positions of those that it changes in place."""
    arguments = overload._schema.arguments
    written = [index for index, argument in enumerate(arguments) if argument.is_write]
    return [argument.default_value for argument in arguments], written


def any_autocast_enabled() -> bool:
    return torch._C._is_any_autocast_enabled()


def autocasts_to_float32(name: str) -> frozenset[str]:
    """The device types on which this PyTorch's autocast runs the ATen norm `name` in float32."""
    keys = {"cpu": "CPU", "cuda": "CUDA", "xpu": "XPU", "mps": "MPS"}
    has_rule = torch._C._dispatch_has_kernel_for_dispatch_key
    return frozenset(kind for kind, key in keys.items() if has_rule(name, f"Autocast{key}"))


def replay_last_draw_if_recomputed() -> None:
    """Marks the `randint` just traced so that a backward pass that redoes it gets the same value.

    Under a memory budget the partitioner may recompute any node, but it saves the generator's
    state only for those marked as a checkpointed region's are.
    """
    from torch._functorch import config
    from torch.fx.experimental.proxy_tensor import get_proxy_mode
    from torch.utils.checkpoint import CheckpointPolicy

    mode = get_proxy_mode()
    if mode is None or config.activation_memory_budget >= 1:
        return
    draws = mode.tracer.graph.find_nodes(op="call_function", target=torch.ops.aten.randint.low)
    if draws:
        draws[-1].meta.setdefault("recompute", CheckpointPolicy.PREFER_RECOMPUTE)
