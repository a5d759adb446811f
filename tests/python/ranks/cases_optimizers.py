"""The optimisers under DDP, with a table whose gradient is sparse."""

import copy

import pytest
import torch
import torch.distributed as dist

import fusegrad


class Recommender(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.items, self.head = fusegrad.nn.Embedding(90, 8, sparse=True), torch.nn.Linear(8, 8)

    def forward(self, ids):
        queries, table = self.head(self.items(ids[:, 0])), self.items.weight
        return fusegrad.sampled_softmax_loss(queries, table, ids[:, 1], ids[:, 2:], sparse=True)


def train(model, kind, batches):
    optimizer = kind(model.parameters(), lr=0.1, weight_decay=0.1)
    for ids in batches:
        optimizer.zero_grad()
        model(ids).backward()
        fusegrad.optim.clip_grad_norm_(model.parameters(), 0.5)
        optimizer.step()


@pytest.mark.parametrize("kind", [fusegrad.optim.LazyAdamW, fusegrad.optim.RowwiseAdagrad])
@pytest.mark.parametrize("has_hook", [False, True])
def test_ranks_take_the_steps_of_the_whole_batch(mesh, kind, has_hook):
    model, batches = Recommender().double(), torch.randint(90, (3, 2 * mesh.size(), 5))
    twin = copy.deepcopy(model)
    own = batches.chunk(mesh.size(), 1)[mesh.get_rank()]
    replicated = torch.nn.parallel.DistributedDataParallel(model)
    if has_hook:
        replicated.register_comm_hook(None, fusegrad.optim.sparse_allreduce_hook)
    train(replicated, kind, own)
    train(twin, kind, batches)
    torch.testing.assert_close(model.state_dict(), twin.state_dict(), rtol=1e-9, atol=1e-9)


def test_replicas_round_alike_whatever_their_generators_hold(mesh):
    torch.manual_seed(mesh.get_rank())
    model = Recommender().bfloat16()
    replicated = torch.nn.parallel.DistributedDataParallel(model)
    train(replicated, fusegrad.optim.LazyAdamW, torch.randint(90, (3, 4, 5)))
    first = model.items.weight.detach().clone()
    dist.broadcast(first, 0)
    assert torch.equal(model.items.weight, first)
