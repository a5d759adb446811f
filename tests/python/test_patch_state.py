"""A model's own RMS norm may read things that change, and may do more than return a result."""

import copy
import dataclasses
import gc
import os
import random
import sys
import threading
import time
import types
import warnings
import weakref

import pytest
import torch
from patching import Norm, assert_same_step, mean_square, norm_with, patched_copy, runs_the_kernel
from torch import nn
from torch.nn.utils import parametrize

import fusegrad

pytestmark = pytest.mark.filterwarnings("ignore:fusegrad.patch changed nothing")

THIS = sys.modules[__name__]
EPS = 0.0
SETTINGS = types.SimpleNamespace(eps=0.0)
TABLE = {"eps": 0.0}
LOCAL = threading.local()
LOG = []
ONES = torch.ones(2, 8)


class Defaults:
    eps = 0.0

    @classmethod
    def get(cls):
        return cls.eps


@dataclasses.dataclass(slots=True)
class Slotted:
    eps: float = 0.0


def global_eps():
    return EPS


def default_eps(eps=0.0):
    return eps


def keyword_eps(*, eps=0.0):
    return eps


def enclosing():
    eps = 0.0
    return lambda: eps


enclosed_eps = enclosing()
global_eps.eps = 0.0


def norm_whose_eps_is(eps_of):
    module = norm_with(lambda self, x: self.weight * x * torch.rsqrt(mean_square(x) + eps_of(self)))
    nn.init.ones_(module.weight)
    type(module).floor = 0.0
    module.config, module.slotted = types.SimpleNamespace(eps=0.0), Slotted()
    return module


def setting(owner, name, value=3.0):
    return lambda changes, module: changes.setattr(owner, name, value, raising=False)


def of_class(changes, module):
    type(module).__base__.floor = 3.0


# How the code finds its `eps`, and how that becomes 3.
FOLLOWED = {
    "global": (lambda self: EPS, setting(THIS, "EPS")),
    "global in a helper": (lambda self: global_eps(), setting(THIS, "EPS")),
    "attribute of a Python module": (lambda self: THIS.EPS, setting(THIS, "EPS")),
    "rebound helper": (lambda self: global_eps(), setting(THIS, "global_eps", lambda: 3)),
    "reloaded helper": (
        lambda self: global_eps(),
        setting(global_eps, "__code__", (lambda: 3).__code__),
    ),
    "shadowed builtin": (lambda self: abs(0.0), setting(THIS, "abs", lambda _: 3)),
    "attribute of a function": (lambda self: global_eps.eps, setting(global_eps, "eps")),
    "default": (lambda self: default_eps(), setting(default_eps, "__defaults__", (3,))),
    "keyword default": (
        lambda self: keyword_eps(),
        lambda changes, _: changes.setitem(keyword_eps.__kwdefaults__, "eps", 3),
    ),
    "closure": (lambda self: enclosed_eps(), setting(enclosed_eps.__closure__[0], "cell_contents")),
    "global object": (lambda self: SETTINGS.eps, setting(SETTINGS, "eps")),
    "other class": (lambda self: Defaults.eps, setting(Defaults, "eps")),
    "class method": (lambda self: Defaults.get(), setting(Defaults, "eps")),
    "inherited": (lambda self: self.floor, of_class),
    "__class__": (lambda self: self.__class__.floor, of_class),
    "type(self)": (lambda self: type(self).floor, of_class),
    "new class attribute": (lambda self: getattr(self, "late", 0), setting(Norm, "late")),
    "new property": (lambda self: self.floor, lambda _, m: setattr(type(m), "floor", THREE)),
    "config": (lambda self: self.config.eps, lambda _, m: setattr(m.config, "eps", 3)),
    "other config": (lambda self: self.config.eps, lambda _, m: setattr(m, "config", Slotted(3))),
    "slots": (lambda self: self.slotted.eps, lambda _, m: setattr(m.slotted, "eps", 3)),
}
THREE = property(lambda self: 3)
NOT_FOLLOWED = {
    "item": (lambda self: TABLE["eps"], lambda changes, _: changes.setitem(TABLE, "eps", 3)),
    "environment": (
        lambda self: float(os.environ.get("NORM_EPS", "0")),
        lambda changes, _: changes.setenv("NORM_EPS", "3"),
    ),
    "thread's own": (lambda self: getattr(LOCAL, "eps", 0), setting(LOCAL, "eps")),
    "time": (lambda self: 0 if time.time() else 3, setting(time, "time", lambda: 0)),
    "PyTorch's state": (
        lambda self: 3 if torch.is_anomaly_enabled() else 0,
        lambda *_: torch.set_anomaly_enabled(True),
    ),
}


@pytest.mark.parametrize("name", FOLLOWED | NOT_FOLLOWED)
def test_a_change_of_eps_is_obeyed(name):
    eps_of, change = (FOLLOWED | NOT_FOLLOWED)[name]
    module = fusegrad.patch(norm_whose_eps_is(eps_of))
    assert torch.equal(module(ONES), ONES)
    with pytest.MonkeyPatch.context() as changes, torch.autograd.set_detect_anomaly(False):
        change(changes, module)
        assert torch.equal(module(ONES), ONES / 2)
        assert runs_the_kernel(module, ONES) == (name in FOLLOWED)


def test_instances_with_their_own_configs_keep_them_apart():
    first = fusegrad.patch(norm_whose_eps_is(lambda self: self.config.eps))
    second = copy.deepcopy(first)
    second.config.eps = 3
    assert [each(ONES)[0, 0] for each in (first, second, first)] == [1, 0.5, 1]


def test_a_module_that_its_config_holds_is_freed():
    module = norm_whose_eps_is(lambda self: self.config.eps)
    module.config.owner = module
    assert runs_the_kernel(fusegrad.patch(module), ONES)
    reference = weakref.ref(module)
    del module
    gc.collect()
    assert reference() is None


def caught(self, x):
    try:
        return self.weight * self._norm(x)
    finally:
        pass


def with_fallback(self, x):
    try:
        x.shape[2]
    except:  # noqa: E722
        return self.weight * self._norm(x)
    return x


def only_if(condition):
    return lambda self, x: self.weight * self._norm(x) if condition(self, x) else x


UNSEEN = {
    "try statement": caught,
    "has a try": with_fallback,
    "calls isinstance": only_if(lambda self, x: not isinstance(x, nn.Parameter)),
    "asks what type": only_if(lambda self, x: type(x) != nn.Parameter),  # noqa: E721
    "what attributes": only_if(lambda self, x: not hasattr(x, "placements")),
    "compares objects": only_if(lambda self, x: x.__class__ is not nn.Parameter),
    "reads __name__": only_if(lambda self, x: x.__class__.__name__ != "Parameter"),
    "Tensor.requires_grad": only_if(lambda self, x: x.requires_grad),
    "tensor's values": only_if(lambda self, x: (x == 0) is False),
    "calls random.random": only_if(lambda self, x: random.random() < 2),
}


@pytest.mark.parametrize("words", UNSEEN)
def test_a_branch_that_symbols_cannot_decide_is_left_alone(words):
    module, state = norm_with(UNSEEN[words]), random.getstate()
    kind = type(module)
    (finding,) = fusegrad.explain_patch(module).left_alone
    assert words in finding.reason
    assert type(fusegrad.patch(module)) is kind
    assert random.getstate() == state


def count_in_a_global(self):
    global EPS
    EPS += 1


def count_in_the_class(self):
    Defaults.eps += 1


def count_in_an_item(self):
    TABLE["eps"] += 1


def import_and_log(self):
    import test_patch_state

    test_patch_state.LOG.append(1)


class Logging:
    @property
    def known(self):
        LOG.append(1)

    def __getattr__(self, name):
        LOG.append(1)


LOGGING = Logging()
EFFECTS = {
    "global": count_in_a_global,
    "class": count_in_the_class,
    "item": count_in_an_item,
    "import": import_and_log,
    "append": lambda self: LOG.append(1),
    "property": lambda self: LOGGING.known,
    "__getattr__": lambda self: LOGGING.unknown,
    "setattr": lambda self: setattr(Defaults, "eps", Defaults.eps + 1),
    "print": lambda self: print("called"),
    "warning": lambda self: warnings.warn("called", stacklevel=1),
}


@pytest.mark.parametrize("enabled_later", [False, True])
@pytest.mark.parametrize("name", EFFECTS)
def test_an_effect_happens_once_a_call_and_never_else(name, enabled_later, monkeypatch, capsys):
    for owner, attribute, value in [(THIS, "EPS", 0), (THIS, "LOG", []), (Defaults, "eps", 0)]:
        monkeypatch.setattr(owner, attribute, value)
    monkeypatch.setitem(TABLE, "eps", 0)
    effect = EFFECTS[name]

    def forward(self, x):
        if self.verbose:
            effect(self)
        return self.weight * self._norm(x)

    module = norm_with(forward)
    module.verbose = not enabled_later
    with warnings.catch_warnings(record=True) as caught:
        warnings.filterwarnings("always", "called")
        assert len(fusegrad.explain_patch(module).replaced) == enabled_later
        fusegrad.patch(module)
        module.verbose = True
        for _ in range(3):
            module(ONES)
    printed = capsys.readouterr().out.count("called")
    assert EPS + Defaults.eps + TABLE["eps"] + len(LOG) + printed + len(caught) == 3


class NamedSuper(Norm):
    def forward(self, x):
        return super(NamedSuper, self).forward(x)  # noqa: UP008


class OwnClassSuper(Norm):
    def forward(self, x):
        return super(type(self), self).forward(x)


@pytest.mark.parametrize("kind", [NamedSuper, OwnClassSuper])
def test_super_with_arguments(kind):
    theirs, x = kind(), torch.randn(3, 8)
    ours = patched_copy(theirs)
    assert_same_step(ours, theirs, x)
    assert runs_the_kernel(ours, x) == (kind is NamedSuper)


def doubling_getattr(self, name):
    value = nn.Module.__getattr__(self, name)
    return 2 * value if name == "weight" else value


@pytest.mark.parametrize("patch_first", [False, True])
@pytest.mark.parametrize(
    ("name", "member"),
    [("__getattr__", doubling_getattr), ("weight", property(lambda self: 2 * ONES[0]))],
)
def test_a_class_may_compute_its_weight(name, member, patch_first):
    module = norm_whose_eps_is(lambda self: 0)
    kind = type(module)
    if patch_first:
        assert runs_the_kernel(fusegrad.patch(module), ONES)
    setattr(kind, name, member)
    assert torch.equal(fusegrad.patch(module)(ONES), 2 * ONES)
    assert "cannot follow" in fusegrad.explain_patch(module).left_alone[0].reason


@pytest.mark.parametrize("reads", [1, 2])
def test_a_random_parametrization_draws_as_often(reads):
    twice = only_if(lambda self, x: self.weight.dtype == x.dtype)
    theirs = norm_with(Norm.forward if reads == 1 else twice)
    parametrize.register_parametrization(theirs, "weight", nn.Dropout())
    results = []
    for module in (patched_copy(theirs), theirs):
        torch.manual_seed(0)
        results.append((module(ONES), module(torch.ones(8, 2).T), torch.get_rng_state()))
    torch.testing.assert_close(*results)


def test_an_unknown_python_leaves_the_norm_alone(monkeypatch):
    monkeypatch.setattr("fusegrad._patch.bytecode._NEWEST_PYTHON", (3, 9))
    module = norm_with(lambda self, x: self._norm(x) * self.weight)
    assert "cannot read" in fusegrad.explain_patch(module).left_alone[0].reason
