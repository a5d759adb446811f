"""Finds a norm alone, and weighs the gain of any rewrite around a norm."""

import functools
import math
from collections.abc import Iterator, Sequence

from torch.fx import Node

from ..._graph.fusion import lost_fusions
from ..._graph.precision import Precision
from ..._graph.rewrite import Builder, Pattern, Rewrite, Stage
from ..._graph.torch_private import size_seen
from ..._graph.values import dtype_of, example, shape_of, trains
from . import LayerNorm
from .recognition import Norm, norm_at

# A norm's gains on a GPU, in reads or writes of its rows, as measured on an H100.
_GAIN_IN_BACKWARD = 0.5
# From this width on, Inductor's backward no longer holds a row in registers.
_WIDE, _GAIN_IN_WIDE_BACKWARD = 8192, 2.3
# A step that can no longer share a kernel writes its result, and the next reads it.
_LOST_FUSION = 2
# Without dropout the gain is slight, and below this many bytes the host's time for a call eats it.
_LEAST_BYTES_SAVED = 2**24


def norm_shortfall(
    rewrite: Rewrite, rows: Sequence[Node], casts: int, in_dropout: float
) -> str | None:
    """Why a norm's rewrite would be no faster than Inductor, if so.

    `rows` are its full-size inputs, `casts` the passes that it needs only to convert, and
    `in_dropout` what its dropout gains.
    """
    x, has_backward, gain = rows[0], trains(rewrite.replaces[-1]), in_dropout
    on_gpu, drops = example(x).is_cuda, in_dropout > 0
    if not (has_backward or drops) and (on_gpu or rewrite.operator != "layer_norm"):
        return "it needs no gradient, and Inductor's forward is as fast"
    if not on_gpu:
        return None
    if has_backward:
        is_wide = (size_seen(shape_of(x)[-1]) or 0) >= _WIDE
        gain += _GAIN_IN_WIDE_BACKWARD if is_wide else _GAIN_IN_BACKWARD
    lost = lost_fusions(rewrite, rows) + ["a cast"] * casts
    gain -= _LOST_FUSION * len(lost)
    if gain <= 0:
        return f"Inductor is as fast, because it fuses it with {' and '.join(dict.fromkeys(lost))}"
    size = (size_seen(example(x).numel()) or math.inf) * dtype_of(x).itemsize
    return None if drops or gain * size >= _LEAST_BYTES_SAVED else "it is too small to repay a call"


def _alone(norm: Norm) -> Rewrite:
    precision = Precision.of(norm.result, [norm.x])

    def build(builder: Builder) -> Sequence[Node]:
        shape = [builder.size(norm.x, dim) for dim in range(-norm.rank, 0)]
        x, shared = builder.cast(norm.x, precision.rows), norm.arguments(builder, precision)
        call = builder.run(LayerNorm, input=x, normalized_shape=shape, rms=norm.rms, **shared)
        (y,) = builder.parts(1, call)
        return [builder.cast(y, dtype_of(norm.result))]

    name, reads = "rms_norm" if norm.rms else "layer_norm", [norm.x, norm.weight, norm.bias]
    rewrite = Rewrite(name, [norm.result], reads, build, norm.mismatch)
    casts = precision.casts(norm.result, [norm.x])
    rewrite.no_gain = functools.partial(norm_shortfall, rewrite, [norm.x], casts, 0)
    return rewrite


def _norms(node: Node) -> Iterator[Rewrite]:
    if (norm := norm_at(node)) and norm.groups is None:
        yield _alone(norm)


PATTERNS = [Pattern(("layer_norm", "rms_norm"), _norms, Stage.NORMS)]
