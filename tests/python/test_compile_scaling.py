"""The pass does work in proportion to the graph's size, counted in lines of Python."""

import sys
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from compiling import Rewritten, leaves

import fusegrad
from fusegrad._compile.passes import Policy, rewrite_graph

COUNTED = (str(Path(fusegrad.__file__).parent), str(Path(torch.fx.__file__).parent))


def norm(x, weight=None):
    return F.layer_norm(x, x.shape[-1:], weight)


def slices_of_one_tensor(count, x, w, ids):
    return torch.cat([x[:, i : i + 2].sin() for i in range(count)], 1)


def slices_of_slices(count, x, w, ids):
    firsts = []
    for _ in range(count):
        firsts.append(x[:, :1].sum())
        x = x[:, 1:]
    return torch.stack(firsts)


def slices_with_running_bounds(count, x, w, ids):
    start, parts = 0, []
    for _ in range(count):
        parts.append(x[:, start : start + 1].sum())
        start = start + ids.shape[0] // 4
    return torch.stack(parts)


def norms_of_one_weight(count, x, w, ids):
    wide = w.half().float()
    return torch.stack([norm(x.float() + i) * wide for i in range(count)])


def norms_of_one_total(count, x, w, ids):
    total = x + x.sin()
    total.add_(1)
    return torch.stack([norm(total, w) for _ in range(count)])


def gates_of_one_norm(count, x, w, ids):
    normed = norm(x)
    return torch.stack([normed * (x + i) for i in range(count)])


def gates_of_one_split(count, x, w, ids):
    return torch.cat([norm(x) * u for u in F.silu(x.repeat(count, 1)).split(len(x))])


def writes_between_norms(count, x, w, ids):
    kept = x.new_zeros(count, *x.shape)
    for i in range(count):
        kept[i] = norm(x.sin())
        with torch.no_grad():
            ids.add_(0)
    return kept


def a_chain_in_place(count, x, w, ids):
    y = norm(x) + 1
    for _ in range(count):
        y += 1
    return norm(y)


def lookups_of_one_table(count, x, w, ids):
    table = F.normalize(x)
    return torch.stack([(table[ids] * x[:, None]).sum(-1) for _ in range(count)])


def products_of_one_matrix(count, x, w, ids):
    return torch.stack([F.linear(x.double(), x) for _ in range(count)])


def loss_through(steps, x, ids):
    candidates = torch.cat([column := ids[:, :1], others := ids[:, 1:]], 1)
    logits = steps((F.embedding(candidates, x) * x[:, None]).sum(-1))
    return logits.masked_fill(F.pad(others == column, (1, 0)), -torch.inf).log_softmax(1)[:, 0]


def losses_of_one_table(count, x, w, ids):
    return torch.stack([loss_through(lambda y: y * 2, x, ids).mean() for _ in range(count)])


def viewed(count, x):
    for _ in range(count):
        x = x[None]
        x = x[0]
    return x


def chains_of_views(count, x, w, ids):
    y = viewed(count, norm(viewed(count, x.half()).float())).half()
    losses = loss_through(lambda logits: viewed(count, logits), x, ids)
    for _ in range(count):
        losses = -losses
    return y, losses.mean()


def attentions_of_one_mask(count, x, w, ids):
    seen = ids[:, :1] >= ids[:, 0]
    for _ in range(count):
        x = x + (F.silu(x @ x.mT + w[:4]) * seen).tril() @ x @ w.diag()
    return x


def arguments(device="cpu"):
    return *leaves((4, 128), 128, device=device), torch.randint(4, (4, 3), device=device)


def lines_run(function, count, device):
    lines = 0

    def trace(frame, event, _):
        nonlocal lines
        lines += event == "line"
        return trace if frame.f_code.co_filename.startswith(COUNTED) else None

    def backend(module, _):
        before = sys.gettrace()
        sys.settrace(trace)
        try:
            assert rewrite_graph(module, Policy())
        finally:
            sys.settrace(before)
        return module.forward

    torch.compiler.reset()
    given = arguments(device)
    if function is slices_with_running_bounds:
        torch._dynamo.maybe_mark_dynamic(given[2], 0)
    torch.compile(function, backend=backend, fullgraph=True)(count, *given)
    return lines


@pytest.mark.parametrize(
    "function",
    [
        *(slices_of_one_tensor, slices_of_slices, slices_with_running_bounds),
        *(norms_of_one_weight, norms_of_one_total, gates_of_one_norm, gates_of_one_split),
        *(writes_between_norms, a_chain_in_place, lookups_of_one_table, products_of_one_matrix),
        *(losses_of_one_table, chains_of_views),
    ],
)
def test_each_further_step_costs_the_same(device, function):
    # Gains are weighed too, since `always` is off. The first run fills PyTorch's caches.
    _, few, more, most = (lines_run(function, count, device) for count in (10, 10, 20, 40))
    assert most - more < 2.03 * (more - few)


def test_each_further_attention_costs_the_same(device):
    _, few, more, most = (lines_run(attentions_of_one_mask, n, device) for n in (1, 3, 6, 12))
    assert most - more < 2.03 * (more - few)


@pytest.mark.parametrize(
    ("function", "replaced"),
    [
        (chains_of_views, ["layer_norm", "sampled_softmax_loss"]),
        (a_chain_in_place, ["layer_norm"] * 2),
    ],
)
def test_chains_longer_than_pythons_stack(function, replaced):
    rewritten = Rewritten(function, always=False)
    report = rewritten.assert_same(sys.getrecursionlimit() // 2, *arguments(), tolerance=1e-2)
    assert report.replaced == replaced
