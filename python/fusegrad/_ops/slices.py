"""Slices of a tensor, and their gradients in one pass."""

import functools
from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_compiling, is_dynamo_compiling

from .._routing import is_dtensor, needs_formula, traces_formulas
from .._torch_private import transforms_active
from .aliases import aliases
from .casts import widen
from .checks import FLOATS, Check, is_known
from .operator import Node, Operator, composite, records_gradients

_one = Check("slice_backward")
_many = Check("slices")
_slice = torch.ops.aten.slice.Tensor
_pad = torch.ops.aten.slice_backward.default

LARGEST = 2**63 - 1
_RANGE = "SymInt[] input_sizes, int dim, SymInt? start, SymInt? end, SymInt step"
_RANGES = "int dim, SymInt[] starts, SymInt[] ends, SymInt[] steps"

# A slice's start, end and step.
Range = tuple[int, int, int]


def _range(check: Check, start: Any, end: Any, step: Any) -> Range:
    """Fills in the defaults, and brings Python's unbounded integers within 64 bits."""
    start = 0 if start is None else check.integer("start", start)
    end = LARGEST if end is None else check.integer("end", end)
    step = 1 if step is None else check.integer("step", step)
    if step <= 0:
        raise check.error(f"step must be positive, but is {step}")
    return _saturated(start), _saturated(end), _saturated(step)


def _saturated(value: int) -> int:
    return LARGEST if value > LARGEST else -LARGEST if value < -LARGEST else value


def _for_aten(size: int, start: int, end: int, step: int) -> Range:
    """ATen overflows on a huge step, which selects what any step past the size does."""
    return start, end, step if step < 2**31 else min(step, size + 1)


def _view(input: Tensor, dim: int, *bounds: int) -> Tensor:
    return _slice(input, dim, *_for_aten(input.shape[dim], *bounds))


def _padded(grad: Tensor, sizes: Sequence[int], dim: int, *bounds: int) -> Tensor:
    return _pad(grad, sizes, dim, *_for_aten(sizes[dim], *bounds))


def _check_dim(check: Check, name: str, sizes: Sequence[int], dim: int) -> None:
    rank = len(sizes)
    if rank == 0:
        raise check.error(f"{name} must have at least one dimension, but is []")
    if not -rank <= dim < rank:
        raise check.error(f"dim must be in [{-rank}, {rank - 1}], but is {dim}")


def _sliced_shape(check: Check, sizes: Sequence[int], dim: int, *bounds: Any) -> list[int]:
    """Uses no comparison with the sliced size, which would tie a compiled graph to one side."""
    if any(is_known(size < 0) for size in sizes):
        raise check.error(f"input_sizes must not be negative, but is {list(sizes)}")
    _check_dim(check, "input_sizes", sizes, dim)
    start, end, step = _range(check, *bounds)
    # Dynamo makes the built-ins symbolic itself, and in 2.10 refuses PyTorch's on plain integers.
    least, most = (min, max) if is_dynamo_compiling() else (torch.sym_min, torch.sym_max)
    shape: list[Any] = list(sizes)
    size = sizes[dim]

    def clamped(bound: int) -> Any:
        if bound == LARGEST:
            return size
        return most(bound + size, 0) if bound < 0 else least(bound, size)

    shape[dim] = (most(clamped(end) - clamped(start), 0) + step - 1) // step
    return shape


def _fake_one(grad: Tensor, sizes: Sequence[int], *where: Any) -> Tensor:
    _one.shape("grad", grad, _sliced_shape(_one, sizes, *where))
    return grad.new_empty(sizes)


def _one_formula(grad: Tensor, sizes: Sequence[int], dim: int, *bounds: Any) -> Tensor:
    _one.shape("grad", grad, _sliced_shape(_one, sizes, dim, *bounds))
    return _padded(grad, sizes, dim, *_range(_one, *bounds))


def _fake_out(*arguments: Any) -> None:
    _one.matches("out", arguments[-1], _fake_one(*arguments[:-1]))


def _copy_out(result: Tensor, out: Tensor) -> None:
    _one.matches("out", out, result)
    _one.distinct_elements("out", out)
    _one.storages(out=out)
    out.copy_(result)


def slice_backward_and_copy(*arguments: Any) -> None:
    _copy_out(_slice_backward(*arguments[:-1]), arguments[-1])


class SliceBackward(Node):
    inputs = 1

    @staticmethod
    def forward(ctx: Any, *arguments: Any) -> Tensor:
        _, ((_, ctx.dim, *ctx.bounds), result) = arguments
        return result

    @staticmethod
    def backward(ctx: Any, incoming: Tensor) -> tuple[Tensor, None]:
        return _view(incoming, ctx.dim, *_range(_one, *ctx.bounds)), None


_slice_backward = Operator(
    f"slice_backward(Tensor grad, {_RANGE}) -> Tensor",
    fake=_fake_one,
    formula=_one_formula,
    node=SliceBackward,
)
_slice_backward_out = Operator(
    f"slice_backward_out(Tensor grad, {_RANGE}, Tensor(a!) out) -> ()",
    fake=_fake_out,
    formula=lambda *arguments: _copy_out(_one_formula(*arguments[:-1]), arguments[-1]),
    differentiate=slice_backward_and_copy,
)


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
    """As ATen's: zeros of shape `input_sizes`, with `grad` at `start:end:step` along `dim`.

    `out` may have any strides, and may overlap `grad`.
    """
    _one.tensor("grad", grad)
    if out is not None:
        _one.tensor("out", out)
    arguments = (grad, input_sizes, _one.integer("dim", dim), *_range(_one, start, end, step))
    if grad.dtype not in FLOATS:
        _one.storages(grad=grad)
        result = _one_formula(*arguments)
    # A tracer must see a write that has a gradient as the copy that it is.
    elif out is None or (is_compiling() and records_gradients((grad, out))):
        result = _slice_backward(*arguments)
    else:
        _slice_backward_out(*arguments, out)
        return out
    if out is None:
        return result
    _copy_out(result, out)
    return out


def _check_many(grads: Sequence[Tensor], sizes: Sequence[int], dim: int, *bounds: Any) -> None:
    if not grads:
        raise _many.error("grads must have at least one tensor, but has none")
    if any(len(each) != len(grads) for each in bounds):
        raise _many.error(
            f"each list of bounds must have as many entries as grads, {len(grads)}, "
            f"but they have {[len(each) for each in bounds]}"
        )
    _many.floating("grads", grads[0])
    for index, (grad, *each) in enumerate(zip(grads, *bounds, strict=True)):
        _many.device(f"grad {index}", grad, grads[0])
        _many.shape(f"grad {index}", grad, _sliced_shape(_many, sizes, dim, *each))
        _many.dtype(f"grad {index}", grad, grads[0].dtype, grads[0].dtype)


def _fake_many(grads: Sequence[Tensor], sizes: Sequence[int], *where: Any) -> Tensor:
    _check_many(grads, sizes, *where)
    return grads[0].new_empty(sizes)


def _many_formula(grads: Sequence[Tensor], sizes: Sequence[int], dim: int, *bounds: Any) -> Tensor:
    _check_many(grads, sizes, dim, *bounds)
    terms = (
        _padded(widen(grad), sizes, dim, *each) for grad, *each in zip(grads, *bounds, strict=True)
    )
    return functools.reduce(torch.add, terms).to(grads[0].dtype)


class ListOperator(Operator):
    """A backward operator whose tensors all come in its first argument."""

    def __call__(self, *arguments: Any) -> Any:
        return self.overload(*arguments) if is_compiling() else self._route(arguments)

    def _route(self, arguments: Sequence[Any]) -> Any:
        tensors = arguments[0]
        if is_dtensor(tensors[0]):
            return self.on_shards(arguments)
        if needs_formula(tensors[0]) or records_gradients(tensors):
            self.check.storages(grads=tensors)
            return self.formula(*arguments)
        return self._kernel(arguments)


_slices_backward = ListOperator(
    f"slices_backward(Tensor[] grads, SymInt[] input_sizes, {_RANGES}) -> Tensor",
    fake=_fake_many,
    formula=_many_formula,
)
# `is_grads_batched` loops over an operator that has no rule, but cannot if it takes a list.
torch.library.impl("fusegrad::slices_backward", "Batched", _many_formula)


def _views(input: Tensor, dim: int, *bounds: Sequence[int]) -> tuple[Tensor, ...]:
    return tuple([_view(input, dim, *each) for each in zip(*bounds, strict=True)])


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
        return _slices_backward(grads, ctx.sizes, ctx.dim, *bounds), None, None


def _recorded_views(input: Tensor, dim: int, *bounds: Sequence[int]) -> Sequence[Tensor]:
    if input.dtype in FLOATS and records_gradients((input,)) and not transforms_active():
        return Slices.apply(input, dim, bounds)
    return _views(input, dim, *bounds)


# Were Dynamo to trace the function itself, it would make zeros for the absent gradients.
_recorded_views_later = composite(
    f"_slices(Tensor(a -> *) input, {_RANGES}) -> Tensor(a)[]", _recorded_views
)


def slices(input: Tensor, dim: int, ranges: Iterable[slice]) -> tuple[Tensor, ...]:
    """The views of `input` that `ranges` select along `dim`. They may overlap or leave gaps.

    Their gradients are summed in one pass. As with `torch.split`, a view that records gradients
    must not be modified in place.
    """
    _many.tensor("input", input)
    dim = _many.integer("dim", dim)
    _check_dim(_many, "the shape of input", input.shape, dim)
    if not isinstance(ranges, Iterable):
        raise _many.error(f"ranges must be a sequence of slices, but is {type(ranges).__name__}")
    triples = []
    for each in ranges:
        if not isinstance(each, slice):
            raise _many.error(f"ranges must hold only slices, but holds {type(each).__name__}")
        triples.append(_range(_many, each.start, each.stop, each.step))
    if not triples:
        return ()
    bounds = zip(*triples, strict=True)
    if not is_compiling():
        return tuple(_recorded_views(input, dim, *bounds))
    return tuple((_views if traces_formulas() else _recorded_views_later)(input, dim, *bounds))
