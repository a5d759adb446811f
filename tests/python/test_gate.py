"""norm_multiply_dropout's values and first derivatives."""

import itertools

import inputs
import oracle
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from inputs import random, seed_on

import fusegrad
from fusegrad._core.native import prefer_plan

ACTIVATIONS = st.sampled_from([None, "silu", "sigmoid"])


def assert_gate(tensors, **options):
    oracle.assert_matches(
        fusegrad.norm_multiply_dropout, oracle.norm_multiply_dropout, tensors, **options
    )


def gate_tensors(shape, dtype, device):
    return [random(each, dtype, device) for each in (shape, shape, shape[-1:], shape[-1:])]


@pytest.mark.parametrize("path", ["kernels", "portable"])
@given(data=st.data())
def test_matches_the_formula(device, path, data):
    torch.manual_seed(data.draw(st.integers(0, 1000)))
    dtype, groups = data.draw(inputs.dtypes), data.draw(st.sampled_from([1, 1, 2, 3]))
    shape = (*data.draw(inputs.leading_dims), groups * data.draw(inputs.widths))
    tensors = [inputs.draw_tensor(data, shape, dtype, device) for _ in range(2)]
    for _ in range(2):
        size = data.draw(st.sampled_from([shape[-1], shape[-1], groups, None]))
        parameter_dtype = data.draw(st.sampled_from([dtype, oracle.wide(dtype)]))
        tensors.append(size and inputs.draw_tensor(data, (size,), parameter_dtype, device))
    with inputs.on_path(path), prefer_plan(data.draw(inputs.plans(device))):
        assert_gate(
            tensors,
            scale=4,
            lay_out=inputs.LAYOUTS[data.draw(inputs.layouts)],
            eps=0.25,
            dropout_ratio=data.draw(inputs.ratios),
            seed=seed_on(data.draw(st.sampled_from(["cpu", device]))),
            groups=groups,
            u_activation=data.draw(ACTIVATIONS),
            concat_u=data.draw(st.booleans()),
            concat_u_activation=data.draw(ACTIVATIONS),
            concat_x=data.draw(st.booleans()),
        )


@pytest.mark.parametrize("dtype", oracle.FLOATS, ids=str)
def test_every_plan_with_every_option(device, dtype):
    options = [
        {},
        {"dropout_ratio": 0.3, "u_activation": "silu", "groups": 2},
        {"dropout_ratio": 0.3, "concat_u": True, "concat_u_activation": "silu"},
        {"dropout_ratio": 0.3, "concat_x": True},
    ]
    for plan, option, width in itertools.product(inputs.PLANS[device], options, (100, 1040)):
        with prefer_plan(plan):
            assert_gate(gate_tensors((9, width), dtype, device), seed=seed_on(device), **option)


@pytest.mark.parametrize("shape", inputs.LARGE_SHAPES, ids=str)
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=str)
def test_many_rows_and_wide_rows(device, shape, dtype):
    assert_gate(gate_tensors(shape, dtype, device), dropout_ratio=0.1, seed=seed_on(device))


@pytest.mark.parametrize("shifted", range(4))
@pytest.mark.parametrize("layout", ["offset", "column slice"])
@pytest.mark.parametrize("width", [50, 64])
def test_each_argument_misplaced_in_turn(device, shifted, layout, width):
    tensors = gate_tensors((5, width), torch.bfloat16, device)
    tensors[shifted] = random(tensors[shifted].shape, torch.bfloat16, device, layout)
    assert_gate(tensors, dropout_ratio=0.5, seed=seed_on(device))


@pytest.mark.parametrize(("groups", "values"), [(1, 24), (3, 24), (3, 3)])
@pytest.mark.parametrize("concat", [{}, {"concat_u": True}, {"concat_x": True}], ids=str)
def test_silu_in_each_norm_mode(device, groups, values, concat):
    tensors = [random(shape, device=device) for shape in [(5, 24)] * 2 + [(values,)] * 2]
    assert_gate(tensors, u_activation="silu", groups=groups, **concat)


def test_x_and_u_may_be_one_tensor(device):
    oracle.assert_matches(
        lambda x: fusegrad.norm_multiply_dropout(x, x),
        lambda x: oracle.norm_multiply_dropout(x, x),
        [random((5, 40), device=device)],
    )


@pytest.mark.parametrize("shape", [(2, 0, 96), (0, 8), (3, 0)], ids=str)
@pytest.mark.parametrize("ratio", [0.0, 0.5])
def test_empty_input_gives_zero_parameter_gradients(device, shape, ratio):
    x, u, weight, bias = gate_tensors(shape, torch.float32, device)
    y = fusegrad.norm_multiply_dropout(x, u, weight, bias, dropout_ratio=ratio)
    y.sum().backward()
    assert y.shape == x.grad.shape == u.grad.shape == shape
    assert weight.grad.tolist() == bias.grad.tolist() == [0] * shape[-1]


def test_raw_operators_return_statistics_and_float32_parameter_gradients(device):
    x, u, weight, bias = (t.detach() for t in gate_tensors((6, 20), torch.bfloat16, device))
    y, mean, var, mask = torch.ops.fusegrad.norm_multiply_dropout_forward(x, u, weight, bias)
    oracle.assert_rounded(mean, x.double().mean(-1))
    oracle.assert_rounded(var, x.double().var(-1, correction=0))
    assert (mean.dtype, var.dtype, mask.dtype) == (torch.float32, torch.float32, torch.uint8)
    assert mask.tolist() == [0]
    gradients = torch.ops.fusegrad.norm_multiply_dropout_backward(
        y, x, u, weight, bias, mean, var, mask
    )
    assert [each.dtype for each in gradients] == [torch.bfloat16] * 2 + [torch.float32] * 2
    oracle.assert_rounded(gradients[3], (y.double() * u.double()).sum(0))


def test_accuracy_does_not_depend_on_the_mean(device):
    tensors = gate_tensors((4, 1000), torch.float32, device)
    tensors[0] = (tensors[0].detach() + 1e5).requires_grad_()
    for plan in ["", *inputs.PLANS[device]]:
        with prefer_plan(plan):
            assert_gate(tensors)
    with fusegrad.portable():
        assert_gate(tensors)


def test_variance_of_a_row_far_from_zero(device):
    x = torch.tensor([1e5 + 1, 1e5 - 1], device=device).repeat(4, 512)
    _, mean, var, _ = torch.ops.fusegrad.norm_multiply_dropout_forward(x, x, None, None)
    assert (mean.tolist(), var.tolist()) == ([1e5] * 4, [1] * 4)


def test_one_column_is_exactly_the_bias(device):
    _, u, weight, bias = gate_tensors((4, 1), torch.float32, device)
    x = torch.full((4, 1), 3e6, device=device, requires_grad=True)
    y = fusegrad.norm_multiply_dropout(x, u, weight, bias)
    y.backward(torch.randn_like(y))
    assert torch.equal(y, u * bias)
    assert not x.grad.any()
    assert not weight.grad.any()


def test_long_sums_stay_accurate(device):
    rows = 1 << 21
    x = torch.tensor([1.0, -1.0], device=device).repeat(rows, 1)
    bias = torch.zeros(2, device=device, requires_grad=True)
    y = fusegrad.norm_multiply_dropout(x, torch.ones_like(x), None, bias)
    y.backward(torch.full_like(y, 0.1))
    assert bias.grad.tolist() == pytest.approx([rows * 0.1] * 2, rel=2e-6)


@pytest.mark.parametrize("value", [float("nan"), float("inf")])
def test_a_bad_value_spoils_only_its_row(device, value):
    x, u = torch.randn(2, 9, 24, device=device)
    clean = fusegrad.norm_multiply_dropout(x, u)
    x[4, 5] = value
    y = fusegrad.norm_multiply_dropout(x, u)
    assert y[4].isnan().all()
    others = torch.arange(9, device=device) != 4
    assert torch.equal(y[others], clean[others])


@pytest.mark.parametrize("activation", ["silu", "sigmoid"])
@pytest.mark.parametrize("dtype", oracle.FLOATS, ids=str)
def test_activations_saturate(device, activation, dtype):
    u = torch.tensor([-6e4, -200, -88, -20, 0, 20, 89, 200], dtype=dtype, device=device)
    assert_gate([random((8,), dtype, device), u.requires_grad_()], u_activation=activation)
