"""A whole HSTU layer on a jagged batch."""

from typing import Any

import torch
from torch import Tensor

from ..._core.declare import SymInt, declare
from ..._core.dtypes import HALVES, accumulation_dtype, autocasts, cast_beside, in_own_dtype, widen
from ..._core.fields import FLOAT, IDS, Sizes, like, one_of, result, tensor, wide
from ..._core.gradients import Gradients
from ..._core.operator import Operator
from ..._core.symbolic import is_known, shapes_differ
from ..attention import Attention
from ..dropout import ratio_in_effect
from ..dropout.mask import apply_mask, check_seed, draw_mask, seed_or_draw
from ..layer_norm.normalize import affine, normalize

_TIMES = one_of(torch.int64)
_STYLES = ("research", "production")


def _inner(call: Any) -> tuple[torch.dtype, ...]:
    return (call.inner_dtype or call.x.dtype,)


def _parameter(call: Any) -> tuple[torch.dtype, ...]:
    return *_inner(call), accumulation_dtype(*_inner(call))


@declare("hstu_layer_forward")
class Layer(Operator):
    x: Tensor = tensor("t width", FLOAT, grad=True)
    in_weight: Tensor = tensor("width projected", _parameter, grad=True)
    out_weight: Tensor = tensor("gated width", _parameter, grad=True)
    in_bias: Tensor | None = tensor("projected", _parameter, grad=True)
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
    time_edges: Tensor | None = tensor("buckets", _TIMES)
    times: Tensor | None = tensor("t", _TIMES)
    query_times: Tensor | None = tensor("t", _TIMES)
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
    attended: Tensor = result("t width", _inner, grad=False, only_if=lambda _: False)

    def value_size(self) -> int:
        return self.in_weight.shape[1] // (2 * self.heads) - self.head_size

    def attention(self, projected: Tensor) -> Attention:
        """Its v, q and k follow u in the columns of `projected`."""
        sizes = [self.value_size()] * 2 + [self.head_size] * 2
        parts = projected.split([self.heads * size for size in sizes], 1)
        _, v, q, k = [
            each.unflatten(1, (self.heads, n)) for each, n in zip(parts, sizes, strict=True)
        ]
        rule = self.causal, self.targets, self.window, self.context, self.mask
        tables = self.position_bias, self.time_bias, self.time_edges, self.times, self.query_times
        return Attention(
            q, k, v, self.offsets, self.max_length, self.alpha, self.scale, *rule, None, *tables
        )

    def formula(self) -> Any:
        x = widen(self.x)
        rows = torch.arange(x.shape[0], device=x.device)[:, None]
        is_used = (rows >= self.offsets[0]) & (rows < self.offsets[-1])
        if self.clears_spare_rows:
            x = torch.where(is_used, x, 0)
        with in_own_dtype(x):
            normed = affine(normalize(x, self.eps).values, self.in_norm_weight, self.in_norm_bias)
            projected = affine(normed @ widen(self.in_weight), None, self.in_bias)
            activated = projected * projected.sigmoid()
            attended = self.attention(projected if self.production else activated).formula()
            gated = self._gated(activated[:, : self.heads * self.value_size()], attended.flatten(1))
            dropped = draw_mask(gated, self.dropout_ratio, self.seed)
            gated = apply_mask(gated, dropped, self.dropout_ratio)
            out = x + affine(gated @ widen(self.out_weight), None, self.out_bias)
        return torch.where(is_used, out, 0) if self.clears_spare_rows else out, None

    def _gated(self, u: Tensor, attended: Tensor) -> Tensor:
        groups = self.heads if self.per_head_norm else 1

        def in_groups(values: Tensor | None) -> Any:
            if values is None:
                return None
            return values.unflatten(-1, (groups, values.shape[-1] // groups))

        weight, bias = in_groups(self.out_norm_weight), in_groups(self.out_norm_bias)
        normed = affine(normalize(in_groups(attended), self.eps).values, weight, bias).flatten(1)
        if not self.concat:
            return u * normed
        return torch.cat([u, attended if self.production else normed, u * normed], 1)

    def prepare_for_tracing(self) -> None:
        self.seed = seed_or_draw(self.seed, self.dropout_ratio, self.x)

    def uses_node(self) -> bool:
        return False

    def route(self) -> Any:
        return self.evaluate()

    def autocast(self) -> None:
        if autocasts(self.x):
            self.inner_dtype = torch.get_autocast_dtype(self.x.device.type)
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
    `hstu_attention`. Rows that belong to no sequence are not read, and give zeros. With
    `recompute`, backward gets only `x` and `a`, and computes the rest again.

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
    call = Layer(
        *(x, in_weight, out_weight, in_bias, out_bias),
        *(in_norm_weight, in_norm_bias, out_norm_weight, out_norm_bias, position_bias, time_bias),
        *(offsets, targets, mask, time_edges, times, query_times),
        *(check.integer("max_length", max_length), heads, head_size),
        *(production, concat, per_head_norm, eps, alpha, scale, causal),
        *(check.integer("window", window), check.integer("context", context)),
        *(ratio_in_effect(check, dropout_ratio, training), recompute, True, None, seed),
    )
    return call.apply()[0]
