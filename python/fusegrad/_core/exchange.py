"""Collectives whose sizes depend on data, so that they wait for the device and cannot be traced."""

from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed import ProcessGroup


class _AllToAll(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, rows: Tensor, *options: Any) -> Tensor:
        sent, received, group, dtype = options
        ctx.reverse = received, sent, group
        leaving = rows.to(dtype).contiguous()
        arrived = leaving.new_empty(sum(received), *rows.shape[1:])
        dist.all_to_all_single(arrived, leaving, list(received), list(sent), group)
        return arrived.to(rows.dtype)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        return all_to_all(grad, *ctx.reverse), None, None, None, None


def all_to_all(
    rows: Tensor,
    sent: Sequence[int],
    received: Sequence[int],
    group: ProcessGroup,
    dtype: torch.dtype | None = None,
) -> Tensor:
    """Sends the next `sent[i]` rows to rank i. They travel as `dtype`; gradients do not."""
    return _AllToAll.apply(rows, sent, received, group, dtype or rows.dtype)


def counts_received(sent: Tensor, group: ProcessGroup) -> Tensor:
    """Given how much this rank sends to each other, returns how much each sends to it."""
    ones = [1] * group.size()
    return all_to_all(sent, ones, ones, group)


def concatenated(tensors: Sequence[Tensor], group: ProcessGroup) -> list[Tensor]:
    """Each with the rows of all ranks, in their order. A rank's tensors have equally many."""
    sent = [len(tensors[0])] * group.size()
    received = counts_received(torch.tensor(sent, device=tensors[0].device), group).tolist()
    return [all_to_all(torch.cat([each] * group.size()), sent, received, group) for each in tensors]
