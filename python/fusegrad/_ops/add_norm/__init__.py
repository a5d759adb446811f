"""Dropout, residual and norm in one pass."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ..._core.declaration import Output
from ..._core.declare import declare
from ..._core.dtypes import widen
from ..._core.fields import FLOAT, Sizes, beside, like, one_of, result, tensor, wide
from ..dropout import Dropping, DroppingGradients, ratio_in_effect
from ..dropout.mask import apply_mask
from ..layer_norm.normalize import affine, normalize


@declare("add_norm_forward")
class AddNorm(Dropping):
    x: Tensor = tensor("*rows d", FLOAT, grad=True)
    residual: Tensor = tensor("*rows d", beside("x"), grad=True)
    weight: Tensor | None = tensor("d", beside("x"), grad=True)
    bias: Tensor | None = tensor("d", beside("x"), grad=True)
    eps: float = 1e-5
    dropout_ratio: float = 0.0
    seed: Tensor | None = None
    rms: bool = False

    y: Tensor = result("*rows d", like("x"))
    total: Tensor = result("*rows d", like("residual"))
    mean: Tensor = result("*rows", wide("x"), grad=False, only_if=lambda call: not call.rms)
    var: Tensor = result("*rows", wide("x"), grad=False)
    mask: Tensor = result("bytes", one_of(torch.uint8), grad=False)

    splits = ("*rows",)

    class Backward(DroppingGradients):
        takes = """d_y d_total? total weight bias mean var mask eps dropout_ratio rms
                   wanted parameter_dtypes"""

        def forward_call(self, **_: Any) -> Any:
            """Neither term is saved. Any two with that total have the same gradients."""
            zeros = self.total.new_zeros((), dtype=self.d_y.dtype).expand(self.d_y.shape)
            return super().forward_call(x=zeros, residual=self.total)

    def formula(self) -> tuple[Tensor, ...]:
        dropped, mask = self.drop(widen(self.x))
        total = dropped + widen(self.residual)
        source = total
        if total.dtype != self.residual.dtype:
            # The norm is of the rounded total, but its gradient is not rounded on the way back.
            source = total + (widen(total.to(self.residual.dtype)) - total).detach()
        norm = normalize(source, self.eps, not self.rms)
        return affine(norm.values, self.weight, self.bias), total, norm.mean, norm.var, mask

    def sizes(self) -> Sizes:
        self.check.at_least_dimensions("x", self.x)
        return {"bytes": self.mask_size(self.x.shape[-1])}

    def check_options(self) -> None:
        self.check.eps(self.eps)
        super().check_options()

    def remember(self, ctx: Any, outputs: Any) -> None:
        ctx.x_dtype = self.x.dtype
        ctx.gradients_are_equal = self.dropout_ratio == 0 and self.residual.dtype == self.x.dtype
        if not any(ctx.needs_input_grad[:2]):
            ctx.mark_non_differentiable(outputs[1])

    @classmethod
    def backward(cls, ctx: Any, *incoming: Any) -> Any:
        (d_y, d_total), needs = incoming, ctx.needs_input_grad
        if d_y is None:
            call, d_x = cls.node.restore(ctx), d_total if needs[0] else None
            if d_x is not None and not ctx.gradients_are_equal:
                d_x = apply_mask(widen(d_x), call.mask, call.dropout_ratio).to(ctx.x_dtype)
            return d_x, d_total if needs[1] else None, None, None
        # One tensor can serve as both.
        shared = needs[0] and needs[1] and ctx.gradients_are_equal
        gradients = cls.node.gradients(ctx, (False, *needs[1:]) if shared else needs, incoming)
        return gradients[shared], *gradients[1:]


@declare("add_norm_inplace")
class AddNormInPlace(Dropping):
    """Only its kernel works in place. Elsewhere backward needs a total that nothing overwrites."""

    x: Tensor = tensor()
    residual: Tensor = tensor(written=True)
    weight: Tensor | None = tensor(dtype=beside("x"))
    bias: Tensor | None = tensor(dtype=beside("x"))
    eps: float = 1e-5
    dropout_ratio: float = 0.0
    seed: Tensor | None = None
    rms: bool = False

    y: Tensor = result()

    check = AddNorm.check

    def outputs(self) -> list[Output]:
        return AddNorm(**self.arguments()).outputs()[:1]

    def evaluate(self) -> Tensor:
        return self._copy_total(AddNorm(**self.arguments()).evaluate())

    def differentiate(self) -> Tensor:
        return self._copy_total(AddNorm(**self.arguments()).run())

    run_on_shards = differentiate

    def _copy_total(self, outputs: Sequence[Tensor]) -> Tensor:
        self.check.distinct_elements("residual", self.residual)
        # Where sizes depend on data, only the view tells a tracer that they are equal.
        self.residual.copy_(outputs[1].expand(self.residual.shape))
        return outputs[0]


def add_norm(
    x: Tensor,
    residual: Tensor,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
    dropout_ratio: float = 0.0,
    *,
    training: bool = True,
    seed: Tensor | None = None,
    kind: str = "layer",
    inplace: bool = False,
) -> tuple[Tensor, Tensor]:
    """Dropout, a residual connection and a norm in one pass. Returns `(y, total)`.

        total = dropout(x) + residual
        y = norm(total) * weight + bias

    `kind` is "layer" or "rms", and the norm is over the last dimension. It is taken after `total`
    has been rounded to its dtype. `training` and `seed` are as in `norm_multiply_dropout`.

    With `inplace`, `total` is written into `residual`, which may overlap `x` but not itself. That
    saves memory only where no gradient is needed, because backward must keep a total that the next
    layer does not overwrite.

    Shapes: `x`, `residual` and both results are `[..., D]`, and `weight` and `bias` are `[D]`. `y`
    has the dtype of `x`, and `total` that of `residual`, which may be float32 beside a 16-bit `x`.

    >>> fusegrad.add_norm(torch.tensor([1.0, 3.0]), torch.tensor([1.0, 1.0]), eps=0.0)
    (tensor([-1.,  1.]), tensor([2., 4.]))
    """
    if kind not in ("layer", "rms"):
        raise AddNorm.check.error(f"kind must be 'layer' or 'rms', but is {kind!r}")
    ratio = ratio_in_effect(AddNorm.check, dropout_ratio, training)
    arguments = (x, residual, weight, bias, eps, ratio, seed, kind == "rms")
    if not inplace:
        return AddNorm(*arguments).apply()[:2]
    return AddNormInPlace(*arguments).apply(), residual
