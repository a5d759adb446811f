"""The masks: their layout, their statistics and their place in PyTorch's random state."""

import contextlib

import inputs
import oracle
import pytest
import torch
from inputs import random, seed_on
from torch.utils.checkpoint import checkpoint

import fusegrad
from fusegrad._core.native import prefer_plan
from ops import DROPOUTS
from ops.norm_multiply_dropout import gate


def gate_mask(shape, ratio, seed, device, dtype=torch.bfloat16, **options):
    x = torch.randn(shape, device=device).to(dtype)
    forward = torch.ops.fusegrad.norm_multiply_dropout_forward
    return forward(x, x, None, None, 1e-5, ratio, seed_on(device, seed), **options)[3].cpu()


with_each_dropout = pytest.mark.parametrize("drop", DROPOUTS.values(), ids=DROPOUTS)


def assert_gradient_follows_output(y, u):
    (d_u,) = torch.autograd.grad(y.sum(), u)
    assert torch.equal(d_u == 0, y == 0)
    assert 0.3 < (y == 0).float().mean() < 0.7


def test_first_byte_is_the_published_philox_vector(device):
    # Philox4x32-10 of zeros is 6627e8d5 e169c58d bc57ac4c 9b00dbd8; 0xc000 is ratio 0.75.
    assert gate_mask((1, 8), 0.75, 0, device).tolist() == [0b01001101]


@pytest.mark.parametrize("width", [1, 13, 50, 64, 1048])
@pytest.mark.parametrize("seed", [7, -(2**63), 2**63 - 1])
def test_mask_depends_on_seed_row_and_column_alone(device, width, seed):
    with fusegrad.portable():
        larger = oracle.unpack_mask(gate_mask((11, 1100), 0.4, seed, "cpu"), (11, 1100))
    for plan in ["", *inputs.PLANS[device]]:
        with prefer_plan(plan):
            mask = gate_mask((9, width), 0.4, seed, device)
        bits = oracle.unpack_mask(mask, (9, (width + 7) // 8 * 8))
        assert torch.equal(bits[:, :width], larger[:9, :width]), plan
        assert not bits[:, width:].any()
    alone = torch.ops.fusegrad.dropout_mask(seed_on(device, seed), 9, width, 0.4)
    assert torch.equal(alone.cpu(), mask)


@pytest.mark.parametrize("ratio", [0.001, 0.1, 0.5, 0.9])
def test_bits_are_independent_across_rows_columns_parts_and_seeds(device, ratio):
    def standardized(seed):
        mask = gate_mask((2048, 256), ratio, seed, device, concat_u=True, concat_x=True)
        kept = oracle.unpack_mask(mask, (2048, 768)).double()
        return (kept - (1 - ratio)) / (ratio * (1 - ratio)) ** 0.5

    bits = standardized(1)
    others = [torch.ones_like(bits), standardized(2), standardized(1 + 2**32), bits.roll(1, 0)]
    for other in others + [bits.roll(shift, 1) for shift in (1, 2, 8, 256)]:
        assert abs((bits * other).mean()) < 5 / bits.numel() ** 0.5


@with_each_dropout
def test_calls_differ_and_reseeding_repeats_them(device, drop):
    x, u = torch.randn(2, 16, 64, device=device)

    def two_calls():
        torch.manual_seed(5)
        return [drop(x, u) == 0 for _ in range(2)]

    first, second = two_calls()
    assert not torch.equal(first, second)
    assert all(map(torch.equal, two_calls(), [first, second]))
    with fusegrad.portable():
        assert all(map(torch.equal, two_calls(), [first, second]))


@with_each_dropout
@pytest.mark.parametrize("ratio", [0.0, 0.5, 1.0])
def test_without_training_nothing_is_dropped_or_drawn(device, drop, ratio):
    x = torch.randn(4, 8, device=device)
    torch.manual_seed(5)
    evaluated = drop(x, x, ratio, training=False)
    assert evaluated.all()
    assert torch.equal(evaluated, drop(x, x, 0.0))
    after = torch.rand(4, device=device)
    torch.manual_seed(5)
    assert torch.equal(after, torch.rand(4, device=device))


@with_each_dropout
def test_ratio_one_gives_zeros(device, drop):
    x, u = random((4, 20), device=device), random((4, 20), device=device)
    y = drop(x, u, 1.0)
    assert not any(each.any() for each in (y, *torch.autograd.grad(y.sum(), (x, u))))


@pytest.mark.parametrize("reentrant", [False, True])
@with_each_dropout
def test_checkpointing_replays_the_mask(device, drop, reentrant):
    x, u = random((16, 64), device=device), random((16, 64), device=device)
    y = checkpoint(drop, x, u, use_reentrant=reentrant)
    y.sum().backward()
    assert torch.equal(u.grad == 0, y == 0)
    assert (y == 0).any()


@pytest.mark.parametrize(
    ("drop", "budget", "reentrant", "portable"),
    [
        *[(drop, 0, None, False) for drop in DROPOUTS.values()],
        *[(drop, 1, reentrant, False) for drop in DROPOUTS.values() for reentrant in (False, True)],
        (gate, 0, None, True),
        (gate, 0.5, None, False),
    ],
)
def test_compiled_recomputation_replays_the_mask(device, drop, budget, reentrant, portable):
    def checkpointed(x, u):
        return checkpoint(drop, x, u, use_reentrant=reentrant)

    x, u = random((16, 64), device=device), random((16, 64), device=device)
    torch.compiler.reset()
    route = fusegrad.portable() if portable else contextlib.nullcontext()
    with route, torch._functorch.config.patch(activation_memory_budget=float(budget)):
        compiled = torch.compile(drop if reentrant is None else checkpointed, fullgraph=True)
        first, second = compiled(x, u), compiled(x, u)
        assert not torch.equal(first, second)
        assert_gradient_follows_output(first, u)


def test_two_compiled_calls_replay_their_own_masks_under_a_budget(device):
    x, u = random((16, 64), device=device), random((16, 64), device=device)
    twice = torch.compile(lambda x, u: (gate(x, u), gate(x, u)), fullgraph=True)
    with torch._functorch.config.patch(activation_memory_budget=0.0):
        first, second = twice(x, u)
        assert not torch.equal(first, second)
        assert_gradient_follows_output(second, u)


def test_two_compiled_calls_are_not_merged(device):
    def twice(x, u):
        forward = torch.ops.fusegrad.norm_multiply_dropout_forward
        return [forward(x, u, None, None, 1e-5, 0.5)[0] for _ in range(2)]

    x, u = random((16, 64), device=device), random((16, 64), device=device)
    first, second = torch.compile(twice, backend="aot_eager", fullgraph=True)(x, u)
    assert not torch.equal(first, second)
    assert_gradient_follows_output(second, u)


@with_each_dropout
def test_each_graph_replay_draws_a_new_mask(gpu, drop):
    x, u = random((64, 64), device=gpu), random((64, 64), device=gpu)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        y = drop(x, u)
        (d_u,) = torch.autograd.grad(y.sum(), u)
    masks = set()
    for _ in range(3):
        graph.replay()
        assert torch.equal(d_u == 0, y == 0)
        masks.add(tuple((y == 0).flatten().tolist()))
    assert len(masks) == 3


@pytest.mark.parametrize("steps", [0.25, 1, 2, 2**15, 2**15 + 1, 2**16 - 1, 2**16])
def test_draws_at_the_threshold_are_kept(device, steps):
    # Among so many draws, a 16-bit value occurs about eight times in each place of a byte.
    arguments = 2**12, 2**10, steps / 2**16
    with fusegrad.portable():
        expected = torch.ops.fusegrad.dropout_mask(seed_on(device, 3), *arguments)
    assert torch.equal(torch.ops.fusegrad.dropout_mask(seed_on(device, 3), *arguments), expected)
