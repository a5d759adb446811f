"""The variance and mean over any dimensions."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from ..._core.aliases import aliases
from ..._core.declaration import Labels, Output
from ..._core.declare import declare
from ..._core.fields import FLOAT, Sizes, like, result, tensor
from ..._core.gradients import Gradients
from ..._core.operator import Operator
from ..._core.symbolic import greater, is_known
from ..layer_norm.normalize import half_distances


@declare("var_mean_forward")
class VarMean(Operator):
    input: Tensor = tensor(dtype=FLOAT, grad=True)
    dims: Sequence[int]
    correction: float = 1.0
    keepdim: bool = False

    var: Tensor = result("*kept", like("input"))
    mean: Tensor = result("*kept", like("input"))

    class Backward(Gradients):
        takes = "input d_var? d_mean? dims correction keepdim"

        def empty(self, output: Output) -> Tensor:
            """The kernel keeps the order of the input's dimensions in memory."""
            return torch.empty_like(self.input)

    def formula(self) -> tuple[Tensor, Tensor]:
        reduced = self._reduced()
        count = math.prod([self.input.shape[dim] for dim in reduced])
        divisor = 0 if is_known(count == 0) else greater(count - self.correction, 0)
        # Each term is divided before it is added, so that only a result can overflow.
        halves, pivot = half_distances(self.input, reduced)
        parts = greater(count, 1)
        # Centring again removes the rounding of a large mean.
        offset = _total(halves / parts, reduced) / (count / parts)
        halves = halves - offset
        var = 4 * _total(halves * (halves / parts), reduced) / (divisor / parts)
        return var, pivot + 2 * offset

    def sizes(self) -> Sizes:
        return {"*kept": [1 if dim is None else self.input.shape[dim] for dim in self._kept()]}

    def labels(self) -> dict[str, Labels]:
        kept = self._kept()
        of_input = [dim if dim in kept else None for dim in range(self.input.dim())]
        return {"input": of_input, "var": kept, "mean": kept}

    def _reduced(self) -> list[int]:
        rank = max(self.input.dim(), 1)
        for dim in self.dims:
            self.check.dim(dim, rank)
        named = {dim % rank for dim in self.dims}
        if len(named) != len(self.dims):
            raise self.check.error(f"dim must name each dimension once, but is {list(self.dims)}")
        return [dim for dim in range(self.input.dim()) if dim in named or not named]

    def _kept(self) -> list[int | None]:
        """For each dimension of a result, the input's. None for one that `keepdim` leaves."""
        reduced = self._reduced()
        dims = [None if dim in reduced else dim for dim in range(self.input.dim())]
        return [dim for dim in dims if self.keepdim or dim is not None]


def _total(values: Tensor, reduced: list[int]) -> Tensor:
    """Over several dimensions at once, ATen may keep one running sum, whose error grows."""
    for dim in reduced:
        values = values.sum(dim, keepdim=True)
    return values


@aliases(axis="dim", keepdims="keepdim")
def var_mean(
    input: Tensor,
    dim: int | Sequence[int] | None = None,
    unbiased: bool | None = None,
    keepdim: bool = False,
    *,
    correction: float | None = None,
) -> tuple[Tensor, Tensor]:
    """As `torch.var_mean`: the variance and the mean over `dim`, or over all dimensions.

        mean = sum(input) / count
        var = sum((input - mean)²) / max(count - correction, 0)

    `correction` defaults to 1. `unbiased`, which may also stand in place of `dim`, makes it 1 or 0.
    With no values, both results are NaN.

    Shapes: both results lack the dimensions `dim`, or with `keepdim` have size 1 there.

    >>> fusegrad.var_mean(torch.tensor([[1.0, 3.0]]), -1)
    (tensor([2.]), tensor([2.]))
    """
    if isinstance(dim, bool) and unbiased is None:
        dim, unbiased = None, dim
    if unbiased is not None and not isinstance(unbiased, bool):
        raise VarMean.check.error(f"unbiased must be a bool, but is {type(unbiased).__name__}")
    if unbiased is not None and correction is not None:
        raise VarMean.check.error("only one of unbiased and correction must be given, but both are")
    dims = () if dim is None else dim if isinstance(dim, Sequence) else (dim,)
    if any(isinstance(each, bool) for each in dims):
        raise VarMean.check.error(f"dim must be an integer or a sequence of them, but is {dim}")
    if correction is None:
        correction = 0 if unbiased is False else 1
    return VarMean(input, dims, float(correction), keepdim).run()
