"""The example's model and loss against their formulas."""

import math

import pytest
import torch
import torch.nn.functional as F
from inputs import calls_made

from hstu.loss import sampled_softmax_loss
from hstu.model import Layer, ModelConfig, Recommender, time_buckets
from hstu.operators import OPERATOR_NAMES, load_operators

CONFIG = ModelConfig(length=6, width=8, layers=2, heads=2, dropout=0.5)
ITEMS = torch.tensor([[3, 1, 4, 5, 9, 2]])
TIMES = torch.tensor([[0, 1, 1, 60, 4000, 90000]]) + 1_260_759_144


def build(name):
    torch.manual_seed(0)
    return Recommender(9, CONFIG, load_operators(name)).eval()


def test_time_buckets_resolve_seconds_and_stay_in_the_table():
    buckets = time_buckets(torch.tensor([[0, 1, 2, 100, 2**40]]) + 1_260_759_144)[0]
    assert buckets[:, 0].tolist() == [0, 4, 6, 26, 128]
    assert buckets.triu().count_nonzero() == 0


@pytest.mark.parametrize("name", OPERATOR_NAMES)
@pytest.mark.parametrize("first", [True, False])
def test_a_layer_matches_its_formula(name, first):
    torch.manual_seed(0)
    layer = Layer(CONFIG, load_operators(name)).double().eval()
    for parameter in layer.parameters():
        torch.nn.init.normal_(parameter)
    stream, update = torch.randn(2, 1, 6, 8, dtype=torch.float64)
    x = stream[0] if first else (stream + update)[0]
    buckets = time_buckets(TIMES)

    normed = F.layer_norm(x, (8,), layer.norm.weight, layer.norm.bias)
    u, v, q, k = F.silu(layer.projection(normed)).split(8, dim=1)
    attention = torch.zeros_like(x)
    for head in (slice(0, 4), slice(4, 8)):
        for i in range(6):
            for j in range(i + 1):
                bias = layer.position_bias.weight[i - j] + layer.time_bias.weight[buckets[0, i, j]]
                attention[i, head] += F.silu(q[i, head] @ k[j, head] + bias) / 6 * v[j, head]
    gated = F.layer_norm(attention, (8,), layer.gate.weight, layer.gate.bias) * u

    distances = (torch.arange(6)[:, None] - torch.arange(6)).clamp(min=0)
    terms = layer(stream, None if first else update, distances, buckets)
    torch.testing.assert_close(terms, (x[None], layer.output(gated)[None]))


@pytest.mark.parametrize("name", OPERATOR_NAMES)
def test_later_items_and_times_change_no_earlier_output(name):
    model = build(name)
    items, times = ITEMS.clone(), TIMES.clone()
    items[0, 3:], times[0, 3:] = 7, times[0, 3:] + 500
    before, after = model.encode(ITEMS, TIMES)[0], model.encode(items, times)[0]
    assert torch.equal(before[:3], after[:3])
    assert not torch.allclose(before[3], after[3])


def test_padding_changes_neither_scores_nor_loss():
    model = build("torch")
    items, positives = ITEMS * (torch.arange(6) < 3), torch.tensor([[1, 4, 5, 0, 0, 0]])
    padded = (items, TIMES, positives, torch.randint(1, 10, (1, 6, 4)))
    short = [tensor[:, :3] for tensor in padded]
    torch.testing.assert_close(model.score_next(*padded[:2]), model.score_next(*short[:2]))
    torch.testing.assert_close(model(*padded), model(*short))


def test_both_variants_start_from_the_same_state():
    torch.testing.assert_close(
        build("fusegrad").state_dict(), build("torch").state_dict(), rtol=0, atol=0
    )


def test_with_fusegrad_every_norm_is_fusegrads():
    calls = calls_made(lambda: build("fusegrad").encode(ITEMS, TIMES))
    names = [name for name in calls if "::" in name]
    assert [name for name in names if "norm_" in name or "layer_norm" in name] == [
        "fusegrad::layer_norm_forward",
        "fusegrad::norm_multiply_dropout_forward",
        "fusegrad::add_norm_forward",
        "fusegrad::norm_multiply_dropout_forward",
    ]


def test_with_fusegrad_every_table_gradient_is_fusegrads():
    loss = build("fusegrad")(ITEMS, TIMES, ITEMS.roll(-1), torch.randint(1, 10, (1, 6, 4)))
    names = calls_made(loss.backward)
    assert "aten::embedding_dense_backward" not in names
    # The items' table, and two of biases in each layer.
    assert names.count("fusegrad::embedding_dense_backward") == 5
    assert names.count("fusegrad::sampled_softmax_backward") == 1
    assert names.count("fusegrad::slices_backward") == 2


def test_the_gate_gets_u_as_a_slice_of_the_projection():
    model, strides = build("fusegrad"), []
    model.layers[0].gate.register_forward_pre_hook(lambda _, args: strides.append(args[1].stride()))
    model.encode(ITEMS, TIMES)
    assert strides == [(6 * 32, 32, 1)]


@pytest.mark.parametrize("normalize", [False, True])
@pytest.mark.parametrize("weights", [None, [2.0, 0.0, 0.5, 1.0]])
def test_the_loss_matches_its_formula(normalize, weights):
    torch.manual_seed(0)
    queries, table = torch.randn(4, 5).double(), torch.randn(6, 5).double()
    positives, negatives = [1, 0, 2, 3], [[2, 2, 5], [1, 3, 4], [2, 4, 0], [3, 3, 3]]

    def odds(query, item):
        return math.exp(query @ table[item] / (table[item].norm() if normalize else 1) / 0.5)

    losses = [
        math.log(1 + sum(odds(query, n) for n in row if n != positive) / odds(query, positive))
        for query, positive, row in zip(queries, positives, negatives, strict=True)
    ]
    shares = weights or [1] * 4
    expected = sum(loss * share for loss, share in zip(losses, shares, strict=True)) / sum(shares)
    actual = sampled_softmax_loss(
        queries,
        table,
        torch.tensor(positives),
        torch.tensor(negatives),
        temperature=0.5,
        normalize=normalize,
        weights=weights and torch.tensor(weights),
    )
    assert actual.item() == pytest.approx(expected, rel=1e-12)
