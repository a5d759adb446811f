"""layer_norm and rms_norm, and their modules."""

import itertools
import math

import inputs
import oracle
import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from inputs import random

import fusegrad
from fusegrad._core.native import prefer_plan

KINDS = ["layer_norm", "rms_norm"]


def assert_norm(kind, tensors, shape, **options):
    """`tensors` are the input, the weight and, for a layer norm, the bias."""

    def through(module):
        return lambda x, *rest, **given: getattr(module, kind)(x, shape, *rest, **given)

    oracle.assert_matches(through(fusegrad), through(oracle), tensors, **{"eps": 1e-5, **options})


def norm_tensors(kind, shape, dtype, device):
    shapes = [shape, shape[-1:], shape[-1:]] if kind == "layer_norm" else [shape, shape[-1:]]
    return [random(each, dtype, device) for each in shapes]


@pytest.mark.parametrize("path", ["kernels", "portable"])
@given(data=st.data())
def test_matches_the_formula(device, path, data):
    torch.manual_seed(data.draw(st.integers(0, 1000)))
    kind, dtype = data.draw(st.sampled_from(KINDS)), data.draw(inputs.dtypes)
    shape = (*data.draw(st.sampled_from([(), (), (3,), (2, 1)])), data.draw(inputs.widths))
    tensors = [inputs.draw_tensor(data, (*data.draw(inputs.leading_dims), *shape), dtype, device)]
    for _ in range(2 if kind == "layer_norm" else 1):
        tensors.append(inputs.draw_parameter(data, shape, dtype, device))
    options = {} if kind == "layer_norm" else {"weight_offset": data.draw(st.sampled_from([0, 1]))}
    lay_out = inputs.LAYOUTS[data.draw(inputs.layouts)]
    with inputs.on_path(path), prefer_plan(data.draw(inputs.plans(device))):
        assert_norm(kind, tensors, shape, scale=4, lay_out=lay_out, eps=0.25, **options)


@pytest.mark.parametrize("dtype", oracle.FLOATS, ids=str)
def test_every_plan(device, dtype):
    for plan, kind, width in itertools.product(inputs.PLANS[device], KINDS, (100, 1040)):
        with prefer_plan(plan):
            assert_norm(kind, norm_tensors(kind, (9, width), dtype, device), (width,))


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("shape", inputs.LARGE_SHAPES, ids=str)
def test_many_rows_and_wide_rows(device, kind, shape):
    assert_norm(kind, norm_tensors(kind, shape, torch.bfloat16, device), shape[-1:])


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("dtype", oracle.FLOATS, ids=str)
def test_default_eps_is_pytorchs(device, kind, dtype):
    x = torch.randn(4, 8, device=device).mul(1e-3 if dtype != torch.float64 else 1e-8).to(dtype)
    torch.testing.assert_close(getattr(fusegrad, kind)(x, 8), getattr(F, kind)(x, [8]))


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("shape", [(2, 0, 96), (3, 0)], ids=str)
def test_empty_input_gives_zero_parameter_gradients(device, kind, shape):
    x, *parameters = norm_tensors(kind, shape, torch.float32, device)
    getattr(fusegrad, kind)(x, shape[-1:], *parameters).sum().backward()
    assert x.grad.shape == shape
    assert all(each.grad.tolist() == [0] * shape[-1] for each in parameters)


def test_accuracy_does_not_depend_on_the_mean(device):
    x, *parameters = norm_tensors("layer_norm", (4, 1000), torch.float32, device)
    for plan in ["", *inputs.PLANS[device]]:
        with prefer_plan(plan):
            assert_norm("layer_norm", [(x.detach() + 1e5).requires_grad_(), *parameters], (1000,))


def test_variance_of_a_row_far_from_zero(device):
    x = torch.tensor([1e5 + 1, 1e5 - 1], device=device).repeat(4, 512)
    assert torch.equal(fusegrad.layer_norm(x, [1024], eps=0.0), x - 1e5)


def test_one_column_is_exactly_the_bias(device):
    _, weight, bias = norm_tensors("layer_norm", (4, 1), torch.float32, device)
    x = torch.full((4, 1), 3e6, device=device, requires_grad=True)
    y = fusegrad.layer_norm(x, [1], weight, bias)
    y.backward(torch.randn_like(y))
    assert torch.equal(y, bias.expand(4, 1))
    assert not x.grad.any()
    assert not weight.grad.any()


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=str)
def test_autocast_gives_pytorchs_dtype(device, kind, dtype):
    x, weight = random((4, 16), dtype, device), random((16,), device=device)
    with torch.autocast(device, torch.bfloat16):
        torch.testing.assert_close(
            getattr(fusegrad, kind)(x, [16], weight), getattr(F, kind)(x, [16], weight)
        )


@pytest.mark.parametrize("name", ["LayerNorm", "RMSNorm"])
@pytest.mark.parametrize("affine", [True, False])
def test_modules_stand_in_for_pytorchs(device, name, affine):
    theirs, ours = (
        getattr(library, name)((3, 8), elementwise_affine=affine, device=device)
        for library in (torch.nn, fusegrad.nn)
    )
    for parameter in theirs.parameters():
        torch.nn.init.normal_(parameter)
    ours.load_state_dict(theirs.state_dict())
    x = torch.randn(5, 3, 8, device=device)
    assert isinstance(ours, type(theirs))
    torch.testing.assert_close(ours(x), theirs(x))


def test_more_than_two_to_the_32_elements(gpu):
    if torch.cuda.mem_get_info()[0] < 30 * 2**30:
        pytest.skip("needs 30 GiB of free GPU memory")
    x = torch.randn(2**32 + 2**20, dtype=torch.bfloat16, device=gpu)
    for width in (256, 2**20):
        rows = x.view(-1, width)
        last = fusegrad.layer_norm(rows, [width])[-1].clone()
        oracle.assert_rounded(last, oracle.layer_norm(rows[-1].double(), [width]))
    var, mean = fusegrad.var_mean(x)
    assert math.isclose(var, 1, abs_tol=0.01)
    assert abs(mean) < 1e-4
    columns = x.view(-1, 2**20)
    oracle.assert_rounded(fusegrad.var_mean(columns, 0)[0][-8:], columns[:, -8:].double().var(0))
    del x, rows, columns
    torch.cuda.empty_cache()
