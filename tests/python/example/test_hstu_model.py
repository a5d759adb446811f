"""The example's model and loss against their formulas."""

import math
from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F
from inputs import calls_made

from hstu.config import ModelConfig
from hstu.layer import time_buckets
from hstu.loss import sampled_softmax_loss
from hstu.model import Recommender
from hstu.operators import OPERATOR_NAMES, load_operators
from hstu.sequences import Sequences

CONFIG = ModelConfig(length=5, width=8, layers=2, heads=2, dropout=0.5)
START = 1_260_759_144
BATCH = Sequences(
    items=torch.tensor([3, 1, 4, 5, 8, 2, 0, 7]),
    times=torch.tensor([0, 1, 1, 60, 4000, 7, 500, 510]) + START,
    positions=torch.tensor([0, 1, 2, 3, 4, 0, 0, 1]),
    next_items=torch.tensor([1, 4, 5, 8, 6, 0, 7, 3]),
    next_times=torch.tensor([1, 1, 60, 4000, 90000, 9, 510, 10**8]) + START,
    offsets=torch.tensor([0, 5, 6, 8]),
)
NEGATIVES = torch.arange(32).view(8, 4) % 9


def build(name, config=CONFIG):
    torch.manual_seed(0)
    return Recommender(9, config, load_operators(name)).eval()


def layer_by_formula(layer, x):
    def norm(rows):
        return F.layer_norm(rows, (8,), eps=1e-6)

    u, v, q, k = F.silu(norm(x) @ layer.in_weight).split(8, dim=1)
    attention = torch.zeros_like(x)
    for i, position in enumerate(BATCH.positions.tolist()):
        for j in range(i - position, i + 1):
            gap = max(int(BATCH.next_times[i] - BATCH.times[j]), 1)
            bias = layer.position_bias[j - i + 15] + layer.time_bias[int(math.log(gap) / 0.301)]
            for head in (slice(0, 4), slice(4, 8)):
                attention[i, head] += F.silu(q[i, head] @ k[j, head] + bias) / 16 * v[j, head]
    return x + (u * norm(attention)) @ layer.out_weight + layer.out_bias


def loss_by_formula(model):
    x = model.items.weight[BATCH.items] * math.sqrt(8) + model.positions.weight[BATCH.positions]
    for layer in model.layers:
        x = layer_by_formula(layer, x)
    odds = (F.normalize(x) @ F.normalize(model.items.weight).T / 0.05).exp()
    positives = BATCH.next_items[:, None]
    against = (odds.gather(1, NEGATIVES) * (positives != NEGATIVES)).sum(1, keepdim=True)
    return (against / odds.gather(1, positives)).log1p().mean()


def test_time_buckets_are_the_papers():
    gaps = torch.tensor([0, 1, 2, -2, 100, 86_400, 2**62])
    assert time_buckets(gaps).tolist() == [0, 0, 2, 2, 15, 37, 128]


@pytest.mark.parametrize("name", OPERATOR_NAMES)
def test_the_loss_and_every_gradient_match_the_formula(name, device):
    model = build(name).double()
    for parameter in model.parameters():
        torch.nn.init.normal_(parameter, std=0.5)
    expected = loss_by_formula(model)
    expected = expected, *torch.autograd.grad(expected, list(model.parameters()))
    actual = model.to(device)(Sequences(*(x.to(device) for x in BATCH)), NEGATIVES.to(device))
    actual = actual, *torch.autograd.grad(actual, list(model.parameters()))
    torch.testing.assert_close(actual, expected, rtol=1e-9, atol=1e-9, check_device=False)


@pytest.mark.parametrize("name", OPERATOR_NAMES)
def test_a_query_sees_no_later_item_and_no_other_user(name):
    model, items = build(name), BATCH.items.clone()
    items[3] = 7
    before = model.encode(BATCH)
    after = model.encode(BATCH._replace(items=items, next_items=BATCH.next_items * 0))
    assert (before != after).any(dim=1).nonzero().flatten().tolist() == [3, 4]


def test_both_variants_start_from_the_same_state():
    torch.testing.assert_close(
        build("fusegrad").state_dict(), build("torch").state_dict(), rtol=0, atol=0
    )


@pytest.mark.parametrize(("name", "fused"), [("torch", 0), ("fusegrad", 1)])
def test_only_fusegrads_variant_calls_fusegrad(name, fused):
    model = build(name)
    names = calls_made(lambda: model(BATCH, NEGATIVES).backward())
    assert names.count("fusegrad::hstu_layer_backward") == 2 * fused
    assert names.count("fusegrad::embedding_dense_backward") == 2 * fused
    assert names.count("fusegrad::sampled_softmax_backward") == fused


def test_a_head_too_large_to_fuse_still_computes_the_same():
    config = replace(CONFIG, width=257, heads=1, layers=1)
    plain, fused = (build(name, config)(BATCH, NEGATIVES) for name in OPERATOR_NAMES)
    torch.testing.assert_close(fused, plain)


@pytest.mark.parametrize("normalize", [False, True])
def test_the_loss_matches_its_formula(normalize):
    queries, table = torch.randn(4, 5).double(), torch.randn(6, 5).double()
    positives, negatives = [1, 0, 2, 3], [[2, 2, 5], [1, 3, 4], [2, 4, 0], [3, 3, 3]]

    def odds(query, item):
        return math.exp(query @ table[item] / (table[item].norm() if normalize else 1) / 0.5)

    losses = [
        math.log(1 + sum(odds(query, n) for n in row if n != positive) / odds(query, positive))
        for query, positive, row in zip(queries, positives, negatives, strict=True)
    ]
    ids = torch.tensor(positives), torch.tensor(negatives)
    actual = sampled_softmax_loss(queries, table, *ids, temperature=0.5, normalize=normalize)
    assert actual.item() == pytest.approx(sum(losses) / 4, rel=1e-12)
