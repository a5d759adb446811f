"""Less usual code in a traced module, and less usual training loops around one."""

import abc

import pytest
import torch
from inputs import kernels_run
from patch_tracing import ATTENTION, LOSS, TRACE, Pair, counting, quick_traces  # noqa: F401
from torch import nn
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

import fusegrad


class Block(nn.Module):
    def __init__(self, factor=lambda *_: 1):
        super().__init__()
        self.inward, self.outward, self.factor = nn.Linear(6, 16), nn.Linear(4, 6), factor
        self.places = nn.Embedding(7, 6)
        self.register_buffer("seen", torch.ones(7, 7).tril().bool())

    def forward(self, x, ids=None):
        n = x.size(1)
        x = (x + self.places(torch.arange(n))) * self.factor(self, x, ids)
        u, v, q, k = functional.silu(self.inward(x)).chunk(4, -1)
        return self.outward(u * (functional.silu(q @ k.mT) * self.seen[:n, :n] / n @ v))


class Anything(type):
    def __instancecheck__(cls, value):
        return True


class Claimant:
    __class__ = int


ANY, CLAIMANT = Anything("ANY", (), {}), Claimant()
# Each is true in a real call. The flag says whether the module is still traced.
QUESTIONS = {
    "typed tensor": (lambda _, x, ids: isinstance(ids, (str, torch.LongTensor)), False),
    "buffer": (lambda m, *_: isinstance(m.seen, nn.Buffer), False),
    "metaclass": (lambda _, x, ids: isinstance(x, ANY), False),
    "claimed class": (lambda *_: isinstance(CLAIMANT, int), False),
    "tensor": (lambda _, x, ids: isinstance(x, torch.Tensor), True),
    "parameter": (lambda m, *_: isinstance(m.inward.bias, nn.Parameter), True),
    "classes": (lambda m, *_: type(m) is Block and type(m.inward) is nn.Linear, True),
    "one size in a batch": (lambda _, x, ids: x.shape[0] is ids.shape[0], False),
    "text of a batch": (lambda _, x, ids: str(ids.shape) == "torch.Size([2])", True),
    # The lookup would run before the test that guards it.
    "guarded lookup": (lambda m, x, ids: (ids < 7).all() and m.seen[6, ids].all(), False),
}


@pytest.mark.parametrize("name", QUESTIONS)
def test_a_question_gets_its_real_answer(name):
    question, is_traced = QUESTIONS[name]
    pair = Pair(Block(lambda *given: 2 if question(*given) else 1))
    for each in pair:
        each.seen = nn.Buffer(each.seen)
    assert pair.same(torch.randn(2, 5, 6), torch.tensor([1, 2]))[ATTENTION] == is_traced


def test_values_that_only_python_reads_are_read_for_each_batch():
    pair = Pair(Block(lambda _, x, ids: int(ids.max()) * (3 if (ids > 8).any() else 1)))
    for ids, traces in (([1, 4], 1), ([6, 3], 0), ([9, 0], 1), ([0, 4], 0), ([1, 0], 1)):
        counts = pair.same(torch.randn(2, 5, 6), torch.tensor(ids))
        assert (counts[ATTENTION], counts[TRACE]) == (1, traces)
    assert pair.same(torch.randn(2, 5, 6), torch.tensor([-3, -4]))[ATTENTION] == 0
    assert pair.same(torch.randn(2, 5, 6), torch.tensor([6, 3])) == {ATTENTION: 1}


def test_a_class_may_be_registered_later():
    kind = abc.ABCMeta("Marked", (), {})
    pair = Pair(Block(lambda m, *_: 1 + isinstance(m.inward, kind)))
    for _ in range(2):
        assert pair.same(torch.randn(2, 5, 6))[ATTENTION] == 1
        kind.register(nn.Linear)


@pytest.mark.parametrize(("free_traces", "lengths"), [(16, (5, 7)), (1, (5, 7, 7, 4))])
def test_checkpoints_of_several_batches_share_a_backward(monkeypatch, free_traces, lengths):
    """With one free trace, a plan is also put off, and another is dropped."""
    monkeypatch.setattr("fusegrad._patch.tracing.running._FREE_TRACES", free_traces)

    def summed(block, *batches):
        return sum(checkpoint(block, x, use_reentrant=False).sin().sum() for x in batches)

    pair = Pair(Block())
    for _ in range(2):
        assert pair.same(*(torch.randn(2, n, 6) for n in lengths), call=summed)[ATTENTION] >= 2


def test_a_reentrant_checkpoint_goes_one_way_while_traces_are_put_off(monkeypatch):
    monkeypatch.setattr("fusegrad._patch.tracing.running._FREE_TRACES", 1)
    block, calls = fusegrad.patch(Block(lambda m, *_: m.scale)), set()
    for block.scale in range(1, 7):
        with counting() as counts:
            x = torch.randn(2, 5, 6, requires_grad=True)
            checkpoint(block, x, use_reentrant=True).sum().backward()
        calls.add(counts[ATTENTION])
    assert calls == {0, 2}


class SampledSoftmaxLoss(nn.Module):
    def __init__(self):
        super().__init__()
        self.items = nn.Embedding(9, 4)
        self.register_buffer("log_q", torch.rand(9).log())

    def forward(self, queries, positives):
        negatives = torch.randint(9, (5,))
        right = (queries * self.items(positives)).sum(-1, keepdim=True)
        right = right - self.log_q[positives][:, None]
        wrong = queries @ self.items(negatives).T - self.log_q[negatives]
        return -functional.log_softmax(torch.cat([right, wrong], 1), 1)[:, 0].mean()


def test_a_buffer_may_be_overwritten_before_backward():
    def updating(loss, *given):
        value = loss(*given)
        loss.log_q.mul_(0.5)
        return value

    given = torch.randn(6, 4), torch.randint(9, (6,))
    assert Pair(SampledSoftmaxLoss()).same(*given, call=updating)[LOSS] == 1


class BagsIntoLoss(nn.Module):
    def __init__(self, sparse):
        super().__init__()
        self.bags, self.loss = nn.EmbeddingBag(9, 4, sparse=sparse), SampledSoftmaxLoss()

    def forward(self, ids, positives):
        return self.loss(self.bags(ids), positives)


@pytest.mark.parametrize("sparse", [False, True])
def test_bags_beside_a_loss_stay_on_the_kernels(sparse):
    given, pair = (torch.randint(9, (6, 3)), torch.randint(9, (6,))), Pair(BagsIntoLoss(sparse))

    def gradient(model):
        torch.manual_seed(0)
        (found,) = torch.autograd.grad(model(*given), model.bags.weight)
        return found.is_sparse, found.to_dense()

    torch.testing.assert_close(gradient(pair.ours), gradient(pair.theirs))
    both = {"embedding_bag_forward", "shared_softmax_forward"}
    assert both <= kernels_run(lambda: pair.ours(*given))
