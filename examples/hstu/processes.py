"""The processes that `torchrun` starts. Without it there is one, and nothing here does any work."""

import contextlib
import io
import os
from collections.abc import Iterator
from typing import TypeVar

import torch
import torch.distributed as dist
from torch import nn

from hstu.errors import InputError

T = TypeVar("T")


def _joined() -> bool:
    return dist.is_available() and dist.is_initialized()


def rank() -> int:
    return dist.get_rank() if _joined() else 0


def count() -> int:
    return dist.get_world_size() if _joined() else 1


def local_rank() -> int | None:
    """This process's number on its machine, or None without `torchrun`."""
    return int(os.environ.get("LOCAL_RANK", rank())) if _joined() else None


@contextlib.contextmanager
def group() -> Iterator[None]:
    """Connects the processes, and silences all but the first.

    Over gloo, so that they can agree on an error before any has a device.
    """
    connects = not _joined() and {"RANK", "WORLD_SIZE", "MASTER_ADDR"} <= os.environ.keys()
    if connects:
        dist.init_process_group("gloo")
    try:
        with contextlib.redirect_stdout(io.StringIO()) if rank() else contextlib.nullcontext():
            yield
    finally:
        if connects:
            dist.destroy_process_group()


def wait_for_all() -> None:
    if _joined():
        dist.barrier()


@contextlib.contextmanager
def failing_together() -> Iterator[None]:
    """If the block raises an `InputError` in any process, the first such is raised in all."""
    messages: list[str | None] = [None] * count()
    try:
        yield
    except InputError as error:
        messages[rank()] = str(error)
    if _joined():
        dist.all_gather_object(messages, messages[rank()])
    if message := next(filter(None, messages), None):
        raise InputError(message)


def from_first(value: T) -> T:
    """The first process's `value`, in all of them."""
    values = [value]
    if _joined():
        dist.broadcast_object_list(values)
    return values[0]


def mean(value: float) -> float:
    """Over the processes. Each gets the same bits, so each decides the same from it."""
    if not _joined():
        return value
    values = torch.empty(count(), 1, dtype=torch.float64)
    dist.all_gather(list(values), torch.tensor([value], dtype=torch.float64))
    return values.mean().item()


def data_parallel(model: nn.Module, device: torch.device, sparse: bool = False) -> nn.Module:
    """`model`, with its gradients averaged over the processes."""
    if not _joined():
        return model
    if device.type != "cuda":
        return nn.parallel.DistributedDataParallel(model)
    torch.cuda.set_device(device)
    gpus = dist.new_group(backend="nccl")
    replicated = nn.parallel.DistributedDataParallel(model, [device], process_group=gpus)
    if sparse:  # NCCL cannot average a sparse gradient by itself.
        from fusegrad.optim import sparse_allreduce_hook

        replicated.register_comm_hook(gpus, sparse_allreduce_hook)
    return replicated
