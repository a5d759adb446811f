"""Averages DDP's sparse gradients, for which NCCL has no collective."""

from typing import TYPE_CHECKING, Any

import torch.distributed as dist
from torch import Tensor
from torch.futures import Future

from ..._core.dtypes import widen
from ..embedding.sparse import sparse_rows
from .formula import summed_by_id
from .update import Rows, rows_of

# DDP checks a hook's annotations, and PyTorch may be built without it.
if TYPE_CHECKING:
    GradBucket = Any
else:
    GradBucket = getattr(dist, "GradBucket", Any)


def sparse_allreduce_hook(group: Any, bucket: GradBucket) -> Future[Tensor]:
    """A hook for `DistributedDataParallel` that averages sparse gradients on any backend.

    The ranks of `group`, or all ranks if it is None, exchange their rows and sum them in one order.
    Dense gradients are averaged as usual.

    >>> def register(model: torch.nn.parallel.DistributedDataParallel):
    ...     model.register_comm_hook(None, fusegrad.optim.sparse_allreduce_hook)
    """
    from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import allreduce_hook

    from ..._core.exchange import concatenated

    grad, group = bucket.buffer(), dist.group.WORLD if group is None else group
    if not grad.is_sparse:
        return allreduce_hook(group, bucket)
    values, ids, _ = summed_by_id(rows_of(grad), len(grad))
    assert ids is not None
    ids, values = concatenated([ids, values], group)
    values, ids, _ = summed_by_id(Rows(widen(values), ids, are_distinct=False), len(grad))
    assert ids is not None
    future: Future[Tensor] = Future(devices=None if grad.is_cpu else [grad.device])
    future.set_result(sparse_rows(ids, (values / group.size()).to(grad.dtype), grad.shape))
    return future
