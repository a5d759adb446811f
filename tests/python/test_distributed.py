"""torch.distributed. The cases in `ranks/` run under pytest in each of several gloo processes."""

import os
import socket
import subprocess
import sys
from pathlib import Path

import oracle
import torch
import torch.distributed as dist

import fusegrad

# With 4, both dimensions of the two-dimensional mesh are split.
PROCESSES = int(os.environ.get("FUSEGRAD_TEST_PROCESSES", "2"))


def test_every_case_passes_on_every_rank(tmp_path):
    cases = sorted(Path(__file__).parent.glob("ranks/cases_*.py"))
    # After a failure the ranks' collectives no longer pair up, so the first one ends the run.
    command = [sys.executable, "-m", "pytest", "-qx", "-p", "no:cacheprovider", *cases]
    # The example connects as it does under torchrun, to a store that its launcher holds.
    listener = socket.create_server(("127.0.0.1", 0))
    store = dist.TCPStore(
        *listener.getsockname(), is_master=True, master_listen_fd=listener.detach()
    )
    shared = {
        **{name: value for name, value in os.environ.items() if not name.startswith("PYTEST_")},
        "GLOO_SOCKET_IFNAME": "lo",
        "MASTER_ADDR": "127.0.0.1",
        "MASTER_PORT": str(store.port),
        "TORCHELASTIC_USE_AGENT_STORE": "True",
        "WORLD_SIZE": str(PROCESSES),
        "FUSEGRAD_TEST_STORE": str(tmp_path / "store"),
    }
    logs, ranks = [tmp_path / f"rank{rank}.log" for rank in range(PROCESSES)], []
    try:
        for rank, log in enumerate(logs):
            with log.open("w") as output:
                environment = {**shared, "RANK": str(rank)}
                ranks.append(
                    subprocess.Popen(command, env=environment, stdout=output, stderr=output)
                )
        statuses = [rank.wait(timeout=600) for rank in ranks]
    finally:
        for rank in ranks:
            rank.kill()
    assert statuses == [0] * PROCESSES, "\n".join(log.read_text() for log in logs)


def test_one_nccl_process(gpu, tmp_path, monkeypatch):
    from torch.distributed.tensor import Replicate, Shard, distribute_tensor, init_device_mesh

    def model(operators, ids, table, u, weight, seed):
        x = operators.embedding(ids, table)
        return operators.norm_multiply_dropout(x, u, weight, dropout_ratio=0.25, seed=seed)

    ids, seed = torch.randint(9, (6,), device=gpu), torch.tensor([7], device=gpu)
    whole = [torch.randn(*shape, device=gpu) for shape in ((9, 64), (6, 64), (64,))]
    twins = [oracle.exact(each).requires_grad_() for each in whole]
    expected = model(oracle, ids, *twins, seed)
    expected.sum().backward()

    monkeypatch.setenv("NCCL_SOCKET_IFNAME", "lo")
    dist.init_process_group("nccl", f"file://{tmp_path / 'store'}", rank=0, world_size=1)
    try:
        mesh = init_device_mesh("cuda", (1,))
        leaves = [
            distribute_tensor(each, mesh, [placement]).requires_grad_()
            for each, placement in zip(whole, (Shard(0), Shard(0), Replicate()), strict=True)
        ]
        y = model(fusegrad, distribute_tensor(ids, mesh, [Replicate()]), *leaves, seed)
        y.sum().backward()
        assert y.placements == (Shard(0),)
        oracle.assert_rounded(y.full_tensor(), expected)
        for leaf, twin in zip(leaves, twins, strict=True):
            oracle.assert_rounded(leaf.grad.full_tensor(), twin.grad, scale=4)
    finally:
        dist.destroy_process_group()
