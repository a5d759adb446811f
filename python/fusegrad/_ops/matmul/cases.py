"""What a benchmark case of `matmul`, `dot` or `linear` is, and how it is built."""

import math
from dataclasses import dataclass, replace
from functools import partial

import torch
from torch import Tensor
from torch.nn import functional

from ..._core.benchmark import Case, Function, Problem, Work
from ..._core.dtypes import dtype_name
from . import dot, matmul
from .linear import linear

Shape = tuple[int, ...]


@dataclass(frozen=True)
class ProductCase(Case):
    """`shape` is the first operand's. With `linear` the other is a weight, outputs by inputs."""

    other: Shape = ()
    linear: bool = False
    bias: bool = False
    # Whether each operand is the `.mT` of a contiguous tensor.
    transposed: tuple[bool, bool] = (False, False)

    def words(self) -> list[str]:
        first, second = (
            "x".join(map(str, shape)) + ".mT" * transposed
            for shape, transposed in zip((self.shape, self.other), self.transposed, strict=True)
        )
        words = [first, "linear" if self.linear else "@", second, dtype_name(self.dtype)]
        return words + ["bias"] * self.bias + ["tf32"] * self.tf32

    @property
    def result(self) -> Shape:
        a, b = self.shape, self.other[::-1] if self.linear else self.other
        rank = max(len(a), len(b))
        padded = ((1,) * (rank - len(shape)) + shape for shape in (a, b))
        batch = tuple(map(max, *padded))[:-2]
        return *batch, *a[-2:-1], *(b[-1:] if len(b) > 1 else ())

    @property
    def forward(self) -> Work:
        results = math.prod(self.result)
        elements = math.prod(self.shape) + math.prod(self.other) + results
        return Work(elements * self.dtype.itemsize, flops=2 * results * self.shape[-1])

    @property
    def backward(self) -> Work:
        """It reads as much as forward reads and writes, and writes both operands' gradients."""
        gradients = (math.prod(self.shape) + math.prod(self.other)) * self.dtype.itemsize
        return Work(self.forward.bytes + gradients, 2 * self.forward.flops)


def _einsum(equation: str, a: Tensor, b: Tensor, bias: Tensor | None = None) -> Tensor:
    product = torch.einsum(equation, a, b)
    return product if bias is None else product + bias


def _functions(case: ProductCase) -> tuple[Function, Function, str]:
    """fusegrad's, PyTorch's, and the equation for `einsum`."""
    if case.linear:
        return linear, lambda *tensors: functional.linear(*tensors), "...k,nk->...n"
    if not case.result:
        return dot, lambda a, b: torch.dot(a, b), "k,k->"
    m, n = "m" * (len(case.shape) > 1), "n" * (len(case.other) > 1)
    return matmul, lambda a, b: torch.matmul(a, b), f"...{m}k,...k{n}->...{m}{n}"


def _row_inputs(case: ProductCase) -> tuple[str, ...]:
    """The operands whose first dimension is the result's."""
    rank = max(len(case.shape), len(case.other))
    if case.linear or rank <= 2:
        return ("a",) if len(case.shape) > 1 else ()
    operands = {"a": case.shape, "b": case.other}
    return tuple(
        name
        for name, shape in operands.items()
        if len(shape) == rank and shape[0] == case.result[0]
    )


def _operand(case: Case, shape: Shape, transposed: bool) -> Tensor:
    if not transposed:
        return case.leaf(*shape)
    return case.leaf(*shape[:-2], shape[-1], shape[-2]).detach().mT.requires_grad_()


def layer(rows: int, inputs: int, outputs: int, per_layer: str = "") -> ProductCase:
    weight = outputs, inputs
    return ProductCase((rows, inputs), other=weight, linear=True, bias=True, per_layer=per_layer)


def _from_sizes(case: Case) -> ProductCase:
    """What a `--shape` means."""
    if len(case.shape) == 3:
        rows, inputs, outputs = case.shape
        return replace(layer(rows, inputs, outputs), dtype=case.dtype, bias=case.variant == "bias")
    batch, m, k, n = case.shape
    a = (m, k) if case.variant == "one a" else (batch, m, k)
    b = (k, n) if case.variant == "one b" else (batch, k, n)
    return ProductCase(a, dtype=case.dtype, other=b)


def build_product(given: Case) -> Problem:
    case = given if isinstance(given, ProductCase) else _from_sizes(given)
    operands = zip("ab", (case.shape, case.other), case.transposed, strict=True)
    inputs = {name: _operand(case, shape, transposed) for name, shape, transposed in operands}
    if case.bias:
        inputs["bias"] = case.leaf(*case.other[:1])
    ours, formula, equation = _functions(case)
    return Problem(
        inputs=inputs,
        row_inputs=_row_inputs(case),
        fusegrad=ours,
        formula=formula,
        peers={"einsum": partial(_einsum, equation)},
        forward=case.forward,
        backward=case.backward,
        # A lone sum may cancel to nearly nothing, and has no neighbours to set the scale.
        absolute_tolerance=0.0 if case.result else 2 * case.sum_eps * math.sqrt(case.shape[0]),
    )


def on_a_cpu(*cases: ProductCase) -> tuple[Case, ...]:
    """The brief run takes the first alone."""
    return tuple(
        replace(case, dtype=torch.float32, slow=index > 0) for index, case in enumerate(cases)
    )
