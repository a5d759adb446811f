"""Every public operator and module on the portable path, and on devices that have no kernels."""

import pytest
import reference
import torch
from inputs import kernels_run
from samples import Step
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import fusegrad
from ops import SAMPLES, each_sample

NOT_OPERATORS = {"explain", "explain_patch", "patch", "portable", "time_edges", "unpatch"}


def run(*arguments, **options):
    return Step(*arguments, **options)()


def assert_same(sample, actual, expected):
    for ours, theirs in zip(actual, expected, strict=True):
        ours, theirs = ours.cpu(), theirs.cpu()
        # A 16-bit result may round the other way.
        eps = max(torch.finfo(theirs.dtype).eps, 8 * 2**-23) * (1 + sample.roundings / 2)
        torch.testing.assert_close(ours, theirs, rtol=eps, atol=eps * theirs.abs().max().item())
        assert torch.equal(ours == 0, theirs == 0)


def test_every_public_operator_and_module_has_a_sample():
    names = {name for name in reference.public() if not name.startswith("optim.")}
    assert {sample.function for sample in SAMPLES} == names - NOT_OPERATORS


@each_sample
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_same_values_gradients_and_masks_as_the_kernels(device, sample, dtype):
    with fusegrad.portable():
        actual = run(sample, device, dtype)
    assert_same(sample, actual, run(sample, device, dtype))


@each_sample
def test_no_kernel_runs(device, sample):
    assert kernels_run(lambda: run(sample, device))
    with fusegrad.portable():
        assert not kernels_run(lambda: run(sample, device))


@each_sample
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16], ids=str)
def test_no_float64_is_needed(sample, dtype):
    """MPS and most NPUs have none."""
    seen = set()

    class Dtypes(TorchDispatchMode):
        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            result = function(*args, **(kwargs or {}))
            tensors = filter(torch.is_tensor, tree_leaves((args, kwargs, result)))
            seen.update(each.dtype for each in tensors)
            return result

    step = Step(sample, "cpu", dtype)
    with fusegrad.portable(), Dtypes():
        step()
    assert dtype in seen
    assert torch.float64 not in seen


@each_sample
def test_shapes_on_the_meta_device(sample):
    actual, expected = (
        [(each.shape, each.dtype) for each in run(sample, device, torch.bfloat16)]
        for device in ("meta", "cpu")
    )
    assert actual == expected


@pytest.fixture(scope="session")
def device_without_kernels():
    """A device that PyTorch simulates with TorchScript, and that fusegrad knows nothing of."""
    pytest.importorskip("torch._lazy.ts_backend").init()
    return "lazy"


@each_sample
def test_values_on_a_device_without_kernels(device_without_kernels, sample):
    actual = run(sample, device_without_kernels)
    assert all(each.device.type == device_without_kernels for each in actual)
    assert_same(sample, actual, run(sample, "cpu"))
