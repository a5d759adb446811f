"""What the common products launch, allocate and keep alive. A stray pass fails here."""

import os
import weakref
from collections import Counter
from functools import partial

import pytest
import torch
from products import random
from tables import taking
from torch.profiler import ProfilerActivity, profile

import fusegrad
from hstu.memory import peak_growth

GEMMS = {"aten::mm", "aten::addmm", "aten::bmm", "aten::baddbmm", "aten::linear"}
# These only allocate, or change how memory is viewed. One that has to copy calls `copy_`.
FREE = {
    f"aten::{name}"
    for names in (
        "empty empty_strided empty_like new_empty new_empty_strided resize_ set_ is_conj detach",
        "alias as_strided view view_as expand t transpose mT permute select _conj conj",
        "mH movedim squeeze unsqueeze slice narrow reshape flatten _reshape_alias _unsafe_view",
    )
    for name in names.split()
}


def passes(call):
    """Counts the outermost ATen calls that touch data, with all GEMMs as "gemm"."""
    with profile(activities=[ProfilerActivity.CPU]) as recording:
        call()

    def is_outermost(event):
        parent = event.cpu_parent
        return parent is None or (parent.name not in GEMMS and is_outermost(parent))

    return Counter(
        "gemm" if event.name in GEMMS else event.name
        for event in recording.events()
        if event.name.startswith("aten::") and event.name not in FREE and is_outermost(event)
    )


def kernels(call):
    """The names of the CUDA kernels and copies, without the flags that cuBLAS clears."""
    call()
    torch.cuda.synchronize()
    with profile(activities=[ProfilerActivity.CPU, ProfilerActivity.CUDA]) as recording:
        call()
        torch.cuda.synchronize()
    on_gpu = [each for each in recording.events() if each.device_type.name == "CUDA"]
    return [event.name for event in on_gpu if not event.name.startswith("Memset")]


def extra_bytes(call, device):
    """The most memory held at once beyond the results."""
    # This first call also lets cuBLAS allocate the workspace that it keeps.
    results = call()
    results = [results] if isinstance(results, torch.Tensor) else results
    return peak_growth(call, torch.device(device)) - sum(each.nbytes for each in results)


def backward_of(function, tensors, wanted=None, **options):
    output = function(*tensors)
    wanted = wanted or [tensor for tensor in tensors if tensor.requires_grad]
    grad = torch.randn_like(output)
    return partial(torch.autograd.grad, output, wanted, grad, retain_graph=True, **options)


def operands(shapes, device, dtype=torch.float32):
    return [random(shape, dtype, device) for shape in shapes]


def by_transpose(a, b):
    return fusegrad.matmul(a, b.mT)


# Each direction of these is a plain or a batched GEMM for each result, as they lie in memory.
PLAIN = {
    "linear": (fusegrad.linear, [(4, 128, 192), (256, 192)]),
    "linear with bias": (fusegrad.linear, [(4, 128, 192), (256, 192), (256,)]),
    "matrices": (fusegrad.matmul, [(512, 192), (192, 256)]),
    "rows of a batch": (fusegrad.matmul, [(2, 2, 128, 192), (192, 256)]),
    "batches": (fusegrad.matmul, [(2, 3, 128, 192), (2, 3, 192, 256)]),
    "transposed weight": (by_transpose, [(4, 128, 192), (256, 192)]),
    "attention scores": (by_transpose, [(2, 3, 256, 128), (2, 3, 256, 128)]),
    "shared keys": (by_transpose, [(3, 4, 128, 128), (3, 1, 256, 128)]),
}


@pytest.mark.parametrize("name", PLAIN)
def test_one_gemm_for_each_result_and_no_copy(device, name):
    function, shapes = PLAIN[name]
    tensors = operands(shapes, device)
    forward, backward = partial(function, *tensors), backward_of(function, tensors)
    assert passes(forward) == {"gemm": 1}
    assert passes(backward) == {"gemm": 2}
    # Our own copies show only as memory. The allowance is for the bias's partial sums.
    for call in (forward, backward):
        assert extra_bytes(call, device) < min(each.nbytes for each in tensors[:2]) / 2


@pytest.mark.parametrize("name", PLAIN)
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=str)
def test_no_copy_kernel_beside_the_gemms(gpu, name, dtype):
    function, shapes = PLAIN[name]
    tensors = operands(shapes, gpu, dtype)
    for call, results in ((partial(function, *tensors), 1), (backward_of(function, tensors), 0)):
        launched = kernels(call)
        # A second kernel may finish a split sum.
        assert 1 <= len(launched) <= 2 * (results or len(tensors)), launched
        strays = ("copy_kernel", "at::native", "Memcpy")
        assert not [each for each in launched if any(word in each for word in strays)]


@pytest.mark.parametrize(
    ("function", "shapes", "most"),
    [
        (fusegrad.matmul, [(65_536, 8, 8), (65_536, 8, 8)], 2),
        (fusegrad.matmul, [(99_999, 6, 6), (99_999, 6, 6)], 2),
        (fusegrad.matmul, [(16_384, 1, 64), (16_384, 64, 32)], 2),
        (fusegrad.matmul, [(262_144, 64), (64, 64)], 2),
        (fusegrad.linear, [(262_144, 64), (256, 64), (256,)], 3),
    ],
)
def test_tiny_and_thin_gradients_take_a_few_kernels_of_ours(gpu, function, shapes, most):
    if torch.cuda.get_device_capability() != (9, 0) or os.environ.get("FUSEGRAD_PLAN_FOR"):
        pytest.skip("these are the plans for Hopper")
    launched = kernels(backward_of(function, operands(shapes, gpu, torch.bfloat16)))
    assert 1 <= len(launched) <= most, launched
    assert all("fusegrad" in name and "copy_kernel" not in name for name in launched), launched


@pytest.mark.parametrize(
    "shapes",
    [
        [(256, 256), (128, 256, 16)],
        [(12, 1, 64, 512), (1, 12, 512, 64)],
        [(64, 8, 512), (512, 256)],
    ],
    ids=str,
)
@pytest.mark.parametrize("dtype", [torch.float32, torch.complex64], ids=str)
def test_a_broadcast_operand_is_never_expanded(device, shapes, dtype):
    tensors = operands(shapes, device, dtype)
    matrices = torch.broadcast_shapes(*(shape[:-2] for shape in shapes)).numel()
    expanded = dtype.itemsize * matrices * max(shape[-2] * shape[-1] for shape in shapes)
    for call in (partial(fusegrad.matmul, *tensors), backward_of(fusegrad.matmul, tensors)):
        assert extra_bytes(call, device) < expanded / 2


@pytest.mark.parametrize("stored", [(1, 1), (None, 1), (1, None)], ids=str)
@pytest.mark.parametrize("columns", [48, 192])
@pytest.mark.parametrize("batch", [(), (3,)], ids=str)
def test_a_gradient_that_repeats_is_copied_once_at_most(device, stored, columns, batch):
    a, b = operands([(*batch, 256, 96), (*batch, 96, columns)], device)
    output = fusegrad.matmul(a, b)
    grad = torch.randn(256, columns, device=device)[: stored[0], : stored[1]]
    grad = grad.expand_as(output)
    backward = partial(torch.autograd.grad, output, [a, b], grad, retain_graph=True)
    assert extra_bytes(backward, device) < 1.1 * output.nbytes


def test_rows_that_repeat_are_multiplied_once(device):
    rows, weight = operands([(64, 256), (256, 4)], device)
    forward = partial(fusegrad.matmul, rows.expand(512, 64, 256), weight)
    assert extra_bytes(forward, device) <= rows.nbytes


def test_widening_has_bounded_scratch_memory():
    tensors = operands([(30_000, 256), (256, 256)], "cpu", torch.bfloat16)
    with taking("widen=1"):
        for call in (partial(fusegrad.matmul, *tensors), backward_of(fusegrad.matmul, tensors)):
            assert extra_bytes(call, "cpu") <= 8 * 2**20


def test_conjugate_transposes_cost_no_copy(device):
    a, b = operands([(256, 192), (256, 192)], device, torch.complex64)
    for call in (partial(fusegrad.matmul, a.mH, b), partial(fusegrad.matmul, a, b.mH)):
        assert passes(call) == {"gemm": 1}
        assert extra_bytes(call, device) < a.nbytes / 2
    backward = backward_of(fusegrad.matmul, [a, b.detach().mT.contiguous().requires_grad_()])
    assert passes(backward) == {"gemm": 2}
    assert extra_bytes(backward, device) < a.nbytes / 2


def test_a_transposed_parameter_takes_its_gradient_without_a_copy(device):
    x, weight = operands([(512, 192), (256, 192)], device)
    output = fusegrad.matmul(x, weight.t())
    assert passes(partial(output.backward, torch.randn_like(output))) == {"gemm": 2}
    assert weight.grad.is_contiguous()


@pytest.mark.parametrize("name", ["linear with bias", "matrices"])
@pytest.mark.parametrize("index", [0, 1])
@pytest.mark.parametrize("others", ["frozen", "not asked for"])
def test_an_unneeded_gradient_costs_nothing(device, name, index, others):
    function, shapes = PLAIN[name]
    tensors = operands(shapes, device)
    if others == "frozen":
        tensors = [each if i == index else each.detach() for i, each in enumerate(tensors)]
    backward = backward_of(function, tensors, [tensors[index]])
    assert passes(backward) == {"gemm": 1}
    assert extra_bytes(backward, device) <= 4096


def test_masked_gradients_launch_and_allocate_nothing(device):
    tensors = [each.detach() for each in operands([(256, 256)] * 3, device)]
    assert passes(partial(fusegrad.matmul_backward, *tensors, (False, True))) == {"gemm": 1}
    neither = partial(fusegrad.matmul_backward, *tensors, (False, False))
    assert not passes(neither)
    assert peak_growth(neither, torch.device(device)) == 0


@pytest.mark.parametrize(
    ("present", "expected"),
    [([0], {"gemm": 2}), ([1], {"gemm": 2}), ([2], {}), ([0, 1, 2], {"gemm": 4, "aten::add": 1})],
    ids=str,
)
def test_second_order_pays_only_for_the_gradients_that_arrive(device, present, expected):
    tensors = operands(PLAIN["linear with bias"][1], device)
    output = fusegrad.linear(*tensors)
    grad = torch.randn_like(output).requires_grad_()
    first = torch.autograd.grad(output, tensors, grad, create_graph=True)
    outputs = [first[index] for index in present]
    incoming = [torch.randn_like(each) for each in outputs]
    second = partial(torch.autograd.grad, outputs, [grad, *tensors], incoming, allow_unused=True)
    assert passes(second) == expected


@pytest.mark.parametrize("function", [fusegrad.matmul, fusegrad.linear])
def test_a_frozen_weight_does_not_keep_the_activations(device, function):
    x, weight = operands([(8, 8), (8, 8)], device)
    activations = x * 2
    memory = weakref.ref(activations.untyped_storage())
    output = function(activations, weight.detach())
    del activations
    assert memory() is None
    expected = torch.autograd.grad(function(x * 2, weight).sum(), x)
    torch.testing.assert_close(torch.autograd.grad(output.sum(), x), expected)


@pytest.mark.parametrize("route", ["fold", "batch"])
def test_blas_takes_a_broadcast_batch_in_one_call_for_each_result(device, route):
    tensors = operands([(128, 192), (6, 192, 256)], device)
    with taking(f"strategy=blas route={route}"):
        assert passes(partial(fusegrad.matmul, *tensors)) == {"gemm": 1}
        assert passes(backward_of(fusegrad.matmul, tensors)) == {"gemm": 2}
