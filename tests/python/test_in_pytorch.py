"""The operators among PyTorch's other parts: compile, autocast, modules, streams and memory."""

import contextlib
import copy
import functools
import pickle
import re

import oracle
import pytest
import torch
from inputs import on_path, operators_run, random, seed_on

import fusegrad

FORWARD = torch.ops.fusegrad.norm_multiply_dropout_forward.default
BACKWARD = torch.ops.fusegrad.norm_multiply_dropout_backward.default


@pytest.mark.parametrize("compiled", [False, True])
def test_portable_runs_no_kernel_of_ours(compiled):
    def gate(x):
        return fusegrad.norm_multiply_dropout(x, x, dropout_ratio=0.5)

    call = torch.compile(gate, backend="aot_eager", fullgraph=True) if compiled else gate
    x = random((4, 8))
    for _ in range(2):
        call(x)
        assert FORWARD.name() in operators_run(lambda: call(x))
        with fusegrad.portable():
            call(x)
            ran = operators_run(lambda: call(x).sum().backward())
        assert not any(name.startswith("fusegrad::") for name in ran)


def test_export():
    module = fusegrad.nn.NormMultiplyDropout(8)
    x, u = torch.randn(4, 8), torch.randn(4, 8)
    exported = torch.export.export(module, (x, u)).module()
    with fusegrad.portable():
        assert torch.equal(exported(x, u), module(x, u))


def test_module_loads_a_layer_norm_and_drops_only_in_training(device):
    norm = torch.nn.LayerNorm(32, device=device)
    torch.nn.init.normal_(norm.weight)
    torch.nn.init.normal_(norm.bias)
    module = fusegrad.nn.NormMultiplyDropout(32, dropout_ratio=0.5, device=device)
    module.load_state_dict(norm.state_dict())
    module = pickle.loads(pickle.dumps(copy.deepcopy(module)))
    x, u = torch.randn(2, 16, 32, device=device)
    y = module(x, u)
    assert (y == 0).any()
    torch.testing.assert_close(y, 2 * norm(x) * u * (y != 0))
    torch.testing.assert_close(module.eval()(x, u), norm(x) * u)


def test_module_options():
    options = {"groups": 4, "u_activation": "silu", "concat_u": True}
    module = fusegrad.nn.NormMultiplyDropout(32, bias=False, affine_per_group=True, **options)
    assert {name: p.shape for name, p in module.named_parameters()} == {"weight": (4,)}
    assert "groups=4" in repr(module)
    x, u = torch.randn(2, 3, 32)
    oracle.assert_rounded(
        module(x, u), oracle.norm_multiply_dropout(x.double(), u.double(), **options)
    )
    with pytest.raises(ValueError, match=r"x must have 32 columns, but has shape \[3, 16\]"):
        module(x[:, :16], u[:, :16])


def test_follows_the_current_stream_without_synchronising(gpu):
    x, u = torch.zeros(2, 64, 512, device=gpu)
    values = torch.randn_like(x)
    expected = fusegrad.norm_multiply_dropout(values, values)
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        for cycles in (1, 10**9):  # The first pass loads kernels, which may wait for the device.
            torch.cuda.synchronize()
            x.zero_()
            torch.cuda._sleep(cycles)
            y = fusegrad.norm_multiply_dropout(x.copy_(values), u.copy_(values))
            fusegrad.norm_multiply_dropout(x, u, dropout_ratio=0.5)
        assert not torch.cuda.current_stream().query()
        assert torch.equal(y, expected)


def test_a_column_slice_is_read_where_it_lies(gpu):
    x, u = torch.randn(4096, 2048, device=gpu).split(512, -1)[1:3]
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    y = fusegrad.norm_multiply_dropout(x, u)
    assert torch.cuda.max_memory_allocated() - before < 1.1 * y.nbytes


def test_out_of_memory_is_pytorchs_error_and_is_survived(gpu):
    row = torch.randn(1, 1024, device=gpu)
    with pytest.raises(torch.OutOfMemoryError):
        fusegrad.norm_multiply_dropout(row.expand(2**30, -1), row.expand(2**30, -1))
    assert fusegrad.norm_multiply_dropout(row, row).isfinite().all()


def test_more_than_two_to_the_32_elements(gpu):
    if torch.cuda.mem_get_info()[0] < 50 * 2**30:
        pytest.skip("needs 50 GiB of free GPU memory")
    x, u = (torch.randn(2**24 + 8, 256, dtype=torch.bfloat16, device=gpu) for _ in range(2))
    y, *saved = FORWARD(x, u, None, None, 1e-5, 0.5, seed_on(gpu))
    d_x, d_u, _, _ = BACKWARD(y, x, u, None, None, *saved, 1e-5, 0.5)
    tail = [oracle.exact(each[-8:]).requires_grad_() for each in (x, u)]
    expected = (
        2 * oracle.norm_multiply_dropout(*tail) * oracle.unpack_mask(saved[2][-256:], (8, 256))
    )
    truths = torch.autograd.grad(expected, tail, y[-8:].double())
    for actual, truth in zip((y, d_x, d_u), (expected, *truths), strict=True):
        oracle.assert_rounded(actual[-8:], truth)
    del x, u, y, d_x, d_u, actual
    torch.cuda.empty_cache()


def doubles(device, *shapes):
    return [shape and random(shape, torch.float64, device) for shape in shapes]


@pytest.mark.parametrize(
    "norm",
    [
        lambda x: fusegrad.layer_norm(x, [2], eps=1.0),
        lambda x: fusegrad.norm_multiply_dropout(x, torch.ones_like(x), eps=1.0),
    ],
)
def test_known_derivatives(device, norm):
    t = torch.ones((), dtype=torch.float64, device=device, requires_grad=True)
    value = norm(torch.stack([t, -t]))[0]
    for expected in (0.353553, -0.530330, 0.795495):
        (value,) = torch.autograd.grad(value, t, create_graph=True)
        assert value.item() == pytest.approx(expected, abs=1e-6)


@pytest.mark.parametrize("randomness", ["same", "different"])
def test_vmap_obeys_its_randomness(device, randomness):
    x = torch.randn(3, 8, 32, device=device)
    gate = functools.partial(fusegrad.norm_multiply_dropout, dropout_ratio=0.5)
    dropped = torch.func.vmap(gate, randomness=randomness)(x, x) == 0
    assert dropped.any()
    assert torch.equal(dropped[0], dropped[1]) == (randomness == "same")


def test_a_tensor_that_outlived_its_transform_keeps_its_history(device):
    (x,) = doubles(device, (3, 6))
    kept = []
    torch.func.grad(lambda inner: kept.append(inner) or inner.sum())(x)
    gradients = [
        torch.autograd.grad(module.layer_norm(kept[0], [6]).sin().sum(), x)
        for module in (fusegrad, oracle)
    ]
    torch.testing.assert_close(*gradients)


def test_raw_operator_under_vmap(device):
    x, u = torch.randn(2, 3, 4, 8, device=device)
    forward = torch.ops.fusegrad.norm_multiply_dropout_forward
    batched = torch.func.vmap(lambda x, u: forward(x, u, None, None)[:3])(x, u)
    torch.testing.assert_close(batched, forward(x, u, None, None)[:3])


def test_unneeded_gradients_are_not_allocated(device):
    x, u, weight, bias = (each.detach() for each in doubles(device, (5, 8), (5, 8), (8,), (8,)))
    y, *saved = torch.ops.fusegrad.norm_multiply_dropout_forward(x, u, weight, bias)
    backward = torch.ops.fusegrad.norm_multiply_dropout_backward
    everything = backward(y, x, u, weight, bias, *saved)
    for index in range(4):
        gradients = backward(y, x, u, weight, bias, *saved, wanted=1 << index)
        assert torch.equal(gradients[index], everything[index])
        assert sum(each.numel() for each in gradients) == everything[index].numel()


def test_forward_mode_inside_a_compiled_function():
    def tangent(module, x, direction):
        with torch.autograd.forward_ad.dual_level():
            dual = torch.autograd.forward_ad.make_dual(x, direction)
            y = module.layer_norm(module.embedding(torch.arange(3) % 2, dual), [4])
            return torch.autograd.forward_ad.unpack_dual(y).tangent

    x, direction = torch.randn(2, 3, 4, dtype=torch.float64)
    compiled = torch.compile(tangent, backend="aot_eager", fullgraph=True)
    torch.testing.assert_close(compiled(fusegrad, x, direction), tangent(oracle, x, direction))


@pytest.mark.parametrize("ratio", [0.0, 0.3])
def test_opcheck_of_the_mask(device, ratio):
    torch.library.opcheck(torch.ops.fusegrad.dropout_mask.default, (seed_on(device), 3, 12, ratio))


@pytest.mark.filterwarnings("ignore:There is a performance drop")
def test_a_raw_backward_operator_under_transforms(device):
    (x,) = doubles(device, (3, 6))
    x, d_out = x.detach(), torch.randn(4, 3, 6, dtype=x.dtype, device=device)
    _, *saved = torch.ops.fusegrad.layer_norm_forward(x, None, None, [6])

    def ours(d_out, x):
        return torch.ops.fusegrad.layer_norm_backward(d_out, x, None, None, *saved, [6])[0]

    def formula(d_out, x):
        return torch.func.vjp(lambda x: oracle.layer_norm(x, [6]), x)[1](d_out)[0]

    torch.testing.assert_close(*(torch.func.vmap(f, (0, None))(d_out, x) for f in (ours, formula)))
    for transform in (torch.func.jacrev, torch.func.jacfwd):
        torch.testing.assert_close(*(transform(f, (0, 1))(d_out[0], x) for f in (ours, formula)))


@pytest.mark.parametrize("dtype", [torch.bool, torch.complex64, torch.int16])
def test_unsupported_dtype(dtype):
    x = torch.ones(3, 8, dtype=dtype)
    with pytest.raises(ValueError, match="norm_multiply_dropout: x must"):
        fusegrad.norm_multiply_dropout(x, x)


@pytest.mark.parametrize("route", [contextlib.nullcontext, fusegrad.portable])
def test_missing_dimension_is_an_index_error_as_in_pytorch(device, route):
    with route(), pytest.raises(IndexError, match="var_mean: dim must be in"):
        fusegrad.var_mean(torch.ones(3, 8, device=device), 5)


@pytest.mark.parametrize(
    ("rows", "width", "message"),
    [
        (2**61, 64, "rows times width must be at most 2^62"),
        (0, 2**63 - 1, "rows times width must be at most 2^62"),
        (-1, 8, "rows and width must not be negative, but are -1 and 8"),
    ],
)
@pytest.mark.parametrize("path", ["kernels", "portable"])
def test_a_mask_of_no_possible_size(device, path, rows, width, message):
    with on_path(path), pytest.raises(ValueError, match=re.escape(f"dropout_mask: {message}")):
        torch.ops.fusegrad.dropout_mask(torch.tensor([1], device=device), rows, width, 0.5)
