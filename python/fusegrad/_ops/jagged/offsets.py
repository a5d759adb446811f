"""What the operators on jagged batches share: checking offsets, and padding in ATen calls."""

from typing import Any

import torch
from torch import Tensor

from ..._core.checks import Check
from ..._core.symbolic import is_certain, is_known
from ..._core.torch_private import assert_none
from ..embedding.ids import is_concrete


def check_offsets(check: Check, offsets: Tensor) -> None:
    if is_known(offsets.shape[0] == 0):
        raise check.error("offsets must have at least one element, but has none")


def check_max_length(check: Check, name: str, length: int) -> None:
    if is_certain(length < 0) or is_certain(length >= 2**30):
        raise check.error(f"{name} must be in [0, 2^30), but is {length}")


def check_values(check: Check, name: str, are_bad: Tensor, message: str, *values: Any) -> None:
    """`message` has a `{}` for each of `values`. A GPU or a traced graph asserts instead."""
    if are_bad.is_cpu and is_concrete(are_bad):
        if are_bad.any():
            found = [int(t[are_bad][0]) if isinstance(t, Tensor) else t for t in values]
            raise check.error(f"{name} must {message.format(*found)}")
    elif are_bad.is_cpu or are_bad.is_cuda:
        assert_none(are_bad, f"{check.op}: {name} holds a value that is not allowed")


def lengths_of(check: Check, offsets: Tensor, rows: int, max_length: int) -> Tensor:
    offsets = offsets.long()
    lengths = offsets[1:] - offsets[:-1]
    text = "be in [0, {}], but holds {}"
    check_values(check, "offsets", (offsets < 0) | (offsets > rows), text, rows, offsets)
    text = "give lengths in [0, {}], but gives {}"
    check_values(
        check, "offsets", (lengths < 0) | (lengths > max_length), text, max_length, lengths
    )
    return lengths


def _rows_or_fill(rows: Tensor, index: Tensor, is_row: Tensor, fill: float) -> Tensor:
    """No other row is read, so none can pass on a NaN."""
    filled = torch.cat([rows, rows.new_full((1, *rows.shape[1:]), fill)])
    return filled[torch.where(is_row, index, rows.shape[0])]


def padded(values: Tensor, offsets: Tensor, max_length: int, fill: float = 0) -> Tensor:
    index = offsets[:-1, None] + torch.arange(max_length, device=offsets.device)
    return _rows_or_fill(values, index, index < offsets[1:, None], fill)


def unpadded(dense: Tensor, offsets: Tensor, total: int) -> Tensor:
    offsets, rows = offsets.long().contiguous(), torch.arange(total, device=offsets.device)
    sequence = torch.searchsorted(offsets, rows, right=True) - 1
    index = sequence * dense.shape[1] + rows - offsets[sequence]
    is_row = (sequence >= 0) & (sequence < dense.shape[0])
    return _rows_or_fill(dense.flatten(0, 1), index, is_row, 0)
