"""A model's own RMS norm is recognised by its arithmetic."""

import inspect
import itertools

import pytest
import torch
from oracle import FLOATS
from patching import (
    NORMS,
    Norm,
    assert_same_step,
    mean_square,
    norm_with,
    patched_copy,
    runs_the_kernel,
    step,
)
from torch import nn
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

import fusegrad

pytestmark = pytest.mark.usefixtures("_kernels_at_any_size")


class HalvedGradient(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x

    @staticmethod
    def backward(ctx, grad):
        return grad / 2


def counting(self, x):
    self.calls = getattr(self, "calls", 0) + 1
    return self.weight * self._norm(x)


def in_place(self, x):
    x *= torch.rsqrt(mean_square(x) + self.eps)
    return self.weight * x


def catching(self, x):
    try:
        x = x.clamp(max=1e4)
    except Exception:
        x = x.float()
    return self.weight * self._norm(x)


def with_inner(inner):
    return lambda self, x: self.weight * inner(self, x)


LOOK_ALIKES = {
    "gated": lambda self, x, gate: self.weight * self._norm(x) * gate,
    "optional argument": lambda self, x, gate=None: self.weight * self._norm(x),
    "any arguments": lambda self, x, **options: self.weight * self._norm(x),
    "two results": lambda self, x: (self.weight * self._norm(x), x),
    "no weight": lambda self, x: self._norm(x),
    "weight first": lambda self, x: self._norm(x * self.weight),
    "weight twice": with_inner(lambda self, x: self._norm(x) * self.weight),
    "grouped": with_inner(lambda self, x: self._norm(x.unflatten(-1, (2, -1))).flatten(-2)),
    "eps outside": with_inner(lambda self, x: x / (mean_square(x).sqrt() + 1e-12)),
    "eps as a floor": with_inner(lambda self, x: x * mean_square(x).clamp(min=1e-12).rsqrt()),
    "centred": with_inner(lambda self, x: self._norm(x - x.mean(-1, keepdim=True))),
    "second dimension": with_inner(lambda self, x: x * (x * x).mean(1, True).rsqrt()),
    "sign lost": with_inner(lambda self, x: self._norm(x).square().sqrt()),
    "scaled": with_inner(lambda self, x: self._norm(x) * 1.000001),
    "clipped": with_inner(lambda self, x: self._norm(x.clamp(-6e4, 6e4))),
    "rounded": with_inner(lambda self, x: self._norm(x.to(torch.float16)).float()),
    "detached": with_inner(lambda self, x: x * mean_square(x).detach().rsqrt()),
    "own gradient": with_inner(lambda self, x: self._norm(HalvedGradient.apply(x))),
    "by rank": with_inner(lambda self, x: self._norm(x.mT if x.dim() == 4 else x)),
    "by rows": with_inner(lambda self, x: self._norm(x) if x.shape[0] < 99 else x),
    "in training": with_inner(lambda self, x: self._norm(x) if self.training else x),
    "dropout": with_inner(lambda self, x: functional.dropout(self._norm(x), 0.5)),
    "random": with_inner(lambda self, x: self._norm(x) if torch.rand(()) < 2 else x),
    "counting": counting,
    "in place": in_place,
    "catching": catching,
}


@pytest.mark.parametrize("name", NORMS)
def test_same_values_and_gradients(device, name):
    theirs = norm_with(NORMS[name], "Block").to(device)
    ours, x = patched_copy(theirs), torch.randn(2, 3, 8, device=device)
    assert runs_the_kernel(ours, x)
    assert_same_step(ours, theirs, x)
    assert isinstance(ours, type(theirs))
    assert vars(ours).keys() == vars(theirs).keys()
    assert inspect.signature(ours.forward) == inspect.signature(theirs.forward)


@pytest.mark.filterwarnings("ignore:Mismatch dtype")
@pytest.mark.parametrize("autocast", [False, True])
@pytest.mark.parametrize("name", NORMS)
def test_each_mix_of_dtypes_gives_the_dtype_of_its_own_code(device, name, autocast):
    theirs = norm_with(NORMS[name]).to(device)
    ours = patched_copy(theirs)
    for input_dtype, weight_dtype in itertools.product(FLOATS, repeat=2):
        x = torch.randn(3, 8, device=device).to(input_dtype)
        with torch.autocast(device, torch.bfloat16, enabled=autocast):
            actual, expected = ours.to(weight_dtype)(x), theirs.to(weight_dtype)(x)
        assert actual.grad_fn.name() in ("LayerNormBackward", "ToCopyBackward0")
        eps = max(torch.finfo(each).eps for each in (input_dtype, weight_dtype, torch.float32))
        torch.testing.assert_close(actual, expected, rtol=4 * eps, atol=eps)


@pytest.mark.parametrize("name", LOOK_ALIKES)
def test_a_look_alike_is_left_alone(name):
    module = norm_with(LOOK_ALIKES[name])
    kind, attributes, state = type(module), set(vars(module)), torch.get_rng_state()
    with pytest.warns(UserWarning, match="changed nothing"):
        assert type(fusegrad.patch(module)) is kind
    assert set(vars(module)) == attributes
    assert torch.equal(torch.get_rng_state(), state)


class Configurable(nn.Module):
    def __init__(self):
        super().__init__()
        self.gain = nn.Parameter(torch.randn(8))
        self.eps, self.centred = 0.1, False

    @property
    def floor(self):
        return 2 * self.eps

    @staticmethod
    def spread(x):
        return mean_square(x)

    def forward(self, x):
        if self.centred:
            x = x - x.mean(-1, keepdim=True)
        y = x * (self.spread(x) + self.floor).rsqrt() * self.gain
        return y + self.shift if hasattr(self, "shift") else y


class Delegating(Configurable):
    def forward(self, x):
        return super().forward(x)


@pytest.mark.parametrize("kind", [Configurable, Delegating])
@pytest.mark.parametrize(
    ("name", "value", "still_a_norm"),
    [
        ("eps", 3.0, True),
        ("gain", nn.Parameter(torch.arange(8.0)), True),
        ("eps", torch.full((8,), 3.0), False),
        ("centred", True, False),
        ("shift", 1.0, False),
        ("spread", torch.abs, False),
    ],
)
def test_an_attribute_set_after_patching_is_obeyed(kind, name, value, still_a_norm):
    theirs, x = kind(), torch.randn(3, 8)
    ours, sibling = patched_copy(theirs), patched_copy(theirs)
    before = ours(x)
    for module in (ours, theirs):
        setattr(module, name, value)
    assert_same_step(ours, theirs, x)
    assert runs_the_kernel(ours, x) == still_a_norm
    assert torch.equal(sibling(x), before)


class MaybeGrouped(Norm):
    group = None

    def forward(self, x):
        if self.group is not None:
            return self._norm(x.reshape(*x.shape[:-1], -1, self.group)).flatten(-2) * self.weight
        return self._norm(x) * self.weight


def test_other_arithmetic_in_a_branch_that_is_not_taken():
    assert runs_the_kernel(fusegrad.patch(MaybeGrouped()), torch.ones(8))


def test_other_arithmetic_for_one_dtype_is_kept():
    inner = with_inner(lambda self, x: x if x.dtype == torch.float16 else self._norm(x))
    module, x = fusegrad.patch(norm_with(inner)), torch.randn(3, 8)
    assert runs_the_kernel(module, x)
    assert torch.equal(module(x.half()), module.weight * x.half())


def test_other_arithmetic_without_gradients_is_kept():
    inner = with_inner(lambda self, x: self._norm(x) if torch.is_grad_enabled() else x)
    module, x = fusegrad.patch(norm_with(inner)), torch.randn(3, 8)
    assert runs_the_kernel(module, x)
    with torch.no_grad():
        assert torch.equal(module(x), module.weight * x)


def test_a_forward_put_on_the_class_after_patching_is_obeyed():
    theirs, x = norm_with(Norm.forward), torch.randn(3, 8)
    ours = patched_copy(theirs)
    assert runs_the_kernel(ours, x)
    type(theirs).forward = NORMS["gemma"]
    assert_same_step(ours, theirs, x)


@pytest.mark.parametrize("order", list(itertools.permutations(range(3))), ids=str)
def test_the_output_keeps_the_order_of_the_strides(order):
    theirs, x = Norm(), torch.randn(8, 8, 8).permute(order)
    ours = patched_copy(theirs)
    assert ours(x).stride() == theirs(x).stride()
    assert runs_the_kernel(ours, x) == (order[-1] == 2)
    assert_same_step(ours, theirs, x)


def test_the_input_may_be_passed_by_name():
    theirs, x = Norm(), torch.randn(3, 8)
    torch.testing.assert_close(patched_copy(theirs)(x=x), theirs(x))


def test_the_first_call_may_be_checkpointed():
    module = fusegrad.patch(norm_with(Norm.forward))
    x = torch.randn(3, 8, requires_grad=True)
    y = checkpoint(module, x, use_reentrant=False)
    gradients = torch.autograd.grad(y, (x, module.weight), torch.arange(24).cos().view(3, 8))
    assert all(map(torch.equal, (y, *gradients), step(module, x)))
