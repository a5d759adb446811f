"""The tables, products and slices on DTensors."""

import oracle
import pytest
import torch
from sharding import S0, S1, S2, P, R, assert_matches, leaf, spread

import fusegrad


def run_embedding(mesh, ids_at, table_at, rows=7, shape=(3, 5), **options):
    operands = (torch.randint(rows, shape), ids_at), (leaf(rows, 5), table_at)
    return assert_matches(fusegrad.embedding, oracle.embedding, mesh, *operands, **options)


@pytest.mark.parametrize(
    ("ids", "table", "output", "gradient"),
    [(S0, R, S0, P), (S1, R, S1, P), (R, S1, S2, S1), (R, S0, P, S0), (R, R, R, R)],
)
@pytest.mark.parametrize("padding_idx", [None, 0, -2])
@pytest.mark.parametrize("by_frequency", [False, True])
def test_embedding(mesh, ids, table, output, gradient, padding_idx, by_frequency):
    run = run_embedding(mesh, ids, table, padding_idx=padding_idx, scale_grad_by_freq=by_frequency)
    assert run == ([output], [gradient], int(by_frequency and ids != R))


@pytest.mark.parametrize(("ids", "table"), [(S0, R), (R, S0)])
def test_embedding_with_an_empty_shard(mesh, ids, table):
    assert run_embedding(mesh, ids, table, rows=1, shape=(1,)).collectives == 0


@pytest.mark.parametrize("rows", [100, 4])
def test_rows_come_to_the_rank_that_names_them(mesh, rows):
    run = run_embedding(mesh, S0, S0, rows)
    assert (run.outputs, run.gradients) == ([S0], [S0])


@pytest.mark.parametrize(
    ("ids", "table"), [((S0, R), (R, S0)), ((R, R), (S0, S0)), ((R, R), (S1, S0))]
)
def test_embedding_on_two_dimensions(grid, ids, table):
    assert run_embedding(grid, ids, table, rows=5, padding_idx=3).collectives == 0


@pytest.mark.parametrize("bad", [-1, 7])
def test_an_id_that_no_rank_holds(mesh, bad):
    with pytest.raises(IndexError, match=rf"indices must be in \[0, 7\), but holds {bad}"):
        fusegrad.embedding(spread(torch.tensor([bad]), mesh, R), spread(leaf(7, 2), mesh, S0))


@pytest.mark.parametrize(("grad", "ids", "table"), [(S0, S0, P), (S1, R, P), (S2, R, S1)])
@pytest.mark.parametrize("by_frequency", [False, True])
def test_embedding_dense_backward(mesh, grad, ids, table, by_frequency):
    run = assert_matches(
        lambda *tensors: fusegrad.embedding_dense_backward(*tensors, 7, 2, by_frequency),
        lambda *tensors: oracle.embedding_dense_backward(*tensors, 7, 2, by_frequency),
        mesh,
        (leaf(3, 5, 3), grad),
        (torch.randint(7, (3, 5)), ids),
    )
    assert run == ([table], [grad], int(by_frequency and ids != R))


@pytest.mark.parametrize(("ids", "table", "output"), [(S0, R, S0), (R, S1, S1)])
@pytest.mark.parametrize("mode", ["mean", "max"])
def test_embedding_bag(mesh, ids, table, output, mode):
    operands = (torch.randint(7, (3, 5)), ids), (leaf(7, 5), table)
    run = assert_matches(fusegrad.embedding_bag, oracle.embedding_bag, mesh, *operands, mode=mode)
    assert (run.outputs, run.collectives) == ([output], 0)


@pytest.mark.parametrize(("ids", "table"), [(S0, R), (R, S1), (R, S0)])
def test_weighted_bags_with_offsets(mesh, ids, table):
    def pooled(operators):
        return lambda *t: operators.embedding_bag(*t[:3], mode="sum", per_sample_weights=t[3])

    operands = (torch.randint(7, (9,)), ids), (leaf(7, 5), table), (torch.tensor([0, 2, 7]), R)
    assert_matches(pooled(fusegrad), pooled(oracle), mesh, *operands, (leaf(9), ids))


@pytest.mark.parametrize("normalize", [False, True])
@pytest.mark.parametrize(("queries", "table", "ids"), [(S0, R, S0), (R, R, S1), (S1, S0, R)])
def test_embedding_dot(mesh, queries, table, ids, normalize):
    operands = (leaf(5, 4), queries), (leaf(7, 4), table), (torch.randint(7, (5, 3)), ids)
    run = assert_matches(
        fusegrad.embedding_dot, oracle.embedding_dot, mesh, *operands, normalize=normalize
    )
    assert (run.outputs, run.collectives) == ([ids], 0 if table == R else 3 + normalize)


@pytest.mark.parametrize("weights", [None, [1.0], [2.0, 1.0, 3.0, 0.0, 0.0]])
@pytest.mark.parametrize("table", [R, S0])
def test_sampled_softmax_loss(mesh, weights, table):
    def loss(operators):
        return lambda *given: operators.sampled_softmax_loss(
            *given[:4], weights=given[4] if weights else None, temperature=0.5, normalize=True
        )

    count = len(weights) if weights else 5
    operands = [(leaf(count, 4), S0), (leaf(7, 4), table)]
    operands += [(torch.randint(7, shape), S0) for shape in ((count,), (count, 3))]
    operands += [(torch.tensor(weights, requires_grad=True), S0)] if weights else []
    run = assert_matches(loss(fusegrad), loss(oracle), mesh, *operands)
    assert (run.outputs, run.collectives) == ([R], 1 if table == R else 11 if weights else 8)


@pytest.mark.parametrize(("reduction", "at"), [("mean", R), ("sum", R), ("none", S0)])
@pytest.mark.parametrize("shares", [False, True])
def test_sampled_softmax_loss_with_positive_rows_and_log_q(mesh, shares, reduction, at):
    def loss(operators):
        return lambda *given: operators.sampled_softmax_loss(
            *given[:4], positive_rows=given[4], log_q=given[5], reduction=reduction
        )

    operands = [(leaf(5, 4), S0), (leaf(7, 4), R), (torch.randint(7, (5,)), S0)]
    operands += [(torch.randint(7, (3,)), R) if shares else (torch.randint(7, (5, 3)), S0)]
    operands += [(leaf(5, 4), S0), (leaf(7).detach(), R)]
    assert assert_matches(loss(fusegrad), loss(oracle), mesh, *operands).outputs == [at]


# Shapes, placements, the product's placement and the number of collectives.
PRODUCTS = [
    ((3, 5), (5, 4), S0, R, S0, 0),
    ((3, 5), (5, 4), R, S1, S1, 0),
    ((3, 5), (5, 4), S1, S0, P, 0),
    ((3, 1), (1, 4), S1, R, P, 0),
    ((9, 2), (2, 3), S0, S1, S0, 2),
    ((3, 2, 5), (5,), S1, R, S1, 0),
    ((5,), (3, 5, 2), R, S2, S1, 0),
    ((1, 2, 5), (4, 3, 5, 2), R, S1, S1, 0),
    ((1, 2, 5), (3, 5, 2), S0, R, R, 1),
]


@pytest.mark.parametrize(("a", "b", "a_at", "b_at", "product", "collectives"), PRODUCTS)
def test_matmul(mesh, a, b, a_at, b_at, product, collectives):
    def gradients(grad, a, b):
        return torch.autograd.grad(a @ b, (a, b), grad, create_graph=True)

    operands = (leaf(*a), a_at), (leaf(*b), b_at)
    run = assert_matches(fusegrad.matmul, torch.matmul, mesh, *operands)
    assert (run.outputs, run.collectives) == ([product], collectives)
    grad = leaf(*(torch.empty(a) @ torch.empty(b)).shape), R if product == P else product
    assert_matches(fusegrad.matmul_backward, gradients, mesh, grad, *operands, count=False)


def test_a_masked_gradient(mesh):
    grad, a, b = torch.randn(3, 4), torch.randn(3, 5), torch.randn(5, 4)
    tensors = spread(grad, mesh, S0), spread(a, mesh, S0), spread(b, mesh, R)
    d_a, d_b = fusegrad.matmul_backward(*tensors, mask=(False, True))
    assert d_a is None
    oracle.assert_rounded(d_b.full_tensor(), a.double().T @ grad.double())


def test_dot(mesh):
    run = assert_matches(fusegrad.dot, torch.dot, mesh, (leaf(5), S0), (leaf(5), S0))
    assert run == ([P], [S0, S0], 0)


@pytest.mark.parametrize(
    ("placements", "output", "gradients"),
    [((S1, R, R), S1, [S1, P, P]), ((R, S0, S0), S2, [P, S0, S0]), ((S2, S1, R), P, [S2, S1, R])],
)
def test_linear(mesh, placements, output, gradients):
    operands = zip((leaf(2, 3, 5), leaf(7, 5), leaf(7)), placements, strict=True)
    run = assert_matches(fusegrad.linear, torch.nn.functional.linear, mesh, *operands)
    assert run == ([output], gradients, 0)


@pytest.mark.parametrize("placement", [S0, S1, P])
def test_slices(mesh, placement):
    ranges = slice(0, 4), slice(2, None, 2)
    run = assert_matches(
        lambda x: fusegrad.slices(x, -1, ranges),
        lambda x: tuple(x[:, each] for each in ranges),
        mesh,
        (leaf(3, 7), placement),
    )
    assert placement != S0 or run == ([S0, S0], [S0], 0)


@pytest.mark.parametrize("placement", [S0, S1])
@pytest.mark.parametrize("dtype", [torch.float32, torch.int64])
def test_slice_backward(mesh, placement, dtype):
    grad, where = torch.arange(9).view(3, 3).to(dtype), ([3, 7], 1, 1, 6, 2)
    expected = torch.ops.aten.slice_backward(grad, *where)
    out = spread(torch.ones_like(expected), mesh, S1)
    for options in ({}, {"out": out}):
        result = fusegrad.slice_backward(spread(grad, mesh, placement), *where, **options)
        assert torch.equal(result.full_tensor(), expected)
    assert result is out
