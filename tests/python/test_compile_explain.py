"""`explain` changes nothing, and accounts for every graph and every near miss."""

import copy
import inspect
import random
import types

import pytest
import torch
import torch.nn.functional as F
from compiling import leaves
from torch import nn

import fusegrad

calls = 0


@pytest.fixture(autouse=True)
def _fresh_compiler():
    torch.compiler.reset()


class Counting:
    """A backend that notes, for each graph, whether its sizes are symbolic."""

    def __init__(self):
        self.graphs = []

    def __call__(self, module, inputs):
        self.graphs.append(any(isinstance(each, torch.SymInt) for each in inputs))
        return module.forward


class Layer(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm = nn.LayerNorm(4)

    def forward(self, x):
        x = self.norm(x)
        torch._dynamo.graph_break()
        return F.rms_norm(x, [4])


def two_graphs(x):
    x = F.layer_norm(x, [4])
    torch._dynamo.graph_break()
    return F.rms_norm(x, [4])


def in_place_compiled(module, backend):
    module.compile(backend=backend)
    return module


def with_a_compiled_part(backend):
    part = torch.compile(two_graphs, backend=backend)
    hidden = torch.compiler.disable(lambda x: part(x))
    return lambda x: hidden(x)


COMPILED = {
    "function": lambda backend: torch.compile(two_graphs, backend=backend),
    "module": lambda backend: torch.compile(Layer(), backend=backend),
    "in place": lambda backend: in_place_compiled(Layer(), backend),
    "PyTorch's module": lambda backend: torch.compile(nn.Sequential(Layer()), backend=backend),
    "part": with_a_compiled_part,
}


@pytest.mark.parametrize("name", COMPILED)
@pytest.mark.parametrize("is_warm", [False, True])
@torch._dynamo.config.patch(recompile_limit=2, accumulated_recompile_limit=3)
def test_compiled_code_does_not_notice(name, is_warm):
    backend = Counting()
    compiled, (x,) = COMPILED[name](backend), leaves((3, 4), dtype=torch.float32)
    if is_warm:
        compiled(x)
    before = list(backend.graphs)
    inputs = leaves((5, 4), (6, 4), (7, 4), (3, 4), dtype=torch.float32)
    reports = [fusegrad.explain(compiled, each) for each in inputs]
    assert (reports[0].replaced, reports[0].graphs) == (["layer_norm", "rms_norm"], 2)
    assert reports == reports[:1] * 4
    assert backend.graphs == before
    compiled(x)
    assert backend.graphs == [False] * 2
    # The second of its two compilations is still to be had.
    compiled(inputs[0])
    assert backend.graphs == [False] * 2 + [True] * 2


def test_code_that_has_used_up_its_compilations_is_explained():
    compiled = torch.compile(two_graphs, backend="eager", dynamic=False)
    inputs = leaves((5, 4), (6, 4), (7, 4))
    with torch._dynamo.config.patch(recompile_limit=1):
        compiled(inputs[0]), compiled(inputs[1])
        with torch.compiler.set_stance("fail_on_recompile"):
            assert fusegrad.explain(two_graphs, inputs[2]).replaced == ["layer_norm", "rms_norm"]


class Model(nn.Module):
    all_calls = 0

    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4), nn.LayerNorm(4))
        self.calls, self.history = 0, {"sizes": []}
        self.register_buffer("last", torch.zeros(1))

    def forward(self, x):
        global calls
        calls += 1
        self.calls += 1
        Model.all_calls += 1
        self.history["sizes"].append(len(x))
        self.last, self.new = x.detach().sum(0), 1
        return F.dropout(self.layers(x), 0.5)


def generator_states():
    gpus = torch.cuda.get_rng_state_all() if torch.cuda.is_available() else []
    return [torch.get_rng_state(), *gpus, random.getstate()[1]]


@pytest.mark.parametrize("fails", [False, True])
@pytest.mark.parametrize("has_stepped", [False, True])
def test_a_training_step_is_undone(device, fails, has_stepped):
    model, own = Model().to(device), torch.Generator(device)
    optimizer = torch.optim.Adam(model.parameters())
    schedule = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)
    log, steps = types.SimpleNamespace(losses=[]), 0

    def step(x, fails):
        nonlocal steps
        steps += 1
        x.mul_(random.random()).add_(torch.rand(4, generator=own, device=device))
        for index in range(torch.cuda.device_count()):
            torch.rand(1, device=f"cuda:{index}")
        loss = model(x).square().mean()
        loss.backward()
        optimizer.step()
        schedule.step()
        log.losses.append(loss.item())
        model.eval().layers[0].requires_grad_(False)
        if fails:
            raise KeyError("on purpose")

    def state():
        tensors = [[each.grad, each.requires_grad, each._version] for each in model.parameters()]
        counts = [calls, steps, model.calls, Model.all_calls, model.training, len(vars(model))]
        learned = optimizer.state_dict()["state"], optimizer.param_groups[0]["lr"]
        others = x, own.get_state(), log.losses, model.history, schedule.last_epoch
        return [model.state_dict(), tensors, counts, learned, others, generator_states()]

    x = torch.randn(5, 4, device=device)
    if has_stepped:
        step(x, False)
        model.train().requires_grad_()
    before, addresses = copy.deepcopy(state()), [each.data_ptr() for each in model.parameters()]
    if fails:
        with pytest.raises(KeyError, match="on purpose"):
            fusegrad.explain(step, x, True)
    else:
        assert "layer_norm" in [each.operator for each in fusegrad.explain(step, x, False).findings]
    torch.testing.assert_close(state(), before, rtol=0, atol=0)
    assert [each.data_ptr() for each in model.parameters()] == addresses


def test_a_pending_backward_pass_still_runs():
    (weight,) = leaves((3, 4))
    hidden = weight.exp()
    loss = (hidden * weight).sum()

    def step(x):
        F.layer_norm(x.mul_(2), [4]).square().sum().backward()
        with torch.no_grad():
            weight.add_(1)

    fusegrad.explain(step, hidden)
    assert weight.grad is None
    loss.backward()
    torch.testing.assert_close(weight.grad, weight.exp() * (1 + weight))


def test_tensors_get_back_their_shapes_memory_and_hooks():
    x, moved, (trained,) = torch.randn(3, 4), torch.randn(4), leaves(4, dtype=torch.float32)
    before = copy.deepcopy([x, moved])

    # PyTorch 2.11 cannot compile such changes of shape.
    @torch.compiler.disable
    def function(x):
        trained.register_hook(lambda gradient: gradient * 2)
        moved.data = torch.zeros(9)
        return x.add_(trained).unsqueeze_(0)

    fusegrad.explain(function, x)
    torch.testing.assert_close([x, moved], before, rtol=0, atol=0)
    assert not x.requires_grad
    assert torch.autograd.grad(trained.sum(), trained)[0].tolist() == [1] * 4


def test_a_lazy_module_stays_lazy():
    model = nn.Sequential(nn.LazyLinear(4), nn.LayerNorm(4))
    assert "layer_norm" in fusegrad.explain(model, torch.randn(3, 5)).replaced
    assert model[0].has_uninitialized_params()
    assert model(torch.randn(3, 7)).shape == (3, 4)


def test_sparse_gradients_and_numpy_are_undone():
    numpy = pytest.importorskip("numpy")
    table, counts = nn.Embedding(5, 4, sparse=True), numpy.zeros(3)
    own, ids = numpy.random.default_rng(0), torch.tensor([1, 3])

    @torch.compiler.disable
    def count():
        counts[0] += own.random() + numpy.random.rand()

    def step():
        count()
        table(ids).sum().backward()

    def state():
        drawn = copy.deepcopy(own).random(), numpy.random.get_state()[2]
        return table.weight.grad.to_dense(), counts.tolist(), drawn

    step()
    before = state()
    fusegrad.explain(step)
    torch.testing.assert_close(state(), before, rtol=0, atol=0)


def line_of(function, offset):
    return f"{__file__}:{inspect.getsourcelines(function)[1] + offset}"


def test_a_shared_graph_counts_once_for_each_use():
    report = fusegrad.explain(nn.Sequential(Layer(), Layer(), Layer()), torch.randn(3, 4))
    assert (report.replaced, report.graphs) == (["layer_norm", "rms_norm"] * 3, 6)
    assert [each.source for each in report.breaks] == [line_of(Layer.forward, 2)]


def test_it_says_where_and_why_each_graph_broke():
    def function(x):
        x = F.layer_norm(x, [4])
        if x.sum() > -1:
            x = x.sin()
        for _ in range(2):
            print(end="")
        return x

    report = fusegrad.explain(function, *leaves((3, 4)))
    branch, printing = report.breaks
    assert (branch.source, printing.source) == (line_of(function, 2), line_of(function, 5))
    assert "Data-dependent branching" in branch.reason
    assert "print" in printing.reason
    assert all(words in str(report) for words in ("Graph breaks", *branch, *printing))
