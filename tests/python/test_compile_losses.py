"""The backend finds a whole sampled softmax, and only one that is fusegrad's."""

import re

import pytest
import torch
import torch.nn.functional as F
from compiling import Rewritten, leaves

INF = torch.inf
FOUND = ["sampled_softmax_loss"]
CROSS_ENTROPY = torch.nn.CrossEntropyLoss()


def dots(q, w, ids, eps=1.5):
    rows = F.normalize(F.embedding(ids, w, padding_idx=2), dim=-1, eps=eps)
    return (q[..., None, :] @ rows.mT).squeeze(-2)


def joined_dots(q, w, p, n):
    return dots(q, w, torch.cat([p[..., None], n], -1))


def collisions(p, n):
    return F.pad(n == p[..., None], (1, 0))


def usual(q, w, p, n):
    return (joined_dots(q, w, p, n) / 0.5).masked_fill(collisions(p, n), -INF)


def apart(q, w, p, n, own_query=None, own_table=None, own_scale=3):
    own = (q if own_query is None else own_query) * F.embedding(
        p, w if own_table is None else own_table
    )
    others = torch.einsum("td,tnd->tn", q, F.embedding(n, w)) * 3
    others = torch.where(p.unsqueeze(1) == n, -INF, others)
    return torch.cat([own_scale * own.sum(-1, keepdim=True), others], dim=1)


def masked_by_cat(q, w, p, n):
    mask = torch.cat([torch.zeros_like(p[:, None], dtype=torch.bool), n.eq(p.view(-1, 1))], 1)
    return (joined_dots(q, w, p, n) * 2).masked_fill_(mask, -INF)


def masked_last(q, w, p, n):
    logits = torch.cat((dots(q, w, p[:, None]), dots(q, w, n)), -1)
    return logits.masked_fill(collisions(p, n), -INF)


def mean(logits, _):
    return (-logits.log_softmax(-1)[..., 0]).mean()


def weighted(logits, weights):
    return (weights * -F.log_softmax(logits, dim=-1)[..., 0]).sum() / weights.sum()


def first(logits):
    return logits.new_zeros(logits.shape[:-1].numel(), dtype=torch.long)


LOGITS = [usual, apart, masked_by_cat, masked_last]
LOSSES = {
    "weighted": weighted,
    "masked": lambda x, weights: weighted(x, weights > 0.3),
    "negated last": lambda x, _: -x.log_softmax(1)[:, 0].mean(),
    "negated sum": lambda x, w: -(x.log_softmax(1, dtype=x.dtype)[:, 0] * w).sum() / w.sum(),
    "a module": lambda x, _: CROSS_ENTROPY(x, first(x)),
    "logsumexp": lambda x, _: torch.mean(x.logsumexp(1) - x[:, 0]),
    "cross_entropy": lambda x, _: F.cross_entropy(x, x.new_zeros(len(x), dtype=torch.long)),
    "cross_entropy of rows": lambda x, weights: (
        (
            F.cross_entropy(x, torch.zeros_like(weights, dtype=torch.long), reduction="none")
            * weights
        ).sum()
        / weights.sum()
    ),
}


def arguments(device="cpu", leading=(6,), dtype=torch.float64):
    """With as many negatives as queries, a wrong broadcast goes through."""
    ids = [torch.randint(7, shape, device=device) for shape in (leading, (*leading, 6))]
    weights = torch.rand(leading, device=device, dtype=dtype)
    return *leaves((*leading, 4), (7, 4), device=device, dtype=dtype), *ids, weights


def rewritten(logits, loss, **settings):
    return Rewritten(lambda *given: loss(logits(*given[:4]), given[4]), **settings)


@pytest.mark.parametrize("logits", LOGITS)
def test_spellings_of_the_logits(device, logits):
    assert rewritten(logits, mean).assert_same(*arguments(device)).replaced == FOUND


@pytest.mark.parametrize("name", LOSSES)
def test_spellings_of_the_loss(device, name):
    assert rewritten(usual, LOSSES[name]).assert_same(*arguments(device)).replaced == FOUND


def test_any_rank_and_size_in_one_graph(device):
    function = rewritten(usual, weighted, then="aot_eager", dynamic=True)
    for leading in [(2, 3), (5, 8)]:
        report = function.assert_same(*arguments(device, leading))
    assert (report.replaced, report.graphs) == (FOUND, 1)


def test_logits_that_are_flattened(device):
    function = rewritten(usual, lambda x, _: F.cross_entropy(x.flatten(0, 1), first(x)))
    assert function.assert_same(*arguments(device, (2, 3))).replaced == FOUND


def at_temperature(q, w, p, n, weights, temperature):
    return weighted(
        (joined_dots(q, w, p, n) / temperature).masked_fill(collisions(p, n), -INF), weights
    )


def test_a_schedule_of_temperatures_takes_one_more_graph(device):
    function = Rewritten(at_temperature, then="aot_eager")
    for temperature in (0.5, 0.4, 0.3):
        report = function.assert_same(*arguments(device), temperature)
    assert (report.replaced, report.graphs) == (FOUND * 2, 2)


def test_a_learned_temperature(device):
    function, (temperature,) = Rewritten(at_temperature), leaves((), device=device)
    assert function.assert_same(*arguments(device), 1 + temperature.abs()).replaced == FOUND


def test_a_variable_temperature_does_not_round_the_queries():
    function = Rewritten(at_temperature)
    function(*arguments(dtype=torch.bfloat16), torch.tensor(0.3))
    assert function.report.replaced == ["embedding_dot"]


def test_under_autocast(device):
    def logits(*given):
        with torch.autocast(device, torch.bfloat16):
            return usual(*given).float()

    given = arguments(device, dtype=torch.float32)
    assert rewritten(logits, mean).assert_same(*given, tolerance=0.03).replaced == FOUND


def masked_by(mask, value=-INF):
    return lambda q, w, p, n: joined_dots(q, w, p, n).masked_fill(mask(p, n), value)


def off_the_positive(q, w, p, n):
    return usual(q, w, p, (p[:, None] + 1 + n % 6) % 7)


def filled(q, w, p, n):
    return masked_by(collisions, -2.0)(q, w, p, n)


def shared(q, w, p, n):
    return torch.cat([(q * F.embedding(p, w)).sum(1, True), q @ F.embedding(n[0], w).T], 1)


def shared_by_index(q, w, p, n):
    others = (q @ w[n[0] - 7].T).masked_fill(n[0] - 7 == p[:, None], -INF)
    return torch.cat([(q * w[p]).sum(1, True), others], 1)


def only_the_negatives_scaled(q, w, p, n):
    return torch.cat([(q * F.embedding(p, w)).sum(1, True), dots(q, w, n)], 1)


def with_an_alias_written(x, weights):
    labels = first(x)
    labels[1:][:2] = 1
    return F.cross_entropy(x, labels)


# Each with some words of its reason.
NEAR_MISSES = {
    "the mask's column last": (
        masked_by(lambda p, n: F.pad(n == p[:, None], (0, 1)), -2.0),
        mean,
        "may hide a positive",
    ),
    "a mask of whole rows": (
        masked_by(lambda p, n: F.pad(n[:5, 0] > 2, (1, 0))[:, None], -2.0),
        mean,
        "may hide a positive",
    ),
    "two fills": (
        lambda q, w, p, n: filled(q, w, p, n).masked_fill(F.pad(n == 0, (1, 0)), -1.0),
        mean,
        "another fill",
    ),
    "a term after a finite fill": (
        lambda q, w, p, n: filled(q, w, p, n) - p[:, None],
        mean,
        "also changes the finite fill",
    ),
    "a learned temperature after one": (
        lambda q, w, p, n: filled(q, w, p, n) * w[0, 0],
        mean,
        "a temperature that varies",
    ),
    "a learned term": (lambda q, *given: usual(q, *given) + q[:, :1], mean, "needs a gradient"),
    "a negative temperature": (lambda *given: joined_dots(*given) / -2, mean, "positive number"),
    "another step": (lambda *given: usual(*given).tanh(), mean, "`tanh`"),
    "two temperatures": (lambda *given: apart(*given, own_scale=2), mean, "different temperatures"),
    "two queries": (lambda q, *given: apart(q, *given, own_query=q.flip(0)), mean, "their query"),
    "one side of unit length": (only_the_negatives_scaled, mean, "unit length"),
    "another mask of shared negatives": (
        lambda q, w, p, n: shared(q, w, p, n).masked_fill(F.pad(n[0] == p, (1, 0)), -INF),
        mean,
        "`negatives == positives`",
    ),
    "shared ids that count from the end": (shared_by_index, mean, "negative id"),
    "a term of shared negatives alone": (
        lambda q, w, p, n: shared(q, w, p, n) - torch.cat([p[:1], n[0]]),
        mean,
        "follow from the ids",
    ),
    "down the columns": (usual, lambda x, _: x.log_softmax(0)[:, 0].mean(), "the last dimension"),
    "the second column": (filled, lambda x, _: x.log_softmax(1)[:, 1].mean(), "the first column"),
    "less another logit": (filled, lambda x, w: x.logsumexp(1) - w, "not the logit of the first"),
    "any targets": (
        filled,
        lambda x, w: F.cross_entropy(x, (7 * w).long()),
        "may not be the first",
    ),
    "targets written through a view": (filled, with_an_alias_written, "may not be the first"),
    "a class weight": (
        usual,
        lambda x, _: F.cross_entropy(x, first(x), x.new_ones(7).cumsum(0)),
        "class weights",
    ),
    "smoothing": (
        off_the_positive,
        lambda x, _: F.cross_entropy(x, first(x), label_smoothing=0.1),
        "smoothing",
    ),
    "other rows": (filled, lambda x, _: mean(x.view(3, 14), _), "may hide|no negatives"),
    "logits that are returned": (usual, lambda x, _: (mean(x, _), x.exp()), "also used"),
}


def reasons_for_the_loss(report):
    return [each.reason for each in report.left_alone if each.operator == FOUND[0]]


@pytest.mark.parametrize("name", NEAR_MISSES)
def test_other_losses_are_left_with_a_reason(name):
    *steps, words = NEAR_MISSES[name]
    report = rewritten(*steps).assert_same(*arguments())
    assert "embedding_dot" in report.replaced
    assert FOUND[0] not in report.replaced
    (reason,) = reasons_for_the_loss(report)
    assert re.search(words, reason)


def test_a_full_softmax_is_no_near_miss():
    report = rewritten(lambda q, w, p, n: F.embedding(p, w) @ w.T, mean).assert_same(*arguments())
    assert reasons_for_the_loss(report) == []
