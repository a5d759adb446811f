"""Tables that are sharded by rows, against the formulas on the whole table."""

import functools

import oracle
import pytest
import torch
from sharding import S0, S1, R, assert_matches, bytes_sent, leaf, own_rows, spread
from torch.distributed.tensor import DTensor

import fusegrad

WIDTH, NEGATIVES = 4, 3
# The table's placements and the batch's.
LAYOUTS = {
    "both split": (S0, S0),
    "one batch": (S0, R),
    "one table": (R, S0),
}
GRIDS = {
    "both split twice": ((S0, S0), (S0, S0)),
    "two tables": ((R, S0), (S0, S0)),
    "two batches": ((S0, S0), (S0, R)),
}
# Rows and batch size. Some ranks hold no row, no batch or no row that is named.
SIZES = [(1, 3), (41, 1), (5, 0)]
each_gradient = pytest.mark.parametrize("sparse", [False, True], ids=["dense", "sparse"])


class Layout:
    def __init__(self, mesh, table, batch):
        self.mesh, self.table, self.batch = mesh, table, batch
        self.whole = (R,) * mesh.ndim

    def assert_matches(self, call, *operands, sparse=False, named=None):
        """`call` takes a module of operators and the tensors, of which the table is the first."""

        def assert_names_the_rows(gradient, *_):
            rows = own_rows(gradient).tolist()
            held = gradient.to_local().to_sparse().coalesce().indices()
            assert [rows[each] for each in held[0]] == sorted({*named.flatten().tolist()} & {*rows})
            assert len(held) == 1

        operators = _SparseOperators() if sparse else fusegrad
        functions = [functools.partial(call, each) for each in (operators, oracle)]
        inspect = assert_names_the_rows if sparse else None
        return assert_matches(*functions, self.mesh, *operands, count=False, inspect=inspect)


class _SparseOperators:
    def __getattr__(self, name):
        return functools.partial(getattr(fusegrad, name), sparse=True)


@pytest.fixture(params=LAYOUTS)
def layout(request, mesh):
    return Layout(mesh, *LAYOUTS[request.param])


@pytest.fixture
def split(mesh):
    return Layout(mesh, S0, S0)


def check_lookup(at, rows, count, sparse, dtype=torch.float32, **options):
    ids = torch.randint(rows, (count, 2))
    at.assert_matches(
        lambda f, table, ids: f.embedding(ids, table, **options),
        (leaf(rows, WIDTH, dtype=dtype), at.table),
        (ids, at.batch),
        sparse=sparse,
        named=ids[ids != options.get("padding_idx", -1)],
    )


def check_bags(at, rows, count, sparse, **options):
    ids = torch.randint(rows, (count, 3))
    at.assert_matches(
        lambda f, table, ids: f.embedding_bag(ids, table, **options),
        (leaf(rows, WIDTH), at.table),
        (ids, at.batch),
        sparse=sparse,
        named=ids[ids != options.get("padding_idx", -1)],
    )


def check_dot(at, rows, count, sparse, **options):
    ids = torch.randint(rows, (count, NEGATIVES))
    at.assert_matches(
        lambda f, table, queries, ids: f.embedding_dot(queries, table, ids, **options),
        (leaf(rows, WIDTH), at.table),
        (leaf(count, WIDTH), at.batch),
        (ids, at.batch),
        sparse=sparse,
        named=ids[ids != options.get("padding_idx", -1)],
    )


def check_loss(at, rows, count, sparse, shares, tensors=None, **options):
    """`tensors` are further arguments, each with its placements."""

    def loss(f, table, queries, positives, negatives, *others):
        more = dict(zip(tensors, others, strict=True))
        return f.sampled_softmax_loss(queries, table, positives, negatives, **more, **options)

    tensors = tensors or {}
    positives = torch.randint(rows, (count,))
    negatives = torch.randint(rows, (NEGATIVES,) if shares else (count, NEGATIVES))
    counts = torch.ones(count, dtype=torch.bool)
    if "weights" in tensors:
        counts = (tensors["weights"][0] != 0) | tensors["weights"][0].requires_grad
    named = negatives if shares else negatives[counts].flatten()
    named = named if "positive_rows" in tensors else torch.cat([named, positives[counts]])
    at.assert_matches(
        loss,
        (leaf(rows, WIDTH), at.table),
        (leaf(count, WIDTH), at.batch),
        (positives, at.batch),
        (negatives, at.whole if shares else at.batch),
        *tensors.values(),
        sparse=sparse,
        named=named[named != options.get("padding_idx", -1)],
    )


CHECKS = {
    "lookup": check_lookup,
    "bags": check_bags,
    "dot": check_dot,
    "loss": functools.partial(check_loss, shares=False, reduction="sum"),
    "shared loss": functools.partial(check_loss, shares=True, reduction="sum"),
}


@each_gradient
@pytest.mark.parametrize("operator", CHECKS)
def test_every_layout(layout, operator, sparse):
    CHECKS[operator](layout, 7, 5, sparse, padding_idx=4)


@pytest.mark.four_ranks
@pytest.mark.parametrize("operator", CHECKS)
@pytest.mark.parametrize("placements", GRIDS.values(), ids=GRIDS)
def test_two_dimensions(grid, placements, operator):
    if grid.size() == 2:
        pytest.skip("needs four ranks")
    CHECKS[operator](Layout(grid, *placements), 7, 5, sparse=True, padding_idx=4)


@pytest.mark.four_ranks
@each_gradient
@pytest.mark.parametrize("operator", CHECKS)
def test_uneven_shards(split, operator, sparse):
    """Of four ranks, the last has no row and no batch."""
    CHECKS[operator](split, 9, 5, sparse)


@each_gradient
@pytest.mark.parametrize("operator", CHECKS)
@pytest.mark.parametrize("sizes", SIZES, ids=str)
def test_empty_shards(split, sizes, operator, sparse):
    CHECKS[operator](split, *sizes, sparse)


@each_gradient
def test_a_lookup_by_frequency(split, sparse):
    check_lookup(split, 3, 5, sparse, scale_grad_by_freq=True)


@each_gradient
def test_a_lookups_16_bit_gradient_is_rounded_once(split, sparse):
    check_lookup(split, 3, 200, sparse, torch.bfloat16)


@pytest.mark.parametrize(
    ("mode", "sparse", "dtype"),
    [
        ("sum", False, torch.float32),
        pytest.param("sum", True, torch.bfloat16, marks=pytest.mark.four_ranks),
        ("mean", False, torch.bfloat16),
        pytest.param("max", False, torch.float32, marks=pytest.mark.four_ranks),
    ],
    ids=str,
)
@pytest.mark.parametrize("form", ["rectangular", "jagged", "with ids left over"])
def test_bags(mesh, form, mode, sparse, dtype):
    def pooled(f, table, ids, *others):
        given = dict(zip(tensors, others, strict=True))
        return f.embedding_bag(ids, table, **given, **options)

    options = {"mode": mode, "padding_idx": 4, "include_last_offset": form.endswith("over")}
    # Many rows tie for a maximum, which must go to the first in the bag.
    table = leaf(9, WIDTH, dtype=dtype) if mode != "max" else leaf(9, WIDTH).detach().sign()
    ids = torch.randint(9, (5, 6) if form == "rectangular" else (30,))
    tensors = {} if form == "rectangular" else {"offsets": torch.tensor([0, 0, 1, 12, 12, 28])}
    tensors |= {"per_sample_weights": leaf(*ids.shape, dtype=dtype)} if mode == "sum" else {}
    if options["include_last_offset"]:
        ids[28:] = torch.tensor([-5, 99])
    operands = [(each, S0) for each in (table.requires_grad_(), ids, *tensors.values())]
    named = ids[(ids != 4) & (ids >= 0)]
    run = Layout(mesh, S0, S0).assert_matches(pooled, *operands, sparse=sparse, named=named)
    assert run.outputs == [S0]


def test_bags_by_frequency(split):
    check_bags(split, 3, 5, sparse=False, scale_grad_by_freq=True)


@each_gradient
def test_dots_split_by_columns(mesh, sparse):
    ids = torch.randint(7, (2, 5))
    Layout(mesh, S0, S1).assert_matches(
        lambda f, table, queries, ids: f.embedding_dot(queries, table, ids, normalize=True),
        *[(leaf(7, WIDTH), S0), (leaf(2, WIDTH), R), (ids, S1)],
        sparse=sparse,
        named=ids,
    )


@each_gradient
@pytest.mark.parametrize("shares", [False, True])
@pytest.mark.parametrize(
    ("reduction", "log_q_at", "has_rows", "trains_weights"),
    [("mean", R, False, False), ("none", S0, True, False), ("mean", S0, False, True)],
)
def test_the_losss_options(split, reduction, log_q_at, has_rows, trains_weights, shares, sparse):
    tensors = {
        "weights": (torch.tensor([2.0, 0.0, 1.0, 0.0, 0.0], requires_grad=trains_weights), S0),
        "log_q": (leaf(11).requires_grad_(trains_weights), log_q_at),
        **({"positive_rows": (leaf(5, WIDTH), S0)} if has_rows else {}),
    }
    options = {"normalize": True, "temperature": 0.5, "hit_logit": -0.5, "reduction": reduction}
    check_loss(split, 11, 5, sparse, shares, tensors, **options)


def inputs(mesh, rows, count=8, width=WIDTH):
    """A table, queries and ids. However many rows there are, each rank holds as many named ones."""
    ids = torch.arange(count * NEGATIVES).view(count, NEGATIVES) * 5 % 16 * (rows // 16)
    return [spread(each, mesh, S0) for each in (leaf(rows, width), leaf(count, width), ids)]


def call(operator, table, queries, ids, **options):
    if operator == "lookup":
        return fusegrad.embedding(ids, table, **options)
    if operator == "bags":
        return fusegrad.embedding_bag(ids, table, **options)
    if operator == "dot":
        return fusegrad.embedding_dot(queries, table, ids, **options)
    negatives = ids[:, 1:] if operator == "loss" else ids[:, 1]
    return fusegrad.sampled_softmax_loss(queries, table, ids[:, 0], negatives, **options)


@pytest.mark.parametrize("sparse", [False, pytest.param(True, marks=pytest.mark.four_ranks)])
@pytest.mark.parametrize("operator", CHECKS)
def test_the_bytes_follow_the_ids_and_not_the_table(mesh, operator, sparse):
    def sent(rows, count):
        tensors = inputs(mesh, rows, count, width=16)
        return bytes_sent(lambda: call(operator, *tensors, sparse=sparse).sum().backward())

    few = sent(64, 4)
    assert few == sent(2**14, 4)
    # Each id costs at most a row in each direction, and itself.
    assert 0 < few < sent(2**14, 16) <= 16 * NEGATIVES * (2 * 16 * 4 + 8)


@pytest.mark.parametrize("operator", CHECKS)
def test_a_row_that_no_id_names_is_not_read(mesh, operator):
    table, queries, ids = inputs(mesh, 32)
    # Every id names an odd row of the first rank's.
    ids = ids % 8 + 1
    with torch.no_grad():
        table.to_local()[::2] = torch.nan
    options = {} if operator in ("lookup", "bags") else {"normalize": True}
    result = call(operator, table, queries, ids, **options)
    result.sum().backward()
    assert result.full_tensor().isfinite().all()
    assert table.grad.full_tensor().isfinite().all()


@pytest.mark.parametrize("operator", CHECKS)
@pytest.mark.parametrize("bad", [-1, 16])
def test_a_bad_id_of_one_rank_raises_on_all(mesh, operator, bad):
    table, queries, ids = inputs(mesh, 16)
    if mesh.get_rank() == 1:
        ids.to_local()[0, 1] = bad
    with pytest.raises(IndexError, match=rf"must be in \[0, 16\), but holds {bad}"):
        call(operator, table, queries, ids)


@pytest.mark.parametrize("operator", ["loss", "shared loss"])
def test_a_query_of_weight_0_may_hold_anything(mesh, operator):
    def run(poisons):
        torch.manual_seed(0)
        table, queries, ids = inputs(mesh, 16)
        if poisons and mesh.get_rank() == 0:
            queries.to_local().detach()[0], ids.to_local()[0, 0] = torch.nan, 99
        loss = call(operator, table, queries, ids, weights=spread(torch.arange(8.0), mesh, S0))
        return [each.full_tensor() for each in (loss, *torch.autograd.grad(loss, (table, queries)))]

    assert all(map(torch.equal, run(poisons=True), run(poisons=False)))


@pytest.mark.parametrize("operator", CHECKS)
def test_second_derivatives(mesh, operator):
    def curvature(table, queries, ids):
        result = call(operator, table, queries, ids)
        (slope,) = torch.autograd.grad((result * result).sum(), table, create_graph=True)
        return torch.autograd.grad((slope * slope).sum(), table)[0]

    tensors = [each.double() if each.requires_grad else each for each in inputs(mesh, 16)]
    expected = curvature(*[oracle.exact(each.full_tensor()) for each in tensors])
    oracle.assert_rounded(curvature(*tensors).full_tensor(), expected, scale=1e3)


@pytest.mark.parametrize("operator", ["dot", "loss", "shared loss"])
def test_a_16_bit_table_beside_float32_queries(mesh, operator):
    table, queries, ids = inputs(mesh, 32)
    # Only the first rank holds a row that is named.
    tensors = table.detach().bfloat16().requires_grad_(), queries, ids % 8
    results = []
    for given in (tensors, [each.full_tensor().detach() for each in tensors]):
        with torch.autocast("cpu"):
            result = call(operator, given[0].requires_grad_(), *given[1:], sparse=True)
        results.append((result, *torch.autograd.grad(result.sum(), given[0])))
    for sharded, plain in zip(*results, strict=True):
        torch.testing.assert_close(sharded.full_tensor(), plain.to_dense())


def test_inference_with_tensors_from_outside(mesh):
    table, queries, ids = inputs(mesh, 16)
    named, log_q = (ids[:, 0], ids[:, 1:]), spread(leaf(16), mesh, S0)

    def results():
        yield fusegrad.embedding(ids, table, max_norm=100.0)
        yield fusegrad.embedding_bag(ids, table, sparse=True)
        yield fusegrad.sampled_softmax_loss(queries, table, *named, log_q=log_q, sparse=True)

    expected = [each.full_tensor() for each in results()]
    with torch.inference_mode():
        torch.testing.assert_close([each.full_tensor() for each in results()], expected)


@pytest.mark.parametrize("operator", CHECKS)
def test_nothing_of_a_shards_size_is_made_for_a_sparse_gradient(mesh, operator):
    """Its rows share their memory, and a copy of it would take terabytes."""
    _, queries, ids = inputs(mesh, 16)
    shard = torch.ones(WIDTH).expand(2**38, WIDTH)
    whole = {"shape": torch.Size([len(shard) * mesh.size(), WIDTH]), "stride": shard.stride()}
    table = DTensor.from_local(shard, mesh, [S0], **whole).requires_grad_()
    for _ in range(2):
        call(operator, table, queries, ids * (len(table) // 16), sparse=True).sum().backward()
    before, after = (float(fusegrad.optim.clip_grad_norm_(table, 0.125)) for _ in range(2))
    assert before > 0.25
    assert after == pytest.approx(0.125, rel=1e-4)


def test_max_norm(layout):
    table, ids = 3 * torch.randn(7, WIDTH), torch.tensor([6, 0, 3, 6, 1])
    sharded = spread(table, layout.mesh, layout.table)
    rows = fusegrad.embedding(spread(ids, layout.mesh, layout.batch), sharded, max_norm=1.0)
    assert torch.equal(rows.full_tensor(), torch.nn.functional.embedding(ids, table, max_norm=1.0))
    assert torch.equal(sharded.full_tensor(), table)
    tensors = (ids, layout.batch), (table, layout.table), (torch.tensor([0, 1, 2]), layout.batch)
    given = [spread(tensor, layout.mesh, at) for tensor, at in tensors]
    fusegrad.embedding_bag(*given, max_norm=0.5, include_last_offset=True)
    torch.nn.functional.embedding(ids[:2], table, max_norm=0.5)
    assert torch.equal(given[1].full_tensor(), table)
