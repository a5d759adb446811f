"""What the operators that index a table share: checking, counting and looking up ids."""

import torch
from torch import Tensor

from ..._core.checks import Check
from ..._core.routing import is_captured
from ..._core.symbolic import is_known
from ..._core.torch_private import transforms_active

# Outside every table, whatever offset `vmap` adds to it.
_NO_ROW = -(2**40)
_TERMS_OF_A_COPY, _ELEMENTS_OF_COPIES = 16, 2**22


def is_concrete(tensor: Tensor) -> bool:
    """Whether Python may branch on the tensor's values and sizes: no tracer or transform has it."""
    if torch.compiler.is_compiling() or transforms_active():
        return False
    return type(tensor) is Tensor and not tensor.is_meta


def may_wait_for(tensor: Tensor) -> bool:
    return is_concrete(tensor.detach()) and not is_captured(tensor)


def check_range(check: Check, name: str, ids: Tensor, rows: int) -> None:
    """On the CPU only. Elsewhere this would wait for the device, so ATen's own assert serves."""
    if ids.is_cpu and is_concrete(ids):
        # In int64, since the number of rows need not fit in the ids' dtype.
        outside = ids[(ids < 0) | (ids.long() >= rows)]
        if len(outside) > 0:
            raise check.index_error(f"{name} must be in [0, {rows}), but holds {int(outside[0])}")


def check_padding(check: Check, padding_idx: int, rows: int) -> None:
    if padding_idx < -1 or (padding_idx >= 0 and is_known(padding_idx >= rows)):
        raise check.error(f"padding_idx must be -1 or in [0, {rows}), but is {padding_idx}")


def padding_row(check: Check, padding_idx: int | None, weight: Tensor) -> int:
    """A function's `padding_idx`, which may count from the end, as a row's number or -1."""
    if padding_idx is None:
        return -1
    check.dimensions("weight", weight, 2)
    check.integer("padding_idx", padding_idx)
    rows = weight.shape[0]
    if is_known(padding_idx < -rows) or is_known(padding_idx >= rows):
        raise check.error(f"padding_idx must be in [{-rows}, {rows}), but is {padding_idx}")
    return padding_idx + rows if padding_idx < 0 else padding_idx


def without_gradient(tensor: Tensor) -> Tensor:
    """As `detach`, but forward mode still passes through."""
    if not transforms_active():
        return tensor.detach()
    with torch.no_grad():
        return tensor.clone()


def _copies_for_short_sums(table: Tensor, ids: Tensor) -> int:
    """ATen adds a row's gradients one after another. Copies of a small table share them out."""
    if not (is_concrete(ids) and table.requires_grad and torch.is_grad_enabled()):
        return 1
    most = _ELEMENTS_OF_COPIES // max(table.numel(), 1)
    return max(min(ids.numel() // _TERMS_OF_A_COPY, most), 1)


def gather(table: Tensor, ids: Tensor, padding_idx: int) -> Tensor:
    """ATen's lookup, unless the result is empty, which its derivatives do not all allow for."""
    if is_known(table.shape[1] == 0) or is_known(ids.numel() == 0):
        return table[ids]
    copies = _copies_for_short_sums(table, ids)
    if copies == 1 and not transforms_active():
        return torch.embedding(table, ids, padding_idx)
    # Stacked tables, these or `vmap`'s, need offset ids, which `padding_idx` does not follow. A bad
    # id would land in a neighbouring table.
    ids = ids.long()
    places = ids.masked_fill((ids < 0) | (ids >= table.shape[0]), _NO_ROW)
    if copies > 1:
        turns = torch.arange(ids.numel(), device=ids.device).view(ids.shape) % copies
        places, table = places + turns * table.shape[0], table.repeat(copies, 1)
    rows = torch.embedding(table, places)
    if padding_idx < 0:
        return rows
    return torch.where((ids == padding_idx)[..., None], without_gradient(rows), rows)


def occurrences(ids: Tensor, rows: int) -> Tensor:
    """`[rows, 1]`: how often each row is named. Unlike `bincount`, it does not synchronise."""
    flat = ids.reshape(-1, 1).long()
    return flat.new_zeros(rows, 1).scatter_add(0, flat, torch.ones_like(flat))
