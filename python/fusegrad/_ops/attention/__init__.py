"""The attention of an HSTU layer."""

from typing import Any

import torch
from torch import Tensor

from ..._core.declaration import Labels
from ..._core.declare import SymInt, declare
from ..._core.dtypes import narrowed
from ..._core.fields import FLOAT, IDS, Sizes, beside, like, one_of, result, tensor
from ..._core.gradients import Gradients
from ..._core.operator import Operator
from ..._core.symbolic import is_known
from ..jagged.offsets import check_max_length, check_offsets
from .formula import attend

MAX_HEAD_SIZE = 256
_TIMES = one_of(torch.int64)


@declare("hstu_attention_forward")
class Attention(Operator):
    q: Tensor = tensor("*rows h size", FLOAT, grad=True)
    k: Tensor = tensor("*rows h size", like("q"), grad=True)
    v: Tensor = tensor("*rows h value_size", like("q"), grad=True)
    offsets: Tensor | None = tensor("edges", IDS)
    max_length: SymInt | None
    alpha: float
    scale: float | None
    causal: bool
    targets: Tensor | None = tensor("b", IDS)
    window: SymInt
    context: SymInt
    mask: Tensor | None = tensor(dtype=one_of(torch.bool))
    bias: Tensor | None = tensor(dtype=beside("q"), grad=True)
    position_bias: Tensor | None = tensor(dtype=beside("q"), grad=True)
    time_bias: Tensor | None = tensor(dtype=beside("q"), grad=True)
    time_edges: Tensor | None = tensor("buckets", _TIMES)
    times: Tensor | None = tensor("*rows", _TIMES)
    query_times: Tensor | None = tensor("*rows", _TIMES)
    clamp_gaps: bool = False

    out: Tensor = result("*rows h value_size", like("q"))

    class Backward(Gradients):
        takes = """d_out q k v offsets max_length alpha scale causal targets window context mask
                   bias position_bias time_bias time_edges times query_times clamp_gaps wanted"""

    formula = attend

    def length(self) -> Any:
        return self.q.shape[1] if self.offsets is None else self.max_length

    def batch(self) -> int:
        return self.q.shape[0] if self.offsets is None else self.offsets.shape[0] - 1

    def sizes(self) -> Sizes:
        check, q, offsets = self.check, self.q, self.offsets
        rank, which = (4, "without") if offsets is None else (3, "with")
        if q.dim() != rank:
            raise check.error(
                f"q must have {rank} dimensions {which} offsets, but has shape {list(q.shape)}"
            )
        if offsets is not None:
            check.dimensions("offsets", offsets, 1)
            check_offsets(check, offsets)
        return {"b": self.batch()}

    def check_options(self) -> None:
        check, given, length = self.check, self.max_length, self.length()
        for name, rows in (("q", self.q), ("v", self.v)):
            if is_known(rows.shape[-1] > MAX_HEAD_SIZE):
                raise check.error(
                    f"{name} must have heads of at most {MAX_HEAD_SIZE} elements, "
                    f"but has shape {list(rows.shape)}"
                )
        if length is None:
            raise check.error("max_length must be given with offsets, but is None")
        if given is not None and is_known(given != length):
            raise check.error(f"max_length must be {length}, the length of q, but is {given}")
        check_max_length(check, "max_length", length)
        for name, count in (("window", self.window), ("context", self.context)):
            if is_known(count < 0):
                raise check.error(f"{name} must not be negative, but is {count}")
        if self.mask is not None:
            check.broadcasts("mask", self.mask, [self.batch(), 1, length, length])
        if self.bias is not None:
            check.broadcasts("bias", self.bias, [self.batch(), self.q.shape[-2], length, length])
        if (table := self.position_bias) is not None:
            entries = self._entries_of("position_bias", table)
            if is_known(entries % 2 == 0) or is_known(entries < 2 * length - 1):
                raise check.error(
                    f"position_bias must have an odd number of entries, at least {2 * length - 1}, "
                    f"but has shape {list(table.shape)}"
                )
        self._check_times()

    def _entries_of(self, name: str, table: Tensor) -> int:
        heads = self.q.shape[-2]
        if table.dim() != 1 and (table.dim() != 2 or is_known(table.shape[1] != heads)):
            raise self.check.error(
                f"{name} must be a vector, or have a column for each of {heads} heads, "
                f"but has shape {list(table.shape)}"
            )
        return table.shape[0]

    def _check_times(self) -> None:
        check, table, edges = self.check, self.time_bias, self.time_edges
        if table is None:
            if edges is not None or self.times is not None or self.query_times is not None:
                raise check.error("time_bias must be given with time_edges or times, but is None")
        elif edges is None or self.times is None:
            name = "times" if self.times is None else "time_edges"
            raise check.error(f"{name} must be given with time_bias, but is None")
        elif is_known(self._entries_of("time_bias", table) != edges.shape[0] + 1):
            raise check.error(
                f"time_bias must have {edges.shape[0] + 1} entries, one more than time_edges, "
                f"but has shape {list(table.shape)}"
            )

    def autocast(self) -> None:
        self.q, self.k, self.v = narrowed(self.q), narrowed(self.k), narrowed(self.v)
        super().autocast()

    def labels(self) -> dict[str, Labels]:
        """Ranks may split the heads, and the sequences of a padded batch."""
        batch = "b" if self.offsets is None else None
        rows = [batch, None] if batch else [None]
        found: dict[str, Labels] = dict.fromkeys(("q", "k", "v", "out"), (*rows, "h", None))
        found |= {"targets": [batch], "times": rows, "query_times": rows}
        for name in ("mask", "bias", "position_bias", "time_bias"):
            if (given := getattr(self, name)) is not None:
                whole = [batch, "h", None, None][4 - given.dim() :]
                labels = whole if name in ("mask", "bias") else [None, "h"]
                sizes = zip(labels, given.shape, strict=False)
                found[name] = [None if size == 1 else label for label, size in sizes]
        return found


def hstu_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    offsets: Tensor | None = None,
    max_length: int | None = None,
    *,
    alpha: float = 1.0,
    scale: float | None = None,
    causal: bool = True,
    targets: Tensor | None = None,
    window: int = 0,
    context: int = 0,
    mask: Tensor | None = None,
    bias: Tensor | None = None,
    position_bias: Tensor | None = None,
    time_bias: Tensor | None = None,
    time_edges: Tensor | None = None,
    times: Tensor | None = None,
    query_times: Tensor | None = None,
    clamp_gaps: bool = False,
) -> Tensor:
    """The attention of an HSTU layer, which never holds a sequence's scores in memory.

        out[i] = scale * sum over the seen j of silu(alpha * q[i] · k[j] + b(i, j)) * v[j]
        b(i, j) = bias[i, j] + position_bias[j - i + M - 1] + time_bias[bucket(i, j)]
        bucket(i, j) = how many time_edges are at most |query_times[i] - times[j]|

    That is for each sequence and head. `scale` defaults to 1 / N, and `query_times` to `times`.
    Times are int64, in any order. With `clamp_gaps`, a key that is later than its query is in the
    bucket of equal times. Each term of the bias is optional, gets a gradient, and may be float32
    beside a 16-bit `q`.

    An item sees itself and the items before it, or all items if `causal` is false. A `window` other
    than 0 limits how far it sees. The last `targets` items do not see each other, and the first
    `context` items see all but the targets. A bool `mask` hides further pairs. In a sequence of
    length L, the exact rule is:

        s = max(context - 1, 0)
        E = L - s - targets
        p(i) = clamp(i - s, 0, E)
        d = p(i) - p(j), or its absolute value unless causal
        seen = mask[i, j] and ((i == j or d > 0) and (window == 0 or d <= window)
                               or context > 0 and p(i) == 0 and p(j) < E)

    Rows that belong to no sequence are not read, and give zeros both ways. It is an error if
    offsets are negative, fall or pass T, if a sequence is longer than `max_length` or shorter than
    its `targets`, or if `time_edges` fall.

    Forward saves only its inputs. The gradient of a bias takes about 64 MB of scratch memory at
    most, or one float64 copy of that bias if that is more. Under `torch.compile`, `alpha` and
    `scale` are constants of the graph, so leave `scale` out if `max_length` varies.

    Shapes: `q`, `k` and `v` are `[T, H, size]` with `offsets`, which is `[B + 1]`, and N is then
    `max_length`. Without, they are `[B, N, H, size]`. Sizes go up to 256, and `out` has that of
    `v`. `targets` is `[B]`, and the times are `[T]` or `[B, N]`. `mask` broadcasts to
    `[B, 1, N, N]`, and `bias` to `[B, H, N, N]`. `position_bias` is `[2M - 1]` with M ≥ N, and
    `time_bias` is `[K + 1]` for K edges; either may have a second dimension H.

    >>> x = torch.full((3, 1, 1), 10.0)
    >>> fusegrad.hstu_attention(x, x, x, torch.tensor([0, 1, 3]), 2).flatten()
    tensor([ 500.,  500., 1000.])
    """
    check = Attention.check
    for name, flag in (("causal", causal), ("clamp_gaps", clamp_gaps)):
        if not isinstance(flag, bool):
            raise check.error(f"{name} must be a bool, but is {type(flag).__name__}")
    check.number("alpha", alpha)
    check.number("scale", 1.0 if scale is None else scale)
    length = None if max_length is None else check.integer("max_length", max_length)
    rule = causal, targets, check.integer("window", window), check.integer("context", context), mask
    biases = bias, position_bias, time_bias, time_edges, times, query_times
    return Attention(q, k, v, offsets, length, alpha, scale, *rule, *biases, clamp_gaps).apply()
