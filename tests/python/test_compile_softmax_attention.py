"""The backend gives PyTorch's attention flags in place of masks and of repeated heads."""

import pytest
import torch
import torch.nn.functional as F
from compiling import Rewritten, leaves
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.checkpoint import checkpoint

import fusegrad

NAME = "scaled_dot_product_attention"
attend = F.scaled_dot_product_attention


def calls(rewritten):
    graphs = [each.graph for module in rewritten.modules for each in module.modules()]
    return [node for graph in graphs for node in graph.nodes if node.target is attend]


def has_mask(node):
    return node.kwargs.get("attn_mask", (*node.args, None)[3]) is not None


def distances(q, k):
    rows, columns = (torch.arange(each.size(2), device=q.device) for each in (q, k))
    return rows[:, None] - columns


def additive(seen, fill):
    return torch.zeros_like(seen, dtype=torch.float64).masked_fill(~seen, fill)


def repeated(x, times=2):
    batch, _, length, width = x.shape
    return x[:, :, None].expand(-1, -1, times, -1, -1).reshape(batch, -1, length, width)


# Each with the flag that replaces it, or None if it must stay.
MASKS = {
    "compared": (lambda d: d >= 0, True),
    "tril": (lambda d: torch.ones_like(d, dtype=torch.bool).tril().expand(2, 1, -1, -1), True),
    "infinite": (lambda d: additive(d >= 0, -torch.inf), True),
    "lowest": (lambda d: additive(d >= 0, torch.finfo(torch.float64).min), True),
    "wide window": (lambda d: (d >= 0) & (d < 6), True),
    "all true": (lambda d: d < 100, False),
    "window": (lambda d: (d >= 0) & (d < 5), None),
    "one ahead": (lambda d: d >= -1, None),
    "upper": (lambda d: d <= 0, None),
    "mild fill": (lambda d: additive(d >= 0, -5.0), None),
    "ones added": (lambda d: (d >= 0).double(), None),
    "slopes": (lambda d: additive(d >= 0, -torch.inf) - d, None),
    "first row for all": (lambda d: d[:1] >= 0, None),
    "one of two samples": (lambda d: torch.stack([d >= 0, d >= -1])[:, None], None),
}


@pytest.mark.parametrize("name", MASKS)
def test_a_mask_goes_only_if_a_flag_says_the_same(device, name):
    make, flag = MASKS[name]
    rewritten = Rewritten(lambda q, k, v: attend(q, k, v, make(distances(q, k)), scale=0.3))
    report = rewritten.assert_same(*leaves(*[(2, 2, 6, 8)] * 3, device=device))
    (call,) = calls(rewritten)
    assert report.replaced == [NAME] * (flag is not None)
    assert (has_mask(call), call.kwargs.get("is_causal")) == (flag is None, flag)


@pytest.mark.parametrize(("queries", "ahead", "goes"), [(3, 0, False), (3, 3, False), (1, 5, True)])
def test_fewer_queries_than_keys(device, queries, ahead, goes):
    rewritten = Rewritten(lambda q, k: attend(q, k, k, distances(q, k) >= -ahead))
    rewritten.assert_same(*leaves((2, 2, queries, 8), (2, 2, 6, 8), device=device))
    assert has_mask(*calls(rewritten)) != goes


def test_a_mask_that_depends_on_an_input_stays(device):
    rewritten = Rewritten(lambda q, kept: attend(q, q, q, (distances(q, q) >= 0) & kept))
    (q,) = leaves((2, 2, 6, 8), device=device)
    for length in (6, 4):
        assert not rewritten.assert_same(q, torch.arange(6, device=device) < length).replaced


def test_a_mask_that_is_changed_in_place_stays(device):
    def model(q):
        mask = distances(q, q) >= 0
        mask[0].fill_(True)
        return attend(q, q, q, mask)

    assert not Rewritten(model).assert_same(*leaves((2, 2, 6, 8), device=device)).replaced


def test_a_window_holds_when_the_length_outgrows_it(device):
    def model(q):
        return attend(q, q, q, (distances(q, q) >= 0) & (distances(q, q) < 6))

    rewritten = Rewritten(model, dynamic=True)
    for length in (5, 9):
        rewritten.assert_same(*leaves((2, 3, length, 8), device=device))


def test_the_result_keeps_its_layout_when_the_kernel_changes(device):
    def model(x):
        q = x.transpose(1, 2)
        # The CPU's fused kernel takes no mask of three dimensions.
        return attend(q, q, q, distances(q, q)[None] >= 0).view(4, 6, 8)

    rewritten = Rewritten(model, then="aot_eager")
    assert rewritten.assert_same(*leaves((2, 6, 2, 8), device=device)).replaced == [NAME]


def test_dropout_is_left_alone(device):
    rewritten = Rewritten(lambda q: attend(q, q, q, distances(q, q) >= 0, 0.5))
    rewritten(*leaves((2, 2, 6, 8), device=device))
    assert not rewritten.report.replaced


HEADS = {
    "expanded": (repeated, True),
    "interleaved": (lambda x: x.repeat_interleave(2, dim=1), True),
    "tiled": (lambda x: x.repeat(1, 2, 1, 1), False),
    "tiled by views": (lambda x: x[:, None].expand(-1, 2, -1, -1, -1).flatten(1, 2), False),
}


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("name", HEADS)
def test_repeated_heads_become_groups_where_a_fused_kernel_takes_them(device, name, dtype):
    repeat, are_groups = HEADS[name]
    rewritten = Rewritten(lambda q, k, v: attend(q, repeat(k), repeat(v), distances(q, k) >= 0))
    inputs = leaves((2, 4, 16, 8), (2, 2, 16, 8), (2, 2, 16, 8), device=device, dtype=dtype)
    rewritten.assert_same(*inputs, tolerance=1e-5 if dtype == torch.float32 else 2e-2)
    (call,) = calls(rewritten)
    has_kernel = not inputs[0].is_cuda or dtype == torch.bfloat16
    assert call.kwargs["is_causal"]
    assert call.kwargs["enable_gqa"] == (are_groups and has_kernel)
    if not inputs[0].is_cuda:
        assert "Flash" in rewritten(*inputs).grad_fn.name()


def test_groups_with_varying_lengths():
    def model(q, k):
        return attend(q, repeated(k), repeated(k), is_causal=True)

    rewritten = Rewritten(model, then="aot_eager", dynamic=True)
    for length in (5, 9):
        report = rewritten.assert_same(*leaves((2, 6, length, 8), (2, 3, length, 8)))
    assert report.replaced == [NAME]


def test_one_head_of_queries_is_still_broadcast():
    rewritten = Rewritten(lambda q, k: attend(q, repeated(k), repeated(k), is_causal=True))
    assert not rewritten.assert_same(*leaves((2, 1, 6, 8), (2, 2, 6, 8))).replaced


def test_heads_stay_repeated_where_the_model_picks_the_kernel():
    def layer(q, k):
        return attend(q, repeated(k), repeated(k), is_causal=True)

    def model(q, k):
        with sdpa_kernel(SDPBackend.MATH):
            return checkpoint(layer, q, k, use_reentrant=False)

    report = Rewritten(model).assert_same(
        torch.randn(2, 4, 6, 8), torch.randn(2, 2, 6, 8), tolerance=0
    )
    assert "sdpa_kernel" in report.left_alone[0].reason


def test_autocast_inside_the_graph(device):
    def model(q, k, v):
        with torch.autocast(q.device.type, torch.bfloat16):
            return attend(q, repeated(k), repeated(v.bfloat16()), distances(q, k) >= 0)

    shapes = (2, 4, 16, 8), (2, 2, 16, 8), (2, 2, 16, 8)
    rewritten = Rewritten(model)
    rewritten.assert_same(*leaves(*shapes, device=device, dtype=torch.float32), tolerance=2e-2)
    assert calls(rewritten)[0].kwargs["enable_gqa"]


def test_every_layer_of_a_llama_loses_its_mask_unless_there_is_padding(device):
    transformers = pytest.importorskip("transformers")
    sizes = {"vocab_size": 64, "hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 2}
    heads = {"num_attention_heads": 4, "num_key_value_heads": 2}
    config = transformers.LlamaConfig(**sizes, **heads, use_cache=False)
    llama = transformers.LlamaForCausalLM(config).to(device)
    tokens = torch.randint(64, (2, 16), device=device)
    rewritten = Rewritten(llama, skip={"rope", "gated", "linear_cross_entropy"})
    losses = [each(input_ids=tokens, labels=tokens).loss for each in (rewritten, llama)]
    ours, stock = ([each, *torch.autograd.grad(each, llama.parameters())] for each in losses)
    torch.testing.assert_close(ours, stock)
    assert [has_mask(each) for each in calls(rewritten)] == [False, False]
    assert fusegrad.explain(llama, tokens).replaced.count(NAME) == 2
    assert NAME not in fusegrad.explain(llama, tokens, attention_mask=tokens > 8).replaced
