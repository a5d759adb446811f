"""What `linear` adds to the products: its rarer forms, float32 parameters, and the module."""

import itertools

import pytest
import torch
from inputs import on_path
from products import assert_matches, exact, orders, random, step
from torch.nn import functional

import fusegrad


@pytest.mark.parametrize(
    "shapes",
    [
        [(3, 4), (4,)],
        [(2, 3, 4), (4,), ()],
        [(4,), (4,)],
        [(3, 4), (5, 4), ()],
        [(3, 4), (5, 4), (1,)],
        [(3, 4), (5, 4), (3, 1)],
        [(3, 4), (5, 4), (3, 5)],
    ],
    ids=str,
)
def test_vector_weight_and_broadcast_bias(device, shapes):
    tensors = [random(shape, torch.float32, device, whole=True) for shape in shapes]
    actual, expected = (orders(each, tensors, 2) for each in (fusegrad.linear, functional.linear))
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
def test_float32_parameters_beside_16_bit_activations(device, dtype):
    tensors = [
        random(shape, each, device, whole=True)
        for shape, each in [((2, 9, 16), dtype), ((8, 16), torch.float32), ((8,), torch.float32)]
    ]
    grad = random((2, 9, 8), dtype, device, whole=True).detach()
    actual = step(fusegrad.linear, tensors, grad)
    assert [each.dtype for each in actual] == [dtype, dtype, torch.float32, torch.float32]
    expected = step(functional.linear, [exact(each) for each in tensors], exact(grad))
    torch.testing.assert_close(actual, expected, rtol=0, atol=0, check_dtype=False)


def test_the_bias_gradient_does_not_stall_in_16_bits(device):
    layer = fusegrad.nn.Linear(8, 24, device=device, dtype=torch.bfloat16)
    layer(torch.ones(4096, 8, dtype=torch.bfloat16, device=device)).sum().backward()
    assert layer.bias.grad.tolist() == [4096] * 24
    assert layer.weight.grad.tolist() == [[4096] * 8] * 24


@pytest.mark.parametrize("bias", [False, True])
def test_module_is_pytorchs_with_our_kernels(device, bias):
    theirs, ours = (
        kind(6, 5, bias, device, torch.float64) for kind in (torch.nn.Linear, fusegrad.nn.Linear)
    )
    assert isinstance(ours, torch.nn.Linear)
    ours.load_state_dict(theirs.state_dict())
    x = random((2, 3, 6), torch.float64, device)
    assert ours(x).grad_fn.name() == "LinearBackward"
    actual, expected = (
        [layer(x), *torch.autograd.grad(layer(x).sin().sum(), [x, *layer.parameters()])]
        for layer in (ours, theirs)
    )
    torch.testing.assert_close(actual, expected)


def test_module_exports_with_any_row_count():
    layer, rows = fusegrad.nn.Linear(6, 5), torch.export.Dim("rows")
    exported = torch.export.export(layer, (torch.randn(3, 6),), dynamic_shapes=({0: rows},))
    x = torch.randn(11, 6)
    torch.testing.assert_close(exported.module()(x), functional.linear(x, layer.weight, layer.bias))


@pytest.mark.usefixtures("_blas_sums_in_float32")
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
@pytest.mark.parametrize("outputs", [1, 3, 33])
@pytest.mark.parametrize("path", ["kernels", "portable"])
def test_a_thin_result_is_rounded_once(device, dtype, outputs, path):
    sizes = [(1, 64), (1, 130), (3, 256), (8, 24), (64, 50), (1000, 256)][: 2 if outputs > 8 else 6]
    layouts = [("contiguous",) * 2, ("transposed",) * 2, ("offset", "contiguous")]
    for (rows, inputs), (of_x, of_weight) in itertools.product(sizes, layouts):
        x = random((rows, inputs), dtype, device, of_x)
        weight = random((outputs, inputs), dtype, device, of_weight)
        tensors = [x, weight, random((outputs,), dtype, device)]
        with on_path(path):
            assert_matches("linear", tensors, note=f"{rows}x{inputs} {of_x}")


@pytest.mark.usefixtures("_blas_sums_in_float32")
def test_the_portable_path_rounds_once_with_a_strided_bias(device):
    x, weight = (random(shape, torch.float16, device) for shape in [(16, 8), (24, 8)])
    with fusegrad.portable():
        assert_matches("linear", [x, weight, random((24,), torch.float16, device, "every other")])
