"""Records fbgemm's padding and unpadding as ours, with one reading of the offsets for all."""

import functools
import itertools
import sys
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ..._ops.jagged import Pad, Unpad
from ..refusal import require
from .proxies import TensorProxy, node_of, value_in
from .recorder import Recorder

_TOO_LONG = "a sequence is longer than its padded length, or the offsets do not rise from 0"


def _extent(offsets: Tensor) -> tuple[int, int]:
    """The number of rows, and a bound on the lengths that is never one of the special sizes."""
    edges = offsets.tolist()
    lengths = [end - start for start, end in itertools.pairwise(edges)]
    rise_from_zero = edges[0] == 0 and min(lengths, default=0) >= 0
    return (edges[-1], max([2, *lengths])) if rise_from_zero else (0, sys.maxsize)


def _sample(device: torch.device) -> tuple[Tensor, Tensor, Tensor]:
    offsets = torch.tensor([0, 2, 2, 5], device=device)
    return offsets.diff(), offsets, torch.arange(1.0, 19.0, device=device).float().view(3, 3, 2)


@functools.cache
def _sum_dtype(function: Any, device: torch.device, dtype: torch.dtype) -> torch.dtype | None:
    lengths, offsets, _ = _sample(device)
    given = function(lengths.to(dtype))
    return given.dtype if given.tolist() == offsets.tolist() else None


@functools.cache
def _pads_as_we_do(function: Any, device: torch.device, fill: float) -> bool:
    _, offsets, dense = _sample(device)
    rows = dense.flatten(0, 1)[:5]
    return torch.equal(function(rows, [offsets], [3], fill), Pad(rows, offsets, 3, fill).run())


@functools.cache
def _unpads_as_we_do(function: Any, device: torch.device) -> bool:
    _, offsets, dense = _sample(device)
    return torch.equal(function(dense, [offsets])[0], Unpad(dense, offsets, 5).run())


class Fbgemm:
    """Many programs define these operators for themselves, so with `probes` each is tried once."""

    def __init__(self, recorder: Recorder, probes: bool) -> None:
        self._recorder, self._probes = recorder, probes
        self.steps: dict[str, Callable[..., Any]] = {
            "fbgemm::asynchronous_complete_cumsum": self._offsets,
            "fbgemm::jagged_to_padded_dense": self._pad,
            "fbgemm::dense_to_jagged": self._unpad,
        }

    def _check(self, probe: Callable[..., Any], function: Any, *arguments: Any) -> Any:
        answer = not self._probes or probe(function, *arguments)
        require(answer, f"{function} does not compute what fbgemm's does")
        return answer

    def _number(self, value: Any) -> Any:
        return value.item() if type(value) is TensorProxy else value

    def _offsets(self, function: Any, t_in: TensorProxy) -> Any:
        if t_in.ndim != 1:
            return self._recorder.record(function, t_in)
        dtype = self._check(_sum_dtype, function, t_in.device, t_in.dtype)
        lengths = value_in(t_in)
        with self._recorder.mode:
            fake = lengths.new_empty(lengths.shape[0] + 1, dtype=dtype if self._probes else None)
        return TensorProxy(self._recorder, self._recorder.add(function, (node_of(t_in),), {}, fake))

    def _pad(
        self, function: Any, values: Any, offsets: Any, max_lengths: Any, padding_value: float = 0.0
    ) -> Any:
        if len(offsets) != 1:
            return self._recorder.record(function, values, offsets, max_lengths, padding_value)
        self._check(_pads_as_we_do, function, values.device, padding_value)
        length = self._number(max_lengths[0])
        rows, longest = self._recorder.measure(offsets[0], _extent)
        require(longest <= length, _TOO_LONG)
        require(rows <= values.size(0), "its offsets pass the last row")
        return self._recorder.record(
            Pad.kernel.overload, values, offsets[0], length, float(padding_value)
        )

    def _unpad(self, function: Any, dense: Any, x_offsets: Any, total_L: Any = None) -> Any:
        if len(x_offsets) != 1 or dense.ndim != 3:
            return self._recorder.record(function, dense, x_offsets, total_L)
        self._check(_unpads_as_we_do, function, dense.device)
        offsets = x_offsets[0]
        rows, longest = self._recorder.measure(offsets, _extent)
        total = rows if total_L is None else self._number(total_L)
        require(longest <= dense.size(1), _TOO_LONG)
        fits = rows <= total and offsets.size(0) == dense.size(0) + 1
        require(fits, "its offsets do not fit its batch")
        return self._recorder.record(Unpad.kernel.overload, dense, offsets, total), [offsets]
