"""The cases of `matmul`, `dot` and `linear`."""

import math
from dataclasses import dataclass, replace
from functools import partial

import torch
from torch import Tensor
from torch.nn import functional

import fusegrad

from ._model import Case, Function, Operator, Problem, Speedup, Work, random_leaf, sum_eps

Shape = tuple[int, ...]

NEAR_EAGER = Speedup(1 / 1.05, peers=("eager",))


@dataclass(frozen=True)
class ProductCase(Case):
    """`shape` is the first operand's. With `linear` the other is a weight, outputs by inputs."""

    other: Shape = ()
    linear: bool = False
    bias: bool = False
    # Whether each operand is the `.mT` of a contiguous tensor.
    transposed: tuple[bool, bool] = (False, False)

    @property
    def name(self) -> str:
        first, second = (
            "x".join(map(str, shape)) + ".mT" * transposed
            for shape, transposed in zip((self.shape, self.other), self.transposed, strict=True)
        )
        words = [first, "linear" if self.linear else "@", second, self.dtype_name]
        return " ".join(words + ["bias"] * self.bias + ["tf32"] * self.tf32)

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
        return fusegrad.linear, lambda *tensors: functional.linear(*tensors), "...k,nk->...n"
    if not case.result:
        return fusegrad.dot, lambda a, b: torch.dot(a, b), "k,k->"
    m, n = "m" * (len(case.shape) > 1), "n" * (len(case.other) > 1)
    return fusegrad.matmul, lambda a, b: torch.matmul(a, b), f"...{m}k,...k{n}->...{m}{n}"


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


def _operand(shape: Shape, transposed: bool, dtype: torch.dtype, device: torch.device) -> Tensor:
    if not transposed:
        return random_leaf(shape, dtype, device)
    stored = random_leaf((*shape[:-2], shape[-1], shape[-2]), dtype, device)
    return stored.detach().mT.requires_grad_()


def _from_sizes(case: Case) -> ProductCase:
    """What a `--shape` means."""
    if len(case.shape) == 3:
        rows, inputs, outputs = case.shape
        bias = case.variant == "bias"
        return ProductCase(
            (rows, inputs), dtype=case.dtype, other=(outputs, inputs), linear=True, bias=bias
        )
    batch, m, k, n = case.shape
    a = (m, k) if case.variant == "one a" else (batch, m, k)
    b = (k, n) if case.variant == "one b" else (batch, k, n)
    return ProductCase(a, dtype=case.dtype, other=b)


def _product(given: Case, device: torch.device) -> Problem:
    case = given if isinstance(given, ProductCase) else _from_sizes(given)
    inputs = {
        "a": _operand(case.shape, case.transposed[0], case.dtype, device),
        "b": _operand(case.other, case.transposed[1], case.dtype, device),
    }
    if case.bias:
        inputs["bias"] = random_leaf(case.other[:1], case.dtype, device)
    ours, formula, equation = _functions(case)
    return Problem(
        inputs=inputs,
        row_inputs=_row_inputs(case),
        fusegrad=ours,
        formula=formula,
        einsum=partial(_einsum, equation),
        forward=case.forward,
        backward=case.backward,
        # A lone sum may cancel to nearly nothing, and has no neighbours to set the scale.
        absolute_tolerance=0.0
        if case.result
        else 2 * sum_eps(case.dtype) * math.sqrt(case.shape[0]),
    )


def _gradients(a: Shape, b: Shape, speedup: float) -> ProductCase:
    return ProductCase(a, Speedup(speedup, phase="backward"), other=b)


def _layer(rows: int, inputs: int, outputs: int, speedup: float) -> ProductCase:
    return replace(_gradients((rows, inputs), (outputs, inputs), speedup), linear=True, bias=True)


def _on_a_cpu(*cases: ProductCase) -> tuple[Case, ...]:
    """The brief run takes the first alone."""
    return tuple(
        replace(case, target=NEAR_EAGER, dtype=torch.float32, slow=index > 0)
        for index, case in enumerate(cases)
    )


_WITHIN_3_PERCENT = 1 / 1.03

MATMUL = Operator(
    "matmul",
    _product,
    gpu_cases=(
        _gradients((256, 256), (512, 256, 512), 1.5),
        _gradients((64, 1, 256, 128), (1, 32, 128, 256), 2),
        _gradients((32, 16, 1024, 128), (32, 1, 128, 1024), 1.15),
        _gradients((262_144, 1, 64), (262_144, 64, 32), 2),
        _gradients((65_536, 8, 8), (65_536, 8, 8), 15),
        _gradients((1_048_576, 64), (64, 64), 1.2),
        _gradients((262_144, 512), (512, 2048), _WITHIN_3_PERCENT),
        _gradients((1_048_576, 128), (128,), _WITHIN_3_PERCENT),
        _gradients((2**26,), (2**26,), _WITHIN_3_PERCENT),
    ),
    cpu_cases=_on_a_cpu(
        ProductCase((8, 1, 256, 128), other=(1, 4, 128, 256)),
        ProductCase((256, 256), other=(16, 256, 512)),
        ProductCase((2048, 1, 64), other=(2048, 64, 32)),
        ProductCase((16_384, 8, 8), other=(16_384, 8, 8)),
        ProductCase((32_768, 64), other=(64, 64)),
        ProductCase((32_768, 128), other=(128,)),
        ProductCase((2**22,), other=(2**22,)),
    ),
    sizes=("BATCH", "M", "K", "N"),
    variants=("", "one a", "one b"),
)
LINEAR = Operator(
    "linear",
    _product,
    gpu_cases=(_layer(1_048_576, 64, 256, 1.7), _layer(262_144, 512, 2048, 1.05)),
    cpu_cases=_on_a_cpu(
        ProductCase((8192, 64), other=(256, 64), linear=True, bias=True),
        ProductCase((2048, 512), other=(2048, 512), linear=True, bias=True),
    ),
    sizes=("ROWS", "INPUTS", "OUTPUTS"),
    variants=("bias", ""),
)
