"""A model that has been edited, or is changed after `patch`, computes what its own code says."""

import collections
import enum
import functools
import gc
import types
import weakref
from unittest import mock

import hstu_models
import pytest
import torch
from hstu_models import ProductionLayer, ResearchLayer, production_batch
from patch_tracing import (
    ATTENTION,
    LAYER,
    LOSS,
    TRACE,
    Pair,
    edited,
    quick_traces,  # noqa: F401
    research_arguments,
    research_layer,
    verdicts,
)
from torch.nn import functional

import fusegrad
from fusegrad._patch.tracing import fbgemm

# The text, what it becomes, and the operator that still serves.
LAYER_FORKS = {
    "activation": ("F.silu(scores)", "F.relu(scores)", None),
    "scaling": ("F.silu(scores) / n", "F.silu(scores / 2) / (n + 1)", ATTENTION),
    "one eps": ("[self.width], eps=self.eps", "[self.width], eps=0.1", ATTENTION),
    "residual": (")) + x", ")) + 0.5 * x", ATTENTION),
    "in training": (
        "u * attended\n",
        "(u + 1 if self.training else u) * attended.tanh()\n",
        ATTENTION,
    ),
}


@pytest.mark.parametrize("name", LAYER_FORKS)
def test_a_fork_of_a_layer(name):
    old, new, operator = LAYER_FORKS[name]
    pair = Pair(research_layer(edited(ResearchLayer, old, new)))
    counts = pair.same(*research_arguments())
    assert counts[LAYER] + counts[ATTENTION] == (operator is not None)
    assert (verdicts(pair.theirs)[LAYER] is None) == counts[LAYER]


def test_an_edit_in_training_only():
    fork = edited(ResearchLayer, "F.silu(scores)", "(F.relu if self.training else F.silu)(scores)")
    pair = Pair(research_layer(fork))
    assert verdicts(pair.theirs)[LAYER].startswith("in training")
    for training in (False, True, False):
        for each in pair:
            each.train(training)
        assert pair.same(*research_arguments())[LAYER] == (not training)


def test_an_edit_for_large_batches_only():
    fork = edited(ProductionLayer, "F.silu(u)", "F.silu(u) if x.size(0) < 20 else u.tanh()")
    pair = Pair(fork())
    for lengths, is_fused in (((4, 7, 3), True), ((7, 7, 7), False), ((7, 5, 7), True)):
        assert pair.same(*production_batch(lengths, (1, 1, 1)))[LAYER] == is_fused


def test_a_fork_that_gains_nothing_waits_for_no_batch():
    pair = Pair(edited(ProductionLayer, "F.silu(scores)", "F.relu(scores)")())
    assert pair.same(*production_batch()) == {TRACE: 1}
    with mock.patch.object(torch.Tensor, "tolist") as read:
        assert not pair.same(*production_batch((7, 2, 2), (1, 1, 1)))
    read.assert_not_called()


def loss_pair(old="", new="", **names):
    """The loss is the quickest to trace, so it stands for any module."""
    kind = edited(hstu_models.SampledSoftmaxLoss, old, new, **names) if old else None
    model, loss, sampler = hstu_models.research_model(layers=0)
    return Pair(torch.nn.ModuleList([kind(model) if kind else loss, sampler]))


def same_loss(pair, sampler_of=lambda parts: parts[1]):
    lengths, ids, _ = hstu_models.research_batch((3, 6, 2))
    queries, rows = torch.randn(2, 3, 7, 12).requires_grad_()
    given = lengths, queries, ids, rows, (ids != 0).float()
    return pair.same(*given, call=lambda parts, *given: parts[0](*given, sampler_of(parts)))


@pytest.mark.parametrize(
    ("old", "new"), [("right / self.temperature", "right"), ("-F.log_softmax", "-F.softmax")]
)
def test_a_fork_of_a_loss(old, new):
    pair = loss_pair(old, new)
    assert same_loss(pair)[LOSS] == 0
    assert all(verdicts(pair.theirs).values())


class Mode(enum.Enum):
    LOW = 1
    HIGH = 2


Scale = collections.namedtuple("Scale", "factor")
FACTOR = """(
    TABLE["a"] * ITEMS[-1] * CONFIG.factor * GLOBAL * self.factor * helper() * RECORD(2).factor
    * (2 if CONFIG.mode is Mode.HIGH else 1) * sum(each for each in ITEMS) * bound()
    * (-2) ** (2 + 0 * ids.sum())
    * (3 if ITEMS == ONES else 1)
)""".replace("\n", " ")


def test_whatever_the_code_has_read_may_change(monkeypatch):
    table, items, config = {"a": 1}, [1], types.SimpleNamespace(factor=1, mode=Mode.LOW)
    names = {
        "TABLE": table,
        "ITEMS": items,
        "CONFIG": config,
        "GLOBAL": 1,
        "ONES": [1],
        "Mode": Mode,
    }
    names |= {"helper": lambda: 1, "RECORD": Scale, "bound": functools.partial(max, 1, 0)}
    pair = loss_pair("weights.sum(), further", f"weights.sum() * {FACTOR}, further", **names)
    kind = type(pair.theirs[0])
    kind.factor, scope = 1, kind.forward.__globals__
    changes = [
        lambda: None,
        lambda: table.update(a=2),
        lambda: items.append(3),
        lambda: vars(config).update(mode=Mode.HIGH),
        lambda: scope.update(GLOBAL=5),
        lambda: setattr(scope["helper"], "__code__", (lambda: 7).__code__),
        lambda: setattr(kind, "factor", 11),
        lambda: [setattr(each[0], "temperature", 0.5) for each in pair],
        lambda: [setattr(each[1], "prepare", lambda rows: rows) for each in pair],
    ]
    for change in changes:
        change()
        assert same_loss(pair) == {LOSS: 1, TRACE: 1}
    assert same_loss(pair) == {LOSS: 1}


def doubled(function):
    return lambda *args, **kwargs: 2 * function(*args, **kwargs)


def test_a_replaced_function_is_obeyed():
    pair = loss_pair()
    replaced = [(functional, "log_softmax"), (torch, "embedding"), (torch.Tensor, "sum")]
    for owner, name in [*replaced, (torch.nn.Embedding, "forward")]:
        assert same_loss(pair)[LOSS] == 1
        with pytest.MonkeyPatch.context() as changes:
            changes.setattr(owner, name, doubled(getattr(owner, name)))
            assert same_loss(pair)[LOSS] == 0


EFFECTS = {
    "it changes LOG": "LOG.append(1)",
    "it sets self.calls": "self.calls = getattr(self, 'calls', 0) + 1",
    "it changes an argument": "weights.mul_(1)",
    "it changes a container": "unused['extra'].append(1)",
    "it looks at values": "assert weights.sum() > 0",
    "it calls print": "print(end='')",
}


@pytest.mark.parametrize("words", EFFECTS)
def test_an_effect_happens_once(words):
    log, start = [], "offsets = offsets_of(lengths)"
    pair = loss_pair(start, f"{EFFECTS[words]}; {start}", LOG=log)
    lengths, ids, _ = hstu_models.research_batch()
    loss, sampler = pair.ours
    queries, weights = torch.randn(4, 7, 12).double(), torch.ones(4, 7).double()
    loss(lengths, queries, ids, queries, weights, sampler, extra=log)
    count = len(log) + getattr(loss, "calls", 0) + weights._version
    assert count == ("changes" in words or "sets" in words)
    assert words in verdicts(loss)[LOSS]


def test_a_setting_that_never_rests_stops_costing_traces(monkeypatch):
    monkeypatch.setattr("fusegrad._patch.tracing.running._FREE_TRACES", 1)
    pair, traces = loss_pair(), 0
    for count in range(12):
        for each in pair:
            each[0].temperature = 1 + count
        traces += same_loss(pair)[TRACE]
    assert traces == 4


def test_an_operator_that_only_has_fbgemms_name(monkeypatch):
    own = torch.ops.fbgemm.jagged_to_padded_dense
    monkeypatch.setattr(own, "_op", doubled(own._op))
    monkeypatch.setattr(fbgemm, "_pads_as_we_do", fbgemm._pads_as_we_do.__wrapped__)
    pair = Pair(ProductionLayer())
    assert pair.same(*production_batch())[LAYER] == 0
    assert "does not compute what fbgemm's does" in verdicts(pair.ours)[LAYER]


class OwnSampler:
    def __init__(self, table):
        self.table, self.generator = table, torch.Generator(table.weight.device)

    def prepare(self, rows):
        return rows

    def __call__(self, positives, count):
        ids = torch.randint(1, 40, (*positives.shape, count), generator=self.generator)
        return ids, self.table(ids)


def test_a_sampler_with_a_generator_of_its_own():
    pair = loss_pair()
    for each in pair:
        del each[1]
        vars(each)["sampler"] = OwnSampler(each[0].model.items)
    assert [same_loss(pair, lambda parts: parts.sampler)[LOSS] for _ in range(2)] == [1, 1]


def test_a_traced_model_is_freed():
    layer = fusegrad.patch(ProductionLayer())
    layer(*production_batch())
    reference = weakref.ref(layer)
    del layer
    gc.collect()
    assert reference() is None
