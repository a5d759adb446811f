"""PyTorch's settings, contexts and errors, which the kernels must neither ignore nor disturb."""

import contextlib
import ctypes
import subprocess
import sys

import pytest
import torch
from products import PLANS, exact, random, step
from tables import taking

import fusegrad
from fusegrad._core import native

matmul_settings = torch.backends.cuda.matmul


@contextlib.contextmanager
def setting(name, value):
    before = getattr(matmul_settings, name)
    setattr(matmul_settings, name, value)
    try:
        yield
    finally:
        setattr(matmul_settings, name, before)


@contextlib.contextmanager
def cublaslt(*also):
    before = torch.backends.cuda.preferred_blas_library()
    torch.backends.cuda.preferred_blas_library("cublaslt")
    try:
        with setting(*also) if also else contextlib.nullcontext():
            yield
    finally:
        torch.backends.cuda.preferred_blas_library(before)


SETTINGS = {
    "sums in float16": lambda: setting("allow_fp16_accumulation", True),
    "no narrow reductions": lambda: setting("allow_fp16_reduced_precision_reduction", False),
    "cuBLASLt": cublaslt,
    "cuBLASLt with sums in float16": lambda: cublaslt("allow_fp16_accumulation", True),
    "no split sums": lambda: cublaslt("allow_fp16_reduced_precision_reduction", (False, False)),
}


def sparse_signs(shape, dtype, device):
    """Whose sums of products float16 holds exactly, in any order."""
    values = random(shape, dtype, device, whole=True).detach().sign()
    return (values * (torch.rand(shape, device=device) < 0.2)).requires_grad_()


@pytest.mark.parametrize("name", SETTINGS)
@pytest.mark.parametrize(
    ("function", "shapes", "dtypes"),
    [
        ("matmul", [(512, 512), (64, 512, 4096)], [torch.float16] * 2),
        ("matmul", [(72, 40), (6, 40, 136)], [torch.float16] * 2),
        ("linear", [(3, 900, 64), (72, 64), (72,)], [torch.float16, torch.float32, torch.float32]),
    ],
    ids=str,
)
def test_products_under_each_setting(gpu, name, function, shapes, dtypes):
    tensors = [sparse_signs(*each, gpu) for each in zip(shapes, dtypes, strict=True)]
    definition = torch.matmul if function == "matmul" else torch.nn.functional.linear
    twins = [exact(each) for each in tensors]
    grad = sparse_signs(definition(*twins).shape, torch.float16, gpu).detach()
    expected = step(definition, twins, exact(grad))
    for plan in ["", *PLANS[gpu][:3]]:
        with SETTINGS[name](), taking(plan):
            actual = step(getattr(fusegrad, function), tensors, grad)
        assert all(map(torch.equal, map(torch.Tensor.double, actual), expected)), plan


def test_the_planner_knows_whether_tf32_is_on(gpu):
    def speedup(precision):
        before = torch.get_float32_matmul_precision()
        torch.set_float32_matmul_precision(precision)
        try:
            like = torch.empty(0, device=gpu)
            return native.product_speedup(like, [256, 256], [512, 256, 512], False, 3)
        finally:
            torch.set_float32_matmul_precision(before)

    # Beside slow arithmetic, sparing an expanded copy matters less.
    assert speedup("high") > 1.1 * speedup("highest")


@pytest.mark.filterwarnings("ignore:(?s).*Overriding a previously registered kernel")
def test_an_error_of_pytorchs_product_keeps_its_class_and_message(device):
    class Refusal(RuntimeError):
        pass

    def refuse(*_, **__):
        raise Refusal("no products today")

    a = torch.ones(256, 256, device=device)
    with torch.library._scoped_library("aten", "IMPL") as library:
        library.impl("mm.out", refuse, device.upper())
        with pytest.raises(Refusal, match="no products today"):
            fusegrad.matmul(a, a)
    assert (fusegrad.matmul(a, a) == 256).all()


def test_a_failed_allocation_raises_what_pytorch_would(device):
    x = torch.ones(1, 8, device=device).expand(2**45, 8)
    with pytest.raises(RuntimeError) as expected:
        x.contiguous()
    with pytest.raises(expected.type) as raised:
        fusegrad.layer_norm(x, 8)
    assert str(raised.value)[:60] == str(expected.value)[:60]


AFTER_AN_ASSERT = """
import torch, fusegrad
x = torch.ones(1, 8, device="cuda")
many = x.expand(2**24, 8)
try:
    fusegrad.embedding(torch.tensor([5], device="cuda"), x).cpu()
except RuntimeError:
    pass
try:
    fusegrad.layer_norm(many, 8)
except RuntimeError as error:
    print("raised", type(error).__name__, error)
"""


def test_an_allocation_after_a_device_assert_is_not_out_of_memory(gpu):
    result = subprocess.run([sys.executable, "-c", AFTER_AN_ASSERT], capture_output=True, text=True)
    raised = result.stdout.partition("raised")[2]
    assert "device-side assert" in raised
    assert "OutOfMemoryError" not in raised


def current_context():
    context = ctypes.c_void_p()
    assert ctypes.CDLL("libcuda.so.1").cuCtxGetCurrent(ctypes.byref(context)) == 0
    return context.value


@pytest.mark.parametrize("entry", ["context", "stream"])
def test_a_green_context_stays_current_and_runs_every_plan(gpu, entry):
    a, b = (random(shape, torch.bfloat16, gpu, whole=True) for shape in [(136, 72), (72, 200)])
    rows = [torch.randn(200, width, device=gpu) for width in (64, 40_000, 131_072, 400_000)]

    def run():
        with taking("strategy=tiled"):
            return [fusegrad.matmul(a, b), *(fusegrad.layer_norm(x, x.shape[1]) for x in rows)]

    expected, primary = run(), current_context()
    torch.cuda.synchronize()
    green = torch.cuda.green_contexts.GreenContext.create(num_sms=8, device_id=a.get_device())
    with contextlib.ExitStack() as stack:
        if entry == "stream":
            stack.enter_context(torch.cuda.stream(green.Stream()))
        else:
            green.set_context()
            stack.callback(green.pop_context)
            assert current_context() != primary
        before, actual = current_context(), run()
        assert current_context() == before
        torch.cuda.current_stream().synchronize()
    torch.testing.assert_close(actual, expected)
