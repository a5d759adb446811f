import os

import hypothesis
import pytest
import torch

hypothesis.settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    max_examples=int(os.environ.get("FUSEGRAD_TEST_EXAMPLES", "150")),
    suppress_health_check=list(hypothesis.HealthCheck),
)
hypothesis.settings.load_profile("seeded")

# OpenMP's threads spin while they wait, which is slow on a busy machine. The tests of threading
# set their own count.
torch.set_num_threads(1)

_NO_GPU = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=_NO_GPU)], scope="module")
def device(request):
    return request.param


@pytest.fixture(params=[pytest.param("cuda", marks=_NO_GPU)], scope="module")
def gpu(request):
    return request.param


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)
