"""A checkpoint's two passes agree, though a hook or a mode is there for only one of them."""

import contextlib

import pytest
import torch
from language_models import decoder, tokens
from lazy_logits import flat_loss, operands, targets
from patch_tracing import LAYER, counting, research_arguments, research_layer
from patching import patched_copy
from torch import nn
from torch.nn import functional
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

import fusegrad
from fusegrad._layers.logits import lazy_linear


@contextlib.contextmanager
def hooks(model):
    with contextlib.ExitStack() as stack:
        for each in model.modules():
            stack.enter_context(each.register_forward_hook(lambda *_: None))
        yield


def counter(_):
    return FlopCounterMode(display=False)


observers = pytest.mark.parametrize("observer", [hooks, counter])
either_kind = pytest.mark.parametrize("reentrant", [False, True])
parts = pytest.mark.parametrize("observed", ["first", "second", "between", "backward"])


def gradients(model, loss, observer, observed):
    """Of two batches that share a backward, with an evaluation before it."""

    def around(part):
        return observer(model) if part == observed else contextlib.nullcontext()

    torch.manual_seed(0)
    model.zero_grad()
    with around("first"):
        total = loss()
    with around("second"):
        total = total + loss()
    with around("between"), torch.no_grad():
        loss()
    with around("backward"):
        total.backward()
    return [each.grad for each in model.parameters()]


@observers
@either_kind
@parts
@pytest.mark.filterwarnings("ignore:None of the inputs have requires_grad")
def test_a_layer_draws_the_same_masks(observer, reentrant, observed):
    layer, given = fusegrad.patch(research_layer(dropout=0.5)), research_arguments()

    def loss(*given):
        return layer(*given)[0].square().sum()

    def checkpointed():
        return checkpoint(loss, *given, use_reentrant=reentrant)

    with counting() as counts:
        actual = gradients(layer, checkpointed, observer, observed)
    assert counts[LAYER] >= 3
    torch.testing.assert_close(actual, gradients(layer, lambda: loss(*given), observer, observed))


@observers
@either_kind
@parts
def test_a_decoder_saves_the_same_tensors(observer, reentrant, observed):
    def results(model):
        model.gradient_checkpointing_enable({"use_reentrant": reentrant})
        return gradients(model, lambda: model(**tokens()).loss, observer, observed)

    theirs = decoder("Llama", use_cache=False).train()
    torch.testing.assert_close(results(patched_copy(theirs)), results(theirs), rtol=1e-4, atol=2e-5)


class CheckpointWithoutContext(torch.autograd.Function):
    """Its `forward` does not show which node it belongs to."""

    @staticmethod
    def forward(run, x):
        return run(x)

    @staticmethod
    def setup_context(ctx, inputs, output):
        ctx.run, ctx.x = inputs

    @staticmethod
    def backward(ctx, grad):
        x = ctx.x.detach().requires_grad_()
        with torch.enable_grad():
            return None, *torch.autograd.grad(ctx.run(x), x, grad)


def test_a_hook_that_stays_runs_in_both_passes_of_any_checkpoint():
    layer, (x, *rest) = fusegrad.patch(research_layer()), research_arguments()
    child = next(each for each in layer.modules() if isinstance(each, nn.Linear))
    child.register_forward_hook(lambda *given: 3 * given[-1])
    outputs = CheckpointWithoutContext.apply(lambda x: layer(x, *rest)[0], x), layer(x, *rest)[0]
    torch.testing.assert_close(*(torch.autograd.grad(each.square().sum(), x) for each in outputs))


def test_only_the_first_pass_logs_the_logits():
    def results(linear):
        given, log = operands(), []

        def loss(*given):
            logits = linear(*given)
            if not log:
                log.append(logits.detach().max().item())
            return flat_loss(logits, targets())

        return torch.autograd.grad(checkpoint(loss, *given, use_reentrant=False), given)

    torch.testing.assert_close(results(lazy_linear), results(functional.linear))
