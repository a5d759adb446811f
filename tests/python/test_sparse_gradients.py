"""`sparse=True` on the dots and the loss: the formula's gradient, as the rows that were used."""

import contextlib
import functools

import oracle
import pytest
import torch
from tables import random_ids, random_rows, taking
from torch.utils.checkpoint import checkpoint

import fusegrad

ROWS, WIDTH, QUERIES = 60, 6, 5
ROUTES = ["", "sums=sorted chunk=4 digit=2", "portable"]
FORMS = {
    "dots": {},
    "unit dots": {"normalize": True},
    "own": {"normalize": True, "temperature": 0.5},
    "own with rows": {"reduction": "none"},
    "shared": {"normalize": True, "reduction": "sum"},
    "shared with rows": {"remove_hits": False},
}
each_form = pytest.mark.parametrize("form", FORMS)


class Case:
    """Query 1 of a loss is ignored, and the padding row is among the negatives."""

    def __init__(self, form, device, dtype=torch.float32, rows=ROWS):
        self.form, self.options = form, dict(FORMS[form])
        self.ids = random_ids((QUERIES, 4), min(rows, ROWS), device)
        self.ids[0, 2] = self.ids[0, 0]
        self.options["padding_idx"] = int(self.ids[0, 1])
        self.inputs = [random_rows((n, WIDTH), dtype, device) for n in (QUERIES, min(rows, ROWS))]
        if "rows" in form:
            self.inputs.append(random_rows((QUERIES, WIDTH), dtype, device))
        if "dots" not in form:
            weights = torch.tensor([1, 0, 2, 0.5, 1], dtype=oracle.wide(dtype), device=device)
            self.options["weights"] = weights
        if "rows" in form and rows == ROWS:
            self.options["log_q"] = torch.randn(rows, dtype=oracle.wide(dtype), device=device)

    def __call__(self, module, queries, table, rows=None, **options):
        options = self.options | options
        if "dots" in self.form:
            return module.embedding_dot(queries, table, self.ids, **options)
        negatives = self.ids[0, 1:] if "shared" in self.form else self.ids[:, 1:]
        return module.sampled_softmax_loss(
            queries, table, self.ids[:, 0], negatives, positive_rows=rows, **options
        )

    def used(self):
        ids = self.ids if "dots" in self.form else self.ids[[0, 2, 3, 4]]
        negatives = ids[0, 1:] if "shared" in self.form else ids[:, 1:].flatten()
        named = negatives.tolist() + ([] if "rows" in self.form else ids[:, 0].tolist())
        return sorted(set(named) - {self.options["padding_idx"]})

    def assert_first_order(self, out, roundings=0):
        twins = [oracle.exact(each).requires_grad_() for each in self.inputs]
        expected, incoming = self(oracle, *twins), torch.rand_like(out)
        expected.backward(incoming.double())
        out.backward(incoming)
        oracle.assert_rounded(out, expected, scale=4)
        table = self.inputs[1]
        assert table.grad.is_coalesced()
        assert table.grad.indices().tolist() == [self.used()]
        for each, twin in zip(self.inputs, twins, strict=True):
            oracle.assert_rounded(each.grad.to_dense(), twin.grad, scale=4, roundings=roundings)


@each_form
@pytest.mark.parametrize("route", ROUTES)
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32, torch.float64], ids=str)
def test_the_gradient_has_the_rows_that_count(device, form, route, dtype):
    case = Case(form, device, dtype)
    # Tensor cores take the slopes in the factors' precision.
    roundings = int("shared" in form and device == "cuda" and dtype == torch.bfloat16)
    with taking(route):
        case.assert_first_order(case(fusegrad, *case.inputs, sparse=True), roundings)


@each_form
def test_under_a_checkpoint_and_with_a_portable_backward(device, form):
    case = Case(form, device)
    run = functools.partial(case, fusegrad, sparse=True)
    case.assert_first_order(checkpoint(run, *case.inputs, use_reentrant=False))
    case = Case(form, device)
    out = case(fusegrad, *case.inputs, sparse=True)
    with fusegrad.portable():
        case.assert_first_order(out)


def test_autograd_takes_the_gradients_memory_and_it_stays_coalesced(device):
    table, made = torch.zeros(9, 2, device=device, requires_grad=True), []
    table.register_hook(lambda grad: made.append(grad.values().data_ptr()))
    fusegrad.embedding(torch.tensor([5, 1, 5], device=device), table, sparse=True).sum().backward()
    assert [table.grad.values().data_ptr()] == made
    assert table.grad.indices().tolist() == [[1, 5]]


def test_a_hook_on_grad_sees_it_coalesced(device):
    table, seen = torch.zeros(9, 2, device=device, requires_grad=True), []
    table.register_post_accumulate_grad_hook(lambda own: seen.append(own.grad.is_coalesced()))
    fusegrad.embedding(torch.tensor([5, 1, 5], device=device), table, sparse=True).sum().backward()
    assert seen == [True]


@pytest.mark.parametrize("way", ["replaced", "summed"])
def test_another_gradient_is_not_taken_for_coalesced(device, way):
    table, ids = torch.zeros(9, 2, device=device, requires_grad=True), torch.tensor([5, 1, 5])
    ids, repeating = ids.to(device), torch.zeros(9, 2, device=device, requires_grad=True)
    loss = fusegrad.embedding(ids, table, sparse=True).sum()
    if way == "summed":
        loss = loss + torch.embedding(table, ids, sparse=True).sum()
    else:
        torch.embedding(repeating, ids[::2], sparse=True).sum().backward()
        table.register_hook(lambda _: repeating.grad.clone())
    loss.backward()
    expected = [[2, 2], [4, 4]] if way == "summed" else [[2, 2]]
    assert table.grad.coalesce().values().tolist() == expected


@each_form
def test_second_order_with_queries_from_the_same_table(device, form):
    case = Case(form, device, torch.float64)
    case.options["padding_idx"] = None

    def second(module, **options):
        table = case.inputs[1]
        queries = module.embedding(case.ids[:, 3], table, **options).sin()
        out = case(module, queries, *case.inputs[1:], **options)
        (first,) = torch.autograd.grad(out.sin().sum(), table, create_graph=True)
        (again,) = torch.autograd.grad(first.to_dense().square().sum(), table)
        assert first.is_sparse == again.is_sparse == bool(options)
        return first.to_dense(), again.to_dense()

    torch.testing.assert_close(
        second(fusegrad, sparse=True), second(oracle), rtol=1e-10, atol=1e-10
    )


@pytest.mark.parametrize("form", ["own with rows", "shared with rows"])
def test_weights_and_log_q_get_their_gradients(device, form):
    case = Case(form, device, torch.float64)
    leaves = [*case.inputs, *(case.options[name].requires_grad_() for name in ("weights", "log_q"))]
    found = torch.autograd.grad(case(fusegrad, *case.inputs, sparse=True).sum(), leaves)
    expected = torch.autograd.grad(case(oracle, *case.inputs).sum(), leaves)
    assert [each.is_sparse for each in found] == [False, True, False, False, False]
    torch.testing.assert_close([each.to_dense() for each in found], list(expected))


@each_form
@pytest.mark.parametrize(
    "way", ["kernels", "portable", "autocast", "columns apart", "second order"]
)
def test_nothing_of_the_tables_size_is_made_or_read(device, form, way):
    """Its rows share their memory, and a copy of it would take terabytes."""
    rows, dtype = 2**38, torch.bfloat16 if way == "autocast" else torch.float32
    case = Case(form, device, rows=rows)
    case.ids += rows - ROWS
    case.options["padding_idx"] += rows - ROWS
    row = torch.randn(WIDTH, 2, dtype=dtype, device=device)[:, 0]
    row = row if way == "columns apart" else row.contiguous()
    case.inputs[1] = table = row.expand(rows, WIDTH).requires_grad_()
    contexts = {"portable": fusegrad.portable(), "autocast": torch.autocast(device, torch.bfloat16)}
    with contexts.get(way, contextlib.nullcontext()):
        out = case(fusegrad, *case.inputs, sparse=True)
        (grad,) = torch.autograd.grad(out.sum(), table, create_graph=way == "second order")
    assert (grad.shape, grad.dtype) == (table.shape, dtype)
    assert grad.indices().tolist() == [case.used()]


@pytest.mark.parametrize("route", ["", "portable"])
@pytest.mark.parametrize("form", ["own", "shared"])
def test_ignored_queries_may_hold_anything(device, form, route):
    case = Case(form, device)
    case.ids[1] = torch.tensor([-5, ROWS, 2**40, 3])
    with taking(route):
        case(fusegrad, *case.inputs, sparse=True).backward()
        assert case.inputs[1].grad.indices().tolist() == [case.used()]
        nothing = case(fusegrad, *case.inputs, sparse=True, weights=torch.zeros(5, device=device))
        (grad,) = torch.autograd.grad(nothing, case.inputs[1])
    assert not grad.values().any()
    assert "shared" in form or len(grad.values()) == 0


@pytest.mark.parametrize("route", ["", "portable"])
@pytest.mark.parametrize("form", ["dots", "own", "shared"])
def test_a_bad_id_is_named(form, route):
    case = Case(form, "cpu")
    case.ids[0, 3] = ROWS
    with taking(route), pytest.raises(IndexError, match=rf"in \[0, {ROWS}\), but holds {ROWS}"):
        case(fusegrad, *case.inputs, sparse=True)


@pytest.mark.parametrize("route", ["", "portable"])
@pytest.mark.parametrize("shape", [(0, 3), (3, 0)], ids=str)
def test_no_ids_give_no_rows(device, route, shape):
    queries, table = (random_rows((rows, WIDTH), device=device) for rows in (shape[0], ROWS))
    with taking(route):
        dots = fusegrad.embedding_dot(queries, table, random_ids(shape, ROWS, device), sparse=True)
        dots.sum().backward()
    assert table.grad.values().shape == (0, WIDTH)


def test_the_portable_operator_gives_the_tables_own_ids(device):
    case = Case("own", device)
    arguments = *case.inputs, case.ids[:, 0], case.ids[:, 1:], case.options["weights"]
    expected = torch.ops.fusegrad.sampled_softmax_forward(*arguments)
    with fusegrad.portable():
        found = torch.ops.fusegrad.sampled_softmax_forward(*arguments, sparse=True)
    assert torch.equal(found[1], expected[1])


def test_under_torch_func_the_gradient_is_dense(device):
    case = Case("own", device, torch.float64)
    found, expected = (
        torch.func.grad(lambda table, run=run: run(case.inputs[0], table))(case.inputs[1])
        for run in (functools.partial(case, fusegrad, sparse=True), functools.partial(case, oracle))
    )
    torch.testing.assert_close(found, expected)


@pytest.mark.parametrize("form", ["unit dots", "own"])
@pytest.mark.filterwarnings("error:Dynamo does not know")
def test_compiled(device, form):
    case = Case(form, device)
    torch.compiler.reset()
    run = torch.compile(lambda *inputs: case(fusegrad, *inputs, sparse=True), backend="aot_eager")
    case.assert_first_order(run(*case.inputs))


def test_the_same_bits_at_any_thread_count():
    queries, table = random_rows((700, 8)), random_rows((5000, 8))
    ids = random_ids((700, 100), 5000, skew="zipf")

    def gradient():
        dots = fusegrad.embedding_dot(queries, table, ids, normalize=True, sparse=True)
        (grad,) = torch.autograd.grad(dots.sum(), table)
        assert torch.equal(grad.indices()[0], ids.unique())
        return [grad.values()]

    oracle.assert_same_bits_at_any_thread_count(gradient)
