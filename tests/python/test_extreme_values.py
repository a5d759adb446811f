"""Values whose sums overflow although the results fit, in every norm and under every plan."""

import functools

import inputs
import oracle
import pytest
import tables
import torch

import fusegrad
from fusegrad._core.native import prefer_plan
from ops import NORMS

wide_range = pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=str)
widths = pytest.mark.parametrize("width", [50, 1000, 1024, 2051])


def routes(device):
    return [
        fusegrad.portable,
        *(functools.partial(prefer_plan, p) for p in ["", *inputs.PLANS[device]]),
    ]


def large_rows(width, dtype, device):
    """Among ordinary ones, which share their warps and blocks."""
    noise = torch.randn(width, dtype=torch.float64)
    signs, largest = noise.sign(), torch.finfo(dtype).max
    outlier = noise.clone()
    outlier[-1] = 1e20
    rows = [
        *(noise, 1e18 * signs, 1e18 * noise, noise, 1e30 * noise, 1e36 * (noise + 20), outlier),
        *(largest * (noise - 1).sign(), noise, 1e21 * (1 + noise / 100), noise),
    ]
    return torch.stack(rows).to(device, dtype)


def equal_rows(width, dtype, device):
    values = [0.1, 1e10, 1e20, 1e30, 1e36, -torch.finfo(dtype).max]
    return torch.tensor(values, dtype=dtype, device=device)[:, None].repeat(1, width)


def assert_rows_rounded(actual, expected):
    """Each at the size of its own largest value."""
    size = expected.detach().abs().amax(-1, keepdim=True)
    info = torch.finfo(actual.dtype)
    slack = 32 * torch.finfo(oracle.wide(actual.dtype)).eps * size + 4 * info.tiny * info.eps
    excess = (actual.double() - expected).abs() - (info.eps / 2 * expected.abs() + slack)
    assert (excess <= 0).all(), f"rows {(~(excess <= 0)).any(-1).nonzero().flatten().tolist()}"


def with_gradients(call, tensors, d_out):
    y = call(*tensors)
    return [y, *torch.autograd.grad(y, tensors, d_out.to(y.dtype))]


@wide_range
@widths
@pytest.mark.parametrize("name", NORMS)
def test_norms_of_large_rows(device, name, width, dtype):
    x, weight = (
        large_rows(width, dtype, device).requires_grad_(),
        inputs.random(width, dtype, device),
    )
    # Large, so that the gradients are no subnormal numbers.
    d_out = (1024 * torch.randn_like(x)).detach()
    ours, formula = (functools.partial(NORMS[name], m, eps=1e-5) for m in (fusegrad, oracle))
    expected = with_gradients(formula, [oracle.exact(x), oracle.exact(weight)], d_out)
    for route in routes(device):
        with route():
            for actual, truth in zip(
                with_gradients(ours, [x, weight], d_out), expected, strict=True
            ):
                assert_rows_rounded(actual, truth)


@pytest.mark.parametrize("name", NORMS)
def test_norms_of_large_rows_in_float64(device, name):
    x, weight = (inputs.random(shape, torch.float64, device) for shape in ((3, 1000), 1000))
    large, d_out = (x.detach() * 2.0**1000).requires_grad_(), torch.randn_like(x)
    ours, formula = (functools.partial(NORMS[name], m, eps=0.0) for m in (fusegrad, oracle))
    expected = with_gradients(formula, [x, weight], d_out)
    for route in routes(device):
        with route():
            y, d_x, d_weight = with_gradients(ours, [large, weight], d_out)
        for actual, truth in zip((y, d_x * 2.0**1000, d_weight), expected, strict=True):
            assert_rows_rounded(actual, truth)


@wide_range
@widths
@pytest.mark.parametrize("name", [name for name in NORMS if name != "rms_norm"])
def test_a_row_of_equal_values_has_the_norm_zero(device, name, width, dtype):
    x, weight = (
        equal_rows(width, dtype, device).requires_grad_(),
        inputs.random(width, dtype, device),
    )
    d_out = torch.randn_like(x)
    ours, formula = (functools.partial(NORMS[name], m, eps=1e-5) for m in (fusegrad, oracle))
    zeros = oracle.exact(x * 0)
    _, expected, _ = with_gradients(formula, [zeros, oracle.exact(weight)], d_out)
    for route in routes(device):
        with route():
            y, d_x, d_weight = with_gradients(ours, [x, weight], d_out)
        assert not y.any()
        assert not d_weight.any()
        assert_rows_rounded(d_x, expected)


def test_a_large_row_leaves_the_others_their_bits(device):
    x = large_rows(1096, torch.bfloat16, device)
    ordinary = x.abs().amax(-1) < 10
    for route in routes(device):
        with route():
            beside, alone = (fusegrad.layer_norm(each, 1096) for each in (x, x * ordinary[:, None]))
        assert torch.equal(beside[ordinary], alone[ordinary])


def test_a_variance_that_overflows_is_saved_as_minus_its_root(device):
    x = torch.tensor([[2.0**100, -(2.0**100)], [2.0**60, -(2.0**60)]], device=device)
    for route in routes(device):
        with route():
            _, _, var = torch.ops.fusegrad.layer_norm_forward(x, None, None, [2])
        assert var.tolist() == [-(2.0**100), 2.0**120]


def arrangements(rows):
    """With the dimensions that hold each row."""
    in_parts = (
        rows.unflatten(1, (2, -1)).transpose(0, 1).contiguous() if rows.shape[1] % 2 == 0 else None
    )
    found = [(rows, 1), (rows.T.contiguous(), 0), (in_parts, (0, 2))]
    return [(values, dim) for values, dim in found if values is not None]


@wide_range
@widths
def test_var_mean_of_large_rows(device, width, dtype):
    for x, dim in arrangements(large_rows(width, dtype, device)):
        x.requires_grad_()
        twin = oracle.exact(x)
        var, mean = oracle.var_mean(twin, dim)
        size = twin.abs().amax(dim)
        fits = var < torch.finfo(dtype).max
        d_var = (fits / size).detach().to(dtype)
        (gradient,) = torch.autograd.grad(var, twin, d_var.double())
        for route in routes(device):
            with route():
                ours = fusegrad.var_mean(x, dim)
                (d_x,) = torch.autograd.grad(ours[0], x, d_var)
            assert ours[0][~fits].isinf().all()
            assert_rows_rounded(ours[0][fits, None], var[fits, None])
            assert_rows_rounded(
                torch.stack([ours[1], size.to(dtype)], 1), torch.stack([mean, size], 1)
            )
            by_row = [each.movedim(1 if dim != 1 else 0, 0).flatten(1) for each in (d_x, gradient)]
            assert_rows_rounded(*by_row)


@wide_range
@widths
def test_var_mean_of_equal_values(device, width, dtype):
    rows = equal_rows(width, dtype, device)
    for x, dim in arrangements(rows):
        for route in routes(device):
            with route():
                var, mean = fusegrad.var_mean(x, dim)
            assert not var.any()
            assert torch.equal(mean, rows[:, 0])


def test_sums_that_overflow_only_when_their_parts_are_merged(device):
    x = torch.tensor([2.0**54, -(2.0**54)], device=device).repeat(2, 2**20)
    assert torch.equal(fusegrad.layer_norm(x, 2**21), x.sign())
    for values, dim in [*arrangements(x), (x, None)]:
        var, _ = fusegrad.var_mean(values, dim, correction=0)
        oracle.assert_rounded(var, torch.full_like(var, 2.0**108, dtype=torch.float64))


@wide_range
@pytest.mark.parametrize("route", ["", "portable"])
@pytest.mark.parametrize("name", ["embedding_dot", "sampled_softmax_loss"])
def test_normalising_a_tables_large_rows(device, name, route, dtype):
    sizes = torch.tensor([1, 1e18, 1e19, 1, 1e30], device=device)[:, None]
    table = (torch.randn(5, 256, device=device) * sizes).to(dtype).requires_grad_()
    queries = inputs.random((6, 256), dtype, device)
    ids = (torch.arange(30, device=device) * 3 // 2 % 5).view(6, 5)
    given = [ids] if name == "embedding_dot" else [ids[:, 0], ids[:, 1:]]

    def results(module, tensors):
        y = getattr(module, name)(*tensors, *given, normalize=True)
        return y.reshape(1, -1), *torch.autograd.grad(y.sum(), tensors)

    with tables.taking(route):
        ours = results(fusegrad, [queries, table])
    expected = results(oracle, [oracle.exact(queries), oracle.exact(table)])
    assert_rows_rounded(ours[0], expected[0])
    assert_rows_rounded(ours[1].view(1, -1), expected[1].view(1, -1))
    assert_rows_rounded(ours[2], expected[2])


@pytest.mark.parametrize(
    ("call", "values"),
    [
        (lambda m, x: m.var_mean(x)[0], [1e25, -1e25, 3e24]),
        (lambda m, x: m.var_mean(x)[1], [1.0, torch.inf, 3.0]),
        (lambda m, x: m.layer_norm(x, [3], eps=0.0)[0], [1e-14, -2e-14, 4e-14]),
        (lambda m, x: m.rms_norm(x, [3], eps=1e-30)[0], [0.0, 0.0, 0.0]),
    ],
)
@pytest.mark.parametrize("path", ["kernels", "portable"])
def test_a_gradient_that_can_be_differentiated_is_as_finite(device, path, call, values):
    x = torch.tensor(values, device=device, requires_grad=True)
    with inputs.on_path(path):
        (actual,) = torch.autograd.grad(call(fusegrad, x), x, create_graph=True)
    twin = oracle.exact(x)
    oracle.assert_rounded(actual, *torch.autograd.grad(call(oracle, twin), twin))
