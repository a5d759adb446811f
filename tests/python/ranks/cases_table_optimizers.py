"""The optimisers and clipping on DTensors, against the same steps in a single process."""

import copy

import pytest
import torch
from sharding import S0, S1, R, bytes_sent, leaf, spread
from torch.distributed.checkpoint.state_dict import get_optimizer_state_dict
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor
from torch.nn import Parameter

import fusegrad
from fusegrad.optim import LazyAdamW, RowwiseAdagrad, clip_grad_norm_

ROWS, WIDTH = 9, 5
each_optimizer = pytest.mark.parametrize("kind", [LazyAdamW, RowwiseAdagrad])


def whole(tensor):
    return (tensor.full_tensor() if isinstance(tensor, DTensor) else tensor).detach()


def assert_same(first, second, tolerance=1e-12):
    torch.testing.assert_close(whole(first), whole(second), rtol=tolerance, atol=tolerance)


class Trainer:
    """Of a table and a plain parameter. Without a mesh, as a single process."""

    def __init__(self, kind, table, mesh=None, placements=S0, sparse=True):
        self.mesh, self.sparse = mesh, sparse
        self.table = Parameter(spread(table, mesh, placements) if mesh else table.detach().clone())
        self.gain = Parameter(torch.ones(WIDTH, dtype=table.dtype))
        self.optimizer = kind([self.gain, self.table], lr=0.1, weight_decay=0.1)

    def backward(self, ids):
        ids = spread(ids, self.mesh, (S0,) * self.mesh.ndim) if self.mesh else ids
        rows = fusegrad.embedding(ids, self.table, sparse=self.sparse)
        ((rows.full_tensor() if self.mesh else rows) * self.gain).square().sum().backward()

    def step(self, *batches, norm_type=None):
        self.optimizer.zero_grad()
        for ids in batches:
            self.backward(torch.tensor(ids))
        norm = norm_type and clip_grad_norm_([self.gain, self.table], 0.5, norm_type)
        self.optimizer.step()
        return norm

    def assert_as(self, other, tolerance=1e-12):
        for own, its in ((self.table, other.table), (self.gain, other.gain)):
            assert_same(own, its, tolerance)
            for name, state in self.optimizer.state[own].items():
                assert_same(state, other.optimizer.state[its][name], tolerance)


@each_optimizer
@pytest.mark.parametrize("sparse", [False, True], ids=["dense", "sparse"])
@pytest.mark.parametrize(
    "at",
    [S1, R, *[pytest.param(at, marks=pytest.mark.four_ranks) for at in (S0, (S1, S0))]],
    ids=str,
)
def test_steps_are_those_of_a_single_process(mesh, grid, at, sparse, kind):
    table, mesh = leaf(ROWS, WIDTH, dtype=torch.float64), grid if type(at) is tuple else mesh
    sharded, plain = (Trainer(kind, table, each, at, sparse) for each in (mesh, None))
    # Two batches share an id, and in the second step only the first rank's rows are named.
    for batches, norm_type in ((([0, 8, 8], [8, 3, 5]), 2.0), (([1, 0, 1],), torch.inf)):
        assert_same(*[each.step(*batches, norm_type=norm_type) for each in (sharded, plain)])
    sharded.assert_as(plain)


@pytest.mark.four_ranks
@each_optimizer
def test_a_16_bit_table_is_rounded_as_in_a_single_process(mesh, kind):
    table = leaf(ROWS, WIDTH, dtype=torch.bfloat16)
    sharded, plain = Trainer(kind, table, mesh), Trainer(kind, table)
    for ids in ([0, 8, 8], [8, 3, 5]):
        for each in (sharded, plain):
            each.step(ids)
    sharded.assert_as(plain, tolerance=0)


@each_optimizer
@pytest.mark.parametrize("was_sharded", [False, True])
def test_training_resumes_from_the_state_of_any_sharding(mesh, kind, was_sharded):
    first = Trainer(kind, leaf(ROWS, WIDTH, dtype=torch.bfloat16), mesh if was_sharded else None)
    first.step([0, 8, 8])
    second = Trainer(kind, whole(first.table), mesh)
    second.gain.data.copy_(first.gain)
    second.optimizer.load_state_dict(copy.deepcopy(first.optimizer.state_dict()))
    for each in (first, second):
        each.step([8, 3, 5])
    second.assert_as(first, tolerance=0)


@each_optimizer
@pytest.mark.parametrize("sparse", [False, True], ids=["dense", "sparse"])
def test_the_state_is_sharded_and_only_a_norms_bytes_travel(mesh, kind, sparse):
    trainer = Trainer(kind, leaf(1000, WIDTH), mesh, sparse=sparse)
    trainer.backward(torch.tensor([0, 999, 4]))
    assert bytes_sent(lambda: clip_grad_norm_(trainer.table, 1.0)) == 4
    assert bytes_sent(trainer.optimizer.step) == 0
    tensors = [each for each in trainer.optimizer.state[trainer.table].values() if each.dim()]
    assert {len(each.to_local()) for each in tensors} == {1000 // mesh.size()}


@pytest.mark.parametrize("sparse", [False, True], ids=["dense", "sparse"])
def test_an_overflow_on_one_rank_skips_the_step_on_all(mesh, sparse):
    table = Parameter(spread(torch.ones(ROWS, WIDTH), mesh, S0))
    optimizer, scaler = RowwiseAdagrad([table], lr=0.25), torch.amp.GradScaler("cpu")
    ids, expected = spread(torch.tensor([0, 8]), mesh, S0), torch.ones(ROWS, WIDTH)
    for last in (torch.inf, 1.0):
        optimizer.zero_grad()
        rows = fusegrad.embedding(ids, table, sparse=sparse).full_tensor()
        scaler.scale((rows * torch.tensor([[1.0], [last]])).sum()).backward()
        scaler.step(optimizer)
        scaler.update()
        expected[[0, 8]] -= 0.25 * (last == 1)
        assert torch.equal(table.full_tensor(), expected)
    assert optimizer.state[table]["sum"].full_tensor().sum() == 2


class Recommender(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.table, self.head = Parameter(torch.randn(ROWS, WIDTH)), torch.nn.Linear(WIDTH, WIDTH)

    def forward(self, ids):
        """`ids` is a DTensor if the table is."""
        rows = fusegrad.embedding(ids[:, 0], self.table, sparse=True)
        if isinstance(rows, DTensor):
            queries = DTensor.from_local(self.head(rows.to_local()), rows.device_mesh, [S0])
        else:
            queries = self.head(rows)
        named = ids[:, 1], ids[:, 2:]
        return fusegrad.sampled_softmax_loss(queries, self.table, *named, sparse=True)


@each_optimizer
def test_beside_fsdp(mesh, kind):
    model = Recommender().double()
    twin = copy.deepcopy(model)
    model.table = Parameter(spread(model.table, mesh, S0))
    # The loss is the whole batch's already, so the ranks' gradients are terms of a sum.
    head = fully_shard(model.head, mesh=mesh)
    head.set_gradient_divide_factor(1)
    head.set_force_sum_reduction_for_comms(True)
    optimizers = [kind(each.parameters(), lr=0.1) for each in (model, twin)]
    for ids in torch.randint(ROWS, (2, 2 * mesh.size(), 5)):
        for each, optimizer in zip((model, twin), optimizers, strict=True):
            optimizer.zero_grad()
            each(ids if each is twin else spread(ids, mesh, S0)).backward()
            clip_grad_norm_(each.parameters(), 0.5)
            optimizer.step()
    for own, its in zip(model.parameters(), twin.parameters(), strict=True):
        assert_same(own, its, 1e-9)
    saved = get_optimizer_state_dict(model, optimizers[0])["state"]["table"]
    assert all(each.placements == (S0,) for name, each in saved.items() if name != "step")
