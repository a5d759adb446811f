"""HSTU layers under DDP and FSDP2, where each rank has a batch of its own size."""

import copy
import functools

import pytest
import torch
from layering import STYLES, assert_near, batch_for, definition, layer_of
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import DTensor


class Stack(torch.nn.ModuleList):
    def forward(self, x, run=torch.nn.Module.__call__, **others):
        for layer in self:
            x = run(layer, x, **others)
        return x


def stack_of(style, dtype):
    return Stack(layer_of(style, dtype=dtype, recompute=each) for each in (False, True))


def gradients(model):
    found = {name: each.grad for name, each in model.named_parameters()}
    return {name: g.full_tensor() if isinstance(g, DTensor) else g for name, g in found.items()}


def with_fsdp(model, mesh, **options):
    for module in (*model, model):
        fully_shard(module, mesh=mesh, **options)
    return model


def with_ddp(model, _):
    return torch.nn.parallel.DistributedDataParallel(model)


def assert_trains_as(twin, run, model, mesh, tolerance):
    # In the second step the last rank has no rows at all.
    for step in range(2):
        sizes = [(3, 8 - rank) for rank in range(mesh.size() - step)] + [(0, 0)] * step
        batches = [batch_for(twin[0], lengths) for lengths in sizes]
        own = batches[mesh.get_rank()]
        # Two calls before one backward, which a buffer that DDP rewrites would not survive.
        sum(run(**own).float().sum() / 2 for _ in range(2)).backward()
        for batch in batches:
            twin(**batch).float().sum().div(len(batches)).backward()
        assert_near(gradients(model), gradients(twin), tolerance)


@pytest.mark.parametrize("style", STYLES)
@pytest.mark.parametrize("parallelize", [with_ddp, with_fsdp])
def test_gradients_are_those_of_the_whole_batch(mesh, style, parallelize):
    model = stack_of(style, torch.float64)
    twin = copy.deepcopy(model)
    twin.forward = functools.partial(twin.forward, run=definition)
    assert_trains_as(twin, parallelize(model, mesh), model, mesh, 1e-11)


@pytest.mark.parametrize("style", STYLES)
def test_fsdp_with_mixed_precision(mesh, style):
    model = stack_of(style, torch.float32)
    twin = copy.deepcopy(model).bfloat16()
    with_fsdp(model, mesh, mp_policy=MixedPrecisionPolicy(torch.bfloat16, torch.float32))
    # The twin adds up its gradients in 16 bits, and differs in nothing else.
    assert_trains_as(twin, model, model, mesh, 2**-6)
    assert {each.dtype for each in gradients(model).values()} == {torch.float32}
