"""A whole HSTU layer on a jagged batch."""

from typing import Any

import torch
from torch import Tensor

from ..._core.declare import SymInt, declare
from ..._core.dtypes import FLOATS, HALVES, accumulation_dtype, autocasts, cast_beside, dtype_name
from ..._core.fields import FLOAT, IDS, Sizes, like, one_of, result, tensor
from ..._core.gradients import Gradients
from ..._core.operator import Operator, Shards
from ..._core.symbolic import is_certain, shapes_differ
from ..attention import MAX_HEAD_SIZE, Attention
from ..dropout import ratio_in_effect, seed_of_shard
from ..dropout.mask import check_seed, seed_or_draw
from .formula import transduce

_INT64 = one_of(torch.int64)
_STYLES = ("research", "production")


def _inner(call: Any) -> tuple[torch.dtype, ...]:
    return (call.inner_dtype or call.x.dtype,)


def _parameter(call: Any) -> tuple[torch.dtype, ...]:
    return *_inner(call), accumulation_dtype(*_inner(call))


def _as(weight: Tensor, gradient: Tensor) -> Tensor:
    """A transposed weight has a transposed gradient, which spares autograd a copy."""
    is_transposed = gradient.dim() == 2 and is_certain(weight.stride(0) == 1)
    return gradient.mT.contiguous().mT if is_transposed else gradient


@declare("hstu_layer_forward")
class Layer(Operator):
    x: Tensor = tensor("t width", FLOAT, grad=True)
    in_weight: Tensor = tensor("width parts", _parameter, grad=True)
    out_weight: Tensor = tensor("gated width", _parameter, grad=True)
    in_bias: Tensor | None = tensor("parts", _parameter, grad=True)
    out_bias: Tensor | None = tensor("width", _parameter, grad=True)
    in_norm_weight: Tensor | None = tensor("width", _parameter, grad=True)
    in_norm_bias: Tensor | None = tensor("width", _parameter, grad=True)
    out_norm_weight: Tensor | None = tensor(dtype=_parameter, grad=True)
    out_norm_bias: Tensor | None = tensor(dtype=_parameter, grad=True)
    position_bias: Tensor | None = tensor(dtype=_parameter, grad=True)
    time_bias: Tensor | None = tensor(dtype=_parameter, grad=True)
    offsets: Tensor = tensor("edges", IDS)
    targets: Tensor | None = tensor(dtype=IDS)
    mask: Tensor | None = tensor(dtype=one_of(torch.bool))
    time_edges: Tensor | None = tensor("buckets", _INT64)
    times: Tensor | None = tensor("t", _INT64)
    query_times: Tensor | None = tensor("t", _INT64)
    max_length: SymInt
    heads: int
    head_size: int
    production: bool
    concat: bool
    per_head_norm: bool
    eps: float
    alpha: float
    scale: float | None
    causal: bool
    window: SymInt
    context: SymInt
    dropout_ratio: float
    recompute: bool
    # Otherwise the rows of no sequence pass through the layer, and only attention gives them zeros.
    clears_spare_rows: bool
    # The dtype between the first norm and the residual, where autocast makes it narrower than x's.
    inner_dtype: torch.dtype | None
    seed: Tensor | None

    out: Tensor = result("t width", like("x"))
    attended: Tensor = result("t values", _inner, grad=False)
    projected: Tensor = result("t parts", _inner, grad=False, only_if=lambda c: not c.recompute)
    activated: Tensor = result(
        "t vqk", _inner, grad=False, only_if=lambda call: not (call.recompute or call.production)
    )
    drawn_seed: Tensor = result(
        "one", _INT64, grad=False, only_if=lambda call: call.seed is None and call.dropout_ratio > 0
    )

    class Backward(Gradients):
        takes = """d_out x in_weight out_weight in_bias out_bias in_norm_weight in_norm_bias
                   out_norm_weight out_norm_bias position_bias time_bias offsets targets mask
                   time_edges times query_times max_length heads head_size production concat
                   per_head_norm eps alpha scale causal window context dropout_ratio recompute
                   clears_spare_rows inner_dtype seed attended projected activated drawn_seed
                   wanted"""

        def fake(self) -> Any:
            return self._laid_out(*super().fake())

        def evaluate(self) -> Any:
            return self._laid_out(*super().evaluate())

        def _laid_out(self, d_x: Tensor, d_in: Tensor, d_out: Tensor, *others: Tensor) -> Any:
            return d_x, _as(self.in_weight, d_in), _as(self.out_weight, d_out), *others

    formula = transduce

    def value_size(self) -> int:
        return self.in_weight.shape[1] // (2 * self.heads) - self.head_size

    def attention(self, q: Tensor, k: Tensor, v: Tensor) -> Attention:
        rule = self.causal, self.targets, self.window, self.context, self.mask
        tables = self.position_bias, self.time_bias, self.time_edges, self.times, self.query_times
        call = Attention(
            q, k, v, self.offsets, self.max_length, self.alpha, self.scale, *rule, None, *tables
        )
        vars(call)["check"] = self.check
        return call

    def sizes(self) -> Sizes:
        check, x, heads, size = self.check, self.x, self.heads, self.head_size
        check.dtype("x", x, *FLOATS)
        check.dimensions("x", x, 2)
        check.dimensions("in_weight", self.in_weight, 2)
        (inner,) = _inner(self)
        if inner != x.dtype and (inner not in HALVES or x.dtype != torch.float32):
            raise check.error(
                "inner_dtype must be that of x, or 16-bit beside float32, "
                f"but is {dtype_name(inner)}"
            )
        if not 1 <= heads < 2**31:
            raise check.error(f"heads must be in [1, 2^31), but is {heads}")
        if not 0 <= size <= MAX_HEAD_SIZE:
            raise check.error(f"head_size must be in [0, {MAX_HEAD_SIZE}], but is {size}")
        parts = self.in_weight.shape[1]
        if parts % (2 * heads) != 0 or not 0 <= self.value_size() <= MAX_HEAD_SIZE:
            raise check.error(
                f"in_weight must have 2 * {heads} * (value size + {size}) columns, for a value "
                f"size in [0, {MAX_HEAD_SIZE}], but has shape {list(self.in_weight.shape)}"
            )
        values = heads * self.value_size()
        gated = 3 * values if self.concat else values
        return {"values": values, "gated": gated, "vqk": parts - values, "one": 1}

    def check_options(self) -> None:
        check, heads = self.check, self.heads
        for name in ("out_norm_weight", "out_norm_bias"):
            given = getattr(self, name)
            if given is not None and (
                not self.per_head_norm or shapes_differ(given.shape, [heads])
            ):
                check.shape(name, given, [heads * self.value_size()])
        check.eps(self.eps)
        check.dropout_ratio(self.dropout_ratio)
        if self.seed is not None:
            check_seed(check, self.seed, self.x)
        element = self.x.new_empty((), dtype=_inner(self)[0])
        q, v = (
            element.expand(self.x.shape[0], heads, n) for n in (self.head_size, self.value_size())
        )
        self.attention(q, q, v).checked_sizes()

    def prepare_for_tracing(self) -> None:
        self.seed = seed_or_draw(self.seed, self.dropout_ratio, self.x)

    def on_shards(self, shards: Shards) -> Any:
        """No rank can tell which rows of a jagged batch it would own, so each takes them all."""
        outline, seed = shards.outline(self), self.seed
        self.seed = None
        if self.dropout_ratio > 0:
            outline.seed = torch.empty(1, dtype=torch.int64, device="meta")
        local = shards.split(self, outline)
        if self.dropout_ratio > 0:
            local.seed = seed_of_shard(shards, seed, self.dropout_ratio, local.x)
        return shards.join(local.run())

    def autocast(self) -> None:
        if autocasts(self.x):
            self.inner_dtype = torch.get_autocast_dtype(self.x.device.type)
            self.x = cast_beside(self.x, self.inner_dtype)
        for name, spec in self.tensors.items():
            if spec.dtype is _parameter:
                setattr(self, name, cast_beside(getattr(self, name), *_inner(self)))


def hstu_layer(
    x: Tensor,
    offsets: Tensor,
    max_length: int,
    in_weight: Tensor,
    out_weight: Tensor,
    heads: int,
    head_size: int,
    *,
    style: str = "research",
    in_bias: Tensor | None = None,
    out_bias: Tensor | None = None,
    in_norm_weight: Tensor | None = None,
    in_norm_bias: Tensor | None = None,
    out_norm_weight: Tensor | None = None,
    out_norm_bias: Tensor | None = None,
    per_head_norm: bool = False,
    concat: bool | None = None,
    eps: float = 1e-6,
    alpha: float | None = None,
    scale: float | None = None,
    causal: bool = True,
    targets: Tensor | None = None,
    window: int = 0,
    context: int = 0,
    mask: Tensor | None = None,
    position_bias: Tensor | None = None,
    time_bias: Tensor | None = None,
    time_edges: Tensor | None = None,
    times: Tensor | None = None,
    query_times: Tensor | None = None,
    dropout_ratio: float = 0.0,
    training: bool = True,
    seed: Tensor | None = None,
    recompute: bool = False,
) -> Tensor:
    """A whole HSTU layer on a jagged batch, in one call each way.

        u, v, q, k = split(layer_norm(x) @ in_weight + in_bias)
        a = hstu_attention(q, k, v, offsets, max_length, ...)
        gated = u * layer_norm(a), or with `concat`, cat([u, middle, u * layer_norm(a)])
        out = x + dropout(gated) @ out_weight + out_bias

    In the "research" style all four parts go through SiLU, `middle` is `layer_norm(a)`, `concat`
    defaults to False and `alpha` to 1. In the "production" style only `u` does, `middle` is `a`,
    `concat` defaults to True and `alpha` to `head_size ** -0.5`. With `per_head_norm`, the second
    norm takes each head by itself. The arguments from `alpha` to `query_times` are those of
    `hstu_attention`. Rows that belong to no sequence are not read, and give zeros.

    Backward keeps `x`, and for each row and head 8 × `head_size` values in the research style or 5
    × `head_size` in the production style. With `recompute` it keeps only `x` and `a`, repeats the
    first product, and gives the same bits.

    Parameters may be float32 beside a 16-bit `x`. Under autocast, everything between the first norm
    and the residual is stored in 16 bits, and the result has the dtype of `x`.

    Shapes: `x` and `out` are `[T, width]`. `in_weight` is `[width, 2 H (value size + head_size)]`,
    and `out_weight` is `[H value size, width]`, or three times as tall with `concat`. The second
    norm's parameters have a value for each column of `a`, or with `per_head_norm` for each head.

    >>> x, offsets = torch.randn(3, 4), torch.tensor([0, 1, 3])
    >>> fusegrad.hstu_layer(x, offsets, 2, torch.randn(4, 16), torch.randn(4, 4), 2, 2).shape
    torch.Size([3, 4])
    """
    check = Layer.check
    if style not in _STYLES:
        raise check.error(f"style must be 'research' or 'production', but is {style!r}")
    production = style == "production"
    concat = production if concat is None else concat
    for name, flag in (("per_head_norm", per_head_norm), ("concat", concat), ("causal", causal)):
        if not isinstance(flag, bool):
            raise check.error(f"{name} must be a bool, but is {type(flag).__name__}")
    heads, head_size = check.integer("heads", heads), check.integer("head_size", head_size)
    if alpha is None:
        alpha = max(head_size, 1) ** -0.5 if production else 1.0
    check.number("alpha", alpha)
    check.number("scale", 1.0 if scale is None else scale)
    arguments: Any = (
        *(x, in_weight, out_weight, in_bias, out_bias),
        *(in_norm_weight, in_norm_bias, out_norm_weight, out_norm_bias, position_bias, time_bias),
        *(offsets, targets, mask, time_edges, times, query_times),
        *(check.integer("max_length", max_length), heads, head_size),
        *(production, concat, per_head_norm, eps, alpha, scale, causal),
        *(check.integer("window", window), check.integer("context", context)),
        *(ratio_in_effect(check, dropout_ratio, training), recompute, True, None, seed),
    )
    return Layer(*arguments).apply()[0]
