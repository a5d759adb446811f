"""Operands, plans and the double-precision `einsum` that the products are tested against."""

import inputs
import oracle
import torch
from hypothesis import strategies as st

import fusegrad

DTYPES = [*oracle.FLOATS, torch.complex64, torch.complex128]


def _padded(tensor):
    """Rows that start at multiples of 8 elements whatever their length, with NaN between."""
    width = tensor.shape[-1]
    whole = tensor.new_full((*tensor.shape[:-1], width // 8 * 8 + 16), float("nan"))
    return whole[..., 8 : 8 + width].copy_(tensor)


def _swapped(first, second, lay_out=torch.Tensor.contiguous):
    def layout(tensor):
        if tensor.dim() < -first:
            return lay_out(tensor)
        return lay_out(tensor.transpose(first, second)).transpose(first, second)

    return layout


LAYOUTS = {
    **inputs.LAYOUTS,
    "transposed": _swapped(-2, -1),
    "padded": _padded,
    "transposed and padded": _swapped(-2, -1, _padded),
    "heads": _swapped(-3, -2),
    "one value": lambda tensor: tensor[(slice(1),) * tensor.dim()].expand(tensor.shape),
}

_BLAS = [f"strategy=blas route={route}" for route in ("fold", "batch", "loop")]
_DIRECT = [
    f"strategy=direct {more}"
    for more in ("", "access=1", "access=2 splits=3", "lanes=4", "form=whole")
]
PLANS = {
    "cpu": [
        *(f"{plan} widen={widens}" for widens in (0, 1) for plan in _BLAS),
        *(f"strategy=direct widen=1 isa={isa}" for isa in ("baseline", "avx2", "avx512")),
    ],
    "cuda": [
        *_BLAS,
        *_DIRECT,
        *(
            f"strategy={strategy} {more}"
            for strategy in ("tiled", "fused")
            for more in ("", "splits=3 stages=2")
        ),
    ],
}

dtypes = st.sampled_from(DTYPES)
layouts = st.sampled_from(["contiguous", "transposed"] * 3 + list(LAYOUTS))
small_sizes = st.sampled_from([2, 3, 1, 5, 8, 8, 16])
sizes = small_sizes | st.sampled_from([24, 33, 40, 64, 72, 130])


def routes(device):
    return st.sampled_from(["", "", "portable", *PLANS[device]])


@st.composite
def matmul_shapes(draw, sizes):
    m, k, n = draw(sizes), draw(sizes), draw(sizes)
    batch = [draw(st.sampled_from([2, 3])) for _ in range(3)]

    def shape(*matrix):
        rank = draw(st.sampled_from([3, 2, 4, 1, 5]))
        leading = [draw(st.sampled_from([size, size, 1])) for size in batch]
        return (k,) if rank == 1 else (*leading, *matrix)[-rank:]

    return [shape(m, k), shape(k, n)]


@st.composite
def linear_shapes(draw, sizes):
    leading = draw(st.lists(st.sampled_from([2, 3, 1]), max_size=2))
    m, k, n = draw(sizes), draw(sizes), draw(sizes)
    input = draw(st.sampled_from([(*leading, m, k)] * 4 + [(k,)]))
    return [input, (n, k), (n,)][: draw(st.sampled_from([3, 2]))]


def exact_dtype(dtype):
    return torch.complex128 if dtype.is_complex else torch.float64


def exact(tensor):
    """A leaf in double precision with the same values."""
    values = tensor.detach().to(exact_dtype(tensor.dtype), copy=True).resolve_conj()
    return values.requires_grad_(tensor.requires_grad)


def random(shape, dtype, device, layout="contiguous", conjugate=False, *, whole=False):
    """A leaf. `whole` numbers are -1, 0 and 1, whose short sums every dtype holds exactly."""
    parts = torch.randint(-1, 2, (2, *shape)) if whole else torch.randn(2, *shape)
    parts = parts.double()
    if not whole and layout in ("one row", "one value"):
        # Equal terms all round one way in any BLAS. Odd eighths add up exactly.
        parts = (4 * parts).floor() / 4 + 1 / 8
    elif not whole:
        parts *= 1 + 2**-30  # more bits than a float32 holds
    values = (torch.complex(*parts) if dtype.is_complex else parts[0]).to(device, dtype, copy=True)
    values = LAYOUTS[layout](values) if shape else values
    return (values.conj() if conjugate else values).detach().requires_grad_()


def draw_operands(data, shapes, dtype, device, whole=False):
    trained = data.draw(st.sampled_from([7, 7, 7, 1, 2, 3, 4, 5, 6]))
    return [
        random(
            shape, dtype, device, data.draw(layouts), data.draw(st.booleans()), whole=whole
        ).requires_grad_(bool(trained >> index & 1))
        for index, shape in enumerate(shapes)
    ]


def matmul(a, b):
    m, n = "m" * (a.dim() > 1), "n" * (b.dim() > 1)
    return torch.einsum(f"...{m}k,...k{n}->...{m}{n}", a, b)


def linear(input, weight, bias=None):
    product = torch.einsum("...k,nk->...n", input, weight)
    return product if bias is None else product + bias


# Ours, the definition, and a strategy for the shapes of their arguments.
FUNCTIONS = {
    "matmul": (fusegrad.matmul, matmul, matmul_shapes),
    "linear": (fusegrad.linear, linear, linear_shapes),
}


def step(function, tensors, grad):
    """The output, then the gradient of each tensor that wants one."""
    output = function(*tensors)
    leaves = [tensor for tensor in tensors if tensor.requires_grad]
    return [output.detach(), *(torch.autograd.grad(output, leaves, grad) if leaves else ())]


def assert_rounded(actual, expected, magnitudes, note=""):
    """Within one rounding, plus a few of the sum's own at the sum of its terms' `magnitudes`."""
    assert actual.shape == expected.shape, note
    info = torch.finfo(actual.dtype)
    sum_eps = min(info.eps, torch.finfo(torch.float32).eps)
    allowed = info.eps / 2 * expected.abs() + 4 * sum_eps * magnitudes + info.tiny * info.eps
    errors = (actual.to(expected.dtype) - expected).abs()
    assert (errors <= allowed).all(), f"{note}: {(errors / allowed).max():.3g} times the bound"


def assert_matches(name, tensors, grad_layout="contiguous", conjugate=False, note=""):
    """Compares output and gradients, and checks that no input or incoming gradient changed."""
    function, definition, _ = FUNCTIONS[name]
    twins = [exact(tensor) for tensor in tensors]
    shape, first = definition(*twins).shape, tensors[0]
    grad = random(shape, first.dtype, first.device, grad_layout, conjugate).detach()
    exact_grad = exact(grad)
    actual = step(function, tensors, grad)
    expected = step(definition, twins, exact_grad)
    magnitudes = step(definition, [twin.abs() for twin in twins], exact_grad.abs())
    assert actual[0].is_contiguous(), note
    for index, results in enumerate(zip(actual, expected, magnitudes, strict=True)):
        assert results[0].dtype == first.dtype, note
        assert_rounded(*results, f"{note} result {index}")
    for tensor, twin in zip([*tensors, grad], [*twins, exact_grad], strict=True):
        assert torch.equal(exact(tensor), twin), note


def orders(function, tensors, count, present=lambda order, index: True):
    """The output and `count` orders of derivatives, for incoming gradients of whole numbers.

    Each incoming gradient is a variable of the next order. `present` may leave some out.
    """
    values = [function(*tensors)]
    leaves = [tensor for tensor in tensors if tensor.requires_grad]
    results = list(values)
    with torch.random.fork_rng([]):
        torch.default_generator.manual_seed(1)
        for order in range(count if leaves else 0):
            incoming = [random(each.shape, each.dtype, each.device, whole=True) for each in values]
            used = [i for i, each in enumerate(values) if each.requires_grad and present(order, i)]
            outputs, grads = ([each[i] for i in used] for each in (values, incoming))
            found = [None] * len(leaves)
            if used:
                found = torch.autograd.grad(
                    outputs, leaves, grads, create_graph=True, allow_unused=True
                )
            values = [
                torch.zeros_like(leaf) if gradient is None else gradient
                for leaf, gradient in zip(leaves, found, strict=True)
            ]
            leaves = leaves + incoming
            results += values
    return results


def assert_orders_match(name, tensors, count=3, present=lambda order, index: True):
    """For whole numbers, so to the last bit."""
    function, definition, _ = FUNCTIONS[name]
    actual = orders(function, tensors, count, present)
    expected = orders(definition, [exact(tensor) for tensor in tensors], count, present)
    assert {each.dtype for each in actual} == {tensors[0].dtype}
    torch.testing.assert_close(actual, expected, rtol=0, atol=0, check_dtype=False)
