"""A model of fusegrad's modules and functions under DDP, FSDP2 and tensor parallelism."""

import oracle
import pytest
import torch
from sharding import S1, R
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor
from torch.distributed.tensor.parallel import (
    ColwiseParallel,
    RowwiseParallel,
    SequenceParallel,
    parallelize_module,
)
from torch.nn import functional

import fusegrad

ITEMS, WIDTH = 11, 8
HALVES = slice(0, WIDTH), slice(WIDTH, None)


class Model(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.table = fusegrad.nn.Embedding(ITEMS, WIDTH, padding_idx=7)
        self.norm = fusegrad.nn.LayerNorm(WIDTH)
        self.up = fusegrad.nn.Linear(WIDTH, 12)
        self.down = fusegrad.nn.Linear(12, 2 * WIDTH)
        self.gate = fusegrad.nn.NormMultiplyDropout(WIDTH)
        self.last = fusegrad.nn.RMSNorm(WIDTH, 1e-6)
        for parameter in self.parameters():
            torch.nn.init.uniform_(parameter, -1, 1)

    def forward(self, ids):
        hidden = self.down(self.up(self.norm(self.table(ids))).tanh())
        x, u = fusegrad.slices(hidden, -1, HALVES)
        # `SequenceParallel` drops every positional argument but the first.
        return self.last(fusegrad.add_norm(self.gate(x, u=u), x)[0])


def formula(weights, ids):
    def of(name):
        return weights[f"{name}.weight"], weights[f"{name}.bias"]

    normed = oracle.layer_norm(
        oracle.embedding(ids, weights["table.weight"], 7), [WIDTH], *of("norm")
    )
    x, u = functional.linear(functional.linear(normed, *of("up")).tanh(), *of("down")).chunk(2, -1)
    y, _ = oracle.add_norm(oracle.norm_multiply_dropout(x, u, *of("gate")), x)
    return oracle.rms_norm(y, [WIDTH], weights["last.weight"], 1e-6)


class Recommender(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.body, self.items = Model(), torch.nn.Parameter(torch.randn(ITEMS, WIDTH))

    def forward(self, ids):
        return fusegrad.sampled_softmax_loss(
            self.body(ids[:, 0]), self.items, ids[:, 1], ids[:, 2:]
        )


def twins_of(module):
    return {
        name: each.detach().clone().requires_grad_() for name, each in module.named_parameters()
    }


def assert_gradients(module, twins):
    for name, parameter in module.named_parameters():
        gradient = parameter.grad
        gradient = gradient.full_tensor() if isinstance(gradient, DTensor) else gradient
        torch.testing.assert_close(gradient, twins[name].grad, rtol=1e-11, atol=1e-11, msg=name)


def with_fsdp(model, mesh):
    for module in (*model.body.children(), model):
        fully_shard(module, mesh=mesh)
    return model


def with_ddp(model, _):
    return torch.nn.parallel.DistributedDataParallel(model)


@pytest.mark.parametrize("parallelize", [with_ddp, with_fsdp])
def test_data_parallel_gradients_are_those_of_the_whole_batch(mesh, parallelize):
    model = Recommender().double()
    twins, run = twins_of(model), parallelize(model, mesh)
    body = {name.removeprefix("body."): each for name, each in twins.items()}
    # Twice, since both do other work on their first step.
    for ids in torch.randint(ITEMS, (2, 3 * mesh.size(), 5)):
        run(ids.chunk(mesh.size())[mesh.get_rank()]).backward()
        queries = formula(body, ids[:, 0])
        oracle.sampled_softmax_loss(queries, twins["items"], ids[:, 1], ids[:, 2:]).backward()
        assert_gradients(model, twins)


def tensor_parallel(model, mesh, table):
    plan = {
        "table": table(input_layouts=R, output_layouts=S1, use_local_output=False),
        "norm": SequenceParallel(),
        "up": ColwiseParallel(input_layouts=S1),
        "down": RowwiseParallel(output_layouts=S1, use_local_output=False),
        "gate": SequenceParallel(),
        "last": SequenceParallel(),
    }
    return parallelize_module(model, mesh, plan)


@pytest.mark.parametrize(
    ("table", "compiles"),
    [(ColwiseParallel, False), (RowwiseParallel, False), (RowwiseParallel, True)],
)
def test_tensor_parallel(mesh, table, compiles):
    model = Model().double()
    twins, ids = twins_of(model), torch.randint(ITEMS, (3, 4))
    run = tensor_parallel(model, mesh, table)
    if compiles:
        run = torch.compile(run, backend="aot_eager", fullgraph=True)
    y, expected = run(ids).full_tensor(), formula(twins, ids)
    torch.testing.assert_close(y, expected, rtol=1e-12, atol=1e-12)
    for each in (y, expected):
        each.sin().sum().backward()
    assert_gradients(model, twins)


def is_repeat(event):
    parent = event.cpu_parent
    while parent is not None and parent.name != event.name:
        parent = parent.cpu_parent
    return parent is not None


def test_the_modules_keep_their_kernels(mesh):
    model = tensor_parallel(Model(), mesh, RowwiseParallel)
    with torch.autograd.profiler.profile() as recording:
        model(torch.randint(ITEMS, (3, 4)))
    # A shard that awaits a collective dispatches the operator again, inside the first call.
    events = recording.function_events
    names = [each.name for each in events if not is_repeat(each)]
    for operator, count in (("embedding", 1), ("layer_norm", 2), ("linear", 2)):
        assert names.count(f"fusegrad::{operator}_forward") == count


def test_fsdp_over_tensor_parallel(mesh):
    grid = torch.distributed.device_mesh.init_device_mesh(
        "cpu", (mesh.size() // 2, 2), mesh_dim_names=("data", "tensor")
    )
    model, replicas = Model().double(), grid.size(0)
    twins, ids = twins_of(model), torch.randint(ITEMS, (replicas, 3, 4))
    fully_shard(tensor_parallel(model, grid["tensor"], ColwiseParallel), mesh=grid["data"])
    model(ids[grid.get_local_rank("data")]).full_tensor().sin().sum().backward()
    (formula(twins, ids).sin().sum() / replicas).backward()
    assert_gradients(model, twins)
