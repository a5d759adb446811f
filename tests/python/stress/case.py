"""One random call, and how it runs on a device and by its definition."""

import contextlib
from collections.abc import Callable
from typing import NamedTuple

import attending
import products
import tables
import torch
from torch.utils._pytree import tree_leaves, tree_map_only

_TF32_EPS = 2**-10


class Case(NamedTuple):
    """Both `ours` and `formula` take `arguments` and `options`, whose tensors are on the CPU."""

    ours: Callable
    formula: Callable
    arguments: tuple
    options: dict
    route: str = ""
    tf32: bool = False
    autocast: torch.dtype | None = None
    # The epsilon of values that are narrowed between steps, such as a tensor core's factors.
    narrowing: float = 0.0
    # The length of the longest sum that BLAS or tensor cores take.
    chain: int = 0
    # How many units in the last place the results' own rounding may cost.
    units: float = 0.5
    # Whether BLAS takes a whole sum, which the CPU splits by the number of threads.
    sums_in_blas: bool = False
    # From our outputs to more options for the formula.
    lend: Callable = lambda outputs: {}
    # Whether the call writes to its arguments.
    writes: bool = False

    @property
    def tensors(self):
        return [
            each for each in tree_leaves((self.arguments, self.options)) if torch.is_tensor(each)
        ]

    def converted(self, convert):
        arguments, options = tree_map_only(torch.Tensor, convert, (self.arguments, self.options))
        return self._replace(arguments=arguments, options=options)

    def __str__(self):
        shown = self.converted(_describe)
        return (
            f"{shown.arguments} {shown.options} "
            f"route={self.route!r} tf32={self.tf32} autocast={self.autocast}"
        )


def on_tensor_cores(draw, case, chain):
    """Factors have autocast's dtype. On a GPU they otherwise have the input's, or are TF32."""
    case = case._replace(chain=max(case.chain, chain, 1))
    if draw.dtype == torch.float32 and draw.chance(0.25):
        dtype = draw.one_of(torch.float16, torch.bfloat16)
        return case._replace(autocast=dtype, narrowing=torch.finfo(dtype).eps)
    if draw.device == "cpu":
        return case
    if draw.dtype == torch.float32 and draw.chance(0.5):
        return case._replace(tf32=True, narrowing=_TF32_EPS)
    return case._replace(narrowing=torch.finfo(draw.dtype).eps)


def _describe(tensor):
    placement = f"strides {list(tensor.stride())} from {tensor.storage_offset()}"
    return f"{tensor.dtype}{list(tensor.shape)} {placement}{' trained' * tensor.requires_grad}"


def storage_of(tensor):
    """As bytes, the gaps between its elements included."""
    return torch.empty(0, dtype=torch.uint8, device=tensor.device).set_(tensor.untyped_storage())


def copied_to(device, tensor):
    """A leaf with the same strides and offset, in a storage of the same size."""
    storage = storage_of(tensor).to(device, non_blocking=True, copy=True).untyped_storage()
    copy = torch.empty(0, dtype=tensor.dtype, device=device)
    copy.set_(storage, tensor.storage_offset(), tensor.shape, tensor.stride())
    return (copy.conj() if tensor.is_conj() else copy).requires_grad_(tensor.requires_grad)


def in_double(tensor):
    return products.exact(tensor) if tensor.is_floating_point() or tensor.is_complex() else tensor


class Step(NamedTuple):
    outputs: list
    incoming: list
    gradients: list

    @property
    def results(self):
        return [*self.outputs, *self.gradients]


def _step(function, case, incoming_for, around_forward):
    leaves = [each for each in case.tensors if each.requires_grad]
    with around_forward:
        outputs = tree_leaves(function(*case.arguments, **case.options))
    incoming = incoming_for(outputs)
    used = [pair for pair in zip(outputs, incoming, strict=True) if pair[0].requires_grad]
    used = [pair for pair in used if pair[1] is not None]
    gradients = [None] * len(leaves)
    if used and leaves:
        ends, grads = zip(*used, strict=True)
        gradients = torch.autograd.grad(ends, leaves, grads, allow_unused=True)
    gradients = [
        torch.zeros_like(leaf) if gradient is None else gradient
        for leaf, gradient in zip(leaves, gradients, strict=True)
    ]
    return Step([each.detach() for each in outputs], incoming, gradients)


@contextlib.contextmanager
def _deterministic_algorithms():
    torch.use_deterministic_algorithms(True, warn_only=True)
    try:
        yield
    finally:
        torch.use_deterministic_algorithms(False)


def run_ours(case, device, incoming_for):
    """`case` is on that device."""
    cast = torch.autocast(device, case.autocast) if case.autocast else contextlib.nullcontext()
    # On a GPU, ATen's sum of a table's gradient is repeatable only on request.
    is_atens = device == "cuda" and case.route == "portable"
    repeatable = _deterministic_algorithms() if is_atens else contextlib.nullcontext()
    with tables.taking(case.route), attending.tf32(case.tf32), repeatable:
        return _step(case.ours, case, incoming_for, cast)


def run_formula(case, outputs, incoming):
    exact = case._replace(options=case.options | case.lend(outputs)).converted(in_double)
    grads = tree_map_only(torch.Tensor, in_double, incoming)
    return _step(case.formula, exact, lambda _: grads, contextlib.nullcontext()).results


def draw_incoming(draw, outputs):
    """A gradient for each output, on the CPU. Of several, some may have none."""
    return [
        draw.laid_out(
            torch.randn(each.shape, dtype=each.dtype)
            if each.is_complex()
            else draw.values(each.shape, each.dtype)
        )
        if each.requires_grad and (index == 0 or draw.chance(0.8))
        else None
        for index, each in enumerate(outputs)
    ]
