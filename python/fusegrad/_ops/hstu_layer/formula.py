"""The layer in ATen calls."""

from typing import Any

import torch
from torch import Tensor

from ..._core.dtypes import in_own_dtype, widen
from ..dropout.mask import apply_mask, draw_mask, seed_or_draw
from ..layer_norm.normalize import affine, normalize


def _in_groups(values: Tensor, groups: int) -> Tensor:
    return values.reshape(values.shape[0], groups, values.shape[1] // groups)


def _by_column(parameter: Tensor | None, columns: int) -> Tensor | None:
    """It may have a value for each head, and whether it does may depend on data."""
    if parameter is None:
        return None
    index = torch.arange(columns, device=parameter.device) * parameter.shape[0] // max(columns, 1)
    return widen(parameter).index_select(0, index)


def _gated(call: Any, u: Tensor, attended: Tensor, eps: float) -> Tensor:
    groups = call.heads if call.per_head_norm else 1
    weight, bias = call.out_norm_weight, call.out_norm_bias
    if call.per_head_norm:
        weight, bias = _by_column(weight, u.shape[1]), _by_column(bias, u.shape[1])
    normed = affine(normalize(_in_groups(attended, groups), eps).values.flatten(1), weight, bias)
    if not call.concat:
        return u * normed
    return torch.cat([u, attended if call.production else normed, u * normed], 1)


def transduce(call: Any) -> tuple[Tensor | None, ...]:
    x, offsets = widen(call.x), call.offsets
    rows = torch.arange(x.shape[0], device=x.device)[:, None]
    is_used = (rows >= offsets[0]) & (rows < offsets[-1])
    eps = call.eps
    if call.clears_spare_rows:
        # With no eps at all, those zeros would normalise to NaN.
        x, eps = torch.where(is_used, x, 0), max(eps, torch.finfo(torch.float32).tiny)
    # A backward pass has the seed that forward drew.
    seed = call.drawn_seed if call.seed is None else call.seed
    seed = seed_or_draw(seed, call.dropout_ratio, x)
    values, keys = call.heads * call.value_size(), call.heads * call.head_size
    with in_own_dtype(x):
        normed = affine(normalize(x, eps).values, call.in_norm_weight, call.in_norm_bias)
        projected = affine(normed @ widen(call.in_weight), None, call.in_bias)
        activated = projected * projected.sigmoid()
        vqk = (projected if call.production else activated)[:, values:]
        parts = vqk[:, :values], vqk[:, values : values + keys], vqk[:, values + keys :]
        v, q, k = [_in_groups(each, call.heads) for each in parts]
        attended = call.attention(q, k, v).formula().flatten(1)
        gated = _gated(call, activated[:, :values], attended, eps)
        gated = apply_mask(gated, draw_mask(gated, call.dropout_ratio, seed), call.dropout_ratio)
        out = x + affine(gated @ widen(call.out_weight), None, call.out_bias)
    if call.clears_spare_rows:
        out = torch.where(is_used, out, 0)
    return out, attended, projected, vqk, seed
