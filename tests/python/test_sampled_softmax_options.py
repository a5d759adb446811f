"""Shared negatives, positive rows, log Q, hits and reductions of `sampled_softmax_loss`."""

import itertools
import math

import inputs
import oracle
import pytest
import tables
import torch
from hypothesis import given
from hypothesis import strategies as st
from tables import random_ids, random_rows, taking

import fusegrad

both_routes = pytest.mark.parametrize("route", ["", "portable"])
shared_or_not = pytest.mark.parametrize("shares", [False, True])
HITS = [{}, {"remove_hits": False}, {"hit_logit": 0.25}]


def problem(device, shares, count=7, negatives=5, rows=6, width=8, dtype=torch.float32):
    """The queries, the table, the positive rows; the positives and the negatives."""
    floats = [random_rows((each, width), dtype, device) for each in (count, rows, count)]
    shapes = (count,), (negatives,) if shares else (count, negatives)
    return floats, [random_ids(shape, rows, device) for shape in shapes]


def assert_matches(floats, ids, weights=None, log_q=None, function=None, **options):
    """A mean is multiplied by the number of queries, so that the gradients' terms have size 1."""
    factor = len(ids[0]) if options.get("reduction", "mean") == "mean" else 1

    def of(loss):
        def call(queries, table, rows, weights, log_q):
            given = {"positive_rows": rows, "weights": weights, "log_q": log_q}
            return factor * loss(queries, table, *ids, **given, **options)

        return call

    shares = ids[1].dim() == 1
    oracle.assert_matches(
        of(function or fusegrad.sampled_softmax_loss),
        of(oracle.sampled_softmax_loss),
        [*floats, weights, log_q],
        scale=tables.sum_size(ids[0]) / min(options.get("temperature", 1), 1),
        # Tensor cores take the slopes in 16 bits.
        roundings=int(shares and floats[0].is_cuda),
    )


@shared_or_not
def test_every_combination_matches_the_formula(device, shares):
    (queries, table, given_rows), ids = problem(device, shares)
    weights, log_q = torch.arange(7.0, device=device) % 3, torch.randn(6, device=device)
    choices = [None, given_rows], [None, weights], [None, log_q], HITS, ["mean", "sum", "none"]
    for turn, (rows, *others, hits, reduction) in enumerate(itertools.product(*choices)):
        options = hits | {"reduction": reduction, "temperature": 0.5, "padding_idx": 1}
        for normalize in (False, True):
            with taking("portable" if turn % 5 == normalize else ""):
                assert_matches([queries, table, rows], ids, *others, normalize=normalize, **options)


@given(data=st.data())
def test_any_layout_dtype_and_plan_matches_the_formula(device, data):
    rows, width, dtype = (
        data.draw(each) for each in (tables.table_rows, tables.widths, inputs.dtypes)
    )
    count, negatives = data.draw(st.sampled_from([(1, 1), (3, 0), (9, 33), (140, 8), (2, 300)]))
    shares = data.draw(st.booleans())
    dtypes = dtype, *(data.draw(st.sampled_from([dtype, oracle.wide(dtype)])) for _ in range(2))
    floats = [
        tables.draw_rows(data, (size, width), each, device)
        for size, each in zip((count, rows, count), dtypes, strict=True)
    ]
    shapes = (count,), (negatives,) if shares else (count, negatives)
    weights = torch.rand(count, 2, dtype=oracle.wide(dtype), device=device)[:, 0] + 0.5
    weights[1::3] = 0
    log_q = torch.rand(rows, 2, dtype=oracle.wide(dtype), device=device)[:, 0]
    with taking(data.draw(tables.routes(device))):
        assert_matches(
            floats if data.draw(st.booleans()) else [*floats[:2], None],
            [tables.draw_ids(data, shape, rows, device) for shape in shapes],
            data.draw(st.sampled_from([None, weights])),
            data.draw(st.sampled_from([None, log_q])),
            normalize=data.draw(st.booleans()),
            eps=data.draw(st.sampled_from([1e-6, 0.0, 2.0])),
            reduction=data.draw(st.sampled_from(["mean", "sum", "none"])),
            padding_idx=tables.draw_padding(data, rows),
            **data.draw(st.sampled_from(HITS)),
        )


@pytest.mark.parametrize("dtype", oracle.FLOATS, ids=str)
def test_shared_negatives_in_several_tiles_chunks_and_splits(device, dtype):
    floats, ids = problem(device, True, 300, 260, 500, 136, dtype)
    weights = (torch.rand(300, device=device) < 0.6).to(oracle.wide(dtype))
    for plan in ["", "rounds=3 splits=2"]:
        with taking(plan):
            assert_matches([*floats[:2], None], ids, weights, normalize=True, temperature=0.2)


def test_many_shared_negatives_take_bounded_memory(device):
    count = 8192 if device == "cuda" else 150
    (queries, table, _), (positives, negatives) = problem(device, True, count, 40_000, 3000)
    if device == "cuda":
        torch.cuda.reset_peak_memory_stats()
        held = torch.cuda.memory_allocated()
    loss = fusegrad.sampled_softmax_loss(queries, table, positives, negatives, reduction="sum")
    gradients = torch.autograd.grad(loss, (queries, table))
    if device == "cuda":
        assert torch.cuda.max_memory_allocated() - held < count * len(negatives)
    # The same, with each row of the table once and its count as a correction.
    twins = [oracle.exact(each) for each in (queries, table)]
    logits = twins[0] @ twins[1].mT
    counts = negatives.bincount(minlength=3000).expand(count, -1).scatter(1, positives[:, None], 1)
    own = logits.gather(1, positives[:, None]).sum()
    expected = (logits + counts.double().log()).logsumexp(1).sum() - own
    truths = expected, *torch.autograd.grad(expected, twins)
    for actual, truth in zip((loss, *gradients), truths, strict=True):
        oracle.assert_rounded(actual, truth)


def test_shared_negatives_obey_the_setting_for_tf32(device):
    floats, ids = problem(device, True, 64, 64, 200, 64)
    twins = [oracle.exact(each) for each in floats[:2]]
    expected = oracle.sampled_softmax_loss(*twins, *ids, reduction="sum")
    truths = torch.autograd.grad(expected, twins)
    original, errors = torch.backends.cuda.matmul.allow_tf32, []
    try:
        for allowed in (False, True):
            torch.backends.cuda.matmul.allow_tf32 = allowed
            loss = fusegrad.sampled_softmax_loss(*floats[:2], *ids, reduction="sum")
            pairs = zip(torch.autograd.grad(loss, floats[:2]), truths, strict=True)
            errors.append(max((ours - truth).abs().max().item() for ours, truth in pairs))
    finally:
        torch.backends.cuda.matmul.allow_tf32 = original
    assert errors[0] < 1e-6
    assert (1e-6 < errors[1] < 1e-3) if device == "cuda" else errors[1] == errors[0]


@pytest.mark.parametrize("scale", [2.0**-6, 2.0**16])
def test_float16_slopes_of_shared_negatives_neither_vanish_nor_overflow(device, scale):
    # Each slope is near 2^-25 at the first scale, and the steepest are above 2^16 at the second.
    negatives, temperature = (4096, 1.0) if scale < 1 else (1, 2.0**-10)
    queries = torch.full((128, 8), 2.0**-12, dtype=torch.float16, device=device)
    table = torch.zeros(2, 8, dtype=torch.float16, device=device)
    queries = queries * 2**12 if scale < 1 else queries
    ids = queries.new_zeros(128).long(), queries.new_ones(negatives).long()
    loss = fusegrad.sampled_softmax_loss(
        queries, table.requires_grad_(), *ids, temperature=temperature
    )
    (loss * scale).backward()
    expected = scale * queries[0, 0].item() / temperature * negatives / (negatives + 1)
    assert table.grad[:, 0].tolist() == pytest.approx([-expected, expected], rel=2e-3)


@both_routes
@shared_or_not
def test_a_filled_hit_counts_even_above_the_other_logits_and_has_no_gradient(device, route, shares):
    queries = torch.ones(1, 1, device=device, requires_grad=True)
    table = torch.tensor([[-6e4], [-7e4]], device=device, requires_grad=True)
    negatives = torch.tensor([0, 1] if shares else [[0, 1]], device=device)
    with taking(route):
        loss = fusegrad.sampled_softmax_loss(
            queries, table, negatives.new_zeros(1), negatives, hit_logit=-5e4
        )
        loss.backward()
    assert (loss.item(), queries.grad.item()) == (1e4, 6e4)
    assert table.grad.flatten().tolist() == [-1, 0]


@both_routes
@shared_or_not
def test_beside_positive_rows_any_ids_find_the_hits(device, route, shares):
    (queries, table, rows), (positives, negatives) = problem(device, shares)
    positives[:3] = torch.tensor([-1, -2, 2**40])
    with taking(route):
        loss = fusegrad.sampled_softmax_loss(
            queries, table, positives, negatives, positive_rows=rows
        )
    expected = oracle.sampled_softmax_loss(queries, table, positives, negatives, positive_rows=rows)
    torch.testing.assert_close(loss, expected)


@both_routes
@shared_or_not
@pytest.mark.parametrize("name", ["positives", "negatives"])
def test_an_id_that_is_looked_up_must_be_in_the_table(route, shares, name):
    (queries, table, rows), ids = problem("cpu", shares)
    ids[name == "negatives"][2] = 6
    with taking(route), pytest.raises(IndexError, match=f"{name} must be in .* holds 6$"):
        fusegrad.sampled_softmax_loss(queries, table, *ids, positive_rows=rows, log_q=table[:, 0])


@both_routes
@shared_or_not
@pytest.mark.parametrize("reduction", ["mean", "none"])
def test_a_query_of_weight_zero_is_not_read_at_any_order(device, route, shares, reduction):
    floats, ids = problem(device, shares, 40)
    weights, log_q = (torch.arange(40, device=device) % 3).float(), torch.randn(6, device=device)

    def derivatives(has_rows):
        leaves = floats[: 2 + has_rows]
        given = {"weights": weights, "log_q": log_q, "positive_rows": (None, floats[2])[has_rows]}
        loss = fusegrad.sampled_softmax_loss(
            *floats[:2], *ids, normalize=True, reduction=reduction, **given
        )
        # The root's slope is infinite where a query is ignored.
        first = torch.autograd.grad(loss.sqrt().sum(), leaves, retain_graph=True)
        again = torch.autograd.grad(loss.sum(), leaves, create_graph=True)
        return loss, *first, *torch.autograd.grad(sum(g.square().sum() for g in again), leaves)

    with taking(route):
        expected = [derivatives(has_rows) for has_rows in (False, True)]
        floats[0].detach()[::3] = floats[2].detach()[::3] = math.nan
        for each in ids[: 2 - shares]:
            each[::3] = -100
        torch.testing.assert_close([derivatives(has_rows) for has_rows in (False, True)], expected)


@both_routes
@shared_or_not
@pytest.mark.parametrize("count", [0, 4])
def test_without_a_query_that_counts(device, route, shares, count):
    floats, ids = problem(device, shares, count)
    given = {"positive_rows": floats[2], "weights": torch.zeros(count, device=device)}
    for reduction, expected in [("mean", math.nan), ("sum", 0.0), ("none", [0.0] * count)]:
        with taking(route):
            loss = fusegrad.sampled_softmax_loss(*floats[:2], *ids, reduction=reduction, **given)
            gradients = torch.autograd.grad(loss.sum(), floats)
        torch.testing.assert_close(loss.cpu(), torch.tensor(expected), equal_nan=True)
        assert not any(each.any() for each in gradients)


@shared_or_not
def test_log_q_and_weights_get_gradients(device, shares):
    floats, ids = problem(device, shares)
    weights = (torch.arange(7.0, device=device) % 3).requires_grad_()
    log_q = torch.randn(6, device=device, requires_grad=True)
    assert_matches(floats, ids, None, log_q, hit_logit=0.5)
    assert_matches(floats, ids, weights, log_q, reduction="none")


@both_routes
@shared_or_not
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_autocast_rounds_only_the_factors_of_tensor_cores(device, route, shares, dtype):
    floats, ids = problem(device, shares)
    floats[2] = floats[2].detach().to(dtype).requires_grad_()
    loss = torch.autocast(device, dtype)(fusegrad.sampled_softmax_loss)
    if not shares or device == "cpu" or route:
        with taking(route):
            assert_matches(floats, ids, function=loss)
        return
    twins = [oracle.exact(each) for each in floats[:2]]
    ours = loss(*floats[:2], *ids, reduction="sum")
    truth = oracle.sampled_softmax_loss(*twins, *ids, reduction="sum")
    pairs = zip(*map(torch.autograd.grad, (ours, truth), (floats[:2], twins)), strict=True)
    for gradient, expected in pairs:
        assert gradient.dtype == torch.float32
        assert 1e-6 < (gradient - expected).norm() / expected.norm() < torch.finfo(dtype).eps


@both_routes
def test_the_operator_takes_hits_and_log_q_by_candidate(device, route):
    (queries, table, _), (positives, negatives) = problem(device, False)
    log_q, ids = torch.randn(6, device=device), torch.cat([positives[:, None], negatives], 1)
    # The negatives name a second copy of the table, so only `hits` can tell.
    given = {"hits": negatives == positives[:, None], "candidate_log_q": log_q[ids]}
    with taking(route):
        loss, *_ = torch.ops.fusegrad.sampled_softmax_forward(
            queries,
            table.repeat(2, 1),
            positives,
            negatives + 6,
            None,
            0.5,
            True,
            -1,
            True,
            **given,
        )
    expected = oracle.sampled_softmax_loss(
        queries, table, positives, negatives, temperature=0.5, normalize=True, log_q=log_q
    )
    for graph in (False, True):
        ours, truth = (
            torch.autograd.grad(each, (queries, table), retain_graph=True, create_graph=graph)
            for each in (loss, expected)
        )
        torch.testing.assert_close((loss, *ours), (expected, *truth))


def test_the_ids_may_change_before_backward(device):
    (queries, table, _), ids = problem(device, False)
    losses = [fusegrad.sampled_softmax_loss(queries, table, *ids) for _ in range(2)]
    expected = torch.autograd.grad(losses[0], table)
    for each in ids:
        each.zero_()
    torch.testing.assert_close(torch.autograd.grad(losses[1], table), expected)


def test_shared_negatives_give_the_same_bits_at_any_thread_count():
    (queries, table, _), ids = problem("cpu", True, 700, 600, 50, 40)

    def step():
        loss = fusegrad.sampled_softmax_loss(queries, table, *ids)
        return loss, *torch.autograd.grad(loss, (queries, table))

    oracle.assert_same_bits_at_any_thread_count(step)
