"""The autograd nodes of lazy logits, and of a loss that was taken without computing them."""

import re
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import BackwardCFunction

from ..._core.dtypes import in_own_dtype
from .recipes import Operands

_BUILT_IN = re.compile(r"\w+Backward\d")


class Head(torch.autograd.Function):
    """Gives the tensor that `make` returns the gradients of a linear layer."""

    @staticmethod
    def forward(ctx: Any, make: Callable[[], Tensor], *operands: Any) -> Tensor:
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(*operands[:2])
        ctx.is_observed = False
        return make()

    @staticmethod
    def backward(ctx: Any, grad: Tensor | None) -> tuple[Tensor | None, ...]:
        if grad is None:
            return None, None, None, None
        (input, weight), needs = ctx.saved_tensors, ctx.needs_input_grad
        rows = grad.reshape(-1, grad.shape[-1])
        with in_own_dtype(input):
            d_input = (rows @ weight).view(input.shape) if needs[1] else None
            d_weight = rows.mT @ input.flatten(0, -2) if needs[2] else None
        return None, d_input, d_weight, rows.sum(0) if needs[3] else None


def head_node(logits: Tensor) -> Any:
    """None if a gradient would not reach it, or would pass through code of somebody else's."""
    node: Any = logits.grad_fn
    while node is not None and not isinstance(node, BackwardCFunction):
        node = node.next_functions[0][0] if _BUILT_IN.fullmatch(node.name()) else None
    return node if hasattr(node, "is_observed") else None


def observe(logits: Tensor) -> None:
    """Notes that somebody wants their gradient, so that a fused loss must not go around them."""
    if node := head_node(logits):
        node.is_observed = True


class Junction(torch.autograd.Function):
    """Sends the gradient to the fused loss or, if they are observed by then, to the logits.

    `plain` gives the logits and their loss from the operands, in PyTorch's steps.
    """

    @staticmethod
    def forward(
        ctx: Any,
        loss: Tensor,
        logits: Tensor,
        head: Any,
        plain: Callable[..., tuple[Tensor, Tensor]],
        saved: tuple[Operands, Tensor, Tensor | None],
    ) -> Tensor:
        ctx.set_materialize_grads(False)
        ctx.head, ctx.plain = head, plain
        ctx.save_for_backward(*saved[0], *saved[1:])
        return loss.clone()

    @staticmethod
    def backward(ctx: Any, grad: Tensor | None) -> tuple[Tensor | None, ...]:
        if grad is None or not ctx.head.is_observed:
            return grad, None, None, None, None
        *operands, target, weight = ctx.saved_tensors
        with torch.enable_grad():
            logits, loss = ctx.plain(tuple(operands), target, weight)
        (d_logits,) = torch.autograd.grad(loss, logits, grad, create_graph=torch.is_grad_enabled())
        return None, d_logits, None, None, None
