"""Every use of PyTorch's private interfaces."""

import torch
from torch.autograd import forward_ad

below_autograd = torch._C._AutoDispatchBelowAutograd
_functorch_active = torch._C._are_functorch_transforms_active


def transforms_active() -> bool:
    """Whether `torch.func` or forward-mode differentiation is watching."""
    return _functorch_active() or forward_ad._current_level >= 0


def any_autocast_enabled() -> bool:
    return torch._C._is_any_autocast_enabled()


def replay_last_draw_if_recomputed() -> None:
    """Marks the `randint` just traced so that a backward pass that redoes it gets the same value.

    Under a memory budget the partitioner may recompute any node, but it saves the generator's
    state only for those marked as a checkpointed region's are.
    """
    if not torch.compiler.is_compiling():
        return
    from torch._functorch import config
    from torch.fx.experimental.proxy_tensor import get_proxy_mode
    from torch.utils.checkpoint import CheckpointPolicy

    mode = get_proxy_mode()
    if mode is None or config.activation_memory_budget >= 1:
        return
    draws = mode.tracer.graph.find_nodes(op="call_function", target=torch.ops.aten.randint.low)
    if draws:
        draws[-1].meta.setdefault("recompute", CheckpointPolicy.PREFER_RECOMPUTE)
