"""var_mean over any dimensions."""

import math

import inputs
import numpy
import oracle
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from inputs import random

import fusegrad
from fusegrad._core.native import prefer_plan


def assert_var_mean(x, **options):
    oracle.assert_matches(fusegrad.var_mean, oracle.var_mean, [x], **options)


@pytest.mark.parametrize("path", ["kernels", "portable"])
@given(data=st.data())
def test_matches_the_formula(device, path, data):
    torch.manual_seed(data.draw(st.integers(0, 1000)))
    shape = [*data.draw(inputs.leading_dims), data.draw(st.sampled_from([1, 2, 4, 20]))]
    shape.insert(data.draw(st.integers(0, len(shape))), data.draw(st.sampled_from([3, 8, 33, 520])))
    dims = data.draw(st.lists(st.integers(0, len(shape) - 1), unique=True))
    x = inputs.draw_tensor(data, shape, data.draw(inputs.dtypes), device)
    order = data.draw(st.permutations(range(len(shape))))
    count = math.prod(shape[order[dim]] for dim in dims or range(len(shape)))
    with inputs.on_path(path), prefer_plan(data.draw(inputs.plans(device))):
        assert_var_mean(
            x.permute(order),
            dim=[dim - len(shape) * data.draw(st.booleans()) for dim in dims] or None,
            correction=data.draw(st.sampled_from([0, 0.5, 1] if count > 1 else [0])),
            keepdim=data.draw(st.booleans()),
        )


@pytest.mark.parametrize("dtype", oracle.FLOATS, ids=str)
def test_every_plan(device, dtype):
    for plan in inputs.PLANS[device]:
        with prefer_plan(plan):
            assert_var_mean(random((9, 1040), dtype, device), dim=-1)
            assert_var_mean(random((3, 4, 102), dtype, device), dim=(0, 2))


@pytest.mark.parametrize(
    ("shape", "dim"),
    [
        ((3, 1100000), 1),
        ((1100000, 3), 0),
        ((2000, 1024), 0),
        ((2000, 1024), None),
        ((3, 300000), 0),
        ((16, 32, 28, 28), (0, 2, 3)),
        ((5, 3000, 7, 2), (1, 3)),
    ],
    ids=str,
)
@pytest.mark.parametrize("mean", [0, 1e5])
def test_long_sums_far_from_zero(device, shape, dim, mean):
    x = (torch.randn(shape, device=device) + mean).requires_grad_()
    assert_var_mean(x, dim=dim, scale=1e-3)


@pytest.mark.parametrize(
    ("shape", "dim"), [((2**20, 3), 0), ((2**17, 64), 0), ((8, 2**20), 1)], ids=str
)
def test_a_long_sum_near_zero_keeps_its_small_mean(device, shape, dim):
    x = torch.randn(shape, device=device)
    error = fusegrad.var_mean(x, dim)[1] - x.double().mean(dim)
    # The values' own roundings average out, as the values do.
    assert error.square().mean().sqrt() < 3 * torch.finfo(x.dtype).eps / shape[dim] ** 0.5


def test_variance_of_a_row_far_from_zero(device):
    x = torch.tensor([1e5 + 1, 1e5 - 1], device=device).repeat(4, 512)
    for values, dim in [(x, 1), (x.T.contiguous(), 0)]:
        var, mean = fusegrad.var_mean(values, dim, correction=0)
        assert (var.tolist(), mean.tolist()) == ([1] * 4, [1e5] * 4)


@pytest.mark.filterwarnings("ignore:var_mean")
@pytest.mark.parametrize("path", ["kernels", "portable"])
@pytest.mark.parametrize(
    ("shape", "dim", "correction"),
    [
        ((3, 0), 1, 1),
        ((3, 0), 0, 1),
        ((0, 3), 0, 0),
        ((0, 3), None, 1),
        ((3, 1), 1, 1),
        ((3, 2), 1, 5),
        ((), None, 0),
        ((), -1, 1),
        ((3, 2), (), None),
    ],
    ids=str,
)
def test_degenerate_cases_are_as_pytorchs(device, path, shape, dim, correction):
    x = random(shape, device=device)
    with inputs.on_path(path):
        actual = fusegrad.var_mean(x, dim, correction=correction)
    expected = torch.var_mean(x, dim, correction=correction)
    torch.testing.assert_close(actual, expected, equal_nan=True)
    gradients = [torch.autograd.grad(pair[1].sum(), x) for pair in (actual, expected)]
    torch.testing.assert_close(*gradients)


def test_the_portable_sum_over_separate_dimensions_does_not_drift(device):
    x = torch.randn(1, 1, 2, 2, device=device).expand(20_000, 1, 2, 2)
    with fusegrad.portable():
        assert_var_mean(x.permute(0, 1, 3, 2), dim=[0, 3])
        assert_var_mean(x, dim=[0, 3])


def test_dim_may_be_any_integer():
    x = torch.randn(3, 5)
    torch.testing.assert_close(fusegrad.var_mean(x, numpy.int64(1)), torch.var_mean(x, 1))
