"""`fusegrad.nn.HSTULayer` in plain PyTorch: the same parameters, arguments and result."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from hstu.config import ModelConfig

TIME_BUCKETS = 129
NORM_EPS = 1e-6
INITIAL_STD = 0.02


def time_buckets(gaps: Tensor) -> Tensor:
    """The paper's buckets, for gaps in seconds."""
    return (gaps.abs().clamp(min=1).float().log() / 0.301).long().clamp(max=TIME_BUCKETS - 1)


def _norm(x: Tensor) -> Tensor:
    return F.layer_norm(x, x.shape[-1:], eps=NORM_EPS)


class PlainLayer(nn.Module):
    """Only attention pads the sequences; every other step takes the jagged rows."""

    def __init__(self, config: ModelConfig) -> None:
        super().__init__()
        self.config, width = config, config.width
        self.in_weight = nn.Parameter(torch.empty(width, 4 * width).normal_(std=INITIAL_STD))
        self.out_weight = nn.Parameter(nn.init.xavier_uniform_(torch.empty(width, width)))
        self.out_bias = nn.Parameter(torch.empty(width).uniform_(-(width**-0.5), width**-0.5))
        distances = 2 * config.positions - 1
        self.position_bias = nn.Parameter(torch.empty(distances).normal_(std=INITIAL_STD))
        self.time_bias = nn.Parameter(torch.empty(TIME_BUCKETS).normal_(std=INITIAL_STD))

    def forward(self, x: Tensor, offsets: Tensor, *, times: Tensor, query_times: Tensor) -> Tensor:
        u, vqk = F.silu(_norm(x) @ self.in_weight).tensor_split([self.config.width], dim=1)
        gated = u * _norm(self._attend(vqk, offsets, times, query_times))
        gated = F.dropout(gated, self.config.dropout, self.training)
        return x + torch.addmm(self.out_bias, gated, self.out_weight)

    def _attend(self, vqk: Tensor, offsets: Tensor, times: Tensor, query_times: Tensor) -> Tensor:
        count, length = len(offsets) - 1, self.config.length
        rows = torch.arange(vqk.shape[0], device=vqk.device)
        owners = torch.searchsorted(offsets, rows, right=True) - 1
        slots = owners * length + rows - offsets[owners]

        def pad(values: Tensor) -> Tensor:
            padded = values.new_zeros(count * length, *values.shape[1:])
            return padded.index_copy_(0, slots, values).unflatten(0, (count, length))

        # [count, heads, length, head size] each. Padding comes last, so causality hides it.
        v, q, k = pad(vqk).unflatten(2, (3, self.config.heads, -1)).permute(2, 0, 3, 1, 4)
        bias = self._bias(pad(times), pad(query_times))
        scores = F.silu(q @ k.mT + bias[:, None].to(q.dtype)) / self.config.positions
        attended = (scores.tril() @ v).transpose(1, 2).reshape(count * length, -1)
        return attended.index_select(0, slots)

    def _bias(self, times: Tensor, query_times: Tensor) -> Tensor:
        """`[count, i, j]`, for the query i and the key j."""
        steps = torch.arange(self.config.length, device=times.device)
        distances = steps - steps[:, None] + self.config.positions - 1
        buckets = time_buckets(query_times[:, :, None] - times[:, None, :])
        by_position = self.position_bias.index_select(0, distances.flatten()).view_as(distances)
        return by_position + self.time_bias.index_select(0, buckets.flatten()).view_as(buckets)
