"""The operators among PyTorch's other parts: compile, autocast, modules, streams and memory."""

import copy
import functools
import pickle

import oracle
import pytest
import torch
from inputs import operators_run, random, seed_on

import fusegrad

FORWARD = torch.ops.fusegrad.norm_multiply_dropout_forward.default
BACKWARD = torch.ops.fusegrad.norm_multiply_dropout_backward.default


@pytest.mark.parametrize("ratio", [0.0, 0.3])
@pytest.mark.parametrize("options", [{}, {"groups": 2, "concat_x": True}], ids=str)
def test_opcheck(device, ratio, options):
    x, u = (random((3, 2, 12), torch.bfloat16, device, "reversed dims") for _ in range(2))
    tensors = (x, u, random((12,), device=device), None)
    torch.library.opcheck(FORWARD, (*tensors, 1e-5, ratio, seed_on(device)), options)
    with torch.no_grad():
        y, *saved = FORWARD(*tensors, 1e-5, ratio, **options)
    detached = [each if each is None else each.detach() for each in tensors]
    torch.library.opcheck(BACKWARD, (y, *detached, *saved, 1e-5, ratio), options)
    torch.library.opcheck(torch.ops.fusegrad.dropout_mask.default, (seed_on(device), 3, 12, ratio))


@pytest.mark.parametrize("rms", [False, True])
def test_opcheck_of_the_norms(device, rms):
    ops = torch.ops.fusegrad
    x = random((3, 2, 12), torch.bfloat16, device, "reversed dims")
    residual, weight = random((3, 2, 12), device=device), random((12,), device=device)
    dropout = (1e-5, 0.3, seed_on(device), rms)
    torch.library.opcheck(ops.layer_norm_forward, (x, weight, None, [12], 1e-5, rms))
    torch.library.opcheck(ops.add_norm_forward, (x, residual, weight, None, *dropout))
    torch.library.opcheck(ops.var_mean_forward, (x, [0], 1.0, rms))

    x, residual, weight = x.detach(), residual.detach(), weight.detach()
    torch.library.opcheck(ops.add_norm_inplace, (x, residual, weight, None, *dropout))
    y, *saved = ops.layer_norm_forward(x, weight, None, [12], 1e-5, rms)
    torch.library.opcheck(ops.layer_norm_backward, (y, x, weight, None, *saved, [12], 1e-5, rms))
    y, total, *saved = ops.add_norm_forward(x, residual, weight, None, *dropout)
    arguments = (y, residual, total, weight, None, *saved, 1e-5, 0.3, rms)
    torch.library.opcheck(ops.add_norm_backward, arguments)
    torch.library.opcheck(ops.var_mean_backward, (x, x[0], None, [0]))


def test_norms_compile_once_for_all_row_counts(device):
    def block(module, x, residual, weight, seed):
        y, total = module.add_norm(x, residual, weight, dropout_ratio=0.2, seed=seed)
        y = module.rms_norm(module.layer_norm(y, x.shape[-1:], weight), [24], eps=0.1)
        return y, total, *module.var_mean(y, 0)

    torch.compiler.reset()
    compiled = torch.compile(functools.partial(block, fusegrad), fullgraph=True, dynamic=True)
    for rows, stance in [(5, "default"), (9, "fail_on_recompile"), (300, "fail_on_recompile")]:
        tensors = [random(shape, torch.float64, device) for shape in [(rows, 24)] * 2 + [(24,)]]
        with torch.compiler.set_stance(stance):
            formula = functools.partial(block, oracle)
            oracle.assert_matches(compiled, formula, tensors, scale=16, seed=seed_on(device))


def test_compiles_once_for_all_row_counts(device):
    def gate(*tensors, **options):
        return fusegrad.norm_multiply_dropout(*tensors, **options)

    torch.compiler.reset()
    compiled = torch.compile(gate, fullgraph=True, dynamic=True)
    options = {"dropout_ratio": 0.25, "seed": seed_on(device)}
    for rows, stance in [(5, "default"), (9, "fail_on_recompile"), (300, "fail_on_recompile")]:
        tensors = [random(shape, device=device) for shape in [(rows, 24)] * 2 + [(24,)] * 2]
        with torch.compiler.set_stance(stance):
            oracle.assert_matches(compiled, oracle.norm_multiply_dropout, tensors, **options)
    ran = operators_run(lambda: compiled(*tensors, **options).sum().backward())
    assert {FORWARD.name(), BACKWARD.name()} <= ran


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
