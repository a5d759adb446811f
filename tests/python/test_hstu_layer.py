"""`nn.HSTULayer`: its values, what it saves and calls, and its life as a module."""

import copy
import functools
import math
import pickle

import pytest
import torch
from attending import logarithmic
from layering import STYLES, WIDTH, assert_near, batch_for, definition, layer_of, results
from tables import taking
from torch._dynamo.testing import CompileCounterWithBackend
from torch._subclasses import FakeTensorMode
from torch.nn.utils import parametrize
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import checkpoint

import fusegrad
from fusegrad.nn import HSTULayer

each_style = pytest.mark.parametrize("style", STYLES)
either_way = pytest.mark.parametrize("recompute", [False, True])


def exact_results(layer, batch, **options):
    twin, x = copy.deepcopy(layer).double(), batch["x"].detach().double().requires_grad_()
    return results(twin, batch | {"x": x}, functools.partial(definition, twin, **options))


def assert_same_bits(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)


def seeded(layer, batch, run=None):
    torch.manual_seed(3)
    return results(layer, batch, run)


@each_style
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"concat": True, "per_head_norm": True, "window": 2, "context": 2, "recompute": True},
        {"concat": False, "causal": False, "value_size": None},
    ],
    ids=str,
)
def test_against_the_definition(device, style, options):
    for dtype, tolerance in ((torch.float64, 1e-12), (torch.float32, 2e-5)):
        layer = layer_of(style, device, dtype, **options)
        batch = batch_for(layer)
        assert_near(results(layer, batch), exact_results(layer, batch), tolerance)


def test_without_times_only_the_position_table_counts(device):
    layer = layer_of("research", device)
    batch = batch_for(layer)
    del batch["query_times"]
    assert_near(results(layer, batch), exact_results(layer, batch), 1e-12)
    del batch["times"]
    found = results(layer, batch)
    assert_near(found, exact_results(layer, batch), 1e-12)
    assert found["time_bias"] is None
    assert found["position_bias"].any()


@each_style
@either_way
@pytest.mark.parametrize(("eps", "route"), [(1e-6, ""), (0.0, ""), (0.0, "portable")])
def test_spare_rows_are_not_read(device, style, recompute, eps, route):
    layer = layer_of(style, device, recompute=recompute, eps=eps)
    batch = batch_for(layer, spare=3)
    used = {name: each[:-3] if len(each) == 19 else each for name, each in batch.items()}
    expected = exact_results(layer, used)
    batch["x"].detach()[-3:] = math.nan
    with taking(route):
        found = results(layer, batch)
    for name in ("out", "x"):
        assert not found[name][-3:].any()
        found[name] = found[name][:-3]
    assert_near(found, expected, 1e-12)


@each_style
def test_an_empty_batch_gives_zero_gradients(device, style):
    layer = layer_of(style, device, dropout_ratio=0.5)
    found = results(layer, batch_for(layer, lengths=(0, 0)))
    assert found["out"].shape == (0, WIDTH)
    assert not any(each.any() for each in found.values())


@each_style
def test_dropout_acts_on_the_gate_and_only_in_training(device, style):
    layer = layer_of(style, device, dropout_ratio=0.25, concat=False)
    batch = batch_for(layer, lengths=[8] * 8)
    # With this output product, the result shows which of the gate's values were kept.
    torch.nn.init.eye_(layer.out_weight)
    if layer.out_bias is not None:
        torch.nn.init.zeros_(layer.out_bias)
    found = results(layer, batch)
    kept = found["out"] != batch["x"]
    assert 0.7 < kept.double().mean() < 0.8
    assert_near(found, exact_results(layer, batch, kept=kept.double() / 0.75), 1e-12)
    assert not torch.equal(layer(**batch), found["out"])
    assert_near(results(layer.eval(), batch), exact_results(layer, batch), 1e-12)


def saved_by(layer, batch):
    """The tensors that backward keeps, apart from the parameters and the call's own."""
    saved = []
    with torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t) or t, lambda t: t):
        layer(**batch)
    given = {each.data_ptr() for each in (*layer.parameters(), *batch.values(), layer.time_edges)}
    return [each for each in saved if each.data_ptr() not in given and each.numel() > 1]


@each_style
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_recompute_keeps_less_and_gives_the_same_bits(device, style, dtype):
    layer = layer_of(style, device, dtype, dropout_ratio=0.3, value_size=5)
    batch = batch_for(layer, spare=2)
    expected = seeded(layer, batch)
    assert len(saved_by(layer, batch)) > 1
    layer.recompute = True
    assert_same_bits(seeded(layer, batch), expected)
    (attended,) = saved_by(layer, batch)
    assert attended.dtype == dtype
    assert attended.untyped_storage().nbytes() == 18 * 2 * 5 * dtype.itemsize


class Calls(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.names = []

    def __torch_dispatch__(self, function, types, arguments=(), keywords=None):
        self.names.append(function.name())
        return function(*arguments, **keywords or {})


@each_style
@either_way
def test_one_call_and_one_node_each_way(device, style, recompute):
    layer = layer_of(style, device, torch.float32, recompute=recompute)
    batch = batch_for(layer)
    leaves, incoming = [batch["x"], *layer.parameters()], torch.ones_like(batch["x"])
    with Calls() as calls:
        out = layer(**batch)
        torch.autograd.grad(out, leaves, incoming)
    names = [name for name in calls.names if name != "aten::detach"]
    assert names == ["fusegrad::hstu_layer_forward", "fusegrad::hstu_layer_backward"]
    sources = [node.variable for node, _ in out.grad_fn.next_functions if node is not None]
    assert list(map(id, sources)) == list(map(id, leaves))


@each_style
@pytest.mark.parametrize("rows", [torch.float32, torch.bfloat16])
def test_autocast_is_as_accurate_as_plain_pytorch(device, style, rows):
    errors = []
    # One draw's error varies by a factor of two.
    for _ in range(8):
        layer = layer_of(style, device, torch.float32)
        batch = batch_for(layer, lengths=[8] * 4, dtype=rows)
        with torch.autocast(device, torch.bfloat16):
            found = results(layer, batch)
            plain = results(layer, batch, functools.partial(definition, layer))
        exact = exact_results(layer, batch).items()
        errors.append([[(f[n] - t).norm() / t.norm() for n, t in exact] for f in (found, plain)])
    assert [each.dtype for each in found.values()] == [rows] * 2 + [torch.float32] * (
        len(found) - 2
    )
    ours, theirs = torch.tensor(errors).mean(0)
    assert ours[0] > 1e-4
    assert (ours <= 1.5 * theirs + 1e-6).all(), (ours, theirs)


@each_style
@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing_repeats_the_dropout(device, style, reentrant):
    layer = layer_of(style, device, dropout_ratio=0.4, recompute=reentrant)
    batch = batch_for(layer)

    def twice(x, **others):
        return layer(layer(x, **others), **others)

    def checkpointed(x, **others):
        return checkpoint(functools.partial(twice, **others), x, use_reentrant=reentrant)

    assert_same_bits(seeded(layer, batch, checkpointed), seeded(layer, batch, twice))


@each_style
def test_no_call_waits_for_the_gpu(gpu, style):
    layer = layer_of(style, gpu, torch.float32, dropout_ratio=0.2, recompute=True)
    batch = batch_for(layer, spare=5)
    torch.cuda.set_sync_debug_mode("error")
    try:
        with torch.autocast(gpu, torch.bfloat16):
            layer(**batch).sum().backward()
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert all(each.grad.isfinite().all() for each in layer.parameters())


@each_style
@either_way
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_one_cuda_graph_serves_batches_of_any_lengths(gpu, style, recompute, dtype):
    layer = layer_of(style, gpu, dtype, recompute=recompute, dropout_ratio=0.2)
    static = batch_for(layer, lengths=(8, 8, 8, 8))
    incoming, leaves = torch.randn_like(static["x"]), [static["x"], *layer.parameters()]

    def step():
        out = layer(**static)
        return [out.detach(), *torch.autograd.grad(out, leaves, incoming)]

    stream, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        step()
        with torch.cuda.graph(graph, stream=stream):
            captured = step()
        for lengths in [(3, 0, 8, 1), (0, 0, 0, 0), (8, 7, 6, 5)]:
            used = sum(lengths)
            for name, each in batch_for(layer, lengths, spare=32 - used).items():
                static[name].detach().copy_(each)
            static["x"].detach()[used:] = incoming.normal_()[used:] = math.nan
            torch.manual_seed(used)
            graph.replay()
            torch.manual_seed(used)
            assert_same_bits(captured, step())
            assert not any(each[used:].any() for each in captured[:2])


@each_style
def test_it_compiles_once_for_any_number_of_rows(device, style):
    layer = layer_of(style, device, dropout_ratio=1.0 if style == "research" else 0.0)
    counter = CompileCounterWithBackend("aot_eager")
    torch.compiler.reset()
    compiled = torch.compile(layer, backend=counter, fullgraph=True)
    for lengths in [(5, 0, 8, 3), (2, 7), (1, 1, 8, 8, 4)]:
        batch = batch_for(layer, lengths, spare=1)
        for each in batch.values():
            torch._dynamo.mark_dynamic(each, 0)
        assert_same_bits(results(layer, batch, compiled), results(layer, batch))
    assert counter.frame_count == 1


def test_parameters_start_as_in_the_reference():
    research, production = (HSTULayer(64, 4, 32, 200, value_size=16, style=s) for s in STYLES)
    shapes = {name: list(each.shape) for name, each in research.state_dict().items()}
    assert shapes == {
        **{"in_weight": [64, 384], "out_weight": [64, 64], "out_bias": [64]},
        **{"position_bias": [399], "time_bias": [129]},
    }
    deviations = [(each, 0.02) for each in (research.in_weight, research.position_bias)]
    deviations += [(research.time_bias, 0.02), (research.out_bias, 1 / 8 / 3**0.5)]
    for weight in (research.out_weight, production.in_weight, production.out_weight):
        deviations.append((weight, (2 / sum(weight.shape)) ** 0.5))
    for parameter, deviation in deviations:
        assert abs(parameter.detach().std() / deviation - 1) < 3 / parameter.numel() ** 0.5
    assert production.out_weight.shape == (192, 64)
    vectors = {name: set(p.tolist()) for name, p in production.state_dict().items() if p.dim() == 1}
    assert vectors == {
        **{"in_bias": {0}, "in_norm_bias": {0}, "out_norm_bias": {0}},
        **{"in_norm_weight": {1}, "out_norm_weight": {1}},
    }


def test_time_edges_stay_exact(device):
    expected = fusegrad.time_edges(logarithmic, 128).to(device)
    layer = HSTULayer(8, 1, 8, 4).to(device)
    edges = layer.time_edges
    assert layer.to(device).time_edges is edges
    for change in (layer.half, layer.bfloat16, lambda: layer.type(torch.float32)):
        assert torch.equal(change().time_edges.to(device), expected)
    assert torch.equal(layer.to("meta").to_empty(device=device).time_edges, expected)
    assert list(layer.buffers()) == []


@each_style
def test_it_may_be_made_on_the_meta_device(device, style):
    torch.manual_seed(1)
    real = HSTULayer(WIDTH, 2, 4, 8, style=style, device=device)
    with torch.device("meta"):
        emptied, assigned = (HSTULayer(WIDTH, 2, 4, 8, style=style) for _ in range(2))
    batch = batch_for(real)
    assert emptied(**{name: each.to("meta") for name, each in batch.items()}).shape == (16, WIDTH)
    torch.manual_seed(1)
    emptied.to_empty(device=device).reset_parameters()
    assigned.load_state_dict(copy.deepcopy(real.state_dict()), assign=True)
    with torch.inference_mode():
        assigned(**batch)
    for layer in (emptied, assigned, copy.deepcopy(real), pickle.loads(pickle.dumps(real))):
        assert_same_bits(results(layer, batch), results(real, batch))
    assert b"_layers" not in pickle.dumps(real)


def test_it_may_be_made_of_fake_tensors():
    fusegrad._layers.hstu._bucket_edges.cache_clear()
    with FakeTensorMode():
        layer = HSTULayer(WIDTH, 2, 4, 8)
        assert layer(**batch_for(layer)).shape == (16, WIDTH)


def test_a_parametrization_is_obeyed():
    layer = layer_of("production")
    parametrize.register_parametrization(layer, "out_weight", torch.nn.Tanh())
    batch = batch_for(layer)
    expected = results(layer, batch, functools.partial(definition, layer))
    assert_near(results(layer, batch), expected, 1e-12)


def test_repr():
    assert repr(HSTULayer(8, 2, 4, 10, style="production", window=3, causal=False)) == (
        "HSTULayer(8, heads=2, head_size=4, max_length=10, value_size=4, style='production', "
        "concat=True, window=3, causal=False)"
    )


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"style": "prod"}, "style must be 'research' or 'production', but is 'prod'"),
        ({"heads": 0}, "heads must be at least 1, but is 0"),
        ({"width": 8.0}, "width must be an integer, but is float"),
        ({"value_size": 257}, "value_size must be from 1 to 256, but is 257"),
        ({"window": -1}, "window must be at least 0, but is -1"),
        ({"dropout_ratio": 2}, r"dropout_ratio must be in \[0, 1\], but is 2"),
        ({"eps": "small"}, "eps must be a number, but is str"),
        ({"recompute": "no"}, "recompute must be a bool, but is str"),
    ],
)
def test_bad_options(options, message):
    with pytest.raises(ValueError, match=f"HSTULayer: {message}"):
        HSTULayer(**{"width": 8, "heads": 2, "head_size": 4, "max_length": 4} | options)


@pytest.mark.parametrize(
    ("style", "changes", "message"),
    [
        ("research", {"x": torch.ones(2, 8, WIDTH)}, r"x must have shape \[rows, 12\], but has"),
        ("research", {"x": None}, "'x' must be a tensor, but is NoneType"),
        ("research", {"offsets": [0, 8, 16]}, "'offsets' must be a tensor, but is list"),
        ("research", {"offsets": torch.tensor([0, 16])}, r"lengths in \[0, 8\], but gives 16"),
        ("research", {"times": None}, "times must be given with query_times"),
        ("research", {"times": torch.arange(4)}, r"times must have shape \[16\]"),
        ("research", {"times": torch.ones(16)}, "times must be int64, but is float32"),
        ("production", {"times": torch.arange(16)}, "the layer has no time_bias"),
        ("production", {"targets": torch.tensor([9, 0, 0, 0])}, "targets"),
    ],
)
def test_bad_calls(style, changes, message):
    layer = layer_of(style)
    with pytest.raises(ValueError, match=f"^(HSTULayer|hstu_layer): .*{message}"):
        layer(**batch_for(layer) | changes)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_a_transposed_weight_gets_a_transposed_gradient(device, dtype):
    x, offsets = torch.randn(300, 64).to(device, dtype), torch.tensor([0, 170, 300], device=device)
    plain = [torch.randn(64, columns).to(x) / 8 for columns in (256, 64)]
    biases = {"in_bias": x.new_ones(256), "out_bias": x.new_ones(64)}
    found = []
    for weights in (plain, [each.T.contiguous().T for each in plain]):
        leaves = [each.requires_grad_() for each in (*weights, *biases.values())]
        out = fusegrad.hstu_layer(x, offsets, 200, *weights, 2, 32, **biases)
        found.append(torch.autograd.grad(out, leaves, x))
        assert [each.stride() for each in found[-1]] == [each.stride() for each in leaves]
    for first, second in zip(*found, strict=True):
        assert (first - second).norm() <= 8 * torch.finfo(dtype).eps * first.norm()


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16], ids=str)
@pytest.mark.parametrize("width", [50, 256])
def test_near_row_counts_share_their_gemms_and_stay_right(gpu, dtype, width):
    layer = fusegrad.nn.HSTULayer(width, 2, width // 2, 100, style="production", device=gpu)
    twin, layer = copy.deepcopy(layer.to(dtype)).double(), layer.to(dtype)
    for rows in (4096, 3969, 4001, 4097):
        x, d_out = (torch.randn(rows, width, device=gpu, dtype=dtype) for _ in range(2))
        offsets = torch.arange(0, rows + 100, 100, device=gpu).clamp(max=rows)
        found = []
        for model, given in ((layer, x.requires_grad_()), (twin, x.double())):
            out = model(given, offsets)
            gradients = torch.autograd.grad(out, [given, *model.parameters()], d_out.to(out))
            found.append([out, *gradients])
        for ours, exact in zip(*found, strict=True):
            assert (ours - exact).norm() <= 32 * torch.finfo(dtype).eps * exact.norm()
