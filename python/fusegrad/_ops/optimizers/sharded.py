"""The optimisers and clipping on DTensors. Each rank takes its own part, and has its state alone.

The module is imported when the first DTensor arrives.
"""

import math
from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor

from ..._core.boundary import Placements
from ..._core.shards import extent_along, row_axes
from ..._core.sparse_shard import unwrapped
from ..._core.torch_private import stored_values
from . import formula
from .update import Rule, Update


def _axes_splitting(tensor: DTensor, test: Callable[[int], bool]) -> tuple[int, ...]:
    """Of the mesh. FSDP2's strided shards have a `dim` too."""
    dims = [getattr(each, "dim", None) for each in tensor.placements]
    return tuple(axis for axis, dim in enumerate(dims) if dim is not None and test(dim))


def _of_rows(parameter: DTensor) -> Placements:
    """For a number for each of its rows."""
    axes = _axes_splitting(parameter, lambda dim: dim == 0)
    return tuple(
        each if axis in axes else Replicate() for axis, each in enumerate(parameter.placements)
    )


def zeros_for_own_rows(parameter: Any, dtype: torch.dtype) -> Tensor:
    own = parameter.detach().to_local()
    zeros, shape = own.new_zeros(own.shape[:1] or (1,), dtype=dtype), parameter.shape[:1] or (1,)
    placements = _of_rows(parameter)
    return DTensor.from_local(
        zeros, parameter.device_mesh, placements, shape=torch.Size(shape), stride=(1,)
    )


def placed_beside(parameter: Any, state: Tensor) -> Tensor:
    """Loaded state, which a single process or another sharding may have saved."""
    placements = parameter.placements if state.shape == parameter.shape else _of_rows(parameter)
    if isinstance(state, DTensor):
        return state.redistribute(parameter.device_mesh, placements)
    return distribute_tensor(state, parameter.device_mesh, placements, src_data_rank=None)


def _local(tensor: Any, placements: Placements | None = None) -> Any:
    if placements is not None and tensor.placements != placements:
        tensor = tensor.redistribute(placements=placements)
    return unwrapped(tensor.to_local())


def _across(mesh: DeviceMesh, axes: Sequence[int], placement: Any, local: Tensor) -> Tensor:
    """The ranks' tensors along those axes, joined or summed."""
    placements = [placement if axis in axes else Replicate() for axis in range(mesh.ndim)]
    return DTensor.from_local(local, mesh, placements).full_tensor()


def local_updates(rule: Rule, update: Update) -> list[Update]:
    """This rank's part, or nothing if that has been applied here."""
    whole = update.weight
    if not isinstance(whole, DTensor):
        return [update]
    local = update._replace(
        weight=_local(whole),
        grad=_local(update.grad, whole.placements),
        squares=_local(update.squares),
        mean=None if update.mean is None else _local(update.mean),
        first_row=extent_along(whole.device_mesh, row_axes(whole), math.prod(whole.shape[:1]))[0],
    )
    torch.autograd.graph.increment_version(whole)
    axes = _axes_splitting(whole, lambda dim: dim > 0)
    if update.mean is not None or not axes:
        return [local]

    def mean_of_row(squares: Tensor) -> Tensor:
        total = _across(whole.device_mesh, axes, Partial(), squares)
        return total / max(whole.shape[1:].numel(), 1)

    # Adagrad's kernel would take the mean over this rank's columns alone.
    formula.validate(rule, local)
    formula.apply(rule, local, mean_of_row)
    return []


def norms_of_shards(
    parameters: Sequence[Any], norm: Callable[[list[Tensor]], Tensor]
) -> list[Tensor]:
    """The `norm` of each distinct shard of their gradients, on every rank."""
    alike = defaultdict(list)
    for each in parameters:
        # Reduced once, for the step as well.
        if each.grad.placements != each.placements:
            each.grad = each.grad.redistribute(placements=each.placements)
        alike[each.device_mesh, _axes_splitting(each, lambda _: True)].append(_local(each.grad))
    return [_across(*where, Shard(0), norm(grads)[None]) for where, grads in alike.items()]


def scale_shards(parameters: Sequence[Any], factor: Tensor) -> None:
    for each in parameters:
        stored_values(_local(each.grad)).mul_(factor.to(each.device))
