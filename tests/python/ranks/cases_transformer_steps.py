"""`gated` and `rope` on DTensors."""

import oracle
import pytest
from sharding import S0, S1, S2, P, R, assert_matches, leaf
from torch.distributed.tensor import Shard

import fusegrad


@pytest.mark.parametrize(("given", "used"), [(S0, S0), (S2, S2), (R, R), (P, R)])
def test_gated_is_split_along_any_dimension(mesh, given, used):
    operands = [(leaf(3, 2, 5), given) for _ in range(2)]
    run = assert_matches(fusegrad.gated, oracle.gated, mesh, *operands, activation="gelu")
    assert run.outputs == [used]
    assert given == P or run.collectives == 0


@pytest.mark.parametrize(
    ("heads", "count", "tables", "of_tables"),
    [(S0, 3, S0, S0), (S0, 1, R, P), (S1, 3, R, P), (S2, 1, S1, S1)],
)
def test_rope_is_split_by_sequences_heads_or_positions(mesh, heads, count, tables, of_tables):
    operands = [(leaf(3, each, 5, 6), heads) for each in (4, 1)]
    operands += [(leaf(count, 5, 4), tables) for _ in range(2)]
    run = assert_matches(fusegrad.rope, oracle.rope, mesh, *operands)
    assert run == ([heads] * 2, [heads] * 2 + [of_tables] * 2, 0)


def test_rope_gathers_split_channels(mesh):
    operands = [(leaf(2, 2, 3, 4), Shard(3)) for _ in range(2)]
    operands += [(leaf(1, 3, 4), R) for _ in range(2)]
    assert assert_matches(fusegrad.rope, oracle.rope, mesh, *operands).outputs == [R, R]
