"""The backend finds a product and its cross-entropy, and only one that is fusegrad's."""

import pytest
import torch
import torch.nn.functional as F
from compiling import Rewritten, leaves
from torch.utils.checkpoint import checkpoint

NAME = "linear_cross_entropy"
B, N, D, V = 3, 5, 4, 7
MODULE = torch.nn.CrossEntropyLoss(ignore_index=2, label_smoothing=0.1)


def inputs(device, dtype=torch.float64, length=N):
    x, w, b = leaves((B, length, D), (V, D), (V,), device=device, dtype=dtype)
    return x, w, b, torch.arange(B * length, device=device).view(B, length) * 3 % V


def flat(logits, y, **options):
    return F.cross_entropy(logits.reshape(-1, logits.size(-1)), y.reshape(-1), **options)


def shifted(x, w, b, y):
    logits = F.linear(x, w, b)[..., :-1, :].contiguous()
    return F.cross_entropy(logits.view(-1, logits.size(-1)), y[..., 1:].contiguous().view(-1))


def scaled_in_place(x, w, b, y):
    logits = x @ w.T
    logits /= 0.5
    logits += b
    return flat(logits, y)


def symmetric(x, w, b, y):
    logits = x[0] @ x[1].T * b[0].exp()
    own = torch.arange(len(logits), device=logits.device)
    return (F.cross_entropy(logits, own) + F.cross_entropy(logits.t(), own)) / 2


def picked(logits, y):
    return logits.gather(-1, y[..., None]).squeeze(-1)


FORMS = {
    "linear": lambda x, w, b, y: flat(F.linear(x, w, b), y),
    "tied": lambda x, w, b, y: flat((x + F.embedding(y, w)) @ w.t(), y),
    "einsum, classes second": lambda x, w, b, y: MODULE(torch.einsum("vd,bnd->bvn", w, x), y),
    "addmm": lambda x, w, b, y: flat(torch.addmm(b, x.flatten(0, 1), w.T).view(B, -1, V), y),
    "transposed": lambda x, w, b, y: F.cross_entropy(F.linear(x, w).mT, y, reduction="none"),
    "time first": lambda x, w, b, y: flat(F.linear(x, w).transpose(0, 1), y.T, reduction="none"),
    "shifted": shifted,
    "padded labels": lambda x, w, b, y: flat(x @ w.T, F.pad(y, (0, 1), value=-100)[..., 1:]),
    "last position": lambda x, w, b, y: F.cross_entropy(F.linear(x, w, b)[:, -1], y[:, 0]),
    "one row": lambda x, w, b, y: F.cross_entropy(F.linear(x[0, 0], w, b), y[0, 1]),
    "fewer classes": lambda x, w, b, y: flat(F.linear(x, w, b)[..., 1:6], y % 5),
    "class weights": lambda x, w, b, y: flat(x @ w.T, y, weight=b.detach().exp(), ignore_index=3),
    "summed": lambda x, w, b, y: flat(x @ w.T, y, reduction="none", ignore_index=0).sum() * 3,
    "averaged": lambda x, w, b, y: flat(x @ w.T, y, reduction="none", ignore_index=0).mean(),
    "masked": lambda x, w, b, y: (flat(x @ w.T, y, reduction="none") * (y.view(-1) > 1)).sum(),
    "nll": lambda x, w, b, y: F.nll_loss(F.linear(x, w, b).log_softmax(-1)[:, 1:].mT, y[:, :-1]),
    "gathered": lambda x, w, b, y: -picked((x @ w.T).log_softmax(-1), y).mean(),
    "logsumexp": lambda x, w, b, y: (z := x @ w.T).logsumexp(-1) - picked(z, y),
    "scales and biases": lambda x, w, b, y: flat(3 * (F.linear(x, w, b) / 2 - b.sin()) + b, y),
    "in place": scaled_in_place,
    "capped": lambda x, w, b, y: flat(torch.tanh(F.linear(x, w, b) / 1.5) * 1.5, y),
    "capped unevenly": lambda x, w, b, y: flat(-(b[0] * (x @ w.T) + b).mul(0.3).tanh() * 4, y),
    "in batch": lambda x, w, b, y: F.cross_entropy(
        x[0] @ x[1].T / b[:1].exp() - b[None, 2:], torch.arange(N, device=x.device)
    ),
    "diagonal": lambda x, w, b, y: -(x[0] @ x[1].T / 0.5).log_softmax(0).diag().mean(),
}


@pytest.mark.parametrize("form", FORMS)
def test_a_form_is_found(device, form):
    rewritten = Rewritten(FORMS[form])
    assert rewritten.assert_same(*inputs(device)).replaced.count(NAME) == 1
    assert not products_in(rewritten)


def products_in(rewritten):
    names = [str(node.target) for module in rewritten.modules for node in module.graph.nodes]
    words = ("matmul", "einsum", "addmm", "function linear", "fusegrad.linear.")
    return [name for name in names if any(word in name for word in words)]


def test_both_directions_of_a_contrastive_loss_are_found(device):
    rewritten = Rewritten(symmetric)
    assert rewritten.assert_same(*inputs(device)).replaced == [NAME, NAME]
    assert not products_in(rewritten)


@pytest.mark.filterwarnings("ignore:size_average and reduce")
@pytest.mark.parametrize("options", [{"size_average": False}, {"reduce": False}, {"reduce": True}])
def test_the_old_names_of_a_reduction(options):
    rewritten = Rewritten(lambda x, w, b, y: flat(x @ w.T, y, **options))
    assert rewritten.assert_same(*inputs("cpu")).replaced == [NAME]


@pytest.mark.parametrize("form", ["shifted", "transposed", "capped"])
def test_one_graph_serves_every_length(device, form):
    rewritten = Rewritten(FORMS[form], then="aot_eager", dynamic=True)
    for length in (6, 9):
        assert rewritten.assert_same(*inputs(device, length=length)).replaced.count(NAME) == 1
    assert len(rewritten.graphs) == 1


def test_the_number_of_rows_may_depend_on_data(device):
    def model(x, w, b, y):
        (kept,) = (y.flatten() > 1).nonzero(as_tuple=True)
        return F.cross_entropy(F.linear(x.flatten(0, 1)[kept], w, b), y.flatten()[kept])

    assert NAME in Rewritten(model, then="aot_eager").assert_same(*inputs(device)).replaced


def test_a_checkpoint_that_returns_its_logits_is_left_alone():
    def model(x, w, b, y):
        def head(x):
            return flat(logits := x @ w.T, y), logits

        return checkpoint(head, x, use_reentrant=False)

    assert "is also returned" in str(Rewritten(model, "aot_eager").assert_same(*inputs("cpu")))


def test_a_scheduled_temperature_is_not_compiled_in():
    rewritten = Rewritten(lambda x, w, b, y, t: flat(x @ w.T / t + b, y), "aot_eager", dynamic=True)
    for temperature in (0.5, 0.4, 0.3):
        assert rewritten.assert_same(*inputs("cpu"), temperature).replaced == [NAME]
    assert len(rewritten.graphs) == 1


@pytest.mark.parametrize("form", ["linear", "in batch", "transposed", "class weights"])
@pytest.mark.parametrize("autocasts", [False, True])
def test_sixteen_bits_keep_their_dtypes(device, form, autocasts):
    def model(*tensors):
        with torch.autocast(device, torch.bfloat16, enabled=autocasts):
            return FORMS[form](*tensors)

    tensors = inputs(device, torch.float32 if autocasts else torch.bfloat16)
    assert NAME in Rewritten(model).assert_same(*tensors, tolerance=0.03).replaced


def with_accuracy(x, w, b, y):
    logits = x @ w.T
    return flat(logits, y), logits.argmax(-1)


def overwritten(x, w, b, y):
    logits = x @ w.T
    logits[..., 0] = -3
    return flat(logits, y)


def returned_from_changed_input(x, w, b, y):
    logits = (rows := x + 1) @ w.detach().T
    loss = flat(logits, y)
    return loss, logits, rows.mul_(2)


NEAR_MISSES = {
    "are probabilities": lambda x, w, b, y: F.cross_entropy(x[0] @ w.T, b.softmax(0).expand(N, V)),
    "`relu` at": lambda x, w, b, y: flat((x @ w.T).relu(), y),
    "`add` at": lambda x, w, b, y: flat(x @ w.T + x[..., :1] * b, y),
    "`mul` at": lambda x, w, b, y: flat(x @ w.T * b, y),
    "`masked_fill` at": lambda x, w, b, y: flat((x @ w.T).masked_fill(b > 0, -5), y),
    "a bias is added after": lambda x, w, b, y: flat((x @ w.T).tanh() + b, y),
    "a factor that varies": lambda x, w, b, y: flat((x @ w.T).tanh() * b[0], y),
    "`tanh` at": lambda x, w, b, y: flat((x @ w.T).tanh().tanh(), y),
    "one table of classes": lambda x, w, b, y: flat(x @ x.mT, y % N),
    "do not share": lambda x, w, b, y: F.cross_entropy((x @ w.T).view(B, -1), y[:, 0]),
    "from row to row": lambda x, w, b, y: flat(torch.addmm(x[1] @ w.T, x[0], w.T), y[0]),
    "just the loss's classes": lambda x, w, b, y: F.nll_loss((x[0] @ w.T).log_softmax(0), y[0]),
    "does not run over": lambda x, w, b, y: F.nll_loss(
        (x[0] @ w.T).log_softmax(1)[:, :3], y[0] % 3
    ),
    "also used by `argmax`": with_accuracy,
    "in place": overwritten,
    "also returned": returned_from_changed_input,
}


@pytest.mark.parametrize("reason", NEAR_MISSES)
def test_a_near_miss_is_left_alone_with_its_reason(reason):
    report = Rewritten(NEAR_MISSES[reason]).assert_same(*inputs("cpu"))
    (finding,) = (each for each in report.findings if each.operator == NAME)
    assert reason in finding.reason


def test_a_learned_temperature_is_kept_from_float16(device):
    rewritten = Rewritten(FORMS["in batch"])
    rewritten(*inputs(device, torch.float16))
    assert "could overflow" in str(rewritten.report)


@pytest.mark.parametrize(
    ("rows", "classes", "width", "form", "reason"),
    [
        (4096, 4096, 8, "once", None),
        (64, 100, 8, "once", "so few logits"),
        (2**21, 8, 16, "once", "smaller than their factors"),
        (4096, 4096, 512, "once", "on a CPU"),
        (4096, 4096, 8, "twice", None),
        (4096, 4096, 512, "twice", "each would repeat"),
        (2**14, 2**14, 512, "returned", None),
        (4096, 4096, 512, "returned with a bias", "repeated for the logits"),
        (4096, 4096, 8, "returned in evaluation", "likely to be read"),
    ],
)
def test_it_is_withdrawn_where_inductor_is_as_fast(device, rows, classes, width, form, reason):
    def model(x, w, y):
        logits = x @ w.T + w[:, 0] if "bias" in form else x @ w.T
        loss = F.cross_entropy(logits, y)
        loss = loss + F.cross_entropy(logits.T, y) if form == "twice" else loss
        return (loss, logits) if "returned" in form else loss

    x, w = (torch.ones(1, 1, device=device).expand(count, width) for count in (rows, classes))
    y = torch.zeros(rows, dtype=torch.int64, device=device)
    rewritten = Rewritten(model, then=lambda *_: lambda *_: (None, None), always=False)
    rewritten(x.requires_grad_("evaluation" not in form), w, y)
    reasons = [each.reason for each in rewritten.report.findings if each.operator == NAME]
    assert reasons
    if reason == "on a CPU" and device != "cpu":
        reason = None
    assert all(reason in each if reason else each is None for each in reasons)
