"""add_norm, out of place and in place."""

import itertools

import inputs
import oracle
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from inputs import REFUSED, random, seed_on, shrunk

import fusegrad
from fusegrad._core.native import prefer_plan

KINDS = ["layer", "rms"]


def assert_add_norm(tensors, *, scale=1.0, lay_out=lambda t: t, **options):
    """The norm is of the total as stored, so the formula is handed that rounding."""
    with torch.no_grad():
        stored = fusegrad.add_norm(*tensors, **options)[1].double()

    def formula(*twins, **given):
        y, _ = oracle.add_norm(*twins, stored=stored, **given)
        return y, oracle.add_norm(*twins, **given)[1]

    oracle.assert_matches(
        fusegrad.add_norm, formula, tensors, scale=scale, lay_out=lay_out, **options
    )


@pytest.mark.parametrize("path", ["kernels", "portable"])
@given(data=st.data())
def test_matches_the_formula(device, path, data):
    torch.manual_seed(data.draw(st.integers(0, 1000)))
    dtype = data.draw(inputs.dtypes)
    shape = (*data.draw(inputs.leading_dims), data.draw(inputs.widths))
    stream = data.draw(st.sampled_from([dtype, oracle.wide(dtype)]))
    tensors = [inputs.draw_tensor(data, shape, each, device) for each in (dtype, stream)]
    tensors += [inputs.draw_parameter(data, shape[-1:], dtype, device) for _ in range(2)]
    with inputs.on_path(path), prefer_plan(data.draw(inputs.plans(device))):
        assert_add_norm(
            tensors,
            scale=4,
            lay_out=inputs.LAYOUTS[data.draw(inputs.layouts)],
            eps=0.25,
            dropout_ratio=data.draw(inputs.ratios),
            seed=seed_on(device),
            kind=data.draw(st.sampled_from(KINDS)),
        )


@pytest.mark.parametrize("dtype", oracle.FLOATS, ids=str)
def test_every_plan_with_every_option_in_and_out_of_place(device, dtype):
    options = [("layer", 0.3, oracle.wide(dtype)), ("rms", 0.0, dtype), ("rms", 0.3, dtype)]
    for plan, (kind, ratio, stream), width in itertools.product(
        inputs.PLANS[device], options, (100, 1040)
    ):
        tensors = [random((9, width), each, device) for each in (dtype, stream)]
        tensors += [random((width,), dtype, device) for _ in range(2)]
        option = {"kind": kind, "dropout_ratio": ratio, "seed": seed_on(device)}
        with prefer_plan(plan):
            assert_add_norm(tensors, **option)
            with torch.no_grad():
                apart = fusegrad.add_norm(*tensors, **option)
                in_place = fusegrad.add_norm(*tensors, inplace=True, **option)
        assert in_place[1] is tensors[1]
        assert all(map(torch.equal, apart, in_place))


@pytest.mark.parametrize("shape", inputs.LARGE_SHAPES, ids=str)
def test_many_rows_and_wide_rows(device, shape):
    tensors = [random(shape, each, device) for each in (torch.bfloat16, torch.float32)]
    assert_add_norm(
        [*tensors, random(shape[-1:], device=device)], dropout_ratio=0.1, seed=seed_on(device)
    )


@pytest.mark.parametrize("path", ["kernels", "portable", "autograd"])
@given(data=st.data())
def test_in_place_over_overlapping_views_gives_the_out_of_place_result(device, path, data):
    rows, width = data.draw(st.integers(1, 5)), data.draw(st.sampled_from([1, 5, 8, 24, 520]))
    memory = torch.randn(16 * rows * width + 32, device=device)
    offsets = st.sampled_from([0, 0, 0, 1, 8, width, rows * width // 2])
    distinct = [(width, 1), (width, 1), (2 * width, 1), (width + 8, 1), (1, rows), (2 * width, 2)]
    x_strides = data.draw(st.sampled_from([*distinct, (0, 1), (1, 1)]))
    placements = [
        ((rows, width), x_strides, data.draw(offsets)),
        ((rows, width), data.draw(st.sampled_from(distinct)), data.draw(offsets)),
        ((width,), (1,), data.draw(offsets | st.just(8 * rows * width + 16))),
    ]
    views = [memory.as_strided(*placement) for placement in placements]
    options = {"dropout_ratio": data.draw(inputs.ratios), "seed": seed_on(device), "eps": 0.25}
    with inputs.on_path(path), prefer_plan(data.draw(inputs.plans(device))):
        y, total = fusegrad.add_norm(*(view.clone() for view in views), **options)
        expected = memory.clone()
        expected.as_strided(*placements[1]).copy_(total)
        bias = torch.zeros(width, device=device, requires_grad=path == "autograd")
        actual, _ = fusegrad.add_norm(*views, bias, inplace=True, **options)
    torch.testing.assert_close(actual, y)
    assert torch.equal(memory, expected)


@pytest.mark.parametrize("strides", [(0, 1), (4, 1)])
@pytest.mark.parametrize("needs_gradient", [False, True])
def test_a_residual_that_overlaps_itself_is_refused(device, strides, needs_gradient):
    memory = torch.zeros(32, device=device)
    x = random((3, 8), device=device, requires_grad=needs_gradient)
    with pytest.raises(ValueError, match="must not overlap itself"):
        fusegrad.add_norm(x, memory.as_strided((3, 8), strides), inplace=True)
    assert not memory.any()


@pytest.mark.parametrize("compiled", [False, True])
@pytest.mark.parametrize("view", [False, True])
def test_a_stream_updated_in_place_through_layers_has_right_gradients(device, compiled, view):
    def through(add_norm, **options):
        def layers(x, start, weight):
            whole = start * 1
            residual = whole[:, 8:] if view else whole
            for _ in range(3):
                x, total = add_norm(x.tanh(), residual, weight, **options)
                residual = residual if options else total
            return x, residual

        return layers

    shapes = [(4, 16), (4, 24 if view else 16), (16,)]
    ours = through(fusegrad.add_norm, inplace=True)
    oracle.assert_matches(
        torch.compile(ours, fullgraph=True) if compiled else ours,
        through(oracle.add_norm),
        [random(shape, torch.float64, device) for shape in shapes],
        scale=16,
    )


@pytest.mark.parametrize("compiled", [False, True])
def test_in_place_writes_the_callers_tensor(device, compiled):
    def step(x, residual):
        return fusegrad.add_norm(x, residual, inplace=True)[0]

    x, residual = torch.randn(2, 4, 16, device=device).unbind()
    x, residual = x.clone(), residual.clone()
    y, total = fusegrad.add_norm(x, residual)
    call = torch.compile(step, fullgraph=True) if compiled else step
    assert torch.equal(call(x, residual), y)
    assert torch.equal(residual, total)


def test_in_place_tells_autograd_that_a_saved_tensor_changed(device):
    weight, residual = random((8,), device=device), torch.randn(3, 8, device=device)
    loss = (weight * residual).sum()
    fusegrad.add_norm(torch.ones_like(residual), residual, inplace=True)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


@pytest.mark.parametrize("ratio", [0.0, 0.5])
@pytest.mark.parametrize("used", [0, 1], ids=["norm", "total"])
def test_gradient_on_one_output_alone(device, ratio, used):
    oracle.assert_matches(
        lambda *tensors, **options: fusegrad.add_norm(*tensors, **options)[used],
        lambda *tensors, **options: oracle.add_norm(*tensors, **options)[used],
        [random((5, 24), torch.float64, device) for _ in range(2)],
        dropout_ratio=ratio,
        seed=seed_on(device),
    )


def test_variance_of_a_row_far_from_zero(device):
    x = torch.tensor([1.0, -1.0], device=device).repeat(4, 512)
    assert torch.equal(fusegrad.add_norm(x, torch.full_like(x, 1e5), eps=0.0)[0], x)


def test_one_column_is_exactly_the_bias(device):
    weight, bias = (random((1,), device=device) for _ in range(2))
    x = torch.full((4, 1), 1.5e6, device=device, requires_grad=True)
    y, _ = fusegrad.add_norm(x, x, weight, bias)
    y.backward(torch.randn_like(y))
    assert torch.equal(y, bias.expand(4, 1))
    assert not x.grad.any()
    assert not weight.grad.any()


@pytest.mark.parametrize("stream", [torch.bfloat16, torch.float32], ids=str)
def test_autocast_keeps_the_dtype_of_x_and_of_the_stream(device, stream):
    x, residual = (random((4, 16), each, device) for each in (torch.bfloat16, stream))
    with torch.autocast(device, torch.bfloat16):
        assert [each.dtype for each in fusegrad.add_norm(x, residual)] == [x.dtype, stream]
        assert_add_norm([x, residual, random((16,), device=device)])


@pytest.mark.parametrize("kind", KINDS)
def test_empty_input_gives_zero_parameter_gradients(device, kind):
    x, weight, bias = (random(shape, device=device) for shape in [(2, 0, 96), (96,), (96,)])
    fusegrad.add_norm(x, x, weight, bias, dropout_ratio=0.5, kind=kind)[0].sum().backward()
    assert weight.grad.tolist() == bias.grad.tolist() == [0] * 96


def test_more_than_two_to_the_32_elements(gpu):
    if torch.cuda.mem_get_info()[0] < 50 * 2**30:
        pytest.skip("needs 50 GiB of free GPU memory")
    x = torch.randn(2**24 + 8, 256, dtype=torch.bfloat16, device=gpu, requires_grad=True)

    def last_rows(rows):
        y, total = fusegrad.add_norm(rows, rows.detach())
        (d_x,) = torch.autograd.grad(y, rows, rows.detach())
        return [each[-8:].detach().clone() for each in (y, total, d_x)]

    torch.testing.assert_close(last_rows(x), last_rows(x[-8:]))
    del x
    torch.cuda.empty_cache()


def test_known_derivatives(device):
    t = torch.ones((), dtype=torch.float64, device=device, requires_grad=True)
    x = torch.stack([t, -t])
    value = fusegrad.add_norm(x, torch.ones_like(x), eps=1.0)[0][0]
    for expected in (0.353553, -0.530330, 0.795495):
        (value,) = torch.autograd.grad(value, t, create_graph=True)
        assert value.item() == pytest.approx(expected, abs=1e-6)


@pytest.mark.parametrize("rms", [False, True])
def test_opcheck_in_place(device, rms):
    x = random((3, 2, 12), torch.bfloat16, device, "reversed dims", requires_grad=False)
    residual, weight = torch.randn(3, 2, 12, device=device), torch.randn(12, device=device)
    arguments = (x, residual, weight, None, 1e-5, 0.3, seed_on(device), rms)
    torch.library.opcheck(torch.ops.fusegrad.add_norm_inplace, arguments)


@pytest.mark.parametrize("path", ["kernels", "portable"])
def test_a_freed_residual_is_refused_in_place_and_under_autocast(device, path):
    for trains in (False, True):
        x = torch.ones(4, 8, device=device, requires_grad=trains)
        with inputs.on_path(path), pytest.raises(ValueError, match=f"residual {REFUSED}"):
            fusegrad.add_norm(x, shrunk(x.detach()), inplace=True)
    with torch.autocast(device, torch.bfloat16), pytest.raises(ValueError, match=REFUSED):
        fusegrad.add_norm(x, shrunk(x.detach().bfloat16()))
