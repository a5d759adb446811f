"""torch.distributed. The cases in `ranks/` run under pytest in each of several gloo processes."""

import os
import socket
import subprocess
import sys
from pathlib import Path

import oracle
import pytest
import torch
import torch.distributed as dist

import fusegrad

RANKS = Path(__file__).parent / "ranks"
# With 4, both dimensions of the two-dimensional mesh are split.
PROCESSES = int(os.environ.get("FUSEGRAD_TEST_PROCESSES", "2"))
FOR_FOUR = [*sorted(RANKS.glob("cases_table*.py")), RANKS / "cases_heads.py"]
GROUPS = {
    "every case": (PROCESSES, sorted(RANKS.glob("cases_*.py"))),
    "four ranks": (4, ["-m", "four_ranks", *FOR_FOUR]),
}


@pytest.mark.parametrize("group", GROUPS)
def test_the_cases_pass_on_every_rank(group, tmp_path):
    count, cases = GROUPS[group]
    # After a failure the ranks' collectives no longer pair up, so the first one ends the run.
    arguments = ["-qx", "-p", "no:cacheprovider", *cases]
    # The example connects as it does under torchrun, to a store that its launcher holds.
    listener = socket.create_server(("127.0.0.1", 0))
    store = dist.TCPStore(
        *listener.getsockname(), is_master=True, master_listen_fd=listener.detach()
    )
    environment = {
        **{name: value for name, value in os.environ.items() if not name.startswith("PYTEST_")},
        # The ranks are forked, which a GPU's driver does not survive.
        "CUDA_VISIBLE_DEVICES": "",
        "GLOO_SOCKET_IFNAME": "lo",
        "MASTER_ADDR": "127.0.0.1",
        "MASTER_PORT": str(store.port),
        "TORCHELASTIC_USE_AGENT_STORE": "True",
        "FUSEGRAD_TEST_STORE": str(tmp_path / "store"),
    }
    command = [sys.executable, RANKS / "launch.py", str(count), tmp_path, *arguments]
    status = subprocess.run(command, env=environment, check=False).returncode
    assert status == 0, "\n".join(log.read_text() for log in sorted(tmp_path.glob("*.log")))


@pytest.fixture
def lone_mesh(device, tmp_path, monkeypatch):
    """Of this process alone, over NCCL on a GPU."""
    for name in ("NCCL_SOCKET_IFNAME", "GLOO_SOCKET_IFNAME"):
        monkeypatch.setenv(name, "lo")
    backend = "nccl" if device == "cuda" else "gloo"
    dist.init_process_group(backend, f"file://{tmp_path / 'store'}", rank=0, world_size=1)
    try:
        yield dist.device_mesh.init_device_mesh(device, (1,))
    finally:
        dist.destroy_process_group()


def test_one_process(device, lone_mesh):
    from torch.distributed.tensor import Replicate, Shard, distribute_tensor

    def model(operators, ids, table, u, weight, seed):
        x = operators.embedding(ids, table)
        return operators.norm_multiply_dropout(x, u, weight, dropout_ratio=0.25, seed=seed)

    ids, seed = torch.randint(9, (6,), device=device), torch.tensor([7], device=device)
    whole = [torch.randn(*shape, device=device) for shape in ((9, 64), (6, 64), (64,))]
    twins = [oracle.exact(each).requires_grad_() for each in whole]
    expected = model(oracle, ids, *twins, seed)
    expected.sum().backward()

    leaves = [
        distribute_tensor(each, lone_mesh, [placement]).requires_grad_()
        for each, placement in zip(whole, (Shard(0), Shard(0), Replicate()), strict=True)
    ]
    y = model(fusegrad, distribute_tensor(ids, lone_mesh, [Replicate()]), *leaves, seed)
    y.sum().backward()
    assert y.placements == (Shard(0),)
    oracle.assert_rounded(y.full_tensor(), expected)
    for leaf, twin in zip(leaves, twins, strict=True):
        oracle.assert_rounded(leaf.grad.full_tensor(), twin.grad, scale=4)


@pytest.mark.parametrize("sparse", [False, True])
def test_one_process_trains_a_sharded_table(device, lone_mesh, sparse):
    from torch.distributed.tensor import Shard, distribute_tensor

    def train(table, ids):
        optimizer = fusegrad.optim.LazyAdamW([table.requires_grad_()], lr=0.1)
        queries = fusegrad.embedding(ids[:, 0], table, sparse=sparse)
        queries = queries + fusegrad.embedding_bag(ids, table, sparse=sparse)
        dots = fusegrad.embedding_dot(queries, table, ids, sparse=sparse)
        own, shared = (
            fusegrad.sampled_softmax_loss(queries, table, ids[:, 1], negatives, sparse=sparse)
            for negatives in (ids[:, 2:], ids[:, 2])
        )
        (own + shared).backward(retain_graph=True)
        dots.sum().backward()
        norm = fusegrad.optim.clip_grad_norm_(table, 1.0)
        optimizer.step()
        return norm, table, table.grad

    whole = torch.randn(50, 16, device=device).double(), torch.randint(50, (6, 5), device=device)
    norm, *sharded = train(*[distribute_tensor(t.clone(), lone_mesh, [Shard(0)]) for t in whole])
    found, expected = [norm, *(each.full_tensor() for each in sharded)], train(*whole)
    torch.testing.assert_close(found, [each.to_dense() for each in expected], rtol=1e-9, atol=1e-9)
