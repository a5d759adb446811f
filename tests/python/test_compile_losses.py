"""The backend finds a whole sampled softmax, and only one that is fusegrad's."""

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


OTHERS = {
    "no mask": (joined_dots, mean),
    "a finite fill": (masked_by(collisions, -2.0), mean),
    "the mask's column last": (masked_by(lambda p, n: F.pad(n == p[:, None], (0, 1))), mean),
    "positives along the row": (masked_by(lambda p, n: F.pad(n == p[None], (1, 0))), mean),
    "other positives": (masked_by(lambda p, n: collisions(p[[1, 0, 2, 3, 5, 4]], n)), mean),
    "a negative temperature": (
        lambda q, w, p, n: (joined_dots(q, w, p, n) / -2).masked_fill(collisions(p, n), -INF),
        mean,
    ),
    "two temperatures": (lambda *given: apart(*given, own_scale=2), mean),
    "two queries": (lambda q, *given: apart(q, *given, own_query=q.flip(0)), mean),
    "two tables": (lambda q, w, p, n: apart(q, w, p, n, own_table=w * 2), mean),
    "softmax down the columns": (usual, lambda x, _: x.log_softmax(0)[:, 0].mean()),
    "a class weight": (usual, lambda x, _: F.cross_entropy(x, first(x), x.new_ones(7).cumsum(0))),
    "smoothing": (
        lambda q, w, p, n: usual(q, w, p, (p[:, None] + 1 + n % 6) % 7),
        lambda x, _: F.cross_entropy(x, first(x), label_smoothing=0.1),
    ),
    "other rows": (usual, lambda x, _: mean(x.view(3, 14), _)),
    "a sum": (usual, lambda x, _: x.log_softmax(1)[:, 0].sum()),
    "another divisor": (usual, lambda x, w: (x.log_softmax(1)[:, 0] * w).sum() / (w + 1).sum()),
    "logits that are returned": (usual, lambda x, _: (mean(x, _), x.exp())),
}


@pytest.mark.parametrize("name", OTHERS)
def test_other_losses_keep_their_dots(name):
    q, w, p, n, weights = arguments()
    # One of the masks would else hide a positive.
    n[:, 0] = (p + 1) % 7
    replaced = rewritten(*OTHERS[name]).assert_same(q, w, p, n, weights).replaced
    assert set(replaced) == {"embedding_dot"}


def test_ids_that_may_count_from_the_end_are_left():
    def logits(q, w, p, n):
        rows = w[torch.cat([p[:, None], n], 1)]
        return (rows * q[:, None]).sum(-1).masked_fill(collisions(p, n), -INF)

    q, w, p, n, weights = arguments()
    report = rewritten(logits, mean).assert_same(q, w, p, n - 7, weights)
    assert report.replaced == ["embedding_dot"]
    assert "negative id" in report.left_alone[0].reason
