"""The products among PyTorch's features: transforms, autocast, compile, TF32 and CUDA graphs."""

import weakref

import products
import pytest
import torch
from products import exact, random, step
from tables import taking
from torch.nn import functional
from torch.utils.flop_counter import FlopCounterMode

import fusegrad

OPS = torch.ops.fusegrad
# Ours, PyTorch's, and the shapes of their arguments.
CALLS = {
    "matmul": (fusegrad.matmul, torch.matmul, [(2, 1, 3, 4), (3, 4, 2)]),
    "dot": (fusegrad.dot, torch.dot, [(4,), (4,)]),
    "linear": (fusegrad.linear, functional.linear, [(2, 3, 4), (5, 4), (5,)]),
}


def arguments(name, device, dtype=torch.float64):
    return [random(shape, dtype, device, whole=True) for shape in CALLS[name][2]]


@pytest.mark.parametrize("name", CALLS)
def test_batched_gradients_beside_a_frozen_operand(device, name):
    first, *rest = arguments(name, device)
    rest = [each.detach() for each in rest]
    actual, expected = (
        torch.autograd.functional.jacobian(lambda x, f=function: f(x, *rest), first, vectorize=True)
        for function in CALLS[name][:2]
    )
    assert torch.equal(actual, expected)


@pytest.mark.parametrize("name", CALLS)
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32, torch.float64], ids=str)
@pytest.mark.parametrize("route", ["", "portable"])
def test_autocast_gives_pytorchs_dtypes(device, name, dtype, route):
    tensors = arguments(name, device, dtype)
    if dtype == torch.bfloat16 and (name != "dot" or device == "cuda"):
        tensors[1] = tensors[1].detach().float().requires_grad_()
    results = []
    for function in CALLS[name][:2]:
        with taking(route), torch.autocast(device, torch.bfloat16):
            output = function(*tensors)
            results.append([output, *torch.autograd.grad(output.sum(), tensors)])
    torch.testing.assert_close(*results, rtol=0, atol=0)


def test_matmul_backward_under_autocast(device):
    a, b = arguments("matmul", device, torch.float32)
    with torch.autocast(device, torch.bfloat16):
        grad = fusegrad.matmul(a, b).detach().sign()
        actual = fusegrad.matmul_backward(grad, a, b)
    expected = [each.bfloat16() for each in step(torch.matmul, [a, b], grad.float())[1:]]
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)


@pytest.mark.parametrize("name", CALLS)
def test_outputs_are_ordinary_tensors(device, name):
    ours, theirs, _ = CALLS[name]
    tensors = arguments(name, device)
    dropped = weakref.ref(ours(*tensors))
    assert dropped() is None
    actual, expected = (
        torch.autograd.grad(function(*tensors).relu_().sum(), tensors)
        for function in (ours, theirs)
    )
    assert all(map(torch.equal, actual, expected))
    with torch.inference_mode():
        assert torch.equal(ours(*(each.clone() for each in tensors)), theirs(*tensors))


def test_backward_into_chosen_inputs_and_a_changed_operand(device):
    a, b = arguments("matmul", device)
    scaled = a * 2
    output = fusegrad.matmul(scaled, b).sum()
    output.backward(inputs=[b], retain_graph=True)
    assert a.grad is None
    assert torch.equal(b.grad, *torch.autograd.grad((scaled @ b).sum(), b))
    scaled.add_(1)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        output.backward()


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.complex64], ids=str)
def test_opcheck(device, dtype):
    def tensor(*shape, layout="contiguous"):
        return random(shape, dtype, device, layout, conjugate=True, whole=True)

    opcheck = torch.library.opcheck
    a, b = tensor(2, 1, 3, 4), tensor(5, 4, 2, layout="transposed")
    opcheck(OPS.matmul_forward, (a, b))
    opcheck(OPS.matmul_backward, (tensor(2, 5, 3, 2), a, b, 3, 2))
    opcheck(OPS.matmul_backward, (tensor(5, 2).detach(), tensor(4).detach(), b.detach(), 1, 3))
    weight, grad = tensor(5, 4, layout="transposed"), tensor(2, 1, 3, 5)
    opcheck(OPS.linear_forward, (a, weight, tensor(5)))
    opcheck(OPS.linear_backward, (grad, a, weight, 7, 2))
    opcheck(OPS.linear_backward, (grad.detach(), a.detach(), weight.detach(), 4))


def block(module, x, weight, bias):
    hidden = (functional if module is torch else module).linear(x, weight, bias)
    scores = module.matmul(hidden, hidden.mH)
    mixed = module.matmul(weight.detach().t(), module.matmul(scores, hidden).mT)
    return mixed + module.dot(bias, bias.conj())


def block_arguments(rows, dtype, device):
    return [random(shape, dtype, device, whole=True) for shape in [(3, rows, 4), (6, 4), (6,)]]


def assert_block_matches(compiled, tensors):
    grad = torch.ones_like(block(torch, *tensors), memory_format=torch.contiguous_format)
    expected = step(lambda *each: block(torch, *each), tensors, grad)
    torch.testing.assert_close(step(compiled, tensors, grad), expected, rtol=0, atol=0)


def test_compiles_once_for_all_row_counts_and_keeps_our_backward(device):
    torch.compiler.reset()
    compiled = torch.compile(lambda *each: block(fusegrad, *each), fullgraph=True, dynamic=True)
    assert_block_matches(compiled, block_arguments(5, torch.float64, device))
    with torch.compiler.set_stance("fail_on_recompile"), torch.autograd.profiler.profile() as run:
        for rows in (9, 40):
            assert_block_matches(compiled, block_arguments(rows, torch.float64, device))
    ran = {event.name for event in run.function_events}
    assert {"fusegrad::matmul_backward", "fusegrad::linear_backward"} <= ran


@pytest.mark.filterwarnings("ignore:Torchinductor does not support code generation for complex")
@pytest.mark.parametrize("backend", ["aot_eager", "inductor"])
def test_compiled_conjugate_views(device, backend):
    def function(a, b):
        return fusegrad.matmul(a, b.mH)

    torch.compiler.reset()
    compiled = torch.compile(function, backend=backend, fullgraph=True)
    for conjugate in (False, True):
        tensors = [
            random((3, 4), torch.complex64, device, conjugate=conjugate, whole=True) for _ in "ab"
        ]
        grad = random((3, 3), torch.complex64, device, whole=True).detach()
        expected = step(lambda a, b: a @ b.mH, tensors, grad)
        # A compiled graph's first run is watched by a dispatch mode, and later ones are not.
        for _ in range(2):
            assert all(map(torch.equal, step(compiled, tensors, grad), expected))


@pytest.mark.parametrize("route", ["", "portable"])
def test_compiles_under_autocast(route):
    torch.compiler.reset()
    tensors = arguments("linear", "cpu", torch.float32)
    compiled = torch.compile(fusegrad.linear, backend="aot_eager", fullgraph=True)
    with taking(route), torch.autocast("cpu", torch.bfloat16):
        torch.testing.assert_close(compiled(*tensors), functional.linear(*tensors), rtol=0, atol=0)


def test_compiles_with_a_batch_size_that_depends_on_data():
    def function(x, keep, b):
        kept = x[keep]
        return fusegrad.matmul(fusegrad.matmul(kept, kept.mT), b)

    x, keep, b = torch.randn(4, 3, 2), torch.tensor([True, False, True, True]), torch.randn(1, 3, 5)
    with torch._dynamo.config.patch(capture_dynamic_output_shape_ops=True):
        actual = torch.compile(function, backend="aot_eager", fullgraph=True)(x, keep, b)
    torch.testing.assert_close(actual, x[keep] @ x[keep].mT @ b)


@pytest.mark.parametrize("name", ["matmul", "linear"])
@pytest.mark.parametrize("frozen", [(), (0,), (0, 1)], ids=str)
def test_flops_are_counted_as_pytorchs_are(name, frozen):
    def counted(function):
        with FlopCounterMode(display=False) as mode:
            step(function, tensors, grad)
        return mode.get_total_flops()

    ours, theirs, _ = CALLS[name]
    tensors = [
        each.requires_grad_(i not in frozen) for i, each in enumerate(arguments(name, "cpu"))
    ]
    grad = theirs(*tensors).detach()
    assert counted(ours) == counted(theirs) > 0


def test_matmul_backward_compiles():
    a, b = arguments("matmul", "cpu")
    grad = torch.matmul(a, b).detach()
    compiled = torch.compile(fusegrad.matmul_backward, backend="aot_eager", fullgraph=True)
    d_a, d_b = compiled(grad, a, b, (False, True))
    assert d_a is None
    assert torch.equal(d_b, step(torch.matmul, [a, b], grad)[2])


@pytest.mark.parametrize(("precision", "rounds"), [("highest", False), ("high", True)])
@pytest.mark.parametrize("name", ["matmul", "linear"])
def test_float32_obeys_the_tf32_setting(gpu, name, precision, rounds):
    if torch.cuda.get_device_capability() < (8, 0):
        pytest.skip("needs TF32")
    function, definition, _ = products.FUNCTIONS[name]
    *tensors, grad = (random((1024, 1024), torch.float32, gpu) for _ in range(3))
    before = torch.get_float32_matmul_precision()
    torch.set_float32_matmul_precision(precision)
    try:
        actual = step(function, tensors, grad)
    finally:
        torch.set_float32_matmul_precision(before)
    expected = step(definition, [exact(each) for each in tensors], exact(grad))
    for value, truth in zip(actual, expected, strict=True):
        error = (value - truth).norm() / truth.norm()
        assert 5e-5 < error < 2e-3 if rounds else error < 2e-6


@pytest.mark.parametrize(
    ("plan", "function", "shapes"),
    [
        ("strategy=direct splits=3", fusegrad.matmul, [(8, 8), (500, 8, 8)]),
        ("strategy=blas route=fold", fusegrad.matmul, [(3, 1, 72, 40), (2, 40, 136)]),
        ("strategy=blas", fusegrad.linear, [(900, 64), (72, 64), (72,)]),
        ("strategy=tiled splits=3", fusegrad.matmul, [(136, 72), (9, 72, 200)]),
        ("strategy=fused", fusegrad.linear, [(900, 64), (72, 64), (72,)]),
    ],
)
def test_no_synchronisation_and_a_cuda_graph_follows_new_values(gpu, plan, function, shapes):
    tensors = [random(shape, torch.bfloat16, gpu, whole=True) for shape in shapes]
    with torch.no_grad():
        grad = function(*tensors).sign()
    side, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    torch.cuda.synchronize()
    with taking(plan):
        with torch.cuda.stream(side):
            step(function, tensors, grad)
        # Capture refuses any wait, and misses work that is not on the current stream.
        with torch.cuda.graph(graph, stream=side):
            captured = step(function, tensors, grad)
        for tensor in tensors:
            tensor.detach().copy_(random(tensor.shape, tensor.dtype, gpu, whole=True).detach())
        graph.replay()
        assert all(map(torch.equal, captured, step(function, tensors, grad)))
