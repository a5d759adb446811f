"""The optimisers' step from ATen calls, for devices that have no kernels here."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ..._core.dtypes import FLOATS, HALVES, accumulation_dtype, widen
from ..embedding import EmbeddingSparseBackward
from ..embedding.ids import check_range
from .update import Rows, Rule, Update, rows_of

_WORD = 2**32 - 1


def _scrambled(bits: Any) -> Any:
    """This and the next two are as in rounding.h. `bits` is an int or an int64 tensor."""
    bits = bits & _WORD
    bits = (bits ^ bits >> 16) * 0x85EBCA6B & _WORD
    bits = (bits ^ bits >> 13) * 0xC2B2AE35 & _WORD
    return bits ^ bits >> 16


def _rounding_key(seed: int, number: int, step: int) -> int:
    key = 0
    for word in (seed, seed >> 32, number, step, step >> 32):
        key = _scrambled((key + 0x9E3779B9) ^ word)
    return key


def _dithered(values: Tensor, random: Tensor, dtype: torch.dtype) -> Tensor:
    dropped = 0x1FFF if dtype == torch.float16 else 0xFFFF

    def cut(sizes: Tensor) -> Tensor:
        return (sizes.view(torch.int32) + (random & dropped).int() & ~dropped).view(torch.float32)

    sizes, least = values.abs(), torch.finfo(dtype).smallest_normal
    rounded = cut(sizes)
    if dtype == torch.float16:
        rounded = torch.where(sizes < least, cut(sizes + least) - least, rounded)
    return torch.where(sizes < torch.finfo(dtype).max, rounded.copysign(values), values)


def summed_by_id(rows: Rows, table_rows: int) -> Rows:
    """With each id once. The sums are taken in a fixed order, and rounded once."""
    if rows.ids is None or rows.are_distinct:
        return rows
    shape = rows.values.shape[1:]
    values = rows.values.reshape(len(rows.ids), math.prod(shape))
    sums = EmbeddingSparseBackward(values, rows.ids, table_rows, -1, False).run()
    return Rows(sums.values().view(len(sums.values()), *shape), sums.indices()[0])


def validate(rule: Rule, update: Update) -> None:
    check, weight = rule.check, update.weight
    check.dtype("weight", weight, *FLOATS)
    wide = weight.new_empty(0, dtype=accumulation_dtype(weight.dtype))
    check.matches("step", update.step, wide.long(), [])
    if update.mean is None:
        check.matches("sum", update.squares, wide, weight.shape[:1] or [1])
    else:
        check.matches("exp_avg", update.mean, wide, weight.shape)
        check.matches("exp_avg_sq", update.squares, wide, weight.shape)
    if (ids := rows_of(update.grad).ids) is not None:
        check_range(check, "rows", ids, len(weight))


def apply(
    rule: Rule, update: Update, mean_of_row: Callable[[Tensor], Tensor] | None = None
) -> None:
    """`mean_of_row` takes the sums over a part of each row, if other ranks have the rest."""
    weight, squares = torch.atleast_1d(update.weight, update.squares)
    rows = rows_of(update.grad)
    grad, ids, _ = summed_by_id(rows._replace(values=widen(rows.values)), len(weight))
    grad, at = torch.atleast_1d(grad), slice(None) if ids is None else ids
    lr, step, width = float(rule.lr), int(update.step.add_(1)), math.prod(weight.shape[1:])
    if update.mean is None:
        sums = grad.reshape(len(grad), width).square().sum(1)
        squares[at] += mean_of_row(sums) if mean_of_row else sums / max(width, 1)
        change = lr * grad / (squares[at].sqrt() + rule.eps).view(-1, *[1] * (grad.dim() - 1))
    else:
        mean, (beta1, beta2) = torch.atleast_1d(update.mean), rule.betas
        mean[at] = mean[at].lerp(grad.to(mean.dtype), 1 - beta1)
        squares[at] = beta2 * squares[at] + (1 - beta2) * grad * grad
        root = squares[at].sqrt() / math.sqrt(1 - beta2**step)
        change = lr / (1 - beta1**step) * mean[at] / (root + rule.eps)
    values = widen(weight[at]) * (1 - lr * rule.weight_decay) - change
    if weight.dtype in HALVES:
        ids = torch.arange(len(weight), device=weight.device) if ids is None else ids
        places = (ids[:, None] + update.first_row) * width + torch.arange(width, device=ids.device)
        random = _scrambled(places + _rounding_key(rule.seed, update.number, step))
        values = _dithered(values, random.view(values.shape), weight.dtype)
    weight[at] = values.to(weight.dtype)
