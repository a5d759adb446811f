"""What the bag operators share: checking the bags, and finding each id's bag in ATen calls."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..._core.checks import Check
from ..._core.dtypes import ID_DTYPES, widen
from ..._core.symbolic import is_known
from ..embedding import Embedding, with_divided_gradient
from ..embedding.ids import check_padding, check_range
from ..jagged.offsets import check_offsets, check_values

CHECK = Check("embedding_bag")
# The operators take a mode's place here, as ATen's do.
MODES = ("sum", "mean", "max")
SUM, MEAN, MAX = range(len(MODES))
# Why neither `patch` nor the backend takes such a call.
FREQUENCIES_DIFFER = "`scale_grad_by_freq` counts otherwise in some versions of PyTorch"


def count_bags(call: Any) -> int:
    """Checks the shapes of `indices` and `offsets`."""
    indices, offsets = call.indices, call.offsets
    CHECK.dtype("indices", indices, *ID_DTYPES)
    if offsets is not None:
        CHECK.dimensions("offsets", offsets, 1)
    if indices.dim() != (2 if offsets is None else 1):
        raise CHECK.error(
            "indices must have 1 dimension with offsets or 2 without, but has shape "
            f"{list(indices.shape)} {'without' if offsets is None else 'with them'}"
        )
    if offsets is None:
        return indices.shape[0]
    if call.include_last_offset:
        check_offsets(CHECK, offsets)
    return offsets.shape[0] - int(call.include_last_offset)


def check_mode(call: Any, rows: int) -> None:
    """And the options that go with it, for a table of `rows`."""
    check_padding(CHECK, call.padding_idx, rows)
    if call.mode not in (SUM, MEAN, MAX):
        raise CHECK.error(f"mode must be 0, 1 or 2, but is {call.mode}")
    if call.per_sample_weights is not None and call.mode != SUM:
        raise CHECK.error(
            f"mode must be 'sum' with per_sample_weights, but is '{MODES[call.mode]}'"
        )
    for name in ("scale_grad_by_freq", "sparse"):
        if call.mode == MAX and getattr(call, name):
            raise CHECK.error(f"mode must be 'sum' or 'mean' with {name}, but is 'max'")


def _bags_of_positions(offsets: Tensor, positions: int, ends: bool) -> Tensor:
    offsets = offsets.long().contiguous()
    first, earlier, later = offsets[:1], offsets[:-1], offsets[1:]
    check_values(CHECK, "offsets", first != 0, "start at 0, but starts at {}", first)
    text = "be at most {}, but holds {}"
    check_values(CHECK, "offsets", offsets > positions, text, positions, offsets)
    text = "not fall, but goes from {} to {}"
    check_values(CHECK, "offsets", later < earlier, text, earlier, later)
    places = torch.arange(positions, device=offsets.device)
    bags = torch.searchsorted(offsets, places, right=True) - 1
    # With no offset at all, every id is left over.
    return bags if ends else bags.clamp(min=0)


class Members(NamedTuple):
    """Each tensor has an element for each of the flattened ids."""

    bag_count: int
    # `bag_count` for an id that is left over.
    bags: Tensor
    # Whether the id adds its row to that bag. Those that do not have become 0 in `ids`.
    counted: Tensor
    ids: Tensor

    def only(self, values: Tensor, fill: float = 0) -> Tensor:
        """Of a row for each id, those that count. The others cannot pass on a NaN."""
        return values.masked_fill(~self.counted[:, None], fill)

    def column(self, values: Tensor) -> Tensor:
        """From numbers in the ids' shape."""
        return self.only(widen(values).flatten()[:, None])

    def rows(self, weight: Tensor, by_frequency: bool) -> Tensor:
        """In the dtype of the sums, and zeros where they do not count."""
        rows = widen(Embedding(weight, self.ids).formula())
        if by_frequency:
            counts = self.tally(self.ids, weight.shape[0]).clamp(min=1)
            rows = with_divided_gradient(rows, counts[self.ids][:, None])
        return self.only(rows)

    def spread(self, of_bags: Tensor) -> Tensor:
        """For each id, its bag's row."""
        spare = of_bags.new_zeros(1, of_bags.shape[1])
        return self.only(Embedding(widen(torch.cat([of_bags, spare])), self.bags).run())

    def tally(self, keys: Tensor, size: int) -> Tensor:
        """How many of the counted ids have each key."""
        return keys.new_zeros(size).scatter_add(0, keys, self.counted.long())


def members_of(call: Any, rows: int) -> Members:
    """Checks the values of the offsets, and of the ids for a table of `rows`."""
    count, ids = count_bags(call), call.indices.flatten().long()
    if call.offsets is None:
        bags = torch.arange(count, device=ids.device)[:, None].expand(call.indices.shape).flatten()
    else:
        bags = _bags_of_positions(call.offsets, ids.shape[0], call.include_last_offset)
    counted = bags < count
    if call.has_gaps:
        counted = counted & (ids != -1)
    if is_known(call.padding_idx >= 0):
        counted = counted & (ids != call.padding_idx)
    ids = ids.masked_fill(~counted, 0)
    check_range(CHECK, "indices", ids, rows)
    return Members(count, bags, counted, ids)
