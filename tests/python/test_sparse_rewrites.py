"""`patch` and the backend give the dots and the loss their table's own `sparse` setting."""

import pytest
import torch
import torch.nn.functional as F
from compiling import Rewritten, leaves
from hstu_models import SampledSoftmaxLoss, research_model
from patch_tracing import LOSS, Pair, counting, quick_traces  # noqa: F401
from tables import random_ids
from torch.utils.checkpoint import checkpoint


def dots(queries, table, ids, _=None):
    rows = F.embedding(ids, table, padding_idx=2, sparse=True).to(queries.dtype)
    return torch.einsum("td,tnd->tn", queries, F.normalize(rows, dim=-1))


def loss(queries, table, ids, weights):
    losses = -(dots(queries, table, ids) / 0.5).log_softmax(1)[:, 0]
    return (losses * weights).sum() / weights.sum()


def shared(queries, table, ids, _):
    own, others = (F.embedding(each, table, sparse=True) for each in (ids[:, 0], ids[0]))
    logits = torch.cat([(queries * own).sum(1, keepdim=True), queries @ others.T], 1)
    return -logits.log_softmax(1)[:, 0].mean()


def tied(queries, table, ids, weights):
    return loss(queries + F.embedding(ids[:, 1], table, sparse=True), table, ids, weights)


def twice(queries, table, ids, weights):
    return loss(queries, table, ids, weights) * loss(queries.sin(), table, ids.flip(1), weights)


def checkpointed(queries, table, ids, weights):
    queries = queries + F.embedding(ids[:, 1], table, sparse=True)
    return checkpoint(loss, queries, table, ids, weights, use_reentrant=False)


def transformed(queries, table, ids, weights):
    return loss(queries, 2 * table, ids, weights)


def assert_same_sparse_gradient(compiled, function, device, trains_weights=False):
    inputs = leaves((5, 4), (30, 4), device=device)
    weights = torch.rand(5, dtype=torch.float64, device=device, requires_grad=trains_weights)
    arguments = *inputs, random_ids((5, 3), 30, device), weights
    ours, theirs = (
        torch.autograd.grad(run(*arguments).sin().sum(), inputs) for run in (compiled, function)
    )
    torch.testing.assert_close(ours[0], theirs[0])
    torch.testing.assert_close(ours[1].coalesce(), theirs[1].coalesce())


@pytest.mark.parametrize(
    ("function", "trains_weights"),
    [(dots, False), (loss, False), (loss, True), (shared, False), (tied, False)],
)
def test_the_backend(device, function, trains_weights):
    compiled = Rewritten(function, then="aot_eager")
    assert_same_sparse_gradient(compiled, function, device, trains_weights)
    assert compiled.report.replaced == ["embedding_dot" if function is dots else LOSS]


@pytest.mark.parametrize("function", [dots, tied, twice, checkpointed, transformed])
def test_through_the_whole_backend(device, function):
    """Only the first reaches Inductor, which could not compute with the others' gradients."""
    torch.compiler.reset()
    with counting() as counts:
        assert_same_sparse_gradient(torch.compile(function, backend="fusegrad"), function, device)
    assert counts[LOSS] == {dots: 0, twice: 2, checkpointed: 2}.get(function, 1)


@pytest.mark.parametrize(
    ("settings", "is_taken"),
    [
        ({}, True),
        ({"mode": "reduce-overhead"}, False),
        ({"options": {"triton.cudagraphs": True}}, False),
    ],
)
def test_nothing_that_waits_goes_into_a_cuda_graph(monkeypatch, settings, is_taken):
    codes = []

    def in_place_of_inductor(module, _):
        codes.append(module.code)
        return module

    monkeypatch.setattr("fusegrad._compile.backend.inductor", lambda *_: in_place_of_inductor)
    torch.compiler.reset()
    assert_same_sparse_gradient(torch.compile(loss, backend="fusegrad", **settings), loss, "cpu")
    assert ["ops.fusegrad" in each for each in codes] == [is_taken]


def test_the_backend_does_not_copy_a_sparse_table(device):
    compiled = Rewritten(dots, always=False)
    (queries,), ids = leaves((5, 4), device=device, dtype=torch.float32), random_ids((5, 3), 30)
    compiled(queries, *leaves((30, 4), device=device, dtype=torch.bfloat16), ids.to(device))
    assert not compiled.report.replaced
    assert "it would copy a whole table" in str(compiled.report)


def test_a_patched_loss_follows_its_table(device):
    model, _, sampler = research_model(layers=1)
    pair = Pair(torch.nn.ModuleList([SampledSoftmaxLoss(model), sampler]), device)
    ids, lengths = torch.randint(1, 41, (2, 3), device=device), torch.tensor([3, 2], device=device)
    queries = torch.randn(2, 3, model.width, dtype=torch.float64, device=device)

    def gradient(parts):
        criterion, sampler = parts
        torch.manual_seed(1)
        found, _ = criterion(lengths, queries, ids, sampler.table(ids), (ids > 0).double(), sampler)
        (grad,) = torch.autograd.grad(found, sampler.table.weight)
        return grad.coalesce() if grad.is_sparse else grad

    for sparse in (True, False):
        pair.theirs[1].table.sparse = pair.ours[1].table.sparse = sparse
        with counting() as counts:
            ours = gradient(pair.ours)
        assert (counts[LOSS], ours.is_sparse) == (1, sparse)
        torch.testing.assert_close(ours, gradient(pair.theirs))
