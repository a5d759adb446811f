"""Attention between a pad and an unpad becomes one jagged call."""

import hstu_models
import pytest
import torch
import torch.nn.functional as F
from attention_graphs import Attending, options_of
from compiling import assert_same, leaves
from hstu_models import offsets_of, padded, unpadded
from torch.func import functional_call

import fusegrad
from fusegrad._compile.backend import backend
from fusegrad._compile.passes import Policy, rewrite_graph
from fusegrad._graph.values import KNOWN_VALUE, RELIED_ON
from fusegrad._ops.hstu_layer import Layer

one_graph = torch._dynamo.config.patch(
    capture_dynamic_output_shape_ops=True, capture_scalar_outputs=True
)


def of_parameters(model, *arguments):
    """A function of the model's parameters, so that their gradients are compared."""
    names, values = zip(*model.named_parameters(), strict=True)

    def function(*parameters):
        return functional_call(model, dict(zip(names, parameters, strict=True)), arguments)

    return function, values


def count(compiled, name):
    return sum(name in str(node.target) for node in compiled.nodes)


@one_graph
def test_research_layers_keep_their_tables_and_share_the_rest(device):
    model = hstu_models.ResearchEncoder().to(device, torch.float64)
    lengths, ids, times = hstu_models.research_batch(device=device)
    function, values = of_parameters(
        model, lengths, ids, model.items(ids).detach(), {"times": times}
    )
    compiled = Attending(function)
    compiled.assert_same(*values)
    first, second = compiled.calls
    assert options_of(first) == options_of(second) == "offsets mask position_bias time_bias"
    for name in ("mask", "times", "query_times", "time_edges"):
        assert getattr(first, name) is getattr(second, name)
    assert first.position_bias.op == first.time_bias.op == "placeholder"
    assert first.scale is None
    assert (count(compiled, "dense_to_jagged"), count(compiled, "to_padded_dense")) == (1, 1)
    assert count(compiled, "index_select") == count(compiled, "repeat") == 0


def test_an_option_lets_layers_recompute(monkeypatch):
    graphs, stack = [], hstu_models.ProductionStack(layers=1)

    def compiler(module, _):
        graphs.append(module.graph)
        return module.forward

    monkeypatch.setattr("fusegrad._compile.backend.inductor", lambda *_: compiler)
    torch.compiler.reset()
    options = {"fusegrad.recompute": True}
    torch.compile(stack, backend=backend, options=options)(*hstu_models.production_batch())
    target = torch.ops.fusegrad.hstu_layer_forward.default
    (call,) = graphs[0].find_nodes(op="call_function", target=target)
    assert Layer(*call.args).recompute is True


def test_a_mask_of_known_value_is_evaluated(device):
    layer = hstu_models.ResearchLayer(12, 2, 4, 6).to(device, torch.float64)
    offsets, x = torch.tensor([0, 3, 10], device=device), leaves((10, 12), device=device)[0]
    ones = torch.ones(7, 7, dtype=torch.float64, device=device)
    gappy = ones.tril() - torch.eye(7, device=device).roll(2, 0).tril()

    def function(x, visible):
        return layer(x, offsets, None, visible)[0]

    cases = {
        "causal offsets": ones.tril(),
        "causal offsets window=2": ones.tril().triu(-2),
        "offsets": ones,
        "causal offsets mask": gappy,
        None: ones.tril() / 2,
    }
    for options, visible in cases.items():
        compiled = Attending(function)

        def knowing(module, inputs, compiled=compiled, visible=visible):
            (node,) = [
                n for n, x in zip(module.graph.nodes, inputs, strict=False) if x.shape == (7, 7)
            ]
            node.meta[KNOWN_VALUE] = visible
            rewrite_graph(module, Policy(skip=frozenset(["hstu_layer"])))
            compiled.modules.append(module)
            assert RELIED_ON in node.meta
            return module.forward

        with one_graph:
            assert_same(
                torch.compile(function, backend=knowing), function, x, visible, tolerance=1e-9
            )
        assert [*map(options_of, compiled.calls)] == [options] * bool(options)


def attend_as_in_production(seen):
    def function(q, k, v, offsets, n, targets):
        total = q.shape[0]
        q, k, v = (
            padded(x.flatten(1), offsets, n).view(-1, n, 2, 3).transpose(1, 2) for x in (q, k, v)
        )
        mask = seen(n, offsets[1:] - offsets[:-1], targets)
        weights = F.silu(torch.einsum("bhid,bhjd->bhij", q, k) * 0.5) / n * mask.unsqueeze(1)
        return unpadded((weights @ v).transpose(1, 2).flatten(2), offsets, total)

    return function


def jagged_batch(lengths, targets, device):
    lengths, targets = (torch.tensor(each, device=device) for each in (lengths, targets))
    rows = leaves(*[(int(lengths.sum()), 2, 3)] * 3, device=device)
    return *rows, offsets_of(lengths), int(lengths.max()), targets


@pytest.mark.parametrize(("window", "context"), [(0, 0), (3, 4)])
def test_a_mask_from_lengths_and_targets_serves_every_length(window, context, device):
    def seen(n, lengths, targets):
        return hstu_models.seen_pairs(n, lengths, targets, window, context)

    compiled = Attending(attend_as_in_production(seen), dynamic=True)
    # Some have more targets than items, or fewer items than the context.
    compiled.assert_same(*jagged_batch([11, 7, 0, 2, 5], [3, 0, 0, 1, 9], device))
    compiled.assert_same(
        *jagged_batch([1, 13, 4, 3, 9, 6], [1, 5, 4, -(context < 2), 7, 2], device)
    )
    (call,) = compiled.calls
    assert (call.causal, call.window, call.context, call.scale) == (True, window, context, None)
    assert call.targets is not None
    assert call.mask is None
    assert not compiled.has_pairs(call.max_length.meta["example_value"])


def places(n, device):
    items = torch.arange(n, device=device)
    return items[:, None], items


def with_a_far_exception(n, lengths, targets):
    """It differs only in sequences that are far longer than this test's."""
    i, j = places(n, lengths.device)
    return hstu_models.seen_pairs(n, lengths, targets, 0, 0) & ((i != 3000) | (j != 17))


def by_comparisons(n, lengths, targets):
    (i, j), history = places(n, lengths.device), (lengths - targets)[:, None, None]
    return ((j <= i) & ((j < history) | (i == j))) * (j < lengths[:, None, None]).double()


def both_ways(n, lengths, targets):
    i, j = (x.minimum((lengths - targets)[:, None, None]) for x in places(n, lengths.device))
    return torch.eye(n, dtype=torch.bool, device=i.device) | (torch.where(i > j, i - j, j - i) > 0)


def targets_in_pairs(n, lengths, targets):
    (i, j), history = places(n, lengths.device), (lengths - targets)[:, None, None]
    return (j <= i) & ((j < history) | ((i - history) // 2 == (j - history) // 2))


def targets_off_by_one(n, lengths, targets):
    return hstu_models.seen_pairs(n, lengths, targets + 1, 0, 0)


@pytest.mark.parametrize(
    ("seen", "options"),
    [
        (by_comparisons, "causal offsets targets"),
        (both_ways, "offsets targets"),
        (with_a_far_exception, "causal offsets mask"),
        (targets_in_pairs, "causal offsets mask"),
        (targets_off_by_one, "causal offsets mask"),
    ],
)
def test_a_rule_must_be_proved(seen, options, device):
    compiled = Attending(attend_as_in_production(seen), dynamic=True)
    compiled.assert_same(*jagged_batch([11, 7, 0, 2, 5], [3, 0, 0, 1, 4], device))
    assert [*map(options_of, compiled.calls)] == [options]


def test_a_setting_that_a_proof_leans_on_is_guarded(device):
    def function(reach, *given):
        def seen(n, lengths, targets):
            i, j = places(n, lengths.device)
            return ((j <= i + reach - 20) & (j % 3 != 1) | (i == j))[None]

        return attend_as_in_production(seen)(*given)

    compiled = Attending(function, dynamic=True)
    for reach in (19, 23):
        compiled.assert_same(reach, *jagged_batch([11, 7, 0, 2, 5], [0] * 5, device))
    assert [*map(options_of, compiled.calls)] == ["causal offsets mask", "offsets mask"]


def test_a_factor_for_each_row(device):
    def function(q, k, v, gain, offsets):
        q, k, v, gain = (padded(each, offsets, 6) for each in (q, k, v, gain))
        return unpadded(F.silu(q @ k.mT).tril() * gain @ v, offsets, 9)

    compiled, offsets = Attending(function), torch.tensor([0, 2, 7], device=device)
    compiled.assert_same(*leaves((9, 3), (9, 3), (9, 4), (9, 1), device=device), offsets)
    assert [*map(options_of, compiled.calls)] == ["causal offsets"]


def test_a_sequence_that_fbgemm_would_cut_short_is_an_error():
    compiled = Attending(attend_as_in_production(by_comparisons))
    q, k, v, offsets, longest, targets = jagged_batch([4, 7], [1, 1], "cpu")
    with pytest.raises((ValueError, RuntimeError), match=r"lengths in \[0, 6\]"):
        compiled(q, k, v, offsets, longest - 1, targets)


def test_pads_that_our_call_cannot_stand_in_for(device):
    pad, unpad = fusegrad.jagged.pad, fusegrad.jagged.unpad

    def attend(q, k, v):
        return torch.einsum("bhij,bjhd->bihd", F.silu(torch.einsum("bihd,bjhd->bhij", q, k) + 1), v)

    def function(q, k, v, offsets, other):
        def dense(*fills, by=offsets):
            return (
                pad(q, offsets, 6, fills[0]),
                pad(k, by, 6, fills[1]),
                pad(v, offsets, 6, fills[2]),
            )

        whole = pad(torch.cat([q, k, v], -1), offsets, 6).chunk(3, -1)
        return (
            unpad(attend(*dense(2, 3, 0)), offsets, 9),
            unpad(attend(*whole), offsets, 9),
            unpad(attend(*dense(0, 0, 0)), offsets, 11),
            unpad(attend(*dense(0, 0, 1)), offsets, 9),
            unpad(attend(*dense(0, 0, 0, by=other)), offsets, 9),
            unpad(attend(*dense(0, 0, 0)), other, 9),
            attend(*dense(0, 0, 0)),
            unpad(attend(*dense(0, 0, 0)).transpose(1, 3), offsets, 9),
        )

    offsets, other = torch.tensor([[0, 2, 8, 9], [0, 4, 5, 9]], device=device)
    compiled = Attending(function)
    compiled.assert_same(*leaves(*[(9, 2, 6)] * 3, device=device), offsets, other)
    assert [*map(options_of, compiled.calls)] == ["offsets bias"] * 3 + ["bias"] * 5


@one_graph
def test_fbgemm_waits_once_for_each_set_of_lengths(device):
    def function(x, lengths, other):
        first, second = (unpadded(each, offsets_of(lengths)) for each in (x, x.sin()))
        third = unpadded(x, offsets_of(other))
        lengths -= 1
        return first * second, third, unpadded(x, offsets_of(lengths))

    lengths, other = torch.tensor([[2, 1, 3], [1, 1, 2]], device=device)
    compiled = Attending(function)
    compiled.assert_same(*leaves((3, 4, 2), device=device), lengths, other)
    calls = [node for node in compiled.nodes if "dense_to_jagged" in str(node.target)]
    assert [call.args[2] is not None for call in calls] == [False, True, False, False]
