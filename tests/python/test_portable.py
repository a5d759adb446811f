"""Every public operator and module on the portable path, and on devices that have no kernels."""

import contextlib

import pytest
import torch
from inputs import at_odd_address
from patching import kernels_run
from torch.func import functional_call
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import fusegrad

NOT_OPERATORS = {"__version__", "explain", "nn", "patch", "portable"}
ROWS, VECTOR, TABLE = (5, 12), (12,), (7, 12)
IDS = torch.tensor([[3, 0, 3], [6, 1, 1], [2, 2, 2], [0, 5, 6], [4, 3, 1]])
SEED = torch.tensor([2**61 + 12345])
GATE = {"u_activation": "silu", "groups": 2, "concat_u": True, "concat_x": True}


def module(*sizes, **options):
    """Calls the module with the given tensors as its parameters, then its inputs."""

    def call(kind, *tensors):
        with torch.device("meta"):
            layer = kind(*sizes, **options)
        names = [name for name, _ in layer.named_parameters()]
        return functional_call(
            layer, dict(zip(names, tensors, strict=False)), tensors[len(names) :]
        )

    return call


# A public name, then a variant. Each has its tensors, of which a shape stands for random values,
# and a function of the public object and those tensors.
CASES = {
    "add_norm": (
        [ROWS, ROWS, VECTOR, VECTOR, SEED],
        lambda f, *t: f(*t[:4], dropout_ratio=0.4, seed=t[4]),
    ),
    "add_norm in place": (
        [ROWS, ROWS, VECTOR, SEED],
        lambda f, x, r, w, s: f(x, r * 1, w, dropout_ratio=0.4, seed=s, kind="rms", inplace=True),
    ),
    "dot": ([VECTOR, VECTOR], lambda f, *t: f(*t)),
    "embedding": ([IDS, TABLE], lambda f, *t: f(*t, 1)),
    "embedding by frequency": ([IDS, TABLE], lambda f, *t: f(*t, scale_grad_by_freq=True)),
    "embedding_dense_backward": ([(5, 3, 12), IDS], lambda f, *t: f(*t, 7, 1, True)),
    "embedding_dot": ([ROWS, TABLE, IDS], lambda f, *t: f(*t, normalize=True, padding_idx=1)),
    "layer_norm": ([ROWS, VECTOR, VECTOR], lambda f, x, *t: f(x, 12, *t)),
    "linear": ([(2, *ROWS), TABLE, (7,)], lambda f, *t: f(*t)),
    "matmul": ([(2, 1, 3, 5), (4, *ROWS)], lambda f, *t: f(*t)),
    "matmul_backward": ([(2, 3, 12), (2, 3, 5), ROWS], lambda f, *t: f(*t)),
    "norm_multiply_dropout": (
        [ROWS, ROWS, VECTOR, VECTOR, SEED],
        lambda f, *t: f(*t[:4], dropout_ratio=0.4, seed=t[4], **GATE),
    ),
    "rms_norm": ([ROWS, VECTOR], lambda f, x, weight: f(x, 12, weight, weight_offset=1.0)),
    "sampled_softmax_loss": (
        [ROWS, TABLE, IDS[:, 0].flip(0), IDS, torch.arange(5.0)],
        lambda f, *t: f(*t[:4], temperature=0.5, normalize=True, weights=t[4]),
    ),
    "slice_backward": ([ROWS], lambda f, grad: f(grad, (11, 12), 0, 1, 10, 2)),
    "slices": ([ROWS], lambda f, x: f(x, 1, [slice(0, 5), slice(3, 11, 2)])),
    "var_mean": ([(2, *ROWS)], lambda f, x: f(x, (0, 2))),
    "nn.Embedding": ([TABLE, IDS], module(7, 12, padding_idx=1)),
    "nn.LayerNorm": ([VECTOR, VECTOR, ROWS], module(12)),
    "nn.Linear": ([TABLE, (7,), ROWS], module(12, 7)),
    "nn.NormMultiplyDropout": ([VECTOR, VECTOR, ROWS, ROWS, SEED], module(12, 1e-5, 0.4)),
    "nn.RMSNorm": ([VECTOR, ROWS], module(12)),
}
each_case = pytest.mark.parametrize("name", CASES)


def run(
    name, device, dtype=torch.float32, watching=contextlib.nullcontext, place=lambda each: each
):
    """The outputs, then the gradients. Every device gets the same random values."""
    generator = torch.Generator().manual_seed(0)

    def random(shape):
        return torch.randn(shape, generator=generator).to(dtype).to(device)

    specs, call = CASES[name]
    tensors = [
        place(random(each).requires_grad_() if isinstance(each, tuple) else each.to(device))
        for each in specs
    ]
    public = name.split()[0]
    subject = getattr(fusegrad.nn if "." in public else fusegrad, public.removeprefix("nn."))
    with watching():
        outputs = tree_leaves(call(subject, *tensors))
        leaves = [each for each in tensors if each.requires_grad]
        gradients = torch.autograd.grad(outputs, leaves, [random(y.shape).to(y) for y in outputs])
    return [each.detach() for each in (*outputs, *gradients)]


def assert_same(actual, expected):
    for ours, theirs in zip(actual, expected, strict=True):
        ours, theirs = ours.cpu(), theirs.cpu()
        # A 16-bit result may round the other way.
        eps = max(torch.finfo(theirs.dtype).eps, 8 * 2**-23)
        torch.testing.assert_close(ours, theirs, rtol=eps, atol=eps * theirs.abs().max().item())
        assert torch.equal(ours == 0, theirs == 0)


@each_case
def test_kernels_take_tensors_at_odd_addresses(name):
    actual, expected = run(name, "cpu", place=at_odd_address), run(name, "cpu")
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)


def test_every_public_operator_and_module_has_a_case():
    public = {*fusegrad.__all__, *(f"nn.{name}" for name in fusegrad.nn.__all__)}
    assert {name.split()[0] for name in CASES} == public - NOT_OPERATORS


@each_case
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_same_values_gradients_and_masks_as_the_kernels(device, name, dtype):
    with fusegrad.portable():
        actual = run(name, device, dtype)
    assert_same(actual, run(name, device, dtype))


@each_case
def test_no_kernel_runs(device, name):
    assert kernels_run(lambda: run(name, device))
    with fusegrad.portable():
        assert not kernels_run(lambda: run(name, device))


@each_case
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16], ids=str)
def test_no_float64_is_needed(name, dtype):
    """MPS and most NPUs have none."""
    seen = set()

    class Dtypes(TorchDispatchMode):
        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            result = function(*args, **(kwargs or {}))
            tensors = filter(torch.is_tensor, tree_leaves((args, kwargs, result)))
            seen.update(each.dtype for each in tensors)
            return result

    with fusegrad.portable():
        run(name, "cpu", dtype, Dtypes)
    assert dtype in seen
    assert torch.float64 not in seen


@each_case
def test_shapes_on_the_meta_device(name):
    actual, expected = (
        [(each.shape, each.dtype) for each in run(name, device, torch.bfloat16)]
        for device in ("meta", "cpu")
    )
    assert actual == expected


@pytest.fixture(scope="session")
def device_without_kernels():
    """A device that PyTorch simulates with TorchScript, and that fusegrad knows nothing of."""
    pytest.importorskip("torch._lazy.ts_backend").init()
    return "lazy"


@each_case
def test_values_on_a_device_without_kernels(device_without_kernels, name):
    actual = run(name, device_without_kernels)
    assert all(each.device.type == device_without_kernels for each in actual)
    assert_same(actual, run(name, "cpu"))
