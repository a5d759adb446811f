"""Code that intercepts a layer, traces it or exports it meets what it met before `patch`."""

import copy
import functools
import io
import subprocess
import sys

import pytest
import torch
from inputs import kernels_run
from patching import Norm, assert_same_step, ids, patched_copy, randomized, small_model
from torch import nn
from torch.fx.experimental.proxy_tensor import make_fx
from torch.nn import functional
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

import fusegrad

pytestmark = [
    pytest.mark.usefixtures("_kernels_at_any_size"),
    pytest.mark.filterwarnings("ignore:fusegrad.patch changed nothing", "ignore:.*torch.jit"),
]
needs_torchscript = pytest.mark.skipif(not hasattr(torch.jit, "script"), reason="needs TorchScript")

# The arguments of each layer, and the function that it calls.
LAYERS = {
    "Embedding": ((11, 8), "embedding"),
    "EmbeddingBag": ((11, 8), "embedding_bag"),
    "LayerNorm": ((8,), "layer_norm"),
    "Linear": ((8, 4), "linear"),
    "RMSNorm": ((8,), "rms_norm"),
}
each_layer = pytest.mark.parametrize("name", LAYERS)
each_origin = pytest.mark.parametrize("origin", ["patched", "constructed"])


def layer_and_input(name, origin, device="cpu"):
    layer = getattr(fusegrad.nn if origin == "constructed" else nn, name)(*LAYERS[name][0])
    x = ids(device) if name.startswith("Embedding") else torch.randn(3, 8, device=device)
    return randomized(fusegrad.patch(layer) if origin == "patched" else layer).to(device), x


def doubled(function):
    @functools.wraps(function)
    def call(*args, **kwargs):
        return tree_map(lambda each: 2 * each, function(*args, **kwargs))

    return call


class Doubling(TorchFunctionMode):
    def __init__(self, name):
        self.name = name

    def __torch_function__(self, function, types, args=(), kwargs=None):
        result = function(*args, **(kwargs or {}))
        return 2 * result if function.__name__ == self.name else result


class Recording:
    def __init__(self):
        super().__init__()
        self.seen = []

    def record(self, function, types, args=(), kwargs=None):
        self.seen.append(function)
        return function(*args, **(kwargs or {}))


class FunctionRecording(Recording, TorchFunctionMode):
    __torch_function__ = Recording.record


class DispatchRecording(Recording, TorchDispatchMode):
    __torch_dispatch__ = Recording.record


@each_layer
@each_origin
def test_each_replaced_step_is_obeyed(device, name, origin):
    layer, x = layer_and_input(name, origin, device)
    expected, function = 2 * layer(x), LAYERS[name][1]
    steps = [(getattr(nn, name), "forward"), (functional, function), (torch, function)]
    for owner, attribute in steps[: 2 if name == "Linear" else 3]:
        with pytest.MonkeyPatch.context() as changes:
            changes.setattr(owner, attribute, doubled(getattr(owner, attribute)))
            torch.testing.assert_close(layer(x), expected)
        assert kernels_run(lambda: layer(x))


@each_layer
def test_a_forward_replaced_before_patching_is_obeyed(name, monkeypatch):
    layer, x = layer_and_input(name, "plain")
    expected = 2 * layer(x)
    monkeypatch.setattr(type(layer), "forward", doubled(type(layer).forward))
    (finding,) = fusegrad.explain_patch(layer).left_alone
    assert finding.reason == f"torch.nn.{name}.forward has been replaced"
    assert torch.equal(fusegrad.patch(layer)(x), expected)


def test_a_step_replaced_before_the_import_is_obeyed():
    program = """
import functools, torch
forward, layer_norm = torch.nn.Linear.forward, torch.nn.functional.layer_norm
torch.nn.Linear.forward = functools.wraps(forward)(lambda *_: 1)
torch.nn.functional.layer_norm = functools.wraps(layer_norm)(lambda *_: 2)
import fusegrad
print(fusegrad.nn.Linear(2, 2)(torch.ones(2)), fusegrad.nn.LayerNorm(2)(torch.ones(2)))
"""
    assert subprocess.check_output([sys.executable, "-c", program], text=True) == "1 2\n"


def test_a_replaced_forward_may_take_more_arguments(monkeypatch):
    layer, x = layer_and_input("Linear", "patched")
    monkeypatch.setattr(nn.Linear, "forward", lambda self, x, shift, scale: x * scale + shift)
    assert torch.equal(layer(x, 1, scale=2), 2 * x + 1)


def test_our_forward_may_be_put_on_the_base_class(monkeypatch):
    layer, x = layer_and_input("Linear", "plain")
    expected = layer(x)
    monkeypatch.setattr(nn.Linear, "forward", fusegrad.nn.Linear.forward)
    torch.testing.assert_close(layer(x), expected)


def test_a_subclass_may_gain_a_forward():
    kind = type("Head", (nn.Linear,), {})
    layer, x = fusegrad.patch(kind(8, 4)), torch.randn(3, 8)
    expected = 2 * layer(x)
    kind.forward = lambda self, x: 2 * super(kind, self).forward(x)
    torch.testing.assert_close(layer(x), expected)


@pytest.mark.parametrize(
    ("owner", "name"), [(torch, "rsqrt"), (torch.Tensor, "mean"), (torch.Tensor, "__mul__")]
)
def test_a_replaced_step_of_an_own_norm_is_obeyed(owner, name):
    theirs, x = Norm(), torch.randn(3, 8)
    ours = patched_copy(theirs)
    before, function = ours(x), getattr(owner, name)
    with pytest.MonkeyPatch.context() as changes:
        changes.setattr(owner, name, lambda *args, **kwargs: function(*args, **kwargs) + 1)
        assert torch.equal(ours(x), theirs(x))
        assert not torch.allclose(ours(x), before)
        assert not fusegrad.explain_patch(theirs).replaced
    assert kernels_run(lambda: ours(x))


@each_layer
@each_origin
@pytest.mark.parametrize("compiled", [False, True])
def test_a_function_mode_is_obeyed(device, name, origin, compiled):
    layer, x = layer_and_input(name, origin, device)
    plain, _ = layer_and_input(name, "plain", device)
    plain.load_state_dict(layer.state_dict())
    torch.compiler.reset()
    if compiled:
        layer, plain = (torch.compile(m, backend="eager", fullgraph=True) for m in (layer, plain))
    before = layer(x)
    with Doubling(LAYERS[name][1]):
        actual, expected = layer(x), plain(x)
    assert torch.equal(actual, expected)
    assert not torch.allclose(actual, before)


@each_layer
@each_origin
def test_a_compiled_layer_obeys_a_later_forward(name, origin, monkeypatch):
    layer, x = layer_and_input(name, origin)
    torch.compiler.reset()
    run = torch.compile(layer, backend="eager", fullgraph=True)
    expected = 2 * run(x)
    monkeypatch.setattr(getattr(nn, name), "forward", doubled(getattr(nn, name).forward))
    torch.testing.assert_close(run(x), expected)


@pytest.mark.parametrize("mode", [FunctionRecording, DispatchRecording])
def test_a_mode_sees_the_same_calls(device, mode):
    plain, x = small_model(device), ids(device)
    seen = []
    for model in (patched_copy(plain), plain):
        with mode() as recording:
            model(x).sum().backward()
        seen.append(recording.seen)
    assert seen[0] == seen[1]


@pytest.mark.parametrize("name", ["LayerNorm", "Linear", "RMSNorm"])
def test_a_constructed_layer_keeps_its_mixed_dtypes_under_a_mode(device, name):
    layer, x = layer_and_input(name, "constructed", device)
    x = x.bfloat16()
    expected = layer(x)
    with FlopCounterMode(display=False) as counter:
        actual = layer(x)
    assert counter.get_total_flops() == (2 * 3 * 8 * 4 if name == "Linear" else 0)
    torch.testing.assert_close(actual, expected, rtol=0, atol=2**-6 * expected.abs().max().item())


def test_a_default_device_keeps_the_kernels(device):
    model, x = fusegrad.patch(small_model(device)), ids(device)
    with torch.device(device):
        assert all(
            kernels_run(lambda m=m: m(model[0](x))) > {"embedding_forward"} for m in model[1:]
        )
        with FunctionRecording():
            assert not kernels_run(lambda: model(x))


@pytest.mark.parametrize("mode", [FunctionRecording, DispatchRecording])
@pytest.mark.parametrize("covered", ["forward", "backward"])
def test_a_mode_may_cover_half_of_a_checkpoint(device, mode, covered):
    plain = small_model(device)
    model = patched_copy(plain)
    with mode() if covered == "forward" else torch.enable_grad():
        loss = checkpoint(model, ids(device), use_reentrant=False).sum()
    with mode() if covered == "backward" else torch.enable_grad():
        actual = torch.autograd.grad(loss, list(model.parameters()))
    expected = torch.autograd.grad(plain(ids(device)).sum(), list(plain.parameters()))
    torch.testing.assert_close(actual, expected, rtol=2e-5, atol=2e-5)


TRACERS = {
    "export": lambda model, x: torch.export.export(model, (x,), strict=False),
    "strict export": lambda model, x: torch.export.export(model, (x,), strict=True),
    "make_fx": lambda model, x: make_fx(model)(x),
    "make_fx before dispatch": lambda model, x: make_fx(model, pre_dispatch=True)(x),
    "symbolic_trace": lambda model, x: torch.fx.symbolic_trace(model),
}


@pytest.mark.parametrize("tracer", TRACERS)
def test_a_traced_graph_is_the_same(device, tracer):
    plain = small_model(device)
    graphs = [TRACERS[tracer](model, ids(device)).graph for model in (patched_copy(plain), plain)]
    ours, theirs = ([(node.op, node.target) for node in graph.nodes] for graph in graphs)
    assert ours == theirs


@each_layer
@pytest.mark.parametrize("tracer", TRACERS)
def test_a_constructed_layer_is_exported_in_pytorchs_operators(name, tracer):
    graph = TRACERS[tracer](*layer_and_input(name, "constructed")).graph
    assert not [node for node in graph.nodes if "fusegrad" in str(node.target)]


@each_layer
def test_the_compiler_traces_a_constructed_layers_operator(name):
    layer, x = layer_and_input(name, "constructed")
    torch.compiler.reset()
    run = torch.compile(layer, backend="aot_eager", fullgraph=True)
    run(x)
    assert kernels_run(lambda: run(x)) == kernels_run(lambda: layer(x)) != set()


def test_a_compiled_forward_may_break_its_graph(monkeypatch):
    def breaking(self, x):
        torch._dynamo.graph_break()
        return x + 1

    model = fusegrad.patch(nn.Sequential(nn.Linear(8, 8), Norm()))
    for kind in (nn.Linear, Norm):
        monkeypatch.setattr(kind, "forward", breaking)
    torch.compiler.reset()
    assert torch.compile(model, backend="eager")(torch.zeros(8)).tolist() == [2] * 8


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("dynamo", [False, True])
def test_onnx(dynamo):
    onnx = pytest.importorskip("onnx")
    pytest.importorskip("onnxscript")
    plain = small_model().eval()
    del plain[3]  # The older exporter does not know `nn.RMSNorm`.
    graphs = []
    for model in (patched_copy(plain), plain):
        file = io.BytesIO()
        torch.onnx.export(model, (ids(),), file, dynamo=dynamo, verbose=False)
        nodes = onnx.load_from_string(file.getvalue()).graph.node
        graphs.append([(node.domain, node.op_type) for node in nodes])
    assert graphs[0] == graphs[1]


def scale_of(x: torch.Tensor, eps: float):
    return torch.rsqrt(x.square().mean(-1, keepdim=True) + eps)


class WithHelper(Norm):
    def forward(self, x):
        return self.weight * x * scale_of(x, self.eps)


@needs_torchscript
@pytest.mark.parametrize("how", ["script", "trace"])
def test_torchscript_holds_pytorchs_operators_and_leaves_the_model_patched(how):
    plain = small_model().insert(1, WithHelper())
    model = patched_copy(plain)
    classes = list(map(type, model))
    compiled = torch.jit.script(model) if how == "script" else torch.jit.trace(model, ids())
    assert "fusegrad::" not in str(compiled.inlined_graph)
    assert torch.equal(compiled(ids()), plain(ids()))
    assert list(map(type, model)) == classes
    assert_same_step(model, plain, ids())
    assert kernels_run(lambda: model[1](torch.ones(8)))


def negated(self, input):
    return -input


@needs_torchscript
def test_torchscript_compiles_a_replaced_forward(monkeypatch):
    layer = fusegrad.patch(type("Unscripted", (nn.Linear,), {})(8, 8))
    with monkeypatch.context() as changes:
        changes.setattr(nn.Linear, "forward", negated)
        assert torch.equal(torch.jit.script(layer)(torch.ones(8)), -torch.ones(8))
    assert torch.jit.script(fusegrad.nn.Linear(8, 3))(torch.ones(8)).shape == (3,)


def dynamically(model):
    return torch.ao.quantization.quantize_dynamic(model, {nn.Linear})


def statically(model):
    quantization = torch.ao.quantization
    model = nn.Sequential(quantization.QuantStub(), *model, quantization.DeQuantStub())
    model.qconfig = quantization.default_qconfig
    model = quantization.prepare(model)
    model(torch.linspace(-2, 2, 24).view(3, 8))
    return quantization.convert(model)


def fused_first(model):
    return statically(torch.ao.quantization.fuse_modules(model.insert(1, nn.ReLU()), ["0", "1"]))


def as_a_graph(model):
    from torch.ao.quantization import get_default_qconfig_mapping, quantize_fx

    x = torch.linspace(-2, 2, 24).view(3, 8)
    model = quantize_fx.prepare_fx(model, get_default_qconfig_mapping(), (x,))
    model(x)
    return quantize_fx.convert_fx(model)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("quantise", [dynamically, statically, fused_first, as_a_graph])
def test_pytorchs_quantisers_find_the_layers(quantise):
    plain, x = nn.Sequential(nn.Linear(8, 8), nn.LayerNorm(8)).eval(), torch.randn(3, 8)
    try:
        theirs = quantise(copy.deepcopy(plain))
    except (AttributeError, ImportError, RuntimeError) as error:
        pytest.skip(f"this PyTorch cannot quantise: {error}")
    ours = quantise(patched_copy(plain))
    assert list(map(type, ours.children())) == list(map(type, theirs.children()))
    assert torch.equal(ours(x), theirs(x))
