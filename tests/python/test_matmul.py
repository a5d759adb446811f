"""The values and derivatives of `matmul`, `dot` and `linear`, against `einsum`."""

import products
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from products import (
    FUNCTIONS,
    assert_matches,
    assert_orders_match,
    draw_operands,
    exact,
    random,
    step,
)
from tables import taking
from torch.autograd import gradcheck, gradgradcheck

import fusegrad

pytestmark = pytest.mark.usefixtures("_blas_sums_in_float32")

ROUTES = ["", "portable"]
RANKS = [
    ((4,), (4,)),
    ((9, 1), (1,)),
    ((3, 4), (4,)),
    ((4,), (4, 5)),
    ((3, 4), (4, 5)),
    ((2, 3, 4), (4,)),
    ((2, 3, 4), (4, 5)),
    ((4,), (2, 4, 5)),
    ((3, 4), (2, 4, 5)),
    ((1, 1, 3, 4), (2, 4, 5)),
    ((2, 1, 3, 4), (5, 4, 2)),
    ((2, 1, 2, 1, 2, 1, 3, 4), (3, 1, 3, 1, 3, 4, 2)),
]


@pytest.mark.parametrize("name", FUNCTIONS)
@given(data=st.data())
def test_values_and_gradients_are_rounded_once(device, name, data):
    shapes = data.draw(FUNCTIONS[name][2](products.sizes))
    tensors = draw_operands(data, shapes, data.draw(products.dtypes), device)
    with taking(data.draw(products.routes(device))):
        assert_matches(name, tensors, data.draw(products.layouts), data.draw(st.booleans()))


@pytest.mark.parametrize("name", FUNCTIONS)
@given(data=st.data())
def test_three_orders_with_some_gradients_absent(device, name, data):
    shapes = data.draw(FUNCTIONS[name][2](products.small_sizes))
    tensors = draw_operands(data, shapes, data.draw(products.dtypes), device, whole=True)
    absent = data.draw(st.sets(st.tuples(st.integers(1, 2), st.integers(0, 3)), max_size=3))
    with taking(data.draw(products.routes(device))):
        assert_orders_match(name, tensors, 3, lambda *which: which not in absent)


@given(data=st.data())
def test_matmul_backward_under_each_mask(device, data):
    shapes, dtype = data.draw(products.matmul_shapes(products.sizes)), data.draw(products.dtypes)
    a, b = draw_operands(data, shapes, dtype, device, whole=True)
    twins = [exact(each).requires_grad_() for each in (a, b)]
    (grad,) = draw_operands(data, [products.matmul(*twins).shape], dtype, device, whole=True)
    mask = data.draw(st.tuples(st.booleans(), st.booleans()))
    with taking(data.draw(products.routes(device))):
        actual = fusegrad.matmul_backward(grad, a, b, mask)
    _, *expected = step(products.matmul, twins, exact(grad))
    for wanted, gradient, truth in zip(mask, actual, expected, strict=True):
        assert (gradient is not None) == wanted
        if wanted:
            assert gradient.is_contiguous()
            assert torch.equal(gradient, truth.to(dtype))


@pytest.mark.parametrize("shapes", RANKS, ids=str)
@pytest.mark.parametrize("route", ROUTES)
def test_every_pair_of_ranks(device, shapes, route):
    with taking(route):
        for dtype in (torch.bfloat16, torch.float32, torch.complex64):
            assert_matches("matmul", [random(shape, dtype, device) for shape in shapes])


def test_gradient_of_a_vector_before_a_batch(device):
    a = torch.ones(5, device=device, requires_grad=True)
    fusegrad.matmul(a, torch.ones(2, 5, 3, device=device)).sum().backward()
    assert a.grad.tolist() == [6] * 5


@pytest.mark.parametrize("absent", [None, (1, 0), (1, 1), (2, 0), (2, 1), (2, 2)], ids=str)
def test_complex_broadcast_with_each_incoming_gradient_absent(device, absent):
    shapes = [(2, 1, 3, 4), (5, 4, 2)]
    tensors = [random(shape, torch.complex128, device, whole=True) for shape in shapes]
    assert_orders_match("matmul", tensors, 4, lambda *which: which != absent)


@pytest.mark.parametrize("dtype", [torch.float64, torch.complex128], ids=str)
@pytest.mark.parametrize(
    ("function", "shapes"),
    [
        (fusegrad.dot, [(4,), (4,)]),
        (fusegrad.matmul, [(2, 1, 3, 4), (3, 4, 2)]),
        (fusegrad.matmul, [(4,), (3, 4, 2)]),
        (fusegrad.linear, [(2, 3, 4), (5, 4), (5,)]),
        (fusegrad.matmul_backward, [(2, 3, 3, 2), (2, 1, 3, 4), (3, 4, 2)]),
    ],
)
def test_finite_differences_in_both_modes(device, function, shapes, dtype):
    tensors = [random(shape, dtype, device) for shape in shapes]
    assert gradcheck(
        function, tensors, check_forward_ad=True, check_batched_grad=True, fast_mode=True
    )
    assert gradgradcheck(function, tensors, check_fwd_over_rev=True, fast_mode=True)


@pytest.mark.parametrize(
    ("name", "shapes"),
    [
        ("matmul", [(0, 3, 4), (4, 5)]),
        ("matmul", [(3, 4), (0, 4, 5)]),
        ("matmul", [(2, 0, 3, 4), (2, 1, 4, 5)]),
        ("matmul", [(2, 3, 0), (0, 5)]),
        ("matmul", [(0, 4), (4,)]),
        ("matmul", [(3, 4), (2, 4, 0)]),
        ("matmul", [(0,), (0,)]),
        ("linear", [(2, 0, 96), (8, 96), (8,)]),
        ("linear", [(3, 0), (8, 0), (8,)]),
        ("linear", [(3, 8), (0, 8), (0,)]),
    ],
    ids=str,
)
@pytest.mark.parametrize("route", ROUTES)
def test_empty_with_each_operand_frozen_in_turn(device, name, shapes, route):
    for frozen in (None, 0, 1):
        tensors = [
            random(shape, torch.float32, device, whole=True).requires_grad_(index != frozen)
            for index, shape in enumerate(shapes)
        ]
        with taking(route):
            assert_orders_match(name, tensors, 2)


@pytest.mark.parametrize("dtype", products.DTYPES, ids=str)
def test_dot_conjugates_neither_vector(device, dtype):
    a, b = (random((300,), dtype, device, each, whole=True) for each in ("offset", "every other"))
    d_dot = random((), dtype, device).detach()
    actual = step(fusegrad.dot, [a, b], d_dot)
    assert actual[0] == (exact(a) * exact(b)).sum()
    torch.testing.assert_close(actual[1:], [d_dot * b.conj(), d_dot * a.conj()])


def test_one_tensor_as_both_operands(device):
    a = random((2, 5, 5), torch.complex64, device, whole=True)
    actual = products.orders(lambda a: fusegrad.matmul(a, a.mH), [a], 3)
    expected = products.orders(lambda a: products.matmul(a, a.mH), [exact(a)], 3)
    torch.testing.assert_close(actual, expected, rtol=0, atol=0, check_dtype=False)


def test_negated_view(device):
    a = random((6, 6), torch.complex64, device, whole=True).detach().conj().imag
    assert a.is_neg()
    assert torch.equal(fusegrad.matmul(a, a + 1), a @ (a + 1))


@pytest.mark.parametrize("route", ROUTES)
def test_a_sum_over_a_broadcast_batch_does_not_stall_in_16_bits(device, route):
    a, b = (
        torch.ones(shape, dtype=torch.bfloat16, device=device) for shape in [(8, 8), (4096, 8, 1)]
    )
    with taking(route):
        d_a, _ = fusegrad.matmul_backward(b, a, b)
    assert d_a.tolist() == [[4096] * 8] * 8


@pytest.mark.parametrize("batch", [2**11, 2**16])
@pytest.mark.parametrize("dtype", [torch.float32, torch.complex64], ids=str)
def test_the_error_of_a_sum_over_a_broadcast_batch_does_not_grow(device, batch, dtype):
    grad, a = torch.rand(2, 2, batch, 8, 8, dtype=dtype, device=device)
    _, d_b = fusegrad.matmul_backward(grad, a, a[:, :1], (False, True))
    expected = (exact(a).mH @ exact(grad)).sum(1, keepdim=True)
    assert (d_b - expected).abs().max() < 4e-7 * expected.abs().max()


@pytest.mark.parametrize("name", FUNCTIONS)
@given(data=st.data())
def test_operands_and_gradients_that_repeat_along_any_axes(device, name, data):
    def repeating(shape):
        stored = [data.draw(st.sampled_from([size, 1])) for size in shape]
        return random(stored, dtype, device, whole=True).detach().expand(shape)

    function, definition, shapes = FUNCTIONS[name]
    dtype = data.draw(st.sampled_from([torch.float32, torch.complex64]))
    tensors = [repeating(each).requires_grad_() for each in data.draw(shapes(products.small_sizes))]
    grad = repeating(definition(*tensors).shape)
    with taking(data.draw(products.routes(device))):
        actual = step(function, tensors, grad)
    expected = step(definition, [exact(tensor) for tensor in tensors], exact(grad))
    torch.testing.assert_close(actual, expected, rtol=0, atol=0, check_dtype=False)


@pytest.mark.parametrize("count", [65_535, 65_536, 65_537])
@pytest.mark.parametrize("plan", ["", "strategy=blas route=batch"])
def test_batches_around_a_grid_limit(device, count, plan):
    tensors = [random(shape, torch.float32, device) for shape in [(count, 2, 3), (count, 3, 2)]]
    with taking(plan):
        assert_matches("matmul", tensors)


@pytest.mark.parametrize("value", [float("inf"), float("nan")])
@pytest.mark.parametrize("shapes", [[(3, 5, 7), (3, 7, 3)], [(3, 200, 72), (72, 40)]], ids=str)
def test_a_value_that_is_not_finite_reaches_its_own_row_alone(device, shapes, value):
    a, b = (random(shape, torch.bfloat16, device).detach() for shape in shapes)
    expected = fusegrad.matmul(a, b)
    a[1, 2, 0] = value
    if (~torch.matmul(a, b).isfinite()).any(-1).sum() > 1:
        pytest.skip("this machine's BLAS spreads it in PyTorch's own product too")
    actual = fusegrad.matmul(a, b)
    assert not actual[1, 2].isfinite().any()
    actual[1, 2] = expected[1, 2]
    assert torch.equal(actual, expected)


def test_integer_and_sparse_operands_go_to_pytorch():
    a, b = torch.arange(6).view(2, 3), torch.arange(3)
    assert fusegrad.matmul(a, b).tolist() == fusegrad.linear(b, a).tolist() == [5, 14]
    assert fusegrad.dot(b, b) == 5
    assert fusegrad.matmul(a.float().to_sparse(), b.float()[:, None]).tolist() == [[5], [14]]


@pytest.mark.parametrize(
    ("function", "shapes"),
    [
        (fusegrad.matmul, [(2**26 + 8, 64), (64, 64)]),
        (fusegrad.matmul, [(2**26 + 8, 8, 8)] * 2),
        (fusegrad.matmul, [(64, 64), (2**20 + 8, 64, 64)]),
        (fusegrad.matmul, [(2**25 + 8, 128), (128,)]),
        (fusegrad.linear, [(2**24 + 8, 64), (256, 64), (256,)]),
        (fusegrad.dot, [(2**32 + 8,)] * 2),
    ],
)
def test_more_than_two_to_the_32_elements(gpu, function, shapes):
    """Every long axis holds zeros before its last 8 entries, so those alone give the results."""
    torch.cuda.empty_cache()
    if torch.cuda.mem_get_info()[0] < 60 * 2**30:
        pytest.skip("needs 60 GiB of GPU memory")
    count = max(shape[0] for shape in shapes)

    def last(tensor):
        return tensor[-8:] if tensor.shape[:1] == (count,) else tensor

    tensors = [torch.zeros(shape, dtype=torch.bfloat16, device=gpu) for shape in shapes]
    few = [random(last(each).shape, torch.bfloat16, gpu, whole=True) for each in tensors]
    for tensor, values in zip(tensors, few, strict=True):
        last(tensor).copy_(values.detach())
        tensor.requires_grad_()
    output = function(*tensors)
    few_output = last(output.detach()).clone()
    few_grad = random(few_output.shape, torch.bfloat16, gpu, whole=True).detach()
    # No backward reads the output, so its memory can hold the incoming gradient.
    grad = output.detach().zero_()
    last(grad).copy_(few_grad)
    actual = [few_output, *map(last, torch.autograd.grad(output, tensors, grad))]
    definition = products.linear if function is fusegrad.linear else products.matmul
    expected = step(definition, [exact(each) for each in few], exact(few_grad))
    torch.testing.assert_close(actual, expected, rtol=0, atol=0, check_dtype=False)
