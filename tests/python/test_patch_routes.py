"""A layer that runs kernels of its own is read by its PyTorch route, and compared with those."""

import enum

import pytest
import torch
from hstu_models import ProductionLayer, production_batch
from patch_tracing import (
    LAYER,
    Pair,
    counting,
    quick_traces,  # noqa: F401
    verdicts,
)

import fusegrad
from fusegrad._ops.hstu_layer import Layer

GAIN = 1.0


class Kernel(enum.Enum):
    TRITON = enum.auto()
    PYTORCH = enum.auto()


class Opaque(torch.autograd.Function):
    """As a Triton kernel, it cannot be read."""

    calls = 0

    @staticmethod
    def forward(ctx, layer, rest, x, *parameters):
        Opaque.calls += 1
        with torch.enable_grad():
            ctx.leaves = x.detach().requires_grad_(), *parameters
            ctx.out = layer.in_kernel(ctx.leaves[0], *rest)
        ctx.layer = layer
        return GAIN * ctx.out.detach()

    @staticmethod
    def backward(ctx, d_out):
        d_out = GAIN * ctx.layer.gradient_gain * d_out
        return None, None, *torch.autograd.grad(ctx.out, ctx.leaves, d_out)


class Switched(ProductionLayer):
    chosen_kernel, gradient_gain, recompute_projection = None, 1, True
    in_kernel = ProductionLayer.forward

    def kernel(self):
        return self.chosen_kernel or Kernel.TRITON

    def forward(self, x, offsets, max_length, targets):
        assert self.recompute_projection in (False, True)
        if self.kernel() == Kernel.TRITON:
            return Opaque.apply(self, (offsets, max_length, targets), x, *self.parameters())
        return super().forward(x, offsets, max_length, targets)


def runs_its_own(layer, *arguments):
    before = Opaque.calls
    with counting() as counts:
        layer(*arguments)
    assert (Opaque.calls - before, counts[LAYER]) in ((1, 0), (0, 1))
    return not counts[LAYER]


def test_equal_routes_are_compared_once_and_again_after_a_change(device, monkeypatch):
    pair = Pair(Switched(), device)
    assert verdicts(pair.theirs) == {LAYER: None}
    batch = pair.given(production_batch())
    pair.same(*batch)
    assert all(each.grad is None for each in pair.ours.parameters())
    assert not runs_its_own(pair.ours, *batch)

    flags, prepare = [], Layer.route
    monkeypatch.setattr(Layer, "route", lambda c: flags.append(c.recompute) or prepare(c))
    pair.ours(*batch)
    assert flags == [True]

    monkeypatch.setitem(globals(), "GAIN", 1.001)
    pair.same(*batch)
    assert runs_its_own(pair.ours, *batch)
    assert "does not give what its PyTorch route gives" in verdicts(pair.ours)[LAYER]


def with_setting(name, value):
    def in_kernel(self, *arguments):
        before = getattr(self, name)
        setattr(self, name, value(self))
        out = ProductionLayer.forward(self, *arguments)
        setattr(self, name, before)
        return out

    return in_kernel


def clamping(self, x, *rest):
    return ProductionLayer.forward(self, x, *rest) - x + x.clamp(-6, 6)


FORKS = {
    "gradient": {"gradient_gain": 1.001},
    "large inputs": {"in_kernel": clamping},
    "a parameter that is still zero": {
        "in_kernel": lambda self, *given: (
            ProductionLayer.forward(self, *given) + self.first_shift**2
        )
    },
    "dropout": {"in_kernel": with_setting("dropout", lambda self: 2 * self.dropout)},
}


@pytest.mark.parametrize("name", FORKS)
def test_a_kernel_that_differs_is_kept(name):
    layer = type("Fork", (Switched,), FORKS[name])(dropout=0.2 * (name == "dropout")).double()
    torch.nn.init.zeros_(layer.first_shift)
    x, *rest = production_batch()
    fusegrad.patch(layer)(x.double(), *rest)
    assert runs_its_own(layer, x.double(), *rest)
    words = "their dropout differs" if name == "dropout" else "they differ"
    assert words in verdicts(layer)[LAYER]


def test_a_kernel_that_differs_from_some_size_on():
    def in_kernel(self, x, *rest):
        return ProductionLayer.forward(self, x, *rest) + (len(x) > 15)

    pair = Pair(type("Fork", (Switched,), {"in_kernel": in_kernel})())
    small = pair.given(production_batch())
    pair.same(*small)
    assert not runs_its_own(pair.ours, *small)
    pair.same(*production_batch((4, 7, 2, 3)))


def test_a_comparison_leaves_dropout_and_the_generator_as_they_were(device):
    layer, batch = fusegrad.patch(Switched(dropout=0.2).to(device)), production_batch(device=device)
    results = []
    for _ in range(2):
        torch.manual_seed(0)
        results.append((layer(*batch), torch.rand(3, device=device)))
    torch.testing.assert_close(*results, rtol=0, atol=0)
    assert layer.dropout == 0.2
    assert not runs_its_own(layer, *batch)
