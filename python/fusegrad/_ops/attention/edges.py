"""Turns a function that buckets gaps of time into the table of its edges."""

from collections.abc import Callable

import torch
from torch import Tensor

from ..._core.checks import Check

_check = Check("time_edges")
_NEVER = 2**63 - 1


def time_edges(
    bucket_of: Callable[[Tensor], Tensor], count: int, *, device: torch.device | str | None = None
) -> Tensor:
    """The `time_edges` with which `hstu_attention` puts each gap where `bucket_of` does.

        edges[k] = the least gap for which bucket_of(gap) > k

    `bucket_of` takes an int64 tensor of gaps on `device`, and must never fall. Its own rounding
    decides, so the buckets are exact in a model of any dtype. Call this once, and keep the result.
    Buckets below 0 count as 0, and those above `count` as `count`. An edge that no gap reaches is
    the largest int64.

    Shapes: `edges` is `[count]`, for a `time_bias` of `count + 1` entries.

    >>> fusegrad.time_edges(lambda gaps: gaps.clamp(min=1).log2().long(), 4)
    tensor([ 2,  4,  8, 16])
    """
    if _check.integer("count", count) < 0:
        raise _check.error(f"count must not be negative, but is {count}")

    def buckets(gaps: Tensor) -> Tensor:
        found = bucket_of(gaps.clone())
        _check.tensor("the result of bucket_of", found)
        _check.shape("the result of bucket_of", found, gaps.shape)
        return found

    # Doubling finds the first bound for each edge, even if the function overflows further on.
    probes = torch.tensor([0, *(2**power for power in range(63))], device=device)
    wanted, seen = torch.arange(1, count + 1, device=device), buckets(probes)
    too_low = (~(seen >= wanted[:, None])).cumprod(1).sum(1)
    used = seen[: int(too_low.max()) + 1 if count else 0].clamp(0, count)
    if (falls := (used[1:] < used[:-1]).nonzero()).numel():
        gaps = probes[int(falls[0]) :][:2].tolist()
        raise _check.error(f"bucket_of must never fall, but does between the gaps {gaps}")
    bounds = torch.cat([probes[:1] - 1, probes, probes.new_full((1,), _NEVER)])
    low, high = bounds[too_low], bounds[too_low + 1]
    for _ in range(62):
        middle = high - (high - low) // 2
        reaches = buckets(middle) >= wanted
        low, high = torch.where(reaches, low, middle), torch.where(reaches, middle, high)
    return high
