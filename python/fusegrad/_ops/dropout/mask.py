"""Seeds and bit masks in ATen calls, bit for bit what the kernels draw."""

import math

import torch
from torch import Tensor

from ..._core.checks import Check
from ..._core.declare import SymInt, composite, declare
from ..._core.fields import Sizes, one_of, result, tensor
from ..._core.operator import Operator
from ..._core.symbolic import greater, is_certain, is_known
from ..._core.torch_private import (
    is_exporting,
    replay_last_draw_if_recomputed,
    tracing_under_memory_budget,
)

_LOW = 0xFFFFFFFF


def _draw_seed(like: Tensor) -> Tensor:
    if not tracing_under_memory_budget():
        return torch.randint(0, 2**62, (1,), dtype=torch.int64, device=like.device)
    # The same draw. Inductor rewrites `randint`, and in PyTorch 2.10 the mark is then lost.
    seed = torch.empty(1, dtype=torch.int64, device=like.device).random_(2**62)
    replay_last_draw_if_recomputed()
    return seed


_draw_seed_later = composite("_draw_seed(Tensor like) -> Tensor", _draw_seed)


def seed_or_draw(seed: Tensor | None, ratio: float, like: Tensor) -> Tensor | None:
    """A traced graph must draw the seed in the open, so that recomputing reuses it."""
    if seed is not None or not ratio > 0:
        return seed
    if is_exporting():
        return torch.randint(0, 2**62, (1,), dtype=torch.int64, device=like.device)
    return _draw_seed_later(like) if torch.compiler.is_dynamo_compiling() else _draw_seed(like)


def check_seed(check: Check, seed: Tensor, like: Tensor) -> None:
    if is_known(seed.numel() != 1):
        raise check.error(f"seed must have one element, but has {seed.numel()}")
    check.dtype("seed", seed, torch.int64)
    if not seed.is_cpu:
        check.device("seed", seed, like)


def bytes_of_row(width: int) -> int:
    return (width + 7) // 8


def mask_size(rows: int, width: int, ratio: float) -> int:
    return rows * bytes_of_row(width) if ratio > 0 else 1


def _philox(words: list[Tensor]) -> list[Tensor]:
    """Philox4x32-10 with a zero key, on 32-bit words held in int64."""
    for step in range(10):
        first, second = words[0] * 0xD2511F53, words[2] * 0xCD9E8D57
        words = [
            ((second >> 32) ^ words[1] ^ (step * 0x9E3779B9)) & _LOW,
            second & _LOW,
            ((first >> 32) ^ words[3] ^ (step * 0xBB67AE85)) & _LOW,
            first & _LOW,
        ]
    return words


@declare("dropout_mask")
class DropoutMask(Operator):
    seed: Tensor = tensor()
    rows: SymInt
    width: SymInt
    dropout_ratio: float

    mask: Tensor = result("bytes", one_of(torch.uint8))

    def sizes(self) -> Sizes:
        return {"bytes": mask_size(self.rows, self.width, self.dropout_ratio)}

    def check_options(self) -> None:
        check, rows, width = self.check, self.rows, self.width
        check_seed(check, self.seed, self.seed)
        check.dropout_ratio(self.dropout_ratio)
        if is_certain(rows < 0) or is_certain(width < 0):
            raise check.error(f"rows and width must not be negative, but are {rows} and {width}")
        if self.dropout_ratio > 0 and is_certain(greater(rows, 1) * width > 2**62):
            raise check.error(
                f"rows times width must be at most 2^62, but they are {rows} and {width}"
            )

    def formula(self) -> Tensor:
        # Its one element, even where a tracer does not know that there is only one.
        seed = self.seed.sum()
        if self.dropout_ratio == 0:
            return torch.zeros_like(seed)
        row = torch.arange(self.rows, device=seed.device)[:, None]
        byte = torch.arange(bytes_of_row(self.width), device=seed.device)
        counter = [row, byte, (row >> 32) ^ seed, (byte ^ seed) >> 32]
        words = _philox([word & _LOW for word in counter])
        threshold = math.floor(self.dropout_ratio * 65536 + 0.5)
        mask = torch.zeros_like(words[0])
        for bit in range(8):
            draw = (words[bit // 2] >> (16 * (bit % 2))) & 0xFFFF
            mask = mask + ((draw >= threshold) & (8 * byte + bit < self.width)) * (1 << bit)
        return mask


def draw_mask(like: Tensor, ratio: float, seed: Tensor | None) -> Tensor:
    """The mask for a tensor whose last dimension is its columns."""
    seed = seed_or_draw(seed, ratio, like)
    if seed is None or ratio == 0:
        return torch.zeros(1, dtype=torch.uint8, device=like.device)
    *rows, width = like.shape
    return DropoutMask(seed.to(like.device), math.prod(rows), width, ratio).run()


def apply_mask(values: Tensor, mask: Tensor, ratio: float) -> Tensor:
    if ratio == 0:
        return values
    *leading, width = values.shape
    bits = torch.arange(8, dtype=torch.uint8, device=values.device)
    kept = (mask.reshape(*leading, bytes_of_row(width), 1) >> bits) & 1
    scale = 0.0 if ratio == 1 else 1 / (1 - ratio)
    return torch.where(kept.flatten(-2)[..., :width] != 0, values * scale, 0)
