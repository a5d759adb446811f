import os

import hypothesis
import pytest
import torch

SEED = int(os.environ.get("FUSEGRAD_TEST_SEED", "0"))

hypothesis.settings.register_profile(
    "seeded",
    # With another seed, `--hypothesis-seed` decides the cases.
    derandomize=SEED == 0,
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
    torch.manual_seed(SEED)


@pytest.fixture
def _blas_sums_in_float32():
    """By default PyTorch lets cuBLAS round the parts of a split sum to 16 bits."""
    settings = torch.backends.cuda.matmul
    names = [f"allow_{dtype}_reduced_precision_reduction" for dtype in ("fp16", "bf16")]
    before = {name: getattr(settings, name) for name in names}
    for name in names:
        setattr(settings, name, False)
    yield
    for name, value in before.items():
        setattr(settings, name, value)


@pytest.fixture
def _kernels_at_any_size(monkeypatch):
    """Patched modules leave small inputs on a GPU to PyTorch."""
    monkeypatch.setattr("fusegrad._layers.yielding._SMALL_NORM", 0)
    monkeypatch.setattr("fusegrad._layers.yielding._SMALL_PRODUCT", 0)
