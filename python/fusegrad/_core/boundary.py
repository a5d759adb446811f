"""The differentiable steps from a DTensor to its local tensor and back.

Each is the other's derivative. DTensor's own pair stops at the first order in some versions, and
the versions disagree on the gradient of a partial sum.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Placement, Replicate, Shard

from .exchange import concatenated
from .sparse_shard import wrapped
from .torch_private import stored_indices, stored_values, unchecked_sparse_tensor

Placements = tuple[Placement, ...]


class Layout(NamedTuple):
    """How the ranks' local tensors make up a whole one, and their gradients its gradient."""

    mesh: DeviceMesh
    shape: torch.Size
    values: Placements
    gradients: Placements

    def of_gradient(self) -> "Layout":
        return Layout(self.mesh, self.shape, self.gradients, self.values)


def _placed(tensor: DTensor, placements: Placements) -> DTensor:
    return tensor if tensor.placements == placements else tensor.redistribute(placements=placements)


def _sparse_sum(local: Tensor, layout: Layout) -> tuple[Tensor, Layout]:
    """Lists all the ranks' rows at once, where DTensor would later reduce a dense table."""
    for axis in (axis for axis, each in enumerate(layout.values) if each.is_partial()):
        parts = stored_indices(local)[0], stored_values(local)
        ids, values = concatenated(parts, layout.mesh.get_group(axis))
        local = unchecked_sparse_tensor(ids[None], values, local.shape)
    summed = tuple(Replicate() if each.is_partial() else each for each in layout.values)
    return local, layout._replace(values=summed)


class _ToLocal(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, tensor: DTensor, layout: Layout) -> Tensor:
        ctx.layout, ctx.given = layout.of_gradient(), tensor.placements
        ctx.set_materialize_grads(False)
        # Inference mode cannot make a view of a DTensor from outside it.
        source: Any = tensor if torch.is_inference_mode_enabled() else tensor.detach()
        # Detached, or autograd would write its history on the DTensor's own local tensor.
        return _placed(source, layout.values).to_local().detach()

    @staticmethod
    def backward(ctx: Any, grad: Tensor | None) -> tuple[Tensor | None, None]:
        if grad is None:
            return None, None
        # What was gathered is scattered again. Any other gradient stays as it was computed.
        pairs = zip(ctx.given, ctx.layout.values, strict=True)
        placements = tuple(given if type(given) is Shard else made for given, made in pairs)
        return from_local(grad, ctx.layout, placements), None


class _FromLocal(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, local: Tensor, *options: Any) -> DTensor:
        layout, placements, watched = options
        ctx.layout = layout.of_gradient()
        ctx.save_for_backward(*watched)
        ctx.set_materialize_grads(False)
        local = local.detach()
        if local.is_sparse:
            local, layout = _sparse_sum(local, layout)
            placements = layout.values
        tensor = DTensor.from_local(
            wrapped(local, layout.mesh) if local.is_sparse else local.contiguous(),
            layout.mesh,
            layout.values,
            shape=layout.shape,
            stride=torch.empty(layout.shape, device="meta").stride(),
        )
        return _placed(tensor, placements)

    @staticmethod
    def backward(ctx: Any, grad: DTensor | None) -> tuple[Tensor | None, ...]:
        _ = ctx.saved_tensors  # Raises if one has been modified in place.
        return None if grad is None else to_local(grad, ctx.layout), None, None, None


def to_local(tensor: DTensor, layout: Layout) -> Tensor:
    """This rank's part in `layout`, after any collective that takes."""
    return _ToLocal.apply(tensor, layout)


def from_local(
    local: Tensor,
    layout: Layout,
    placements: Placements | None = None,
    watched: Sequence[Tensor] = (),
) -> DTensor:
    """The whole of which `local` is a part in `layout`, redistributed if given `placements`.

    A write to a DTensor does not count as one to its local tensor. So those whose local tensors
    the backward pass reads are `watched` from here.
    """
    return _FromLocal.apply(local, layout, placements or layout.values, tuple(watched))
