"""`test_distributed.py` starts the processes in which these cases run."""

import datetime
import os

import pytest
import torch.distributed as dist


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
