"""Attention and padding on DTensors."""

import oracle
import pytest
import torch
from sharding import S0, S1, S2, P, R, assert_matches, leaf

import fusegrad


@pytest.mark.parametrize(("given", "used", "collectives"), [(S1, S1, 0), (R, R, 0), (S0, R, None)])
def test_a_jagged_batch_is_split_by_heads(mesh, given, used, collectives):
    def call(f):
        return lambda q, k, v, offsets, position, time, edges, times: f(
            q,
            k,
            v,
            offsets,
            4,
            position_bias=position,
            time_bias=time,
            time_edges=edges,
            times=times,
        )

    run = assert_matches(
        call(fusegrad.hstu_attention),
        call(oracle.hstu_attention),
        mesh,
        *[(leaf(7, 3, 4), given) for _ in range(3)],
        (torch.tensor([0, 3, 7]), R),
        (leaf(7), R),
        (leaf(3, 3), used),
        (torch.tensor([2, 9]), R),
        (torch.arange(7) ** 2, R),
    )
    assert run.outputs == [used]
    assert run.gradients[3:] == ([P, S1] if used == S1 else [R, R])
    assert collectives in (None, run.collectives)


@pytest.mark.parametrize(("given", "targets", "bias"), [(S0, S0, P), (S2, R, S0)])
def test_a_padded_batch_is_split_by_sequences_or_heads(mesh, given, targets, bias):
    def call(f):
        return lambda q, k, v, targets, bias: f(q, k, v, targets=targets, bias=bias)

    run = assert_matches(
        call(fusegrad.hstu_attention),
        call(oracle.hstu_attention),
        mesh,
        *[(leaf(3, 5, 2, 4), given) for _ in range(3)],
        (torch.tensor([2, 0, 1]), targets),
        (leaf(2, 5, 5), R if bias == P else bias),
    )
    assert run == ([given], [given] * 3 + [bias], 0)


def test_padding_is_split_along_a_row(mesh):
    offsets = (torch.tensor([0, 3, 4]), R)
    run = assert_matches(
        fusegrad.jagged.pad, oracle.pad, mesh, (leaf(4, 5), S1), offsets, max_length=3
    )
    assert run == ([S2], [S1], 0)
    run = assert_matches(
        fusegrad.jagged.unpad, oracle.unpad, mesh, (leaf(2, 3, 5), S2), offsets, total=4
    )
    assert run == ([S1], [S2], 0)
