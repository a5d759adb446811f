"""The gradients of float32 parameters beside 16-bit activations never pass through 16 bits."""

import functools

import pytest
import torch
from inputs import on_path
from products import PLANS, exact, orders, random, step
from tables import taking
from torch.nn import functional

import fusegrad

halves = pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)


def ones_layer(device, *sizes):
    layer = fusegrad.nn.Linear(*sizes, device=device)
    for parameter in layer.parameters():
        torch.nn.init.ones_(parameter)
    return layer


def compiled(function):
    torch.compiler.reset()
    return torch.compile(function, backend="aot_eager", fullgraph=True)


@halves
@pytest.mark.parametrize("way", ["16-bit input", "autocast", "compiled", "portable", "torch.func"])
def test_a_sum_that_16_bits_cannot_hold(device, dtype, way):
    layer, x = ones_layer(device, 8, 2), torch.ones(70_001, 8, device=device)
    x = x if way == "autocast" else x.to(dtype)
    parameters = dict(layer.named_parameters())

    def total(parameters):
        with torch.autocast(device, dtype, enabled=way == "autocast"):
            y = fusegrad.linear(x, **parameters)
        assert y.dtype == dtype
        return y.sum(dtype=torch.float32)

    with taking("portable" if way == "portable" else ""):
        if way == "torch.func":
            gradients = torch.func.grad(total)(parameters).values()
        else:
            loss = (compiled(total) if way == "compiled" else total)(parameters)
            gradients = torch.autograd.grad(loss, [*parameters.values()])
    assert all(each.dtype == torch.float32 and (each == 70_001).all() for each in gradients)


@halves
@pytest.mark.parametrize(
    "shapes",
    [
        [(3, 700, 72), (40, 72), (40,)],
        [(2100, 5), (3, 5), (3,)],
        [(2100, 64), (1, 64), (1,)],
        [(1, 24), (16, 24), (16,)],
        [(2100, 24), (24,)],
        [(2100, 8), (8, 8), (1, 8)],
    ],
    ids=str,
)
def test_every_plan_gives_linears_exact_sums(device, dtype, shapes):
    x = random(shapes[0], dtype, device, whole=True).detach().abs().requires_grad_()
    parameters = [random(each, torch.float32, device, whole=True) for each in shapes[1:]]
    twins = [exact(each) for each in (x, *parameters)]
    grad = functional.linear(*twins).detach().abs().clamp(max=3).to(dtype)
    expected = step(functional.linear, twins, exact(grad))
    for plan in ["", "portable", *PLANS[device]]:
        with taking(plan):
            actual = step(fusegrad.linear, [x, *parameters], grad)
        assert [each.dtype for each in actual] == [dtype] * 2 + [torch.float32] * len(parameters)
        torch.testing.assert_close(actual[1], expected[1].to(dtype), rtol=0, atol=0, msg=plan)
        assert all(map(torch.equal, map(torch.Tensor.double, actual[2:]), expected[2:])), plan


@halves
@pytest.mark.parametrize("transposed", [False, True])
@pytest.mark.parametrize(
    "shapes",
    [
        [(64, 64), (40, 64, 72)],
        [(40, 72, 64), (64, 24)],
        [(3, 1, 8, 8), (900, 8, 8)],
        [(8, 16), (16,)],
    ],
    ids=str,
)
def test_every_plan_gives_matmuls_exact_sums_under_autocast(device, dtype, shapes, transposed):
    layout = "transposed" if transposed else "contiguous"
    tensors = [random(each, torch.float32, device, layout, whole=True) for each in shapes]
    twins = [exact(each) for each in tensors]
    # Of one sign, so that the sums outgrow the whole numbers of 16 bits.
    for tensor in (*tensors, *twins):
        tensor.detach().abs_()
    grad = torch.matmul(*twins).detach().remainder(3).to(dtype)
    expected = step(torch.matmul, twins, exact(grad))
    for plan in ["", "portable", *PLANS[device]]:
        with taking(plan):
            actual = step(torch.autocast(device, dtype)(fusegrad.matmul), tensors, grad)
        assert all(map(torch.equal, map(torch.Tensor.double, actual[1:]), expected[1:])), plan


def test_the_gradient_of_a_sum_repeats_float32_values(device):
    layer, x = ones_layer(device, 8, 24), torch.ones(1, 1, dtype=torch.float16, device=device)
    layer(x.expand(70_001, 8)).sum().backward()
    assert (layer.weight.grad == 70_001).all()


def test_a_second_derivative_is_not_narrowed_either(device):
    layer = ones_layer(device, 8, 2)
    x = torch.ones(70_001, 8, dtype=torch.float16, device=device, requires_grad=True)
    (d_x,) = torch.autograd.grad(layer(x).sum(), x, create_graph=True)
    d_x.sum().backward()
    assert (layer.weight.grad == 70_001).all()


@halves
def test_three_orders_match_the_formula(device, dtype):
    shapes = [((2, 3), dtype), ((2, 3), torch.float32), ((2,), torch.float32)]
    tensors = [random(shape, each, device, whole=True) for shape, each in shapes]
    actual = orders(fusegrad.linear, tensors, 3)
    expected = orders(functional.linear, [exact(each) for each in tensors], 3)
    torch.testing.assert_close(actual, expected, rtol=0, atol=0, check_dtype=False)


def test_parameters_are_rounded_and_may_be_stepped_before_backward_as_under_autocast(device):
    layer = fusegrad.nn.Linear(8, 4, device=device)
    x = random((5, 8), torch.bfloat16, device)
    rounded = [each.detach().bfloat16() for each in layer.parameters()]
    expected = step(
        functools.partial(fusegrad.linear, weight=rounded[0], bias=rounded[1]), [x], x[:, :4]
    )
    y = layer(x)
    layer.weight.detach().zero_()
    assert all(map(torch.equal, (y, *torch.autograd.grad(y, x, x[:, :4])), expected))


@pytest.mark.parametrize("path", ["kernels", "portable"])
def test_the_result_may_be_changed_in_place(device, path):
    x, weight = torch.ones(2, 3, 4, device=device), torch.ones(4, 5, device=device).requires_grad_()
    with on_path(path), torch.autocast(device, torch.bfloat16):
        fusegrad.matmul(x, weight).mul_(2).sum().backward()
    assert (weight.grad == 12).all()
