"""Clipping by the global norm, which PyTorch's function cannot do to sparse gradients."""

from collections.abc import Iterable

import torch
from torch import Tensor

from ..._core.checks import Check
from ..._core.routing import is_dtensor
from ..._core.torch_private import outside_compile, unchecked_sparse_tensor
from .formula import summed_by_id
from .update import rows_of

_check = Check("clip_grad_norm_")
_PIECE = 4096


def _entries(grad: Tensor) -> tuple[Tensor, Tensor]:
    """A sparse gradient's indices and values. The norm is that of a row's sum, not of its terms."""
    if grad.sparse_dim() != 1 or grad.is_complex():
        grad = grad.coalesce()
        return grad.indices(), grad.values()
    values, ids, _ = summed_by_id(rows_of(grad), len(grad))
    assert ids is not None
    return ids[None], values


def _steady_norm(values: Tensor, norm_type: float) -> Tensor:
    """A CPU divides a long sum by the number of its threads, so this one is cut into short ones."""
    dtype, values = values.dtype.to_real(), values.reshape(-1)
    wide = torch.promote_types(values.dtype, torch.float32)
    while len(values) > _PIECE:
        pieces = values[: len(values) // _PIECE * _PIECE].view(-1, _PIECE)
        norms = torch.linalg.vector_norm(pieces, norm_type, 1, dtype=wide)
        values = torch.cat([norms.to(wide), values[pieces.numel() :]])
    return torch.linalg.vector_norm(values, norm_type).to(dtype)


def _total_norm(
    parts: list[Tensor], norm_type: float, must_be_finite: bool = False, foreach: bool | None = None
) -> Tensor:
    parts = [_entries(each)[1] if each.is_sparse else each for each in parts]
    # The greatest of no values is an error.
    parts = [each if each.numel() else each.new_zeros(1) for each in parts]
    parts = [
        _steady_norm(each, norm_type) if each.is_cpu and each.numel() > _PIECE else each
        for each in parts
    ]
    return torch.nn.utils.get_total_norm(parts, norm_type, must_be_finite, foreach)


@outside_compile
@torch.no_grad()
def _clip(
    parameters: list[Tensor],
    max_norm: float,
    norm_type: float,
    must_be_finite: bool,
    foreach: bool | None,
) -> Tensor:
    grads = {each: each.grad for each in parameters if each.grad is not None}
    sharded = [each for each in grads if is_dtensor(each)]
    grads = {each: grad for each, grad in grads.items() if not is_dtensor(each)}
    dense = [each for each, grad in grads.items() if not grad.is_sparse]
    sparse = {each: _entries(grad) for each, grad in grads.items() if grad.is_sparse}
    parts = [*(grads[each] for each in dense), *(values for _, values in sparse.values())]
    if sharded:
        from .sharded import norms_of_shards, scale_shards

        parts += norms_of_shards(sharded, lambda own: _total_norm(own, norm_type))
    norm = _total_norm(parts, norm_type, must_be_finite, foreach)
    torch.nn.utils.clip_grads_with_norm_(dense, max_norm, norm, foreach)
    factor = (max_norm / (norm + 1e-6)).clamp(max=1)
    if sharded:
        scale_shards(sharded, factor)
    # Not in place: the values that PyTorch's lookups give may be shared with another gradient.
    for each, (indices, values) in sparse.items():
        scaled = values * factor.to(values.device)
        each.grad = unchecked_sparse_tensor(indices, scaled, each.shape, is_coalesced=True)
    return norm


def clip_grad_norm_(
    parameters: Tensor | Iterable[Tensor],
    max_norm: float,
    norm_type: float = 2.0,
    error_if_nonfinite: bool = False,
    foreach: bool | None = None,
) -> Tensor:
    """As `torch.nn.utils.clip_grad_norm_`, but gradients may be sparse. Returns their joint norm.

        grad = grad * min(max_norm / (norm + 1e-6), 1)

    A sparse gradient is replaced by a coalesced one, which may take a wait for the GPU. `norm_type`
    must be positive, and may be infinite.

    >>> table = torch.nn.Embedding(1000, 4, sparse=True)
    >>> table(torch.tensor([7, 7])).sum().backward()
    >>> fusegrad.optim.clip_grad_norm_(table.parameters(), 1.0)
    tensor(4.)
    """
    if not float(max_norm) >= 0:
        raise _check.error(f"max_norm must not be negative or NaN, but is {float(max_norm):g}")
    if not float(norm_type) > 0:
        raise _check.error(f"norm_type must be positive, but is {float(norm_type):g}")
    listed = [parameters] if isinstance(parameters, Tensor) else list(parameters)
    return _clip(listed, float(max_norm), float(norm_type), error_if_nonfinite, foreach)
