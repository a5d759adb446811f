"""What the embedding operators share: derivatives, determinism, memory, compile and streams."""

import functools
import weakref

import oracle
import pytest
import tables
import torch
from inputs import operators_run
from tables import random_ids, random_rows, taking
from torch.autograd import gradcheck, gradgradcheck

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
TRUE_DERIVATIVES = {
    "lookup": lookup,
    "table sum": table_sum,
    "table sum with options": functools.partial(table_sum, padding_idx=1, by_frequency=True),
    "dot": dot,
    "dot normalized": functools.partial(dot, normalize=True),
    "dot with short rows": functools.partial(dot, normalize=True, eps=1.01),
    "loss": loss,
    "loss normalized": functools.partial(loss, normalize=True, weights=fixed),
    "loss with trained weights": functools.partial(loss, weights=lambda q: 2 + q[:, 0]),
}
# These options change gradients on purpose, so finite differences cannot check them.
CALLS = {
    **TRUE_DERIVATIVES,
    "lookup with options": functools.partial(lookup, padding_idx=1, scale_grad_by_freq=True),
    "dot padded": functools.partial(dot, padding_idx=1),
    "dot normalized and padded": functools.partial(dot, normalize=True, padding_idx=1),
    "loss padded": functools.partial(loss, normalize=True, padding_idx=1),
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


@pytest.mark.parametrize("name", TRUE_DERIVATIVES)
def test_first_and_second_order_in_both_modes(device, name):
    factors, ids = problem(device)
    call = lambda *factors: ours(name)(*factors, ids)  # noqa: E731
    assert gradcheck(call, factors, check_forward_ad=True, check_batched_grad=True, fast_mode=True)
    assert gradgradcheck(call, factors, check_fwd_over_rev=True, fast_mode=True)


@pytest.mark.parametrize("name", CALLS)
@pytest.mark.parametrize("route", ["", "portable"])
def test_four_orders_match_the_formula(device, name, route):
    factors, ids = problem(device)
    with taking(route):
        actual = list(orders(ours(name), factors, ids, 4))
    torch.testing.assert_close(
        actual, list(orders(formula(name), factors, ids, 4)), rtol=1e-9, atol=1e-9
    )


@pytest.mark.parametrize("name", ["dot padded", "dot normalized", "loss normalized"])
@pytest.mark.parametrize("trained", [0, 1])
def test_three_orders_with_one_factor_frozen(device, name, trained):
    factors, ids = problem(device)
    factors[1 - trained].requires_grad_(False)

    def results(call):
        return list(orders(lambda _, ids: call(*factors, ids), [factors[trained]], ids, 3))

    torch.testing.assert_close(results(ours(name)), results(formula(name)), rtol=1e-9, atol=1e-9)


@pytest.mark.parametrize("name", ["dot", "dot normalized", "loss"])
def test_second_order_in_bfloat16(device, name):
    factors, ids = problem(device, width=16, dtype=torch.bfloat16)
    *_, actual = orders(ours(name), factors, ids, 2)
    *_, expected = orders(formula(name), [oracle.exact(each) for each in factors], ids, 2)
    for value, truth in zip(actual, expected, strict=True):
        assert value.dtype == torch.bfloat16
        assert (value - truth).norm() < 2**-5 * truth.norm()


@pytest.mark.parametrize("name", TRUE_DERIVATIVES)
@pytest.mark.parametrize("transform", ["jacfwd", "hessian", "tables"])
def test_function_transforms(device, name, transform):
    (queries, weight), ids = problem(device)

    def apply(call):
        def total(weight):
            return call(queries.detach(), weight, ids).sin().sum()

        if transform == "tables":
            return torch.func.vmap(total)(torch.stack([weight, weight.flip(0)]).detach())
        return getattr(torch.func, transform)(total)(weight.detach())

    torch.testing.assert_close(apply(ours(name)), apply(formula(name)))


@pytest.mark.parametrize("name", CALLS)
def test_per_sample_gradients(device, name):
    (queries, weight), ids = problem(device, (12, 3))
    queries, weight, ids = queries.detach().view(3, 4, 3), weight.detach(), ids.view(3, 4, 3)

    def gradient(call):
        return torch.func.grad(lambda *tensors: call(*tensors).sin().sum(), (0, 1))

    actual = torch.func.vmap(gradient(ours(name)), (0, None, 0))(queries, weight, ids)
    each = [gradient(formula(name))(queries[i], weight, ids[i]) for i in range(3)]
    torch.testing.assert_close(actual, [torch.stack(part) for part in zip(*each, strict=True)])


@pytest.mark.parametrize("name", CALLS)
def test_stacked_tables_and_ids_match_a_loop(device, name):
    (queries, weight), ids = problem(device, (12, 3), rows=15)
    ids = ids.view(3, 4, 3) % 5
    ids[:, 0, 0] = 1

    def stacked(call, queries, weight, ids):
        return call(queries.view(3, 4, 3), weight.view(3, 5, 3), ids)

    def loop(*tensors):
        return torch.stack([formula(name)(*each) for each in zip(*tensors, strict=True)])

    actual, expected = (
        list(orders(functools.partial(stacked, call), [queries, weight], ids, 2))
        for call in (torch.func.vmap(ours(name)), loop)
    )
    torch.testing.assert_close(actual, expected)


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


@pytest.mark.parametrize("name", MAIN)
def test_same_bits_at_second_order(device, name):
    factors, ids = problem(device, (600, 9), 50, 16, torch.float32, "zipf")
    first, second = (list(orders(ours(name), factors, ids, 2))[-1] for _ in range(2))
    assert all(map(torch.equal, first, second))


@pytest.mark.parametrize("name", MAIN)
@pytest.mark.parametrize("shape", [(8, 5), (900, 5)], ids=str)
def test_stale_memory_never_shows(device, name, shape):
    factors, ids = problem(device, shape, 60, 8, skew="zipf")
    expected = step(formula(name), factors, ids)
    for plan in ["sums=private", "sums=sorted clear=absent chunk=4", "sums=sorted clear=table"]:
        for size in (8, 128, 960, 4500, 9000, 72000, 500_000):
            stale = [torch.full((size,), float("nan"), device=device) for _ in range(8)]
            del stale
        with taking(plan):
            torch.testing.assert_close(step(ours(name), factors, ids), expected)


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


@pytest.mark.parametrize("name", MAIN)
def test_outputs_are_freed_without_the_garbage_collector(device, name):
    factors, ids = problem(device)
    output = weakref.ref(ours(name)(*factors, ids))
    assert output() is None


@pytest.mark.parametrize("name", MAIN)
def test_inference_mode_gives_the_same_values(device, name):
    factors, ids = problem(device)
    with torch.inference_mode():
        output = ours(name)(*(each.clone() for each in (*factors, ids)))
    assert torch.equal(output, ours(name)(*factors, ids))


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


def block(module, *tensors):
    return sum(CALLS[name](module, *tensors).sin().sum() for name in MAIN)


def test_compiles_once_for_all_id_counts_and_keeps_our_backward(device):
    torch.compiler.reset()
    compiled = torch.compile(functools.partial(block, fusegrad), fullgraph=True, dynamic=True)
    for shape, stance in [
        ((5, 4), "default"),
        ((9, 6), "fail_on_recompile"),
        ((300, 3), "fail_on_recompile"),
    ]:
        factors, ids = problem(device, shape, rows=11, width=8)
        with torch.compiler.set_stance(stance):
            actual = step(compiled, factors, ids)
        torch.testing.assert_close(actual, step(functools.partial(block, oracle), factors, ids))
    ran = operators_run(lambda: step(compiled, factors, ids))
    backward = ("embedding_dense", "embedding_dot", "sampled_softmax")
    assert {f"fusegrad::{name}_backward" for name in backward} <= ran


@pytest.mark.parametrize("compiled", [False, True])
def test_portable_runs_no_kernel_of_ours(compiled):
    call = functools.partial(block, fusegrad)
    call = torch.compile(call, backend="aot_eager", fullgraph=True) if compiled else call
    factors, ids = problem("cpu")
    with fusegrad.portable():
        actual = step(call, factors, ids)
        ran = operators_run(lambda: step(call, factors, ids))
    assert not any(name.startswith("fusegrad::") for name in ran)
    torch.testing.assert_close(actual, step(functools.partial(block, oracle), factors, ids))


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
