"""The backend finds lookups, their dot products, slices, products and ATen's gradients."""

import pytest
import torch
import torch.nn.functional as F
from compiling import Rewritten, leaves

import fusegrad

aten = torch.ops.aten

LOOKUPS = {
    "functional": lambda w, i: F.embedding(i, w),
    "padded": lambda w, i: F.embedding(weight=w, input=i, padding_idx=-2),
    "by frequency": lambda w, i: F.embedding(i, w, scale_grad_by_freq=True),
    "builtin": lambda w, i: torch.embedding(w, i.int(), 3),
    "indexed": lambda w, i: w[i - 4],
    "selected": lambda w, i: torch.index_select(w, dim=0, index=i.view(-1)),
    "vector": lambda w, i: w.sum(1).index_select(0, i.flatten()),
    "vector, indexed": lambda w, i: w.sum(1)[i],
}


@pytest.mark.parametrize("name", LOOKUPS)
def test_lookups(device, name):
    ids = torch.randint(7, (5, 9), device=device)
    report = Rewritten(LOOKUPS[name]).assert_same(*leaves((7, 4), device=device), ids)
    assert report.replaced == ["embedding"]


@pytest.mark.parametrize(
    "function",
    [
        lambda w, i: w[:, i],
        lambda w, i: w[i, i],
        lambda w, i: w.index_select(1, i),
        lambda w, i: F.embedding(i, w * 1, max_norm=0.5),
    ],
)
def test_other_indexing_is_left(function):
    assert Rewritten(function).assert_same(*leaves((7, 7)), torch.randint(7, (5,))).replaced == []


def unit(rows):
    return rows / torch.clamp(torch.linalg.norm(rows, ord=2, dim=-1, keepdim=True), min=1.5)


ROWS = {
    "plain": lambda w, i: F.embedding(i, w, padding_idx=2),
    "indexed": lambda w, i: w[i - 7],
    "normalize": lambda w, i: F.normalize(w[i], dim=-1, eps=1.5),
    "written out": lambda w, i: unit(F.embedding(i, w)),
    "no eps": lambda w, i: (rows := w[i]) / rows.norm(dim=-1, keepdim=True),
    "table first": lambda w, i: F.embedding(i, F.normalize(w, eps=1.5), 2),
}
DOTS = {
    "einsum": lambda q, e: torch.einsum("td,tnd->tn", q, e),
    "einsum, swapped": lambda q, e: torch.einsum("... n d, ... d -> ... n", [e, q]),
    "bmm": lambda q, e: torch.bmm(e, q.unsqueeze(-1)),
    "bmm, transposed": lambda q, e: q.unsqueeze(1).bmm(e.transpose(1, 2)).squeeze(1),
    "permuted": lambda q, e: torch.matmul(q[:, None], e.permute(0, 2, 1)),
    "mT": lambda q, e: q[:, None] @ e.mT,
    "sum": lambda q, e: (q[:, None] * e).sum(-1),
    "sum, kept": lambda q, e: torch.sum(e * q[:, None].expand(-1, 6, -1), dim=2, keepdim=True),
    "vecdot": lambda q, e: torch.linalg.vecdot(e, q[:, None]),
    "pairs": lambda q, e: (e * q[:, None].repeat(1, 6, 1)).sum(-1),
}


@pytest.mark.parametrize(
    ("rows", "dots"), [*((name, "sum") for name in ROWS), *(("normalize", name) for name in DOTS)]
)
def test_lookup_then_dot(device, rows, dots):
    rewritten = Rewritten(lambda q, w, i: DOTS[dots](q, ROWS[rows](w, i)))
    ids = torch.randint(7, (5, 6), device=device)
    report = rewritten.assert_same(*leaves((5, 4), (7, 4), device=device), ids)
    assert report.replaced == ["embedding_dot"]


def test_dots_of_any_rank_under_autocast(device):
    def logits(q, w, positives, negatives):
        with torch.autocast(device, torch.bfloat16):
            return (q * w[positives]).sum(-1), torch.einsum("bld,blnd->bln", q, w[negatives])

    tensors = leaves((2, 3, 8), (7, 8), device=device, dtype=torch.float32)
    ids = [torch.randint(7, shape, device=device) for shape in [(2, 3), (2, 3, 5)]]
    report = Rewritten(logits).assert_same(*tensors, *ids, tolerance=0.02)
    assert report.replaced == ["embedding_dot"] * 2


@pytest.mark.parametrize(
    "function",
    [
        lambda q, e: torch.einsum("td,tnd->nt", q, e),
        lambda q, e: torch.einsum("tn,tnd->td", q, e),
        lambda q, e: torch.einsum("nd,tnd->tn", q, e),
        lambda q, e: (q * e).sum(-1),
        lambda q, e: (q[:, None] * e).sum(1),
        lambda q, e: q[:, None] @ e,
        lambda q, e: q[:, None] @ e.transpose(0, 2),
        lambda q, e: (q[:, None] * F.normalize(e)).sum(-1),
        lambda q, e: (q[:, None] * F.normalize(e, p=1, dim=-1)).sum(-1),
        lambda q, e: (e * e).sum(-1),
    ],
)
def test_other_contractions_keep_their_lookup(function):
    rewritten = Rewritten(lambda q, w, i: function(q, w[i]))
    replaced = rewritten.assert_same(*leaves((4, 4), (7, 4)), torch.randint(7, (4, 4))).replaced
    assert "embedding" in replaced
    assert "embedding_dot" not in replaced


def test_channels_that_are_repeated_count_each_time():
    def function(q, w, i):
        return (q[:, None].expand(-1, 4, 3) * w[i].expand(-1, -1, 3)).sum(-1)

    report = Rewritten(function).assert_same(*leaves((4, 1), (7, 1)), torch.randint(7, (4, 4)))
    assert report.replaced == ["embedding"]


SLICES = {
    "columns": lambda x: [x[:, :3], x[:, 2:9], x[..., -2:]],
    "rows, with steps": lambda x: [x[::2], x[1::3], x[:2, :]],
    "narrow": lambda x: [x.narrow(1, 0, 4), torch.narrow(x, -1, 4, 8), aten.slice(x, 1, 3)],
    "from sizes": lambda x: [x[:, : x.shape[1] // 2], x[:, x.shape[1] // 3 : 2 * x.shape[0]]],
}


@pytest.mark.parametrize("name", SLICES)
@pytest.mark.parametrize("dynamic", [False, True])
def test_slices(device, name, dynamic):
    def function(x):
        return [each.sin() for each in SLICES[name](x)]

    rewritten = Rewritten(function, "aot_eager" if dynamic else "eager", dynamic=dynamic)
    assert rewritten.assert_same(*leaves((5, 12), device=device)).replaced == ["slices"]


@pytest.mark.parametrize(
    ("operator", "function", "shapes"),
    [
        ("matmul", lambda a, b: a @ b, [(3, 1, 4, 5), (2, 5, 6)]),
        ("matmul", lambda a, b: a.bmm(mat2=b), [(3, 4, 5), (3, 5, 6)]),
        ("linear", F.linear, [(3, 4, 5), (6, 5), (6,)]),
        ("linear", lambda b, x, w: torch.addmm(b, x, w), [(5,), (4, 5), (5, 5)]),
    ],
)
def test_products(device, operator, function, shapes):
    rewritten = Rewritten(lambda *tensors: function(*tensors))
    assert rewritten.assert_same(*leaves(*shapes, device=device)).replaced == [operator]


def test_only_awkward_products_are_taken(device):
    def products(vectors, matrices, x, weight):
        return vectors @ matrices, F.linear(x, weight), vectors[:2] @ matrices[:2]

    tensors = leaves(
        (2**16, 1, 16), (2**16, 16, 16), (1024, 512), (512, 512), device=device, dtype=torch.float32
    )
    report = fusegrad.explain(products, *tensors)
    assert report.replaced == ["matmul"]
    assert [each.operator for each in report.left_alone] == ["linear", "matmul"]


def test_atens_backward_operators(device):
    def gradients(grad, ids, a, b):
        return (
            aten.embedding_dense_backward(grad, ids, 7, 2, True),
            aten.slice_backward.default(grad, [5, 9], 1, 1, 9, 2),
            *aten.matmul_backward(grad, a, b, [True, True]),
            *aten.matmul_backward(grad, a, b, [False, True]),
        )

    grad, a, b = (each.detach() for each in leaves((5, 4), (5, 3), (3, 4), device=device))
    ids = torch.tensor([1, 1, 2, 6, 1], device=device)
    rewritten = Rewritten(gradients, "aot_eager")
    table, padded = grad.new_zeros(7, 4), grad.new_zeros(5, 9)
    table[1], table[6], padded[:, 1::2] = grad[ids == 1].mean(0), grad[3], grad
    expected = table, padded, grad @ b.T, a.T @ grad, None, a.T @ grad
    torch.testing.assert_close(rewritten(grad, ids, a, b), expected)
    names = ["embedding_dense_backward", "slice_backward", "matmul_backward", "matmul_backward"]
    assert rewritten.report.replaced == names


@pytest.mark.parametrize(
    "function",
    [
        lambda w, i, q: (w[i, :] * q[:, None]).sum(-1),
        lambda w, i, q: torch.linalg.vecdot(w[i, ...], q[:, None], dim=2),
        lambda w, i, q: w.index_select(-2, i.view(-1)).view(5, 9, 4) @ q[..., None],
        lambda w, i, q: q[:, None] @ torch.embedding(w, i, 99).permute(dims=(0, 2, 1)),
    ],
)
def test_rarer_spellings_of_rows(function):
    w, q = leaves((7, 4), (5, 4))
    report = Rewritten(function).assert_same(w, torch.randint(7, (5, 9)), q)
    assert report.replaced == ["embedding_dot"]


def test_slices_whose_bounds_depend_on_data_are_left():
    def function(x, count):
        end = count.item()
        return x[:1].sin(), x[:end].sin(), x[end:].cos(), x[2:].cos()

    with torch._dynamo.config.patch(capture_scalar_outputs=True):
        report = Rewritten(function, "aot_eager").assert_same(*leaves((4, 3)), torch.tensor(2))
    assert report.replaced == ["slices"]


def test_arguments_that_only_pytorch_accepts_are_left():
    rewritten = Rewritten(lambda grad: aten.slice_backward(grad, [4, 6], -1, 0, 6, 2))
    (finding,) = rewritten.assert_same(*leaves((1, 3))).left_alone
    assert "must have shape" in finding.reason
