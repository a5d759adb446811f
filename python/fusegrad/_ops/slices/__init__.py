"""Slices of a tensor, and their gradients in one pass."""

import functools
from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_compiling

from ..._core.aliases import aliases
from ..._core.checks import Check
from ..._core.declaration import Labels, Output
from ..._core.declare import SymInt, composite, declare, library
from ..._core.dtypes import FLOATS, widen
from ..._core.fields import result, tensor
from ..._core.operator import Operator, Shards, records_gradients
from ..._core.routing import traces_formulas
from ..._core.torch_private import transforms_active
from .ranges import Range, check_dim, padded, sliced_shape, view, whole_range


class _Padding(Operator):
    """Puts gradients into a tensor of zeros. Ranks may split any dimension but the sliced one."""

    input_sizes: Sequence[int]
    dim: int

    def outputs(self) -> list[Output]:
        self.check_options()
        return [Output(self.input_sizes, self.first_tensor().dtype)]

    def labels(self) -> dict[str, Labels]:
        rank = len(self.input_sizes)
        labels = [None if dim == self.dim % rank else dim for dim in range(rank)]
        return {self.names[0]: labels, "d_input": labels}

    def on_shards(self, shards: Shards) -> Any:
        local = shards.split(self)
        sizes = zip(shards.labels["d_input"], self.input_sizes, strict=True)
        local.input_sizes = [shards.extent(*each)[1] for each in sizes]
        return shards.join(local.run())

    def read_in_backward(self) -> tuple[str, ...]:
        return ()


@declare("slice_backward")
class SliceBackward(_Padding):
    grad: Tensor = tensor(grad=True)
    input_sizes: Sequence[SymInt]
    dim: int
    start: SymInt | None
    end: SymInt | None
    step: SymInt

    d_input: Tensor = result()

    def formula(self) -> Tensor:
        return padded(self.grad, self.input_sizes, self.dim, *self._range())

    def check_options(self) -> None:
        shape = sliced_shape(self.check, self.input_sizes, self.dim, *self._range())
        self.check.shape("grad", self.grad, shape)

    @classmethod
    def backward(cls, ctx: Any, *incoming: Any) -> Any:
        call = cls.node.restore(ctx)
        return (view(incoming[0], call.dim, *call._range()),)

    def _range(self) -> Range:
        return whole_range(self.check, self.start, self.end, self.step)


@declare("slice_backward_out")
class SliceBackwardOut(Operator):
    grad: Tensor = tensor()
    input_sizes: Sequence[SymInt]
    dim: int
    start: SymInt | None
    end: SymInt | None
    step: SymInt
    out: Tensor = tensor(written=True)

    check = SliceBackward.check

    def outputs(self) -> list[Output]:
        self.check.matches("out", self.out, self._apart().fake(), self.input_sizes)
        return []

    def evaluate(self) -> None:
        self._copy(self._apart().evaluate())

    def differentiate(self) -> None:
        self._copy(self._apart().run())

    run_on_shards = differentiate

    def _apart(self) -> SliceBackward:
        return SliceBackward(self.grad, self.input_sizes, self.dim, self.start, self.end, self.step)

    def _copy(self, values: Tensor) -> None:
        self.check.matches("out", self.out, values, values.shape)
        self.check.distinct_elements("out", self.out)
        self.out.copy_(values)


@declare("slices_backward")
class SlicesBackward(_Padding):
    grads: Sequence[Tensor]
    input_sizes: Sequence[SymInt]
    dim: int
    starts: Sequence[SymInt]
    ends: Sequence[SymInt]
    steps: Sequence[SymInt]

    d_input: Tensor = result()

    check = Check("slices")

    def formula(self) -> Tensor:
        slices = zip(self.grads, self.starts, self.ends, self.steps, strict=True)
        terms = (padded(widen(grad), self.input_sizes, self.dim, *each) for grad, *each in slices)
        return functools.reduce(torch.add, terms)

    def first_tensor(self) -> Tensor:
        if not self.grads:
            raise self.check.error("grads must have at least one tensor, but has none")
        return self.grads[0]

    def check_options(self) -> None:
        check, first, bounds = self.check, self.first_tensor(), (self.starts, self.ends, self.steps)
        if any(len(each) != len(self.grads) for each in bounds):
            raise check.error(
                f"each list of bounds must have as many entries as grads, {len(self.grads)}, "
                f"but they have {[len(each) for each in bounds]}"
            )
        check.dtype("grads", first, *FLOATS)
        for index, (grad, *each) in enumerate(zip(self.grads, *bounds, strict=True)):
            shape = sliced_shape(check, self.input_sizes, self.dim, *each)
            check.matches(f"grad {index}", grad, first, shape)


# `is_grads_batched` loops over an operator that has no rule, but cannot if it takes a list.
library.impl("slices_backward", lambda *arguments: SlicesBackward(*arguments).evaluate(), "Batched")


@aliases(grad_output="grad")
def slice_backward(
    grad: Tensor,
    input_sizes: Sequence[int],
    dim: int,
    start: int | None,
    end: int | None,
    step: int | None,
    *,
    out: Tensor | None = None,
) -> Tensor:
    """As ATen's: the gradient of a tensor, given that of one of its slices.

        d_input = zeros(input_sizes)
        d_input[..., start:end:step, ...] = grad

    Unlike ATen's, it does not broadcast `grad` or resize `out`. `out` may have any strides, and may
    overlap `grad`.

    Shapes: `grad` is `input_sizes`, but has the slice's length along `dim`.

    >>> fusegrad.slice_backward(torch.ones(2), [5], 0, 1, None, 2)
    tensor([0., 1., 0., 1., 0.])
    """
    check = SliceBackward.check
    check.tensor("grad", grad)
    where = (input_sizes, check.integer("dim", dim), *whole_range(check, start, end, step))
    call = SliceBackward(grad, *where) if out is None else SliceBackwardOut(grad, *where, out)
    if grad.dtype in FLOATS:
        values = call.run()
    else:
        call.check_tensors()
        values = call.evaluate()
    return values if out is None else out


def _views(input: Tensor, dim: int, *bounds: Sequence[int]) -> tuple[Tensor, ...]:
    return tuple([view(input, dim, *each) for each in zip(*bounds, strict=True)])


class Slices(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, input: Tensor, dim: int, bounds: Any) -> tuple[Tensor, ...]:
        ctx.sizes, ctx.dim, ctx.bounds = input.shape, dim, bounds
        ctx.set_materialize_grads(False)
        return _views(input, dim, *bounds)

    @staticmethod
    def backward(ctx: Any, *incoming: Tensor | None) -> tuple[Tensor | None, None, None]:
        present = [each for each in zip(incoming, *ctx.bounds, strict=True) if each[0] is not None]
        if not present:
            return None, None, None
        grads, *bounds = zip(*present, strict=True)
        return SlicesBackward.compute(list(grads), ctx.sizes, ctx.dim, *bounds), None, None


def _recorded_views(input: Tensor, dim: int, *bounds: Sequence[int]) -> Sequence[Tensor]:
    if input.dtype in FLOATS and records_gradients(input) and not transforms_active():
        return Slices.apply(input, dim, bounds)
    return _views(input, dim, *bounds)


# Were Dynamo to trace the function itself, it would make zeros for the absent gradients.
recorded_views_later = composite(
    "_slices(Tensor(a -> *) input, int dim, SymInt[] starts, SymInt[] ends, SymInt[] steps) "
    "-> Tensor(a)[]",
    _recorded_views,
)


def slices(input: Tensor, dim: int, ranges: Iterable[slice]) -> tuple[Tensor, ...]:
    """The views of `input` that `ranges` select along `dim`. They may overlap or leave gaps.

        views[i] = input[..., ranges[i], ...]

    `ranges` holds Python slices with positive steps. PyTorch gives each slice a gradient of the
    whole tensor's size, and adds those pairwise. Here they are summed in one pass, which writes
    each element once.

    As with `torch.split`, a view that records gradients must not be modified in place, or used
    after `input` has been. The views are PyTorch's own for integer and complex tensors, under
    `torch.func`, in forward mode, and where they leave a compiled graph.

    Shapes: each view is as `input`, but for its length along `dim`.

    >>> fusegrad.slices(torch.arange(4.0), 0, [slice(2), slice(1, None, 2)])
    (tensor([0., 1.]), tensor([1., 3.]))
    """
    check = SlicesBackward.check
    check.tensor("input", input)
    dim = check.integer("dim", dim)
    check_dim(check, "the shape of input", input.shape, dim)
    if not isinstance(ranges, Iterable):
        raise check.error(f"ranges must be a sequence of slices, but is {type(ranges).__name__}")
    triples = []
    for each in ranges:
        if not isinstance(each, slice):
            raise check.error(f"ranges must hold only slices, but holds {type(each).__name__}")
        triples.append(whole_range(check, each.start, each.stop, each.step))
    if not triples:
        return ()
    bounds = zip(*triples, strict=True)
    if not is_compiling():
        return tuple(_recorded_views(input, dim, *bounds))
    return tuple((_views if traces_formulas() else recorded_views_later)(input, dim, *bounds))
