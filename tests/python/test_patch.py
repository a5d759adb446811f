"""`fusegrad.patch` changes which kernels a model runs, and nothing else about it."""

import copy
import pickle

import pytest
import torch
from inputs import calls_made, kernels_run
from patching import (
    Doubled,
    Head,
    Norm,
    assert_same_step,
    ids,
    patched_copy,
    randomized,
    saved_and_loaded,
    small_model,
)
from torch import nn
from torch.nn.utils import parametrize, prune

import fusegrad

pytestmark = pytest.mark.usefixtures("_kernels_at_any_size")

FORWARD_KERNELS = {"embedding_forward", "layer_norm_forward", "linear_forward"}


def is_patched(model):
    inputs = [ids(), *[torch.ones(2, 8)] * (len(model) - 1)]
    return all(kernels_run(lambda m=m, x=x: m(x)) for m, x in zip(model, inputs, strict=True))


def test_same_objects_values_and_gradients(device):
    model = small_model(device)
    original = copy.deepcopy(model)
    objects = [*model.modules(), *model.parameters()]
    assert fusegrad.patch(model) is model
    assert list(map(id, [*model.modules(), *model.parameters()])) == list(map(id, objects))
    assert model[0].weight is model[-1].weight
    assert repr(model) == repr(original)
    assert kernels_run(lambda: model(ids(device))) == FORWARD_KERNELS
    assert_same_step(model, original, ids(device))


@pytest.mark.parametrize(
    ("name", "sizes"),
    [("Embedding", (3, 4)), ("LayerNorm", (4,)), ("Linear", (3, 4)), ("RMSNorm", (4,))],
)
def test_the_model_may_be_one_module(name, sizes):
    assert type(fusegrad.patch(getattr(nn, name)(*sizes))) is getattr(fusegrad.nn, name)


@pytest.mark.parametrize("name", ["patch", "unpatch", "explain_patch"])
@pytest.mark.parametrize(("given", "words"), [({}, "dict"), (nn.Linear, "the class Linear")])
def test_only_a_module_is_taken(name, given, words):
    message = rf"^{name}: model must be a torch\.nn\.Module, but is {words}"
    with pytest.raises(ValueError, match=message):
        getattr(fusegrad, name)(given)


def test_patch_warns_when_it_finds_nothing():
    with pytest.warns(UserWarning, match=r"nothing in this ReLU.*explain_patch") as caught:
        fusegrad.patch(nn.ReLU())
    assert caught[0].filename == __file__


@pytest.mark.filterwarnings("error")
def test_patching_twice_changes_nothing():
    model = small_model()
    parametrize.register_parametrization(model[1], "weight", Doubled())
    classes = [type(each) for each in fusegrad.patch(model).modules()]
    assert [type(each) for each in fusegrad.patch(model).modules()] == classes


def test_hooks_carry_on_and_patching_fires_none():
    model, calls = small_model(), []
    for layer in model.children():
        layer.register_forward_pre_hook(lambda *_: calls.append("before"))
        layer.register_forward_hook(lambda module, inputs, output: output + 1)
    parametrize.register_parametrization(model[5], "weight", Doubled())
    original = copy.deepcopy(model)
    state = torch.get_rng_state()
    with nn.modules.module.register_module_forward_hook(lambda *_: calls.append("any")):
        fusegrad.patch(model)
    assert not calls
    assert torch.equal(torch.get_rng_state(), state)
    assert_same_step(model, original, ids())
    assert calls == ["before"] * 2 * len(model)


def test_an_optimiser_carries_on(device):
    models = [small_model(device)]
    models.append(copy.deepcopy(models[0]))
    for model, change in zip(models, (fusegrad.patch, id), strict=True):
        optimiser = torch.optim.SGD(model.parameters(), 0.01, momentum=0.9)
        for index in range(3):
            if index == 1:
                change(model)
            optimiser.zero_grad()
            model(ids(device)).square().mean().backward()
            optimiser.step()
    torch.testing.assert_close(models[0].state_dict(), models[1].state_dict())


def test_checkpoints_load_both_ways():
    patched, plain = fusegrad.patch(small_model()), small_model()
    patched.load_state_dict(plain.state_dict())
    assert_same_step(patched, plain, ids())
    plain.load_state_dict(randomized(patched).state_dict())
    assert_same_step(patched, plain, ids())


@pytest.mark.parametrize(
    "duplicate", [copy.deepcopy, saved_and_loaded, lambda model: pickle.loads(pickle.dumps(model))]
)
def test_a_copy_is_patched_and_has_its_own_parameters(duplicate):
    model = fusegrad.patch(small_model())
    twin = duplicate(model)
    assert list(map(type, twin)) == list(map(type, model))
    assert twin[0].weight is twin[-1].weight
    assert twin[2] is twin[4]
    assert_same_step(twin, model, ids())
    nn.init.zeros_(twin[5].weight)
    assert not twin(ids()).any()
    assert model(ids()).all()


def test_the_names_in_saved_models_stay_importable():
    saved = pickle.dumps(fusegrad.patch(small_model()), protocol=2)
    names = [f"fusegrad.nn\n{name}\n" for name in ("Embedding", "LayerNorm", "Linear", "RMSNorm")]
    assert all(name.encode() in saved for name in [*names, "fusegrad._patch\nblank_module\n"])
    assert saved.count(b"cfusegrad") == 5
    blank = pickle.loads(b"cfusegrad._patch\nblank_module\n(cpatching\nNorm\nVweight\ntR.")
    assert type(blank) is type(fusegrad.patch(Norm()))


def test_a_subclass_keeps_its_methods():
    head = fusegrad.patch(Head(8, 3))
    assert isinstance(head, Head)
    assert isinstance(head, fusegrad.nn.Linear)
    assert head.describe() == "3 classes"


class OwnForward(nn.RMSNorm):
    def forward(self, x):
        return super().forward(x)


class InheritsOwnForward(OwnForward):
    pass


class OwnPickle(nn.LayerNorm):
    def __reduce__(self):
        return type(self), (8,)


class Registered(nn.LayerNorm):
    def __init_subclass__(cls, *, key):
        cls.key = key


@pytest.mark.parametrize("kind", [OwnForward, InheritsOwnForward, OwnPickle, Registered])
def test_a_subclass_with_its_own_ways_is_left_alone(kind):
    with pytest.warns(UserWarning, match="changed nothing"):
        assert type(fusegrad.patch(kind(8))) is kind


@pytest.mark.parametrize("kind", [nn.LayerNorm, Norm])
def test_an_instance_whose_forward_was_replaced_is_left_alone(kind):
    module = kind(8)
    module.forward = torch.neg
    with pytest.warns(UserWarning, match="changed nothing"):
        assert type(fusegrad.patch(module)) is kind


@pytest.mark.parametrize("patch_first", [False, True])
def test_parametrizations_come_and_go(patch_first):
    plain = small_model()
    model = patched_copy(plain) if patch_first else copy.deepcopy(plain)
    for layer in [*plain.children(), *model.children()]:
        parametrize.register_parametrization(layer, "weight", Doubled())
    assert is_patched(fusegrad.patch(model))
    assert_same_step(copy.deepcopy(model), plain, ids())
    for layer in [*plain.children(), *model.children()]:
        parametrize.remove_parametrizations(layer, "weight", leave_parametrized=False)
    assert is_patched(saved_and_loaded(model))
    assert_same_step(model, plain, ids())


def test_pruning_carries_on():
    layer, x = prune.l1_unstructured(nn.Linear(8, 8), "weight", 0.5), torch.randn(2, 8)
    expected = layer(x)
    torch.testing.assert_close(fusegrad.patch(layer)(x), expected)


def test_a_lazy_layer_stays_patched_once_it_has_its_size():
    layer = fusegrad.patch(nn.LazyLinear(3))
    assert layer(torch.ones(2, 5)).shape == (2, 3)
    assert type(layer) is fusegrad.nn.Linear


def test_a_model_on_the_meta_device():
    with torch.device("meta"):
        model = fusegrad.patch(small_model("meta"))
    assert model(ids("meta")).shape == (2, 3, 11)
    plain = small_model()
    model.load_state_dict(plain.state_dict(), assign=True)
    assert is_patched(model)
    torch.testing.assert_close(model(ids()), plain(ids()))


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_patching_and_running_without_gradients(mode):
    with mode():
        assert is_patched(fusegrad.patch(small_model()))


@pytest.mark.parametrize(
    "trace",
    [
        lambda model: torch.compile(model, backend="aot_eager", fullgraph=True),
        lambda model: torch.export.export(model, (ids(),)).module(),
        torch.fx.symbolic_trace,
    ],
    ids=["compile", "export", "fx"],
)
def test_a_patched_model_can_be_traced(trace):
    plain = small_model()
    torch.testing.assert_close(trace(patched_copy(plain))(ids()), plain(ids()))


@pytest.mark.skipif(not hasattr(torch.jit, "script"), reason="needs TorchScript")
@pytest.mark.filterwarnings("ignore:.*torch.jit")
def test_torchscript():
    plain = small_model()
    with pytest.warns(UserWarning, match="changed nothing"):
        scripted = fusegrad.patch(torch.jit.script(patched_copy(plain[:5])))
    assert "TorchScript" in fusegrad.explain_patch(scripted).left_alone[0].reason
    assert torch.equal(scripted(ids()), plain[:5](ids()))
    assert torch.equal(torch.jit.trace(patched_copy(plain), ids())(ids()), plain(ids()))


@pytest.fixture(scope="module")
def mesh(device):
    if not torch.distributed.is_available():
        pytest.skip("needs torch.distributed")
    from torch.distributed.device_mesh import init_device_mesh
    from torch.testing._internal.distributed.fake_pg import FakeStore

    # One rank has nothing to exchange, so it needs no network.
    torch.distributed.init_process_group("fake", store=FakeStore(), rank=0, world_size=1)
    yield init_device_mesh(device, (1,))
    torch.distributed.destroy_process_group()


def sharded(model, mesh):
    from torch.distributed.fsdp import fully_shard

    for index in (1, 3, 5):
        fully_shard(model[index], mesh=mesh)
    return fully_shard(model, mesh=mesh)


def replicated(model, mesh):
    from torch.distributed.algorithms.ddp_comm_hooks.debugging_hooks import noop_hook

    model = nn.parallel.DistributedDataParallel(model, process_group=mesh.get_group())
    model.register_comm_hook(None, noop_hook)
    return model


@pytest.mark.parametrize("patch_first", [False, True])
@pytest.mark.parametrize("wrap", [sharded, replicated])
def test_data_parallel_wrappers(device, mesh, wrap, patch_first):
    plain = small_model(device)
    layers = copy.deepcopy(plain)
    model = wrap(fusegrad.patch(layers), mesh) if patch_first else wrap(layers, mesh)
    fusegrad.patch(model)
    names = calls_made(lambda: model(ids(device)).sum().backward())
    assert names.count("fusegrad::layer_norm_backward") == 3
    assert names.count("fusegrad::linear_backward") == 3
    plain(ids(device)).sum().backward()
    for ours, theirs in zip(model.parameters(), plain.parameters(), strict=True):
        gradient = ours.grad.to_local() if wrap is sharded else ours.grad
        torch.testing.assert_close(gradient, theirs.grad, rtol=2e-5, atol=2e-5)


@pytest.mark.parametrize("patch_first", [False, True])
def test_unpatch_under_sharding(device, mesh, patch_first):
    plain = small_model(device)
    model = sharded(patched_copy(plain) if patch_first else copy.deepcopy(plain), mesh)
    classes = list(map(type, model))
    fusegrad.unpatch(fusegrad.patch(model))
    assert [type(model[index]).__bases__[-1] for index in (1, 3, 5)] == [
        type(plain[index]) for index in (1, 3, 5)
    ]
    assert patch_first or list(map(type, model)) == classes
    assert not kernels_run(lambda: model(ids(device)).sum().backward())
    assert torch.equal(model(ids(device)), plain(ids(device)))


def test_distributed_tensors(device, mesh):
    from torch.distributed.tensor import DTensor, distribute_module

    plain = small_model(device)
    model = distribute_module(patched_copy(plain), mesh)
    input = DTensor.from_local(ids(device), mesh)
    assert kernels_run(lambda: model(input)) == FORWARD_KERNELS
    torch.testing.assert_close(model(input).to_local(), plain(ids(device)), rtol=2e-5, atol=2e-5)
