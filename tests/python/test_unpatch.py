"""`fusegrad.unpatch` leaves no trace of `patch`."""

import copy
import pickle

import pytest
import torch
from inputs import kernels_run
from patching import Doubled, Norm, ids, patched_copy, saved_and_loaded, small_model
from torch import nn
from torch.nn.utils import parametrize

import fusegrad

pytestmark = pytest.mark.usefixtures("_kernels_at_any_size")


def outline(model):
    return [(type(module), set(vars(module))) for module in model.modules()]


@pytest.mark.parametrize("duplicate", [lambda model: model, copy.deepcopy, saved_and_loaded])
def test_the_model_is_as_it_was(device, duplicate):
    plain = small_model(device)
    model = duplicate(patched_copy(plain))
    objects = [*model.modules(), *model.parameters()]
    assert fusegrad.unpatch(model) is model
    assert list(map(id, [*model.modules(), *model.parameters()])) == list(map(id, objects))
    assert outline(model) == outline(plain)
    assert torch.equal(model(ids(device)), plain(ids(device)))
    assert b"fusegrad" not in pickle.dumps(model)
    assert outline(fusegrad.unpatch(model)) == outline(plain)
    assert kernels_run(lambda: fusegrad.patch(model)(ids(device)))


def test_constructed_modules_stay():
    own = type("Own", (fusegrad.nn.Linear,), {})
    model = nn.Sequential(fusegrad.nn.LayerNorm(8), own(8, 8), nn.LayerNorm(8))
    before = outline(model)
    assert outline(fusegrad.unpatch(fusegrad.patch(model))) == before


def test_parametrizations_added_before_get_their_classes_back():
    model = small_model()
    for layer in model.children():
        parametrize.register_parametrization(layer, "weight", Doubled())
    before = outline(model)
    assert outline(fusegrad.unpatch(fusegrad.patch(model))) == before


def test_parametrizations_added_afterwards_carry_on():
    plain = small_model()
    parametrize.register_parametrization(plain[1], "bias", Doubled())
    model = patched_copy(plain)
    for layer in [*model.children(), *plain.children()]:
        parametrize.register_parametrization(layer, "weight", Doubled())
    assert not kernels_run(lambda: fusegrad.unpatch(model)(ids()))
    assert torch.equal(model(ids()), plain(ids()))
    assert [type(each).__bases__ for each in model] == [type(each).__bases__ for each in plain]


@pytest.mark.parametrize("sized_first", [False, True])
def test_a_lazy_layer(sized_first):
    layer, x = fusegrad.patch(nn.LazyLinear(3)), torch.ones(2, 5)
    if sized_first:
        layer(x)
    assert type(fusegrad.unpatch(layer)) is (nn.Linear if sized_first else nn.LazyLinear)
    layer(x)
    assert type(layer) is nn.Linear
    assert not [name for name in vars(layer) if "fusegrad" in name]


@pytest.mark.parametrize("kind", [nn.LayerNorm, Norm])
def test_a_forward_wrapped_on_the_instance_leads_to_the_original(kind):
    module, x = fusegrad.patch(kind(8)), torch.randn(3, 8)
    module.inner = module.forward
    module.forward = lambda x: -module.inner(x)
    expected = module(x)
    assert not kernels_run(lambda: fusegrad.unpatch(module)(x))
    torch.testing.assert_close(module(x), expected)
