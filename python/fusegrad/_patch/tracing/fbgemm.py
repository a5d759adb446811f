"""Records fbgemm's padding and unpadding as ours, with one reading of the offsets for all."""

import functools
import itertools
import operator
import sys
from array import array
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node

from ..._ops.jagged import Pad, Unpad
from ..refusal import require
from .proxies import TensorProxy, node_of, value_in
from .recorder import Recorder

_ARRAY_CODES = {torch.int32: "i", torch.int64: "q"}
_TOO_LONG = "a sequence is longer than its padded length, or the offsets do not rise from 0"


def _extent(lengths: list[int], start: int = 0) -> tuple[int, int]:
    """The number of rows, and a bound on the lengths that is never one of the special sizes."""
    if start != 0 or min(lengths, default=0) < 0:
        return 0, sys.maxsize
    return sum(lengths), max(max(lengths, default=0), 2)


def _read_offsets(offsets: Tensor) -> tuple[int, int]:
    edges = offsets.tolist()
    return _extent(list(map(operator.sub, edges[1:], edges)), edges[0])


@functools.cache
def _reader_of_lengths(dtype: torch.dtype) -> Callable[[Tensor], tuple[int, int, Tensor]]:
    """It sums them on the host, where they are anyway. Their copy back is quicker than a scan."""
    code = _ARRAY_CODES[dtype]

    def read(lengths: Tensor) -> tuple[int, int, Tensor]:
        listed = lengths.tolist()
        edges = torch.frombuffer(array(code, itertools.accumulate(listed, initial=0)), dtype=dtype)
        return *_extent(listed), edges.to(lengths.device, non_blocking=True, copy=True)

    return read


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
        # What each of its sums was taken of.
        self._lengths: dict[Node, Node] = {}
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
        node = self._recorder.add(function, (node_of(t_in),), {}, fake)
        if {fake.dtype, t_in.dtype} <= _ARRAY_CODES.keys():
            self._lengths[node] = node_of(t_in)
        return TensorProxy(self._recorder, node)

    def _extent(self, offsets: TensorProxy) -> list[Any]:
        lengths = self._lengths.get(node_of(offsets))
        read = _reader_of_lengths(offsets.dtype) if lengths else _read_offsets
        return self._recorder.measure(offsets, read, lengths)

    def _pad(
        self, function: Any, values: Any, offsets: Any, max_lengths: Any, padding_value: float = 0.0
    ) -> Any:
        if len(offsets) != 1:
            return self._recorder.record(function, values, offsets, max_lengths, padding_value)
        self._check(_pads_as_we_do, function, values.device, padding_value)
        length = self._number(max_lengths[0])
        rows, longest = self._extent(offsets[0])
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
        rows, longest = self._extent(offsets)
        total = rows if total_L is None else self._number(total_L)
        require(longest <= dense.size(1), _TOO_LONG)
        fits = rows <= total and offsets.size(0) == dense.size(0) + 1
        require(fits, "its offsets do not fit its batch")
        return self._recorder.record(Unpad.kernel.overload, dense, offsets, total), [offsets]
