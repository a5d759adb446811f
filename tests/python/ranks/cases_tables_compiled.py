"""Tables that are sharded by rows, under `torch.compile`."""

import torch
from cases_sparse_shards import is_sparse
from cases_tables import call, inputs


def test_a_compiled_graph_is_whole(mesh):
    def model(table, _, ids):
        queries = call("lookup", table, None, ids[:, 0]) + call("bags", table, None, ids)
        return call("loss", table, queries, ids)

    tensors = inputs(mesh, 16, count=5)
    compiled = torch.compile(model, backend="aot_eager", fullgraph=True, dynamic=False)
    results = [function(*tensors) for function in (compiled, model)]
    gradients = [torch.autograd.grad((each * each).sum(), tensors[0])[0] for each in results]
    for first, second in (results, gradients):
        torch.testing.assert_close(first.full_tensor(), second.full_tensor())


def test_a_sparse_gradient_accumulates(mesh):
    table, *others = inputs(mesh, 16)
    (once,) = torch.autograd.grad(call("lookup", table, *others).sin().sum(), table)
    call("lookup", table, *others, sparse=True).sin().sum().backward()
    # The compiler looks at the gradient that the table already has.
    step = torch.compile(lambda: call("lookup", table, *others, sparse=True).sin(), backend="eager")
    step().sum().backward()
    assert is_sparse(table.grad)
    torch.testing.assert_close(table.grad.full_tensor(), 2 * once.full_tensor())
