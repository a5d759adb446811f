"""The gate of an HSTU layer."""

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._torch_private import any_autocast_enabled
from .casts import beside, empty_gradient, shaped_as, widen
from .checks import FLOATS, Check, is_known, shapes_differ
from .dropout import apply_mask, draw_mask, empty_mask, with_seed
from .normalize import (
    affine,
    empty_parameter_gradient,
    empty_statistics,
    normalize,
    normalize_backward,
)
from .operator import Node, Operator

_check = Check("norm_multiply_dropout")
_OPTIONS = (
    "str? u_activation=None, int groups=1, bool concat_u=False, str? concat_u_activation=None, "
    "bool concat_x=False"
)


def _activate(name: str | None, u: Tensor) -> Tensor:
    if name is None:
        return u
    return u * u.sigmoid() if name == "silu" else u.sigmoid()


def _activate_backward(name: str | None, u: Tensor, d_out: Tensor) -> Tensor:
    if name is None:
        return d_out
    sigmoid = u.sigmoid()
    return d_out * sigmoid * (1 + u * (1 - sigmoid) if name == "silu" else 1 - sigmoid)


class _Gate(NamedTuple):
    """The arguments that forward and backward share, with their checks and formulas."""

    x: Tensor
    u: Tensor
    weight: Tensor | None
    bias: Tensor | None
    eps: float
    ratio: float
    u_activation: str | None
    groups: int
    concat_u: bool
    concat_u_activation: str | None
    concat_x: bool

    def check(self) -> None:
        for name, value in (("u", self.u_activation), ("concat_u", self.concat_u_activation)):
            if value not in (None, "silu", "sigmoid"):
                raise _check.error(
                    f"{name}_activation must be None, 'silu' or 'sigmoid', but is {value!r}"
                )
        _check.has_columns("x", self.x)
        _check.matches("u", self.u, self.x)
        width, groups = self.x.shape[-1], self.groups
        if groups < 1 or is_known(width % groups != 0):
            raise _check.error(
                f"groups must be a positive divisor of the width {width}, but is {groups}"
            )
        for name, parameter in (("weight", self.weight), ("bias", self.bias)):
            if parameter is None:
                continue
            if all(shapes_differ(parameter.shape, [size]) for size in (width, groups)):
                raise _check.error(
                    f"{name} must have shape [{width}], a value per column, or [{groups}], "
                    f"a value per group, but has {list(parameter.shape)}"
                )
            _check.parameter(name, parameter, self.x)
        _check.eps(self.eps)
        _check.dropout_ratio(self.ratio)

    def empty_outputs(self) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        self.check()
        *leading, width = self.x.shape
        columns = width * (1 + self.concat_u + self.concat_x)
        statistic = [*leading, self.groups] if self.groups > 1 else leading
        return (
            self.x.new_empty([*leading, columns]),
            *empty_statistics(self.x, statistic, rms=False),
            empty_mask(self.x, math.prod(leading), columns, self.ratio),
        )

    def in_groups(self, tensor: Tensor) -> Tensor:
        return tensor.unflatten(-1, (self.groups, tensor.shape[-1] // self.groups))

    def grouped_parameters(self) -> list[Tensor | None]:
        return [None if each is None else self.in_groups(each) for each in (self.weight, self.bias)]


def _fake_forward(*arguments: Any) -> tuple[Tensor, ...]:
    gate = _Gate(*arguments[:6], *arguments[7:])
    _check.seed(arguments[6], gate.x)
    return gate.empty_outputs()


def _forward_formula(*arguments: Any) -> tuple[Tensor, ...]:
    like_y, like_statistic, _, _ = _fake_forward(*arguments)
    gate = _Gate(*arguments[:6], *arguments[7:])
    x, u = widen(gate.x), widen(gate.u)
    norm = normalize(gate.in_groups(x), gate.eps)
    normed = affine(norm.values, *gate.grouped_parameters()).flatten(-2)
    y = _activate(gate.u_activation, u) * normed
    if gate.concat_x:
        y = torch.cat([x, y], -1)
    if gate.concat_u:
        y = torch.cat([_activate(gate.concat_u_activation, u), y], -1)
    mask = draw_mask(y, gate.ratio, arguments[6])
    return (
        shaped_as(apply_mask(y, mask, gate.ratio), like_y),
        shaped_as(norm.mean, like_statistic),
        shaped_as(norm.var, like_statistic),
        mask,
    )


def _fake_backward(d_out: Tensor, *arguments: Any) -> tuple[Tensor, ...]:
    x, u, weight, bias, mean, var, mask, *options, wanted, own_dtypes = arguments
    saved = {"d_out": d_out, "mean": mean, "var": var, "mask": mask}
    _check.all_match(saved, _Gate(x, u, weight, bias, *options).empty_outputs())
    return (
        empty_gradient(x, wanted & 1),
        empty_gradient(u, wanted & 2),
        empty_parameter_gradient(weight, x, wanted & 4, own_dtypes),
        empty_parameter_gradient(bias, x, wanted & 8, own_dtypes),
    )


def _backward_formula(d_out: Tensor, *arguments: Any) -> tuple[Tensor, ...]:
    """Takes the statistics afresh from x, so that it can be differentiated."""
    d_x, d_u, d_weight, d_bias = _fake_backward(d_out, *arguments)
    x, u, weight, bias, _, _, mask, *options, wanted, _ = arguments
    gate = _Gate(x, u, weight, bias, *options)
    u, width = widen(u), x.shape[-1]
    weight, bias = gate.grouped_parameters()
    d_parts = apply_mask(widen(d_out), mask, gate.ratio)
    d_gate = d_parts.narrow(-1, width * (gate.concat_u + gate.concat_x), width)
    d_normed = gate.in_groups(d_gate * _activate(gate.u_activation, u))
    norm = normalize(gate.in_groups(x), gate.eps)

    if wanted & 1:
        total = normalize_backward(affine(d_normed, weight, None), norm).flatten(-2)
        if gate.concat_x:
            total = total + d_parts.narrow(-1, width * gate.concat_u, width)
        d_x = shaped_as(total, d_x)
    if wanted & 2:
        normed = affine(norm.values, weight, bias).flatten(-2)
        total = _activate_backward(gate.u_activation, u, d_gate * normed)
        if gate.concat_u:
            d_copy = d_parts.narrow(-1, 0, width)
            total = total + _activate_backward(gate.concat_u_activation, u, d_copy)
        d_u = shaped_as(total, d_u)
    if wanted & 4 and weight is not None:
        d_weight = shaped_as((d_normed * norm.values).sum_to_size(weight.shape), d_weight)
    if wanted & 8 and bias is not None:
        d_bias = shaped_as(d_normed.sum_to_size(bias.shape), d_bias)
    return d_x, d_u, d_weight, d_bias


class NormMultiplyDropout(Node):
    inputs = 4

    @staticmethod
    def forward(ctx: Any, *arguments: Any) -> Tensor:
        x, u, weight, bias, (options, (y, mean, var, mask)) = arguments
        ctx.save_for_backward(x, u, weight, bias, mean, var, mask)
        ctx.set_materialize_grads(False)
        ctx.options = options[:2] + options[3:]  # The mask stands for the seed.
        return y

    @staticmethod
    def backward(ctx: Any, d_out: Tensor | None) -> tuple[Tensor | None, ...]:
        if d_out is None:
            return (None,) * 5
        return _backward.gradients(ctx.needs_input_grad, d_out, *ctx.saved_tensors, *ctx.options)


_forward = Operator(
    "norm_multiply_dropout_forward(Tensor x, Tensor u, Tensor? weight, Tensor? bias, "
    f"float eps=1e-05, float dropout_ratio=0., Tensor? seed=None, {_OPTIONS}) "
    "-> (Tensor y, Tensor mean, Tensor var, Tensor mask)",
    fake=_fake_forward,
    formula=_forward_formula,
    node=NormMultiplyDropout,
    trace=with_seed,
)
_backward = Operator(
    "norm_multiply_dropout_backward(Tensor d_out, Tensor x, Tensor u, Tensor? weight, "
    "Tensor? bias, Tensor mean, Tensor var, Tensor mask, float eps=1e-05, float dropout_ratio=0., "
    f"{_OPTIONS}, int wanted=15, bool parameter_dtypes=False) "
    "-> (Tensor d_x, Tensor d_u, Tensor d_weight, Tensor d_bias)",
    fake=_fake_backward,
    formula=_backward_formula,
)


def norm_multiply_dropout(
    x: Tensor,
    u: Tensor,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
    dropout_ratio: float = 0.0,
    *,
    training: bool = True,
    seed: Tensor | None = None,
    u_activation: str | None = None,
    groups: int = 1,
    concat_u: bool = False,
    concat_u_activation: str | None = None,
    concat_x: bool = False,
) -> Tensor:
    """`dropout(cat([concat_u_activation(u)?, x?, u_activation(u) * norm(x)], -1))` in one pass.

    `norm` is layer norm over the last dimension, or over each of `groups` equal parts of it.
    `weight` and `bias` have a value per column or per group. Activations are None, "silu" or
    "sigmoid". `seed` is a one-element int64 tensor, drawn from PyTorch's generator when absent.
    """
    if not training:
        _check.dropout_ratio(dropout_ratio)
        dropout_ratio = 0.0
    if not (isinstance(x, Tensor) and isinstance(u, Tensor)):
        _check.tensors(x=x, u=u)
    if any_autocast_enabled() and x.dtype in FLOATS and u.dtype in FLOATS:
        _check.storages(x=x, u=u, weight=weight, bias=bias)
        dtype = torch.promote_types(x.dtype, u.dtype)
        x, u, weight, bias = x.to(dtype), u.to(dtype), beside(weight, dtype), beside(bias, dtype)
    options = (u_activation, groups, concat_u, concat_u_activation, concat_x)
    return _forward(x, u, weight, bias, eps, dropout_ratio, seed, *options)[0]
