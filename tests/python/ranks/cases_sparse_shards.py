"""What may be done to the sparse gradient of a DTensor, against the same in a single process."""

import pytest
import torch
from sharding import S0, S1, R, leaf, spread

import fusegrad

ROWS, WIDTH = 9, 4


def whole(tensor):
    tensor = tensor.full_tensor() if hasattr(tensor, "full_tensor") else tensor
    return tensor.detach().to_dense()


def assert_same(sharded, plain):
    torch.testing.assert_close(whole(sharded), whole(plain), rtol=1e-12, atol=1e-12)


def is_sparse(gradient):
    return "SparseShard(tensor(indices" in repr(gradient.to_local())


def twin_tables(mesh, placement=S0):
    """Each with a function that adds a batch's gradient to it."""
    table = leaf(ROWS, WIDTH, dtype=torch.float64)

    def with_backward(table, place):
        def backward(ids, sparse=True, scale=lambda loss: loss):
            rows = fusegrad.embedding(place(torch.tensor(ids)), table, sparse=sparse)
            scale(rows.sin().sum()).backward()

        return table, backward

    sharded = with_backward(spread(table, mesh, placement), lambda ids: spread(ids, mesh, S0))
    return sharded, with_backward(table, lambda ids: ids)


@pytest.mark.parametrize("placement", [S0, S1, R])
@pytest.mark.parametrize("uses", [(True, True), (True, False), (False, True)], ids=str)
def test_gradients_accumulate(mesh, placement, uses):
    (sharded, _), (plain, _) = twins = twin_tables(mesh, placement)
    for _, backward in twins:
        for ids, sparse in zip(([0, 8, 8], [8, 1, 2, 3, 1]), uses, strict=True):
            backward(ids, sparse)
    assert_same(sharded.grad, plain.grad)
    assert is_sparse(sharded.grad) == all(uses)


@pytest.mark.parametrize("foreach", [False, True])
def test_pytorchs_clipping_and_sgd(mesh, foreach):
    (sharded, _), (plain, _) = twins = twin_tables(mesh)
    norms = []
    for table, backward in twins:
        optimizer = torch.optim.SGD([table], lr=0.5, foreach=foreach)
        for ids in ([0, 8, 8], [1, 0]):
            optimizer.zero_grad(set_to_none=False)
            for _ in range(2):
                backward(ids, sparse=table is sharded)
            norms.append(torch.nn.utils.clip_grad_norm_([table], 0.1, foreach=foreach))
            optimizer.step()
    assert is_sparse(sharded.grad)
    assert_same(torch.stack(norms[:2]), torch.stack(norms[2:]))
    assert_same(sharded, plain)


def test_a_write_that_would_be_lost_raises(mesh):
    (table, backward), _ = twin_tables(mesh)
    backward([0, 8])
    for write in (lambda grad: grad.fill_(1), lambda grad: grad[:, :1].zero_()):
        with pytest.raises(ValueError, match="cannot write to the sparse gradient of a DTensor"):
            write(table.grad)


def test_a_table_whose_columns_are_split_is_not_gathered_for_a_sparse_gradient(mesh):
    tensors = [(leaf(2, WIDTH), S0), (leaf(ROWS, WIDTH), S1), (torch.zeros(2, 1).long(), S0)]
    with pytest.raises(ValueError, match=r"sparse=True needs weight placed as \(Replicate"):
        fusegrad.embedding_dot(*[spread(t, mesh, at) for t, at in tensors], sparse=True)
