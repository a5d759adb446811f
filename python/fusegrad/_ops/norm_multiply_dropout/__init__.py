"""The gate of an HSTU layer."""

import torch
from torch import Tensor

from ..._core.declare import declare
from ..._core.dtypes import FLOATS, widen
from ..._core.fields import FLOAT, Sizes, beside, like, one_of, result, tensor, wide
from ..._core.symbolic import is_known, shapes_differ
from ..dropout import Dropping, DroppingGradients, ratio_in_effect
from ..layer_norm.normalize import affine, normalize


def _activate(name: str | None, u: Tensor) -> Tensor:
    if name is None:
        return u
    return u * u.sigmoid() if name == "silu" else u.sigmoid()


@declare("norm_multiply_dropout_forward")
class Gate(Dropping):
    x: Tensor = tensor("*rows d", FLOAT, grad=True)
    u: Tensor = tensor("*rows d", like("x"), grad=True)
    weight: Tensor | None = tensor(dtype=beside("x"), grad=True)
    bias: Tensor | None = tensor(dtype=beside("x"), grad=True)
    eps: float = 1e-5
    dropout_ratio: float = 0.0
    seed: Tensor | None = None
    u_activation: str | None = None
    groups: int = 1
    concat_u: bool = False
    concat_u_activation: str | None = None
    concat_x: bool = False

    y: Tensor = result("*rows columns", like("x"))
    mean: Tensor = result("*rows *groups", wide("x"), grad=False)
    var: Tensor = result("*rows *groups", wide("x"), grad=False)
    mask: Tensor = result("bytes", one_of(torch.uint8), grad=False)

    splits = ("*rows",)

    class Backward(DroppingGradients):
        takes = """d_out x u weight bias mean var mask eps dropout_ratio u_activation groups
                   concat_u concat_u_activation concat_x wanted parameter_dtypes"""

    def formula(self) -> tuple[Tensor, ...]:
        def in_groups(values: Tensor) -> Tensor:
            return values.unflatten(-1, (self.groups, values.shape[-1] // self.groups))

        x, u = widen(self.x), widen(self.u)
        weight, bias = [
            each if each is None else in_groups(each) for each in (self.weight, self.bias)
        ]
        norm = normalize(in_groups(x), self.eps)
        y = _activate(self.u_activation, u) * affine(norm.values, weight, bias).flatten(-2)
        if self.concat_x:
            y = torch.cat([x, y], -1)
        if self.concat_u:
            y = torch.cat([_activate(self.concat_u_activation, u), y], -1)
        y, mask = self.drop(y)
        return y, norm.mean, norm.var, mask

    def sizes(self) -> Sizes:
        self.check.at_least_dimensions("x", self.x)
        columns = self.x.shape[-1] * (1 + self.concat_u + self.concat_x)
        groups = [self.groups] if self.groups > 1 else []
        return {"columns": columns, "*groups": groups, "bytes": self.mask_size(columns)}

    def check_options(self) -> None:
        check, width, groups = self.check, self.x.shape[-1], self.groups
        for name, value in (("u", self.u_activation), ("concat_u", self.concat_u_activation)):
            if value not in (None, "silu", "sigmoid"):
                raise check.error(
                    f"{name}_activation must be None, 'silu' or 'sigmoid', but is {value!r}"
                )
        if groups < 1 or is_known(width % groups != 0):
            raise check.error(
                f"groups must be a positive divisor of the width {width}, but is {groups}"
            )
        for name, given in (("weight", self.weight), ("bias", self.bias)):
            if given is not None and all(shapes_differ(given.shape, [n]) for n in (width, groups)):
                raise check.error(
                    f"{name} must have shape [{width}], a value per column, or [{groups}], "
                    f"a value per group, but has {list(given.shape)}"
                )
        check.eps(self.eps)
        super().check_options()

    def autocast(self) -> None:
        if self.x.dtype in FLOATS and self.u.dtype in FLOATS:
            dtype = torch.promote_types(self.x.dtype, self.u.dtype)
            self.x, self.u = self.x.to(dtype), self.u.to(dtype)
        super().autocast()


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
    """The gate of an HSTU layer, in one pass.

        gated = u_activation(u) * (norm(x) * weight + bias)
        y = dropout(cat([concat_u_activation(u) if concat_u, x if concat_x, gated], -1))

    `norm` is layer norm over the last dimension, or over each of `groups` equal parts of it.
    Activations are None, "silu" or "sigmoid". `x` and `u` have one dtype, except under autocast.

    `training=False` turns dropout off. `seed` is a one-element int64 tensor on the input's device
    or the CPU, and is drawn from PyTorch's generator when absent.

    Shapes: `x` and `u` are `[..., D]`, and `y` has D columns for each of its parts. `weight` and
    `bias` are `[D]` or `[groups]`.

    >>> fusegrad.norm_multiply_dropout(torch.tensor([1.0, 3.0]), torch.tensor([5.0, 7.0]), eps=0.0)
    tensor([-5.,  7.])
    """
    ratio = ratio_in_effect(Gate.check, dropout_ratio, training)
    options = (u_activation, groups, concat_u, concat_u_activation, concat_x)
    return Gate(x, u, weight, bias, eps, ratio, seed, *options).apply()[0]
