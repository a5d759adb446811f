"""The norms on DTensors."""

import oracle
import pytest
import torch
from sharding import S0, S1, S2, P, R, assert_matches, leaf, spread
from torch.distributed.tensor.debug import CommDebugMode
from torch.distributed.tensor.experimental import implicit_replication
from torch.utils.checkpoint import checkpoint

import fusegrad

WIDTH = 12
# Each norm from a module of operators, and how many of its arguments have rows and do not.
NORMS = {
    "layer": (lambda ops, x, *rest: ops.layer_norm(x, (WIDTH,), *rest), 1, 2),
    "rms": (lambda ops, x, w: ops.rms_norm(x, (WIDTH,), w, 1e-6, weight_offset=1.0), 1, 1),
    "add": (lambda ops, *tensors: ops.add_norm(*tensors), 2, 2),
    "add_rms": (lambda ops, *tensors: ops.add_norm(*tensors, kind="rms"), 2, 1),
    "gate": (lambda ops, *given: ops.norm_multiply_dropout(*given, groups=3, concat_x=True), 2, 2),
}
each_norm = pytest.mark.parametrize("name", NORMS)


def run_norm(name, mesh, leading, rows, parameters=R, wrap=lambda call: call, **options):
    call, with_rows, without = NORMS[name]
    operands = [(leaf(*leading, WIDTH), rows) for _ in range(with_rows)]
    operands += [(leaf(WIDTH), parameters) for _ in range(without)]
    function = wrap(lambda *tensors: call(fusegrad, *tensors))
    return assert_matches(function, lambda *given: call(oracle, *given), mesh, *operands, **options)


@each_norm
@pytest.mark.parametrize(
    ("leading", "rows"), [((4,), S0), ((5, 3), S0), ((2, 3), S1), ((1, 3), S0), ((0,), S0)]
)
def test_split_rows_need_no_collective(mesh, name, leading, rows):
    run, (_, with_rows, without) = run_norm(name, mesh, leading, rows), NORMS[name]
    assert set(run.outputs) == {rows}
    assert run.gradients == [rows] * with_rows + [P] * without
    assert run.collectives == 0


@each_norm
@pytest.mark.parametrize(("rows", "parameters"), [(R, R), (S1, S0), (P, R), (S0, S0)])
def test_other_placements_are_redistributed(mesh, name, rows, parameters):
    run = run_norm(name, mesh, (5,), rows, parameters, incoming=(P,), count=False)
    assert set(run.outputs) == {S0 if rows == S0 else R}
    assert run.gradients[-1] == parameters


@pytest.mark.parametrize("rows", [(S0, S1), (S0, S0), (R, S1), (S1, S2)])
def test_two_dimensional_mesh(grid, rows):
    run = run_norm("add", grid, (3, 5), rows, (R, R))
    kept = tuple(R if each == S2 else each for each in rows)
    assert run.outputs == [kept, kept]
    assert run.gradients[-1] == tuple(R if each == R else P for each in kept)
    assert run.collectives == (2 if S2 in rows else 0)


def test_a_partial_sum_is_scattered_to_the_residual_rows(mesh):
    operands = (leaf(4, WIDTH), P), (leaf(4, WIDTH), S0)
    run = assert_matches(fusegrad.add_norm, oracle.add_norm, mesh, *operands)
    assert (run.outputs, run.collectives) == ([S0, S0], 1)


def test_every_normalized_dimension_is_gathered(mesh):
    run = assert_matches(
        lambda x: fusegrad.layer_norm(x, (4, 3)),
        lambda x: oracle.layer_norm(x, (4, 3)),
        mesh,
        (leaf(2, 4, 3, dtype=torch.bfloat16), S1),
    )
    assert run == ([R], [S1], 1)


@pytest.mark.parametrize(
    ("dim", "keepdim", "result"), [(0, False, S0), (0, True, S1), (1, False, R), (None, False, R)]
)
def test_var_mean(mesh, dim, keepdim, result):
    operand = leaf(4, 5, 3), S1
    run = assert_matches(
        fusegrad.var_mean, oracle.var_mean, mesh, operand, dim=dim, keepdim=keepdim
    )
    assert run == ([result, result], [S1], int(result == R))


def test_the_kernels_get_the_local_shards(mesh):
    x = spread(leaf(3 * mesh.size(), WIDTH), mesh, S0)
    with torch.autograd.profiler.profile(record_shapes=True) as recording:
        fusegrad.layer_norm(x, WIDTH).sum().backward()
    events = [each for each in recording.function_events if each.name.startswith("fusegrad::")]
    assert {(each.name, *each.input_shapes[0]) for each in events} == {
        ("fusegrad::layer_norm_forward", 3, WIDTH),
        ("fusegrad::layer_norm_backward", 3, WIDTH),
    }


def test_second_derivatives(mesh):
    def gradients(operators):
        def call(x, weight):
            y = operators.layer_norm(x, (WIDTH,), weight)
            return torch.autograd.grad(y, (x, weight), y * x, create_graph=True)

        return call

    operands = (leaf(5, WIDTH, dtype=torch.float64), S0), (leaf(WIDTH, dtype=torch.float64), R)
    assert_matches(gradients(fusegrad), gradients(oracle), mesh, *operands, count=False)


@pytest.mark.parametrize("residual", [S0, S1, R])
def test_add_norm_in_place(mesh, residual):
    def in_place(x, given):
        total = given.clone()
        return fusegrad.add_norm(x, total, inplace=True)[0], total

    operands = (leaf(5, WIDTH), S0), (leaf(5, WIDTH), residual)
    run = assert_matches(in_place, oracle.add_norm, mesh, *operands, count=False)
    assert run.outputs == [S0, residual]


def test_a_write_to_what_backward_reads_is_noticed(mesh):
    x, residual = (spread(leaf(4, WIDTH), mesh, S0).clone() for _ in range(2))
    normed, (y, total) = fusegrad.layer_norm(x, WIDTH), fusegrad.add_norm(x, residual)
    for unread in (x, residual, y):
        unread.mul_(2)
    y.sum().backward(retain_graph=True)
    total.mul_(2)
    for output in (normed, y):
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            output.sum().backward()


def test_a_write_to_a_total_that_has_no_gradient_is_noticed(mesh):
    x = spread(torch.randn(4, WIDTH), mesh, S0)
    y, total = fusegrad.add_norm(x, x, spread(leaf(WIDTH), mesh, R))
    total.mul_(5)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        y.sum().backward()


def dropped(name, ones, seed=None):
    """Ones after dropout at a ratio of a half, through an input with that as its gradient."""
    zeros = torch.zeros_like(ones)
    if name == "add":
        return fusegrad.add_norm(ones, zeros, dropout_ratio=0.5, seed=seed)[1]
    y = fusegrad.norm_multiply_dropout(zeros, ones, dropout_ratio=0.5, seed=seed, concat_u=True)
    return y[..., : ones.shape[-1]]


def assert_masks_follow_the_shards(mesh, placements, call):
    ones = spread(torch.ones(8, 4, 251, requires_grad=True), mesh, placements)
    y = call(ones)
    y.backward(torch.ones_like(y))
    assert torch.equal(ones.grad.to_local(), y.to_local())

    kept = y.to_local().detach().contiguous() / 2
    others = [torch.empty_like(kept) for _ in range(mesh.size())]
    torch.distributed.all_gather(others, kept)
    for rank, other in enumerate(others):
        place = zip(
            ones.placements, (mesh.mesh == rank).nonzero()[0], mesh.get_coordinate(), strict=True
        )
        if all(each == R or theirs == ours for each, theirs, ours in place):
            assert torch.equal(other, kept)
        else:
            assert abs((other == kept).float().mean() - 0.5) < 0.05
    assert abs(kept.mean() - 0.5) < 0.05
    return kept


@pytest.mark.parametrize("name", ["add", "gate"])
@pytest.mark.parametrize("placements", [(S0, S1), (R, S0), (S1, R), (R, R)])
@pytest.mark.parametrize("seeding", ["alike", "apart", "given", "given apart", "given as DTensor"])
def test_dropout_masks(grid, name, placements, seeding):
    torch.manual_seed(0 if seeding == "alike" else grid.get_rank())
    seed = None
    if seeding.startswith("given"):
        seed = torch.tensor([5 + grid.get_rank() * (seeding == "given apart")])
        seed = spread(seed, grid, (R, R)) if seeding.endswith("DTensor") else seed
    first, second = (
        assert_masks_follow_the_shards(grid, placements, lambda ones: dropped(name, ones, seed))
        for _ in range(2)
    )
    assert torch.equal(first, second) == (seed is not None)


@pytest.mark.parametrize(
    ("rows", "seed_is_placed", "count"), [(S0, False, 0), (R, False, 1), (R, True, 0)]
)
def test_only_replicas_exchange_a_seed(mesh, rows, seed_is_placed, count):
    ones, seed = torch.ones(4 * mesh.size(), WIDTH), torch.tensor([5])
    arguments = spread(ones, mesh, rows), spread(seed, mesh, R) if seed_is_placed else seed
    with CommDebugMode() as collectives:
        y = dropped("add", *arguments)
    assert collectives.get_total_counts() == count
    # The first shard has the mask of a single process.
    assert torch.equal(y.full_tensor()[:4], oracle.dropout(ones, 0.5, seed)[:4])


def test_checkpointing_draws_the_same_mask(mesh):
    def squared_over_two(ones):
        y = dropped("add", ones)
        return y * y.detach() / 2

    torch.manual_seed(mesh.get_rank())
    assert_masks_follow_the_shards(
        mesh, R, lambda ones: checkpoint(squared_over_two, ones, use_reentrant=False)
    )


@pytest.mark.parametrize("ratio", [0.0, 0.5])
def test_the_dispatcher_operators(mesh, ratio):
    x, u, weight, d_out = leaf(2, 5, WIDTH), leaf(2, 5, WIDTH), leaf(WIDTH), leaf(2, 5, WIDTH)
    given = spread(x, mesh, S1), spread(u, mesh, S1), spread(weight, mesh, R), None
    with torch.no_grad():
        y, *saved = torch.ops.fusegrad.norm_multiply_dropout_forward(*given, 1e-5, ratio)
        d_x, d_u, d_weight, d_bias = torch.ops.fusegrad.norm_multiply_dropout_backward(
            spread(d_out, mesh, R), *given, *saved, 1e-5, ratio, wanted=5
        )
    kept = oracle.unpack_mask(saved[-1].full_tensor(), x.shape) if ratio else 1
    twins = [oracle.exact(each) for each in (x, u, weight)]
    expected = oracle.norm_multiply_dropout(*twins) * kept / (1 - ratio)
    expected.backward(d_out.double())
    for result, truth in ((y, expected), (d_x, twins[0].grad), (d_weight, twins[2].grad)):
        oracle.assert_rounded(result.full_tensor(), truth, scale=4)
    assert (d_x.placements, d_weight.placements) == ((S1,), (P,))
    assert d_u.shape == d_bias.shape == (0,)


def compiled(call):
    torch.compiler.reset()
    return torch.compile(call, backend="aot_eager", fullgraph=True)


def test_compiled_with_an_empty_shard(mesh):
    run = run_norm("layer", mesh, (1,), S0, wrap=compiled, count=False)
    assert run.gradients == [S0, P, P]


def test_no_two_ranks_could_share_a_cached_graph(mesh):
    graphs = [None] * mesh.size()

    def backend(module, _):
        torch.distributed.all_gather_object(graphs, module.code)
        return module

    torch.compile(fusegrad.layer_norm, backend=backend)(spread(leaf(4, WIDTH), mesh, S0), WIDTH)
    assert len(set(graphs)) == mesh.size()


def test_compiled_dropout(grid):
    torch.manual_seed(grid.get_rank())
    call = compiled(lambda ones: dropped("gate", ones))
    first, second = (assert_masks_follow_the_shards(grid, (S0, R), call) for _ in range(2))
    assert not torch.equal(first, second)


def test_portable(mesh):
    with fusegrad.portable():
        assert run_norm("rms", mesh, (3,), S0).gradients == [S0, P]


def test_inference_mode(mesh):
    x = torch.randn(5, WIDTH)
    with torch.inference_mode():
        y = fusegrad.layer_norm(spread(x, mesh, S0), WIDTH)
    oracle.assert_rounded(y.full_tensor(), oracle.layer_norm(x.double(), (WIDTH,)))


def test_bad_arguments(mesh, grid):
    x, weight = torch.randn(4, WIDTH), torch.randn(WIDTH)
    rows = spread(x, mesh, S0)
    for arguments, message in (
        ((rows, rows, weight), "weight must be a DTensor"),
        ((x, rows), "x must be a DTensor"),
        ((rows, spread(x, grid, (R, R))), "residual must be on DeviceMesh"),
        ((rows, spread(x[:3], mesh, S0)), r"residual must have shape \[4, 12\], but has \[3, 12\]"),
    ):
        with pytest.raises(ValueError, match=f"add_norm: {message}"):
            fusegrad.add_norm(*arguments)


def test_implicit_replication(mesh):
    x, weight = torch.randn(4, WIDTH), leaf(WIDTH)
    with implicit_replication():
        fusegrad.layer_norm(spread(x, mesh, S0), WIDTH, weight).sum().backward()
    oracle.assert_rounded(weight.grad, oracle.normalize(x.double(), 1e-5).sum(0))
