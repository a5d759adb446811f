"""`test_distributed.py` starts the processes in which these cases run."""

import datetime
import importlib
import os
import sys

import pytest
import torch
import torch.distributed as dist


def pytest_configure():
    """The first rank imports and calls fusegrad before DTensor exists, and the others after."""
    if os.environ.get("RANK") == "0":
        importlib.import_module("fusegrad").layer_norm(torch.ones(2, 4), 4)
        assert "torch.distributed.tensor" not in sys.modules
    elif "RANK" in os.environ:
        importlib.import_module("torch.distributed.tensor")


@pytest.fixture(scope="session")
def mesh():
    dist.init_process_group(
        "gloo",
        f"file://{os.environ['FUSEGRAD_TEST_STORE']}",
        datetime.timedelta(seconds=120),
        rank=int(os.environ["RANK"]),
        world_size=int(os.environ["WORLD_SIZE"]),
    )
    yield dist.device_mesh.init_device_mesh("cpu", (dist.get_world_size(),))
    dist.destroy_process_group()


@pytest.fixture(scope="session")
def grid(mesh):
    return dist.device_mesh.init_device_mesh("cpu", (mesh.size() // 2, 2))
