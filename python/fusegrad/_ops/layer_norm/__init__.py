"""Layer norm and RMS norm, which share their dispatcher operators."""

from collections.abc import Sequence

import torch
from torch import Tensor

from ..._core.checks import Check
from ..._core.declare import SymInt, declare
from ..._core.dtypes import widen
from ..._core.fields import FLOAT, Sizes, beside, like, result, tensor, wide
from ..._core.gradients import Gradients
from ..._core.operator import Operator
from ..._core.symbolic import shapes_differ
from ..._core.torch_private import autocasts_to_float32
from .normalize import affine, normalize

LAYER_NORM_AUTOCASTS = autocasts_to_float32("aten::layer_norm")
_RMS_NORM_AUTOCASTS = autocasts_to_float32("aten::rms_norm")
_LAYER_CHECK, _RMS_CHECK = Check("layer_norm"), Check("rms_norm")


@declare("layer_norm_forward")
class LayerNorm(Operator):
    input: Tensor = tensor("*rows *row", FLOAT, grad=True)
    weight: Tensor | None = tensor("*row", beside("input"), grad=True)
    bias: Tensor | None = tensor("*row", beside("input"), grad=True)
    normalized_shape: Sequence[SymInt]
    eps: float = 1e-5
    rms: bool = False
    weight_offset: float = 0.0

    y: Tensor = result("*rows *row", like("input"))
    mean: Tensor = result("*rows", wide("input"), grad=False, only_if=lambda call: not call.rms)
    var: Tensor = result("*rows", wide("input"), grad=False)

    splits = ("*rows",)
    check = property(lambda call: _RMS_CHECK if call.rms else _LAYER_CHECK)

    class Backward(Gradients):
        takes = """d_out input weight bias mean var normalized_shape eps rms weight_offset
                   wanted parameter_dtypes"""
        widens = ("weight", "bias")

    def formula(self) -> tuple[Tensor, ...]:
        def in_rows(values: Tensor) -> Tensor:
            return widen(values).flatten(-len(self.normalized_shape))

        norm = normalize(in_rows(self.input), self.eps, not self.rms)
        weight = None if self.weight is None else in_rows(self.weight) + self.weight_offset
        bias = None if self.bias is None else in_rows(self.bias)
        return affine(norm.values, weight, bias), norm.mean, norm.var

    def sizes(self) -> Sizes:
        shape, row = list(self.input.shape), list(self.normalized_shape)
        if not row or shapes_differ(shape[-len(row) :], row):
            raise self.check.error(
                f"normalized_shape must be one or more trailing sizes of input {shape}, "
                f"but is {row}"
            )
        return {"*row": shape[-len(row) :]}

    def check_options(self) -> None:
        self.check.eps(self.eps)

    def autocast(self) -> None:
        kind = self.input.device.type
        float32_on = _RMS_NORM_AUTOCASTS if self.rms else LAYER_NORM_AUTOCASTS
        widens = kind in float32_on and torch.is_autocast_enabled(kind)
        if widens and self.input.is_floating_point():
            self.input = widen(self.input)
        super().autocast()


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
    """As `torch.nn.functional.layer_norm`.

        y = (input - mean) / sqrt(var + eps) * weight + bias

    The mean and the biased variance are over the trailing dimensions `normalized_shape`.

    Shapes: `input` and `y` are `[..., *normalized_shape]`. `weight` and `bias` are
    `normalized_shape`, and may be float32 beside a 16-bit `input`.

    >>> fusegrad.layer_norm(torch.tensor([[1.0, 3.0]]), 2, eps=0.0)
    tensor([[-1.,  1.]])
    """
    return LayerNorm(input, weight, bias, _sizes(normalized_shape), eps).apply()[0]


def rms_norm(
    input: Tensor,
    normalized_shape: int | Sequence[int],
    weight: Tensor | None = None,
    eps: float | None = None,
    *,
    weight_offset: float = 0.0,
) -> Tensor:
    """As `torch.nn.functional.rms_norm`, with `weight + weight_offset` as the scale.

        y = input / sqrt(mean(input²) + eps) * (weight + weight_offset)

    As there, `eps` defaults to the machine epsilon of float32, or of float64 for float64 input.
    `weight_offset` serves models that store the scale less one, and is ignored without a `weight`.

    Shapes: as in `layer_norm`.

    >>> fusegrad.rms_norm(torch.tensor([[1.0, 7.0]]), 2)
    tensor([[0.2000, 1.4000]])
    """
    if eps is None:
        eps = default_rms_eps(input.dtype if isinstance(input, Tensor) else torch.float32)
    shape = _sizes(normalized_shape)
    return LayerNorm(input, weight, None, shape, eps, True, weight_offset).apply()[0]
