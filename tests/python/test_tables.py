"""What the operators on tables promise beyond the others: little memory, whatever the ids' skew."""

import functools

import oracle
import pytest
import tables
import torch
from tables import random_ids, random_rows

import fusegrad
from hstu.memory import peak_growth

OPS = torch.ops.fusegrad


def lookup(m, queries, weight, ids, **options):
    return m.embedding(ids, weight, **options) * queries[:, None]


def table_sum(m, queries, weight, ids, padding_idx=-1, by_frequency=False):
    sums = m.embedding_dense_backward(
        queries, ids[:, 0], weight.shape[0], padding_idx, by_frequency
    )
    return sums * weight


def dot(m, *tensors, **options):
    return m.embedding_dot(*tensors, **options)


def loss(m, queries, weight, ids, weights=None, **options):
    if weights is not None:
        options["weights"] = weights(queries)
    return m.sampled_softmax_loss(
        queries, weight, ids[:, 0], ids[:, 1:], temperature=0.7, **options
    )


def fixed(queries):
    return 1 + torch.arange(queries.shape[0], device=queries.device).to(queries.dtype) % 3


# Each takes fusegrad or the oracle, queries [T, D], a table and ids [T, N].
CALLS = {
    "lookup with options": functools.partial(lookup, padding_idx=1, scale_grad_by_freq=True),
    "table sum": table_sum,
    "dot": dot,
    "dot normalized": functools.partial(dot, normalize=True),
    "dot normalized and padded": functools.partial(dot, normalize=True, padding_idx=1),
    "loss": loss,
    "loss normalized": functools.partial(loss, normalize=True, weights=fixed),
    "loss padded": functools.partial(loss, normalize=True, padding_idx=1),
    "loss with trained weights": functools.partial(loss, weights=lambda q: 2 + q[:, 0]),
}
MAIN = ["lookup with options", "table sum", "dot", "dot normalized and padded", "loss normalized"]


def problem(device, shape=(4, 3), rows=5, width=3, dtype=torch.float64, skew="uniform"):
    ids = random_ids(shape, rows, device, skew)
    ids[0, 0] = 1
    return [random_rows((each, width), dtype, device) for each in (shape[0], rows)], ids


def step(call, factors, ids):
    """The output and its gradients, for a gradient that depends on the output alone."""
    output = call(*factors, ids)
    return [output.detach(), *torch.autograd.grad(output, factors, output.detach().cos())]


def orders(call, factors, ids, count):
    values = [call(*factors, ids)]
    for _ in range(count):
        total = sum(value.sin().mean() for value in values)
        values = torch.autograd.grad(total, factors, create_graph=True, materialize_grads=True)
        yield values


def ours(name):
    return functools.partial(CALLS[name], fusegrad)


def formula(name):
    return functools.partial(CALLS[name], oracle)


@pytest.mark.parametrize("name", ["dot", "dot normalized", "loss"])
def test_second_order_in_bfloat16(device, name):
    factors, ids = problem(device, width=16, dtype=torch.bfloat16)
    *_, actual = orders(ours(name), factors, ids, 2)
    *_, expected = orders(formula(name), [oracle.exact(each) for each in factors], ids, 2)
    for value, truth in zip(actual, expected, strict=True):
        assert value.dtype == torch.bfloat16
        assert (value - truth).norm() < 2**-5 * truth.norm()


@pytest.mark.parametrize("name", MAIN)
@pytest.mark.parametrize(("rows", "width"), [(129, 1), (3000, 40)])
def test_same_bits_every_run_and_at_any_thread_count(device, name, rows, width):
    shape = (150_000 // width, 5)
    factors, ids = problem(device, shape, rows, width, torch.float32, "zipf")
    incoming = ours(name)(*factors, ids).detach()

    def run():
        output = ours(name)(*factors, ids)
        return [output.detach(), *torch.autograd.grad(output, factors, incoming)]

    oracle.assert_same_bits_at_any_thread_count(run)


def peak_bytes(name, device, count, order=1):
    factors, ids = problem(device, (count, 64), 100, 512, torch.float32)
    if order == 1:
        return peak_growth(lambda: step(ours(name), factors, ids), torch.device(device))
    return peak_growth(lambda: list(orders(ours(name), factors, ids, order)), torch.device(device))


@pytest.mark.parametrize(
    "name", ["dot", "dot normalized", "loss padded", "loss with trained weights"]
)
def test_memory_is_far_below_the_gathered_rows_and_grows_linearly(device, name):
    # A GPU cuts a small problem into short chunks, and keeps two partial sums for each.
    count = 200 if device == "cpu" else 4000
    gathered = count * 64 * 512 * 4
    small = peak_bytes(name, device, count)
    assert small < gathered / 6
    assert peak_bytes(name, device, 10 * count) <= 10.5 * small
    assert peak_bytes(name, device, count, order=2) < gathered / 2


def test_portable_formula_gathers_a_part_at_a_time(device):
    with fusegrad.portable():
        assert peak_bytes("loss normalized", device, 2500) < 2500 * 64 * 512 * 4 / 2


@pytest.mark.parametrize("normalize", [False, True])
def test_opcheck(device, normalize):
    queries = random_rows((4, 12), torch.bfloat16, device, "reversed dims")
    weight = random_rows((9, 12), torch.bfloat16, device, "column slice")
    ids = random_ids((4, 3), 9, device, dtype=torch.int32, layout="reversed dims")
    opcheck, weights = torch.library.opcheck, torch.rand(4, device=device)
    opcheck(OPS.embedding_forward, (weight, ids, 2, normalize))
    opcheck(OPS.embedding_dense_backward, (queries, ids[:, 0], 9, 2, normalize))
    opcheck(OPS.embedding_dot_forward, (queries, weight, ids, normalize, 1e-6, 2, normalize))
    loss_options = (ids[:, 0], ids, weights, 0.5, normalize, 2, normalize)
    opcheck(OPS.sampled_softmax_forward, (queries, weight, *loss_options))

    factors = (queries.detach(), weight.detach())
    dots, scales = OPS.embedding_dot_forward(*factors, ids, normalize)
    opcheck(OPS.embedding_dot_backward, (dots, queries, weight, ids, scales, normalize))
    opcheck(OPS.embedding_dot_backward, (dots, *factors, ids, scales, normalize), {"wanted": 2})
    mean, *saved = OPS.sampled_softmax_forward(*factors, *loss_options)
    opcheck(OPS.sampled_softmax_backward, (mean, *factors, *saved, normalize, 2))


def test_compiles_under_autocast():
    (queries, weight), ids = problem("cpu", dtype=torch.float32)
    call = torch.autocast("cpu", torch.bfloat16)(ours("dot normalized"))
    compiled = torch.compile(ours("dot normalized"), backend="aot_eager", fullgraph=True)
    with torch.autocast("cpu", torch.bfloat16):
        actual = compiled(queries.bfloat16(), weight, ids)
    torch.testing.assert_close(actual, call(queries.bfloat16(), weight, ids), rtol=0, atol=0)


@pytest.mark.parametrize("max_norm", [None, 0.5])
def test_module_compiles_and_exports(max_norm):
    module, ids = fusegrad.nn.Embedding(9, 4, padding_idx=1, max_norm=max_norm), torch.arange(9)
    expected = torch.nn.functional.embedding(ids, module.weight.detach().clone(), max_norm=max_norm)
    compiled = torch.compile(module, backend="aot_eager", fullgraph=True)
    torch.testing.assert_close(compiled(ids), expected)
    torch.testing.assert_close(torch.export.export(module, (ids,)).module()(ids), expected)


@pytest.mark.parametrize("name", MAIN)
@pytest.mark.parametrize("shape", [(8, 5), (5000, 5)], ids=str)
@pytest.mark.parametrize("width", [1, 64])
def test_no_synchronisation_and_a_cuda_graph_follows_new_ids(gpu, name, shape, width):
    factors, ids = problem(gpu, shape, 60, width, torch.float32)
    # Capture refuses any wait, and misses work that is not on the current stream.
    stream, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        step(ours(name), factors, ids)
        torch.cuda.set_sync_debug_mode("error")
        try:
            step(ours(name), factors, ids)
        finally:
            torch.cuda.set_sync_debug_mode("default")
    torch.cuda.current_stream().wait_stream(stream)
    with torch.cuda.graph(graph, stream=stream):
        captured = step(ours(name), factors, ids)
    for skew in tables.SKEWS[:3]:
        ids.copy_(random_ids(shape, 60, gpu, skew))
        graph.replay()
        assert all(map(torch.equal, captured, step(ours(name), factors, ids)))
