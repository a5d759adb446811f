"""`embedding_bag`: any bags on every route, its edge cases, and its sparse gradient."""

import functools
import math
import re

import inputs
import oracle
import pytest
import tables
import torch
from hypothesis import given
from hypothesis import strategies as st
from samples import orders
from tables import taking
from torch.nn import functional

import fusegrad

MODES = ["sum", "mean", "max"]
each_mode = pytest.mark.parametrize("mode", MODES)
each_route = pytest.mark.parametrize("route", ["", "chunk=4", "portable"])
lengths = st.lists(st.integers(0, 9) | st.sampled_from([0, 31, 64, 257, 700]), max_size=6)


def powers_of_ten(device):
    """A sum's digits say how often it has each row."""
    return (10.0 ** torch.arange(4.0, device=device))[:, None].requires_grad_()


def draw_bags(data, rows, device):
    """The ids, and the options that divide them."""
    if data.draw(st.booleans()):
        shape = data.draw(st.integers(0, 4)), data.draw(st.sampled_from([0, 1, 3, 20, 300]))
        return tables.draw_ids(data, shape, rows, device), {}
    edges = torch.tensor([0, *data.draw(lengths)], device=device).cumsum(0)
    edges, ends = edges.to(data.draw(st.sampled_from(tables.ID_DTYPES))), data.draw(st.booleans())
    ids = tables.draw_ids(data, (int(edges[-1]) + 3 * ends,), rows, device)
    ids[int(edges[-1]) :] = -5
    return ids, {"offsets": edges if ends else edges[:-1], "include_last_offset": ends}


@given(data=st.data())
def test_matches_the_formula(device, data):
    rows, dtype = data.draw(tables.table_rows), data.draw(inputs.dtypes)
    ids, options = draw_bags(data, rows, device)
    mode = data.draw(st.sampled_from(MODES))
    weight = inputs.draw_tensor(data, (rows, data.draw(tables.widths)), dtype, device)
    factors = None
    if mode == "sum" and ids.numel() > 0:
        factors = inputs.draw_parameter(data, ids.shape, dtype, device)
    options |= {"mode": mode, "padding_idx": tables.draw_padding(data, rows)}
    options["scale_grad_by_freq"] = mode != "max" and data.draw(st.booleans())

    def pooled(operators):
        return lambda w, f: operators.embedding_bag(ids, w, per_sample_weights=f, **options)

    # The definition adds one term after another, and float64 shows the error of that.
    scale = max(1, ids.numel() ** 0.5, ids.numel() / 4 * (dtype == torch.float64))
    with taking(data.draw(tables.routes(device))):
        oracle.assert_matches(pooled(fusegrad), pooled(oracle), [weight, factors], scale=scale)


@each_route
@pytest.mark.parametrize(
    ("mode", "pooled", "gradient"),
    [
        ("sum", [0, 110, 0, 0, 1010], [0, 2, 1, 1]),
        ("mean", [0, 55, 0, 0, 505], [0, 1, 0.5, 0.5]),
        ("max", [0, 100, 0, 0, 1000], [0, 0, 1, 1]),
    ],
)
@pytest.mark.parametrize("left_over", [[], [2, -9, 99]])
def test_empty_bags_padding_and_ids_left_over(device, route, mode, pooled, gradient, left_over):
    table = powers_of_ten(device)
    table.detach()[0] = math.nan
    ids = torch.tensor([1, 2, 0, 3, 0, 1, *left_over], device=device)
    offsets = torch.tensor([0, 0, 2, 2, 3] + [6] * bool(left_over), device=device)
    options = {"mode": mode, "padding_idx": 0, "include_last_offset": bool(left_over)}
    with taking(route):
        y = fusegrad.embedding_bag(ids, table, offsets, **options)
        y.sum().backward()
    assert (y.flatten().tolist(), table.grad.flatten().tolist()) == (pooled, gradient)


@each_route
def test_strided_sample_weights_train_and_those_of_padding_are_not_read(device, route):
    table, ids = powers_of_ten(device), torch.tensor([[1, 0], [3, 2]], device=device)
    both = torch.tensor([[[2.0, 9], [math.nan, 9]], [[3, 9], [4, 9]]], device=device)
    factors = both.requires_grad_()[..., 0]
    with taking(route):
        y = fusegrad.embedding_bag(
            ids, table, mode="sum", per_sample_weights=factors, padding_idx=0
        )
        y.sum().backward()
    assert y.flatten().tolist() == [20, 3400]
    assert both.grad.tolist() == [[[10, 0], [0, 0]], [[1000, 0], [100, 0]]]
    assert table.grad.flatten().tolist() == [0, 2, 4, 3]


@each_route
def test_a_maximum_treats_ties_infinities_and_nan_as_pytorch_does(device, route):
    special = torch.tensor([math.nan, -math.inf, math.inf, 0, 0, 1], device=device)
    table = special[torch.randint(6, (9, 40))].requires_grad_()
    ids = torch.randint(9, (60,), device=device)
    offsets = torch.tensor([0, 1, 3, 5, 8, 8, 30], device=device)

    def results(function):
        y = function(ids, table, offsets, mode="max", padding_idx=4)
        return y, *torch.autograd.grad(y, table, torch.ones_like(y))

    with taking(route):
        actual = results(fusegrad.embedding_bag)
    expected = results(functional.embedding_bag)
    torch.testing.assert_close(actual, expected, rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=str)
def test_the_error_does_not_grow_with_a_bags_length(device, dtype):
    table = torch.full((2, 4), 0.1, dtype=dtype, device=device, requires_grad=True)
    ids = torch.ones(1_000_003, dtype=torch.int32, device=device)
    y = fusegrad.embedding_bag(ids, table, torch.tensor([0, 3], device=device))
    y.sum().backward()
    oracle.assert_rounded(y, table.double(), scale=0)
    oracle.assert_rounded(table.grad[1], torch.full_like(y[0], 2).double())


@each_route
@pytest.mark.parametrize("mode", ["sum", "mean"])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float64], ids=str)
def test_a_sparse_gradient_has_just_the_rows_of_the_bags(device, route, mode, dtype):
    ids = torch.tensor([7, 2, 7, 5, 9, 2, 7, 1], device=device)
    table = inputs.random((10, 6), dtype, device)
    factors = inputs.random((8,), dtype, device) if mode == "sum" else None
    options = {"mode": mode, "per_sample_weights": factors, "padding_idx": 5}
    options |= {"offsets": torch.tensor([0, 3, 3, 7], device=device), "include_last_offset": True}
    leaves = [table] if factors is None else [table, factors]
    with taking(route):
        y = fusegrad.embedding_bag(ids, table, **options)
        expected = torch.autograd.grad(y, leaves, y)
        fusegrad.embedding_bag(ids, table, **options, sparse=True).backward(y.detach())
    assert table.grad.is_coalesced()
    assert table.grad.indices().tolist() == [[2, 7, 9]]
    for leaf, dense in zip(leaves, expected, strict=True):
        oracle.assert_rounded(leaf.grad.to_dense(), dense.double())


def test_a_sparse_gradient_needs_nothing_of_the_tables_size(device):
    table = torch.ones(1, 4, device=device).expand(2**40, 4).requires_grad_()
    ids = torch.tensor([[2**39, 3], [3, 3]], device=device)
    (gradient,) = torch.autograd.grad(fusegrad.embedding_bag(ids, table, sparse=True).sum(), table)
    assert gradient.indices().tolist() == [[3, 2**39]]
    assert gradient.values().tolist() == [[1.5] * 4, [0.5] * 4]


def test_a_compiled_function_keeps_the_gradient_sparse():
    table = powers_of_ten("cpu")
    pool = torch.compile(fusegrad.embedding_bag, backend="aot_eager")
    pool(torch.tensor([[1, 3]]), table, sparse=True).sum().backward()
    assert table.grad.indices().tolist() == [[1, 3]]


@each_route
def test_frequencies_divide_the_gradient_at_every_order(device, route):
    ids, offsets = torch.tensor([1, 1, 3, 1, 3], device=device), torch.tensor([0, 2, 4]).to(device)
    tensors = [inputs.random(shape, torch.float64, device) for shape in [(4, 3), (5,)]]
    options = {"mode": "sum", "include_last_offset": True, "scale_grad_by_freq": True}

    def gradients(operators):
        pool = functools.partial(operators.embedding_bag, ids, offsets=offsets, **options)
        return list(orders(lambda w, f: (pool(w, per_sample_weights=f),), tensors, 3))

    with taking(route):
        actual = gradients(fusegrad)
    torch.testing.assert_close(actual, gradients(oracle))


@pytest.mark.parametrize("sparse", [False, True])
@pytest.mark.parametrize(("members", "left_over"), [(3, 3), (3, 5000), (3000, 5000)])
def test_ids_left_over_have_no_frequency(device, members, left_over, sparse):
    table = torch.ones(2, 1, device=device, requires_grad=True)
    ids = torch.arange(members + left_over, device=device) % 2
    options = {"mode": "sum", "include_last_offset": True, "scale_grad_by_freq": True}
    offsets = torch.tensor([0, members], device=device)
    fusegrad.embedding_bag(ids, table, offsets, sparse=sparse, **options).sum().backward()
    torch.testing.assert_close(table.grad.to_dense(), torch.ones_like(table))


def test_max_norm_shortens_only_rows_of_the_bags_and_may_do_so_before_backward(device):
    table, ids = powers_of_ten(device), torch.tensor([1, 2, 3, -9], device=device)
    pool = functools.partial(fusegrad.embedding_bag, ids, table, include_last_offset=True)
    first, second = (pool(torch.tensor([0, end], device=device), 5.0) for end in (1, 2))
    (first + second).sum().backward()
    torch.testing.assert_close(table.flatten(), table.new_tensor([1, 5, 5, 1000]))
    assert table.grad.flatten().tolist() == [0, 1.5, 0.5, 0]


def test_a_nested_input_brings_its_offsets(device):
    def nested(values):
        return torch.nested.nested_tensor_from_jagged(values, torch.tensor([0, 2, 2, 3]).to(device))

    ids = nested(torch.tensor([1, 2, 3], device=device))
    factors = torch.nested.nested_tensor_from_jagged(ids.values().float(), ids.offsets())
    y = fusegrad.embedding_bag(ids, powers_of_ten(device), mode="sum", per_sample_weights=factors)
    assert y.flatten().tolist() == [210, 0, 3000]


def test_autocast_keeps_the_tables_dtype(device):
    factors = torch.ones(1, 2, dtype=torch.bfloat16, device=device)
    ids, table = torch.tensor([[0, 3]], device=device), powers_of_ten(device)
    with torch.autocast(device):
        y = fusegrad.embedding_bag(ids, table, mode="sum", per_sample_weights=factors)
    assert (y.dtype, y.item()) == (torch.float32, 1001)


@each_route
@each_mode
def test_the_dispatcher_operator_skips_gaps_and_leaves_sums_unrounded(device, route, mode):
    table = torch.tensor([[256.0], [1.0]], device=device).bfloat16().requires_grad_()
    ids = torch.tensor([[0, -1, 1], [-1, -1, -1]], device=device)
    options = {"mode": MODES.index(mode), "wide": True, "has_gaps": True}
    with taking(route):
        y = torch.ops.fusegrad.embedding_bag_forward(table, ids, **options)[0]
        y.sum().backward()
    expected = {
        "sum": ([257, 0], [1, 1]),
        "mean": ([128.5, 0], [0.5] * 2),
        "max": ([256, 0], [1, 0]),
    }
    assert (y.flatten().tolist(), table.grad.flatten().tolist()) == expected[mode]


@pytest.mark.parametrize("route", ["", "portable"])
@pytest.mark.parametrize(
    ("offsets", "message"),
    [
        ([1, 2], "start at 0, but starts at 1"),
        ([0, 5], "be at most 4, but holds 5"),
        ([0, 3, 2], "not fall, but goes from 3 to 2"),
        ([0, -1], "not fall, but goes from 0 to -1"),
    ],
)
def test_bad_offsets_are_an_error_on_the_cpu(route, offsets, message):
    with taking(route), pytest.raises(ValueError, match=re.escape(f"offsets must {message}")):
        fusegrad.embedding_bag(torch.arange(4), torch.ones(4, 2), torch.tensor(offsets))
