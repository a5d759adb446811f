"""Every public operator and module on the portable path, and on devices that have no kernels."""

import pytest
import torch
from every_call import CASES, Step, assert_same_bits, each_case
from inputs import at_odd_address, kernels_run
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import fusegrad

NOT_OPERATORS = {"__version__", "explain", "explain_patch", "nn", "patch", "portable", "unpatch"}


def run(*arguments, **options):
    return Step(*arguments, **options)()


def assert_same(actual, expected):
    for ours, theirs in zip(actual, expected, strict=True):
        ours, theirs = ours.cpu(), theirs.cpu()
        # A 16-bit result may round the other way.
        eps = max(torch.finfo(theirs.dtype).eps, 8 * 2**-23)
        torch.testing.assert_close(ours, theirs, rtol=eps, atol=eps * theirs.abs().max().item())
        assert torch.equal(ours == 0, theirs == 0)


@each_case
def test_kernels_take_tensors_at_odd_addresses(name):
    assert_same_bits(run(name, "cpu", place=at_odd_address), run(name, "cpu"))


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

    step = Step(name, "cpu", dtype)
    with fusegrad.portable(), Dtypes():
        step()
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


@each_case
@pytest.mark.parametrize("strict", [False, True])
def test_an_exported_program_holds_pytorchs_operators_only(name, strict):
    step = Step(name, "cpu")

    class Model(torch.nn.Module):
        def forward(self, *tensors):
            return tree_leaves(step.call(step.subject, *tensors))

    if strict and name.startswith("nn."):
        pytest.skip("the case constructs its module, which Dynamo cannot trace")
    tensors = tuple(each.detach() for each in step.tensors)
    program = torch.export.export(Model(), tensors, strict=strict)
    assert not [node for node in program.graph.nodes if "fusegrad" in str(node.target)]
    torch.testing.assert_close(program.module()(*tensors), Model()(*tensors))
