"""The backend finds the sampled softmax in the forms that recommenders give it."""

import pytest
import torch
import torch.nn.functional as F
from compiling import Rewritten, leaves
from hstu_models import research_model
from test_compile_losses import FOUND, INF, collisions, dots, first, joined_dots, usual

from fusegrad._compile.passes import Policy, rewrite_graph

CAPTURES = {"capture_dynamic_output_shape_ops": True, "capture_scalar_outputs": True}


class Given:
    """With as many queries as negatives and channels, a wrong broadcast goes through."""

    def __init__(self, q, w, rows, p, n, s, log_q, weights):
        self.q, self.w, self.rows, self.p, self.n = q, w, rows, p, n
        self.shared, self.log_q, self.weights = s, log_q, weights
        self.ids = q, w, p, n

    def lookup(self, ids):
        return F.embedding(ids, self.w)

    def own(self, rows=None):
        return (self.q * (self.lookup(self.p) if rows is None else rows)).sum(-1, keepdim=True)

    def others(self, rows=None):
        return torch.einsum("td,tnd->tn", self.q, self.lookup(self.n) if rows is None else rows)

    def with_shared(self):
        return self.q @ self.lookup(self.shared).T

    def hits(self, ids=None):
        return (self.n if ids is None else ids) == self.p[:, None]

    def candidates(self):
        return torch.cat([self.p[:, None], self.n], 1)


def arguments(device="cpu", t=5, n=5, d=5, dtype=torch.float64):
    ids = [torch.randint(7, shape, device=device) for shape in ((t,), (t, n), (n,))]
    ids[0][-1] = ids[1][-1, 0] = ids[2][0]
    log_q, weights = (torch.rand(size, device=device, dtype=dtype) for size in (7, t))
    weights[1:2] = 0
    return *leaves((t, d), (7, d), (t, d), device=device, dtype=dtype), *ids, log_q, weights


def join(*parts):
    return torch.cat(parts, -1)


def unit(rows):
    # For `dim=-1` and one channel, PyTorch 2.11 traces a wrong shape.
    return rows / torch.linalg.norm(rows, dim=rows.dim() - 1).clamp_min(1.5)[..., None]


def rows_and_a_finite_fill(g):
    def similarity(rows):
        return torch.bmm(unit(rows), g.q.unsqueeze(2)).squeeze(2) / 0.5

    others = torch.where(g.hits(), -1.5, similarity(g.lookup(g.n)))
    return join(similarity(g.rows[:, None]), others)


def drawn_from_the_batch(g):
    """Rows are found by their place, but compared by their id."""
    places = g.n % len(g.p) - 2
    others = g.others(unit(g.rows)[places]).masked_fill(g.hits(g.p[places]), -2.0)
    return join(g.own(unit(g.rows)), others) * 3


def drawn_and_corrected(g):
    others = (g.others() - g.log_q[g.n]).masked_fill(g.hits(), -1.0)
    return join(g.own(g.rows) - g.log_q[g.p, None], others).clone()


def query_scaled_twice(g):
    def similarity(ids):
        return torch.einsum("tqd,tnd->tqn", F.normalize(g.q, dim=1)[:, None], g.lookup(ids))[:, 0]

    return join(similarity(g.p[:, None]), similarity(g.n))


def joined_rows(g):
    rows = torch.cat([g.lookup(g.p).unsqueeze(1), g.lookup(g.n)], 1)
    return torch.mul(g.q[:, None], F.normalize(rows, dim=2)).sum(dim=2) / 0.5


def given_as_one(g):
    ids = (g.candidates() + 1) % 7
    hits = F.pad(ids[:, 1:] != ids[:, :1], (1, 0), value=True)
    return torch.where(hits, dots(g.q, g.w, ids), torch.tensor(-2.1, device=ids.device))


def first_column_cleared(g):
    hits = g.hits(g.candidates())
    hits[:, 0] = False
    return joined_dots(*g.ids).masked_fill(hits, -1.0)


def from_the_end(g):
    n = g.n - 7 * (g.n % 2)
    rows = g.w[torch.cat([g.p[:, None], n], 1)]
    return (rows @ g.q[..., None])[..., 0].masked_fill(collisions(g.p, n), -INF)


def shared_and_corrected(g):
    def corrected(logits, ids):
        return logits / 0.5 - torch.log(g.log_q[ids] * 5 + 1e-3)

    others = corrected(g.with_shared(), g.shared).masked_fill(g.hits(g.shared), -1.0)
    return join(corrected(g.own(), g.p[:, None]), others)


def shared_by_expansion(g):
    ids = join(g.p[:, None], negatives := g.shared.expand(len(g.p), -1))
    logits = dots(g.q, g.w, ids) + (ids + 2).double().log()
    return logits.masked_fill(collisions(g.p, negatives), torch.finfo(logits.dtype).min) * 2


OWN, SHARED = "sampled_softmax_forward", "shared_softmax_forward"
LOGITS = {
    "rows and a finite fill": (OWN, rows_and_a_finite_fill),
    "drawn from the batch": (OWN, drawn_from_the_batch),
    "no mask, and a query scaled twice": (OWN, query_scaled_twice),
    "joined rows": (OWN, joined_rows),
    "ids given as one": (OWN, given_as_one),
    "a first column cleared": (OWN, first_column_cleared),
    "ids that count from the end": (OWN, from_the_end),
    "a table for each side": (OWN, lambda g: join(g.own(F.embedding(g.p, g.w * 2)), g.others())),
    "log-Q before the temperature": (
        OWN,
        lambda g: (joined_dots(*g.ids) - g.log_q[g.candidates()] + 1).masked_fill(
            collisions(g.p, g.n), -1.0
        ).add(2).div(0.5),
    ),
    "terms of the negatives alone": (
        OWN,
        lambda g: join(g.own() + 1, g.others() - g.log_q[:1] + 3 + g.weights[:, None] - g.weights),
    ),
    "penalties, and a term of the positive": (
        OWN,
        lambda g: join(
            g.own() - g.weights[:, None],
            g.others() - 2 * g.hits() + torch.where(g.n == 0, -INF, 0.0),
        ),
    ),
    "several masks": (
        OWN,
        lambda g: join(
            g.own(),
            torch.where(~g.hits(), g.others(), -1.0).masked_fill(g.shared == 0, -1.0),
        ).masked_fill(F.pad(g.hits(g.n.T), (1, 0)), -1.0),
    ),
    "shared and corrected": (SHARED, shared_and_corrected),
    "shared by expansion": (SHARED, shared_by_expansion),
    "shared, with a penalty": (
        SHARED,
        lambda g: join(g.own(), F.linear(g.q, g.lookup(g.shared)) + g.hits(g.shared) * -1e4),
    ),
    "shared, beside rows": (
        SHARED,
        lambda g: join(g.own(unit(g.rows)), torch.einsum("nd,cd", unit(g.w[g.shared - 7]), g.q)),
    ),
}  # fmt: skip


def ignoring(x, g):
    labels = torch.zeros_like(g.p)
    labels[g.weights < 0.4] = -100
    return F.cross_entropy(x, labels)


def by_exponentials(x, g):
    own, others = (g.own() / 2).exp()[:, 0], (g.others() / 2).exp()
    return -torch.log(own / (others.sum(1) + own)).mean()


def by_parts(x, g):
    own = g.own()[:, 0]
    return (own - torch.logaddexp(g.others().logsumexp(1), own)).sum(), own.mean()


def losses(x):
    return -x.log_softmax(-1)[:, 0]


def any_targets(x, g):
    logits = (joined_dots(*g.ids) - g.log_q[g.candidates()])[None]
    labels = g.p[None] % logits.shape[-1]
    return F.cross_entropy(logits.transpose(1, 2), labels, ignore_index=1)


NONE, MEAN, SUM = range(3)
LOSSES = {
    "unreduced": (NONE, lambda x, g: -x.log_softmax(1)[:, :1]),
    "unreduced, weighted": (NONE, lambda x, g: (-x.log_softmax(1)).select(1, 0) * g.weights),
    "used twice": (NONE, lambda x, g: (y := losses(x) * g.weights).sum() / (y > 0).sum()),
    "learned weights": (NONE, lambda x, g: (losses(x) * g.q[:, 0]).sum() / g.q[:, 0].sum()),
    "weights down the columns": (NONE, lambda x, g: (losses(x) * g.weights[:, None]).sum()),
    "a sum": (SUM, lambda x, g: F.cross_entropy(x, first(x), reduction="sum")),
    "clamped": (SUM, lambda x, g: (losses(x) * g.weights).sum() / g.weights.sum().clamp(min=9)),
    "plus eps": (
        SUM,
        lambda x, g: losses(x).masked_fill(g.p > 3, 0).mul(g.weights).sum() / (g.p.sum() + 0.5),
    ),
    "a mask cast twice": (
        MEAN,
        lambda x, g: (losses(x) * (m := g.weights > 0).double()).sum() / m.float().sum(),
    ),
    "ignore_index": (MEAN, lambda x, g: F.cross_entropy(x, torch.where(g.weights > 0, 0, -100))),
    "ignore_index, assigned": (MEAN, ignoring),
    "nll_loss": (
        MEAN,
        lambda x, g: F.nll_loss(x.log_softmax(1), (g.weights > 0).long() - 1, ignore_index=-1),
    ),
    "a mean over the ignored too": (
        NONE,
        lambda x, g: F.cross_entropy(x, (g.p > 3) * -100, reduction="none").mean(),
    ),
    "any targets": (MEAN, any_targets),
    "softmax, then log": (
        MEAN,
        lambda x, g: x.softmax(1).gather(1, first(x)[:, None]).log().mean(),
    ),
    "exponentials": (MEAN, by_exponentials),
    "logaddexp": (SUM, by_parts),
}


def fused_call(function, *given, **settings):
    """Checks the values and gradients, and returns the one call of an operator for the loss."""
    modules = []

    def keep(module, _):
        modules.append(module)
        return module.forward

    report = Rewritten(function, keep, **settings).assert_same(*given)
    assert report.replaced.count(FOUND[0]) == 1, str(report)
    (call,) = [node for node in modules[0].graph.nodes if "softmax" in str(node.target)]
    names = (each.name for each in call.target._schema.arguments)
    return call.target.overloadpacket.__name__, dict(zip(names, call.args, strict=True))


@pytest.mark.parametrize("name", LOGITS)
def test_forms_of_the_logits(device, name):
    operator, logits = LOGITS[name]

    def function(*given):
        g = Given(*given)
        return (losses(logits(g)) * g.weights).sum() / g.weights.sum()

    found, call = fused_call(function, *arguments(device))
    assert (found, call["reduction"]) == (operator, MEAN)


@pytest.mark.parametrize("name", LOSSES)
def test_forms_of_the_loss(device, name):
    reduction, loss = LOSSES[name]

    def function(*given):
        g = Given(*given)
        is_whole = loss in (any_targets, by_exponentials, by_parts)
        return loss(None if is_whole else usual(*g.ids), g)

    assert fused_call(function, *arguments(device))[1]["reduction"] == reduction


@pytest.mark.parametrize("sizes", [(1, 3, 4), (3, 1, 4), (3, 2, 1)])
@pytest.mark.parametrize("logits", [rows_and_a_finite_fill, shared_and_corrected])
def test_one_query_negative_or_channel(device, sizes, logits):
    fused_call(lambda *given: losses(logits(Given(*given))), *arguments(device, *sizes))


@pytest.mark.parametrize("logits", [drawn_and_corrected, shared_and_corrected])
def test_any_sizes_in_one_graph(device, logits):
    function = Rewritten(lambda *given: losses(logits(Given(*given))), "aot_eager", dynamic=True)
    for sizes in [(3, 4, 5), (6, 2, 3)]:
        report = function.assert_same(*arguments(device, *sizes))
    assert (report.replaced.count(FOUND[0]), report.graphs) == (1, 1)


@pytest.mark.parametrize("logits", [drawn_and_corrected, shared_and_corrected])
@torch._dynamo.config.patch(CAPTURES)
def test_each_tensor_with_a_size_of_its_own_that_depends_on_data(device, logits):
    def function(q, w, rows, p, n, s, log_q, weights):
        q, rows, p, n, kept = (each[weights > 0.4] for each in (q, rows, p, n, weights))
        for each in (rows, p, n, kept):
            torch._check(len(each) == len(q))
        return (losses(logits(Given(q, w, rows, p, n, s, log_q, kept))) * kept).sum()

    rewritten = Rewritten(function, "aot_eager")
    *given, weights = arguments(device)
    for count in (4, 1, 0):
        report = rewritten.assert_same(*given, (torch.arange(5) < count).to(weights))
    assert (report.replaced.count(FOUND[0]), report.graphs) == (1, 1)


def test_the_research_loss_is_its_draws_and_one_call(device):
    model, loss, sampler = (each.to(device, torch.float64) for each in research_model())
    steps, table = [], model.items.weight
    queries, rows = leaves(*[(9, table.shape[1])] * 2, device=device)
    ids, weights = torch.randint(1, 41, (9,), device=device), torch.rand(9).to(table)

    def backend(module, _):
        rewrite_graph(module, Policy())
        steps.extend(node for node in module.graph.nodes if node.op.startswith("call"))
        return module.forward

    def step(function):
        torch.manual_seed(0)
        value = function(queries, ids, rows, weights, sampler)[0]
        return value, *torch.autograd.grad(value, [queries, rows, table])

    torch.compiler.reset()
    compiled = torch.compile(loss.on_rows, backend=backend, fullgraph=True)
    torch.testing.assert_close(step(compiled), step(loss.on_rows), rtol=0, atol=1e-11)
    names = [getattr(each.target, "__name__", each.target).partition(".")[0] for each in steps]
    assert names == ["randint", "view", "getitem", "reshape", OWN, "getitem"]
