"""A tensor whose storage has been resized under it is refused, also where no kernel reads it."""

import pytest
import torch
from inputs import REFUSED, on_path, shrunk

import fusegrad

paths = pytest.mark.parametrize("path", ["kernels", "portable"])


@paths
@pytest.mark.parametrize("trains", [False, True])
def test_a_destination(device, path, trains):
    x = torch.ones(4, 8, device=device, requires_grad=trains)
    square = x.detach()[:, :4]
    calls = [
        lambda: fusegrad.slice_backward(x, [4, 8], 0, 0, 4, 1, out=shrunk(x.detach())),
        lambda: fusegrad.slice_backward(x.long(), [4, 8], 0, 0, 4, 1, out=shrunk(x.long())),
        lambda: fusegrad.matmul(square, square, out=shrunk(square)),
    ]
    for call in calls:
        with on_path(path), pytest.raises(ValueError, match=f"out {REFUSED}"):
            call()


@paths
def test_a_seed_on_the_cpu(device, path):
    x, seed = torch.ones(4, 8, device=device), shrunk(torch.tensor([1]))
    with on_path(path), pytest.raises(ValueError, match=f"seed {REFUSED}"):
        fusegrad.norm_multiply_dropout(x, x, dropout_ratio=0.5, seed=seed)
    with on_path(path), pytest.raises(ValueError, match=f"seed {REFUSED}"):
        torch.ops.fusegrad.dropout_mask(seed, 4, 8, 0.5)


@pytest.mark.parametrize("create_graph", [False, True])
def test_a_saved_tensor_or_an_incoming_gradient(device, create_graph):
    x = torch.randn(4, 8, device=device, requires_grad=True)
    for function in (
        lambda: fusegrad.layer_norm(x, 8),
        lambda: fusegrad.slices(x, 0, [slice(4)])[0],
    ):
        with pytest.raises(ValueError, match=REFUSED):
            torch.autograd.grad(function(), x, shrunk(x.detach()), create_graph=create_graph)
    y = fusegrad.layer_norm(x, 8)
    x.untyped_storage().resize_(0)
    with pytest.raises(ValueError, match=f"input {REFUSED}"):
        torch.autograd.grad(y, x, torch.ones_like(y), create_graph=create_graph)


def test_an_argument_that_is_cast_first(device):
    x, table = torch.ones(4, 8, device=device), torch.ones(8, 8, device=device)
    ids, half = torch.zeros(4, 2, dtype=torch.int64, device=device), x.bfloat16()
    calls = [
        lambda: fusegrad.linear(half, shrunk(table)),
        lambda: fusegrad.linear(half, shrunk(table.clone().requires_grad_())),
        lambda: fusegrad.linear(x, table, shrunk(x)),
        lambda: fusegrad.embedding_dot(shrunk(half), table, ids),
        lambda: fusegrad.embedding(ids, shrunk(table), max_norm=1.0),
        lambda: fusegrad.sampled_softmax_loss(x, table, shrunk(ids[:, 0].int()), ids),
        lambda: fusegrad.sampled_softmax_loss(x, table, ids[:, 0], ids, weights=shrunk(ids[:, 0])),
    ]
    under_autocast = [
        lambda: fusegrad.matmul(shrunk(x), table),
        lambda: fusegrad.linear(shrunk(x), table),
        lambda: fusegrad.dot(shrunk(half[0]), x[0]),
        lambda: fusegrad.layer_norm(x, 8, shrunk(half[0])),
        lambda: fusegrad.layer_norm(shrunk(half), 8),
        lambda: fusegrad.norm_multiply_dropout(x, shrunk(half)),
    ]
    for call in [*calls, *map(torch.autocast(device, torch.bfloat16), under_autocast)]:
        with pytest.raises(ValueError, match=REFUSED):
            call()
