"""Layer norm and RMS norm, which share their dispatcher operators."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._torch_private import any_autocast_enabled, autocasts_to_float32
from .casts import beside, empty_gradient, shaped_as, widen
from .checks import Check, shapes_differ
from .normalize import (
    Normalized,
    affine,
    empty_parameter_gradient,
    empty_statistics,
    normalize,
    normalize_backward,
    parameter_gradients,
    statistics_as,
)
from .operator import Node, Operator

_OPTIONS = "SymInt[] normalized_shape, float eps=1e-05, bool rms=False, float weight_offset=0."
_LAYER_AUTOCASTS = autocasts_to_float32("aten::layer_norm")
_RMS_AUTOCASTS = autocasts_to_float32("aten::rms_norm")


class _Norm(NamedTuple):
    """The arguments that forward and backward share, with their checks and formulas."""

    input: Tensor
    weight: Tensor | None
    bias: Tensor | None
    shape: Sequence[int]
    eps: float
    rms: bool
    weight_offset: float

    def check(self) -> Check:
        return Check("rms_norm" if self.rms else "layer_norm")

    def empty_outputs(self) -> tuple[Tensor, Tensor, Tensor]:
        sizes, dims = list(self.input.shape), len(self.shape)
        self.check().floating("input", self.input)
        if dims == 0 or shapes_differ(sizes[-dims:], self.shape):
            raise self.check().error(
                f"normalized_shape must be one or more trailing sizes of input {sizes}, "
                f"but is {list(self.shape)}"
            )
        self.check().parameters(self.weight, self.bias, self.input, self.shape)
        self.check().eps(self.eps)
        return self.input.new_empty(sizes), *empty_statistics(self.input, sizes[:-dims], self.rms)

    def in_rows(self, tensor: Tensor) -> Tensor:
        return widen(tensor).flatten(-len(self.shape))

    def normalize(self) -> Normalized:
        return normalize(self.in_rows(self.input), self.eps, not self.rms)

    def scale(self) -> Tensor | None:
        return None if self.weight is None else self.in_rows(self.weight) + self.weight_offset


def _forward_formula(*arguments: Any) -> tuple[Tensor, ...]:
    op = _Norm(*arguments)
    y, mean, var = op.empty_outputs()
    norm = op.normalize()
    normed = affine(norm.values, op.scale(), None if op.bias is None else op.in_rows(op.bias))
    return shaped_as(normed, y), *statistics_as(norm, mean, var, op.rms)


def _fake_backward(d_out: Tensor, *arguments: Any) -> tuple[Tensor, ...]:
    input, weight, bias, mean, var, *options, wanted, own_dtypes = arguments
    op = _Norm(input, weight, bias, *options)
    op.check().all_match({"d_out": d_out, "mean": mean, "var": var}, op.empty_outputs())
    return (
        empty_gradient(input, wanted & 1),
        empty_parameter_gradient(weight, input, wanted & 2, own_dtypes),
        empty_parameter_gradient(bias, input, wanted & 4, own_dtypes),
    )


def _backward_formula(d_out: Tensor, *arguments: Any) -> tuple[Tensor, ...]:
    """Takes the statistics afresh from the input, so that it can be differentiated."""
    d_input, d_weight, d_bias = _fake_backward(d_out, *arguments)
    input, weight, bias, _, _, *options, wanted, _ = arguments
    op = _Norm(input, weight, bias, *options)
    norm, d_normed = op.normalize(), op.in_rows(d_out)
    if wanted & 1:
        d_values = affine(d_normed, op.scale(), None)
        d_input = shaped_as(normalize_backward(d_values, norm, not op.rms), d_input)
    return d_input, *parameter_gradients(d_normed, norm, d_weight, d_bias)


class LayerNorm(Node):
    inputs = 3

    @staticmethod
    def forward(ctx: Any, *arguments: Any) -> Tensor:
        input, weight, bias, (ctx.options, (y, mean, var)) = arguments
        ctx.save_for_backward(input, weight, bias, mean, var)
        ctx.set_materialize_grads(False)
        return y

    @staticmethod
    def backward(ctx: Any, d_out: Tensor | None) -> tuple[Tensor | None, ...]:
        if d_out is None:
            return (None,) * 4
        return _backward.gradients(ctx.needs_input_grad, d_out, *ctx.saved_tensors, *ctx.options)


_forward = Operator(
    f"layer_norm_forward(Tensor input, Tensor? weight, Tensor? bias, {_OPTIONS}) "
    "-> (Tensor y, Tensor mean, Tensor var)",
    fake=lambda *arguments: _Norm(*arguments).empty_outputs(),
    formula=_forward_formula,
    node=LayerNorm,
)
_backward = Operator(
    "layer_norm_backward(Tensor d_out, Tensor input, Tensor? weight, Tensor? bias, Tensor mean, "
    f"Tensor var, {_OPTIONS}, int wanted=7, bool parameter_dtypes=False) "
    "-> (Tensor d_input, Tensor d_weight, Tensor d_bias)",
    fake=_fake_backward,
    formula=_backward_formula,
)


def _as_autocast_would(input: Tensor, float32_on: frozenset[str]) -> Tensor:
    kind = input.device.type
    widens = kind in float32_on and torch.is_autocast_enabled(kind) and input.is_floating_point()
    return widen(input) if widens else input


def default_rms_eps(dtype: torch.dtype) -> float:
    return 2.0**-52 if dtype == torch.float64 else 2.0**-23


def _sizes(shape: int | Sequence[int]) -> Sequence[int]:
    return shape if isinstance(shape, (tuple, list)) else (shape,)


def layer_norm(
    input: Tensor,
    normalized_shape: int | Sequence[int],
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
) -> Tensor:
    """As `torch.nn.functional.layer_norm`."""
    if any_autocast_enabled() and isinstance(input, Tensor):
        Check("layer_norm").storages(input=input, weight=weight, bias=bias)
        input = _as_autocast_would(input, _LAYER_AUTOCASTS)
        weight, bias = beside(weight, input.dtype), beside(bias, input.dtype)
    return _forward(input, weight, bias, _sizes(normalized_shape), eps, False, 0.0)[0]


def rms_norm(
    input: Tensor,
    normalized_shape: int | Sequence[int],
    weight: Tensor | None = None,
    eps: float | None = None,
    *,
    weight_offset: float = 0.0,
) -> Tensor:
    """As `torch.nn.functional.rms_norm`, with `weight + weight_offset` as the scale.

    As there, `eps` defaults to the machine epsilon of float32, or of float64 for float64 input.
    """
    if not isinstance(input, Tensor):
        Check("rms_norm").tensor("input", input)
    if any_autocast_enabled():
        Check("rms_norm").storages(input=input, weight=weight)
        input = _as_autocast_would(input, _RMS_AUTOCASTS)
        weight = beside(weight, input.dtype)
    if eps is None:
        eps = default_rms_eps(input.dtype)
    return _forward(input, weight, None, _sizes(normalized_shape), eps, True, weight_offset)[0]
