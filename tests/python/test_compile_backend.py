"""The backend by its name, through Inductor, among the other settings of `torch.compile`."""

import os
import subprocess
import sys

import oracle
import pytest
import torch
import torch.nn.functional as F
from compiling import Rewritten, assert_same, leaves
from inputs import kernels_run
from language_models import tiny
from padded_hstu import ModelConfig, Recommender
from torch.utils.checkpoint import checkpoint

import fusegrad

ALWAYS = {"fusegrad.always": True}


@pytest.fixture(autouse=True)
def _fresh_compiler():
    torch.compiler.reset()


def gate(x, u, ratio=0.5):
    return F.dropout(F.layer_norm(x, x.shape[-1:]) * u, ratio)


def assert_mask_matches_backward(function, device):
    x, u = leaves((64, 32), (64, 32), device=device, dtype=torch.float32)
    masks = []
    for _ in range(4):
        torch.compiler.cudagraph_mark_step_begin()
        y = function(x, u)
        (d_u,) = torch.autograd.grad(y.sum(), u)
        masks.append(y != 0)
        assert 0.4 < masks[-1].float().mean() < 0.6
        torch.testing.assert_close(d_u, 2 * F.layer_norm(x, [32]) * masks[-1])
    assert len({tuple(mask.flatten().tolist()) for mask in masks}) == len(masks)


def test_one_graph_serves_every_row_count(device):
    class Block(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.table, self.norm = torch.nn.Embedding(9, 8), torch.nn.LayerNorm(8, eps=0.1)
            self.eps = 0.2

        def forward(self, ids, u):
            x = self.norm(self.table(ids[:, 0])) * u
            x = x * (x.pow(2).mean(-1, keepdim=True) + self.eps).rsqrt()
            return torch.einsum("td,tnd->tn", x, self.table(ids))

    block = Block().to(device, torch.float64)
    compiled = torch.compile(
        block, backend="fusegrad", dynamic=True, fullgraph=True, options=ALWAYS
    )
    for rows, stance in [(5, "default"), (9, "fail_on_recompile"), (300, "fail_on_recompile")]:
        tensors = torch.randint(9, (rows, 3), device=device), *leaves((rows, 8), device=device)
        with torch.compiler.set_stance(stance):
            assert_same(compiled, block, *tensors, tolerance=1e-9)
    names = ["embedding_dense", "norm_multiply_dropout", "layer_norm", "embedding_dot"]
    ran = kernels_run(lambda: compiled(*tensors).sum().backward())
    assert {f"{name}_backward" for name in names} <= ran
    block.eps = 0.7
    assert_same(compiled, block, *tensors, tolerance=1e-9)


def test_sizes_that_depend_on_data():
    def function(x, table, ids):
        kept = (ids[:, 0] > 2).nonzero()[:, 0]
        return (F.layer_norm(x[kept], [4])[:, None] * table[ids[kept]]).sum(-1)

    with torch._dynamo.config.patch(capture_dynamic_output_shape_ops=True):
        rewritten = Rewritten(function, "aot_eager")
        report = rewritten.assert_same(*leaves((9, 4), (7, 4)), torch.randint(7, (9, 3)))
    assert {"layer_norm", "embedding_dot"} <= set(report.replaced)


@pytest.mark.parametrize("how", ["plain", "budget", "reentrant", "not reentrant"])
def test_backward_has_the_mask_of_forward(device, how):
    def function(x, u):
        if how in ("plain", "budget"):
            return gate(x, u)
        return checkpoint(gate, x, u, use_reentrant=how == "reentrant")

    compiled = torch.compile(function, backend="fusegrad", fullgraph=True)
    with torch._functorch.config.patch(activation_memory_budget=0.0 if how == "budget" else 1.0):
        assert_mask_matches_backward(compiled, device)
        tensors = leaves((64, 32), (64, 32), device=device, dtype=torch.float32)
        assert "norm_multiply_dropout_forward" in kernels_run(lambda: compiled(*tensors))


def test_cuda_graphs_draw_a_new_mask_at_each_replay(gpu):
    from torch._dynamo.utils import counters
    from torch._inductor.cudagraph_trees import get_manager

    def step(x, u, table, ids):
        return torch.einsum("td,tnd->tn", gate(x, u, 0.0) + table[ids[:, 0]], table[ids])

    skips = counters["inductor"]["cudagraph_skips"]
    settings = {"backend": "fusegrad", "mode": "reduce-overhead", "fullgraph": True}
    assert_mask_matches_backward(torch.compile(gate, **settings), gpu)
    compiled = torch.compile(step, **settings)
    for _ in range(4):
        torch.compiler.cudagraph_mark_step_begin()
        tensors = leaves((64, 32), (64, 32), (50, 32), device=gpu, dtype=torch.float32)
        assert_same(
            compiled, step, *tensors, torch.randint(50, (64, 9), device=gpu), tolerance=1e-5
        )
    assert sum(map(len, get_manager(0, create_if_none_exists=False).roots.values())) >= 2
    assert counters["inductor"]["cudagraph_skips"] == skips


@pytest.mark.parametrize(
    ("module", "options"),
    [(torch, {}), (torch, ALWAYS), (fusegrad, {})],
    ids=["", "always", "ours"],
)
def test_the_norm_is_of_the_value_that_is_returned(device, module, options):
    def block(module, choice, a, b, weights, bias):
        pre = torch.where(
            choice, torch.addmm(bias, a, weights[0]), torch.addmm(bias, b, weights[1])
        )
        var, mean = module.var_mean(pre, -1, correction=0, keepdim=True)
        normed = (pre - mean) * torch.rsqrt(var + 1e-5)
        return pre, normed, torch.addmm(bias, pre, weights[2]), pre + normed.sum(-1, keepdim=True)

    shapes = [(200, 32), (200, 32), (3, 32, 32), (32,)]
    tensors = [torch.randn(shape, device=device).mul(0.4).half() for shape in shapes]
    choice = torch.rand(200, 1, device=device) < 0.5
    expected = block(oracle, choice, *(each.double() for each in tensors))
    actual = torch.compile(block, backend="fusegrad", options=options)(module, choice, *tensors)
    for value, truth in zip(actual, expected, strict=True):
        torch.testing.assert_close(value.double(), truth, rtol=2e-3, atol=2e-2)
    truth = oracle.normalize(actual[0].double(), 1e-5)
    torch.testing.assert_close(actual[1].double(), truth, rtol=2e-3, atol=1e-3)


def test_inductors_options_reach_both_graphs_and_keep_eagers_masks(device):
    graphs = []
    options = {"fallback_random": True, "post_grad_custom_post_pass": graphs.append, **ALWAYS}
    compiled = torch.compile(gate, backend="fusegrad", options=options)

    def seeded(function):
        return lambda *tensors: torch.manual_seed(5) and function(*tensors)

    tensors = leaves((8, 16), (8, 16), device=device, dtype=torch.float32)
    assert_same(seeded(compiled), seeded(gate), *tensors, tolerance=1e-5)
    forward, backward = map(str, graphs)
    assert "norm_multiply_dropout_forward" in forward
    assert "norm_multiply_dropout_backward" in backward


def test_options_of_our_own():
    x = torch.randn(4, 8)
    options = {"fusegrad.skip": ["norm_multiply_dropout"], **ALWAYS}
    compiled = torch.compile(gate, backend="fusegrad", options=options)
    compiled(x, x, 0)
    assert kernels_run(lambda: compiled(x, x, 0)) == {"layer_norm_forward"}
    for wrong in ({"fusegrad.skip": "gate"}, {"fusegrad.all": True}, {"no_such_option": 1}):
        with pytest.raises(RuntimeError, match=next(iter(wrong))):
            torch.compile(gate, backend="fusegrad", options=wrong)(x, x)


PROGRAM = """
import torch
from torch._dynamo.utils import counters

def model(table, ids):
    return torch.nn.functional.layer_norm(table[ids], [8]) * table

torch.manual_seed(0)
arguments = torch.randn(5, 8, requires_grad=True), torch.tensor([0, 1, 1, 4, -1])
outputs = [each(*arguments) for each in (model, torch.compile(model, backend="fusegrad"))]
torch.testing.assert_close(*([y, *torch.autograd.grad(y.sum(), arguments[0])] for y in outputs))
print(counters["aot_autograd"]["autograd_cache_hit"])
"""


def test_a_new_process_needs_no_import_and_finds_the_cache():
    def cache_hits():
        command = [sys.executable, "-c", PROGRAM]
        environment = {**os.environ, "CUDA_VISIBLE_DEVICES": ""}
        return int(subprocess.check_output(command, env=environment, text=True))

    cache_hits()
    assert cache_hits() == 1


def model_step(model, loss):
    model.zero_grad()
    value = loss()
    value.backward()
    return [value, *(each.grad for each in model.parameters())]


@pytest.mark.parametrize("table_first", [False, True])
def test_the_plain_hstu_model(device, table_first):
    config = ModelConfig(length=6, width=16, dropout=0.0)
    model = Recommender(20, config, table_first).to(device, torch.float64)
    items, times, positives = torch.randint(21, (3, 4, 6), device=device)
    batch = items, times.cumsum(1), positives, torch.randint(21, (4, 6, 5), device=device)
    if device == "cuda":
        compiled = torch.compile(model, backend="fusegrad", fullgraph=True)
    else:
        compiled = Rewritten(model, always=False)
    torch.testing.assert_close(
        model_step(model, lambda: compiled(*batch)), model_step(model, lambda: model(*batch))
    )
    ran = kernels_run(lambda: model_step(model, lambda: compiled(*batch)))
    assert {"sampled_softmax_backward", "embedding_dense_backward"} <= ran


@pytest.mark.parametrize("name", ["GPT2LMHeadModel", "BertForMaskedLM", "LlamaForCausalLM"])
def test_transformers(device, name):
    model = tiny(name, vocab_size=50, hidden_size=32, intermediate_size=48, num_hidden_layers=2)
    model, tokens = model.to(device).eval(), torch.randint(50, (3, 9), device=device)
    if device == "cuda":
        compiled = torch.compile(model, backend="fusegrad", options=ALWAYS)
    else:
        compiled = Rewritten(model, fullgraph=False)

    def step(function):
        return model_step(model, lambda: function(input_ids=tokens, labels=tokens).loss)

    torch.testing.assert_close(step(compiled), step(model), rtol=1e-4, atol=2e-6)
    assert {"add_norm_backward", "embedding_dense_backward"} <= kernels_run(lambda: step(compiled))


def test_a_patched_model_is_judged_as_the_plain_one(device):
    layers = (
        torch.nn.Linear(8, 8),
        torch.nn.LayerNorm(8),
        torch.nn.Linear(8, 8),
        torch.nn.RMSNorm(8),
    )
    model, (x,) = (
        torch.nn.Sequential(*layers).to(device, torch.float64),
        leaves((3, 8), device=device),
    )
    plain = [each[::2] for each in fusegrad.explain(model, x).findings]
    assert len(plain) == 4
    rewritten = Rewritten(fusegrad.patch(model), always=False)
    assert [each[::2] for each in rewritten.assert_same(x).findings] == plain
    assert "linear_forward" not in kernels_run(lambda: rewritten(x))
    by_name = Rewritten(fusegrad.nn.Linear(8, 8).to(x), always=False)
    by_name(x)
    assert kernels_run(lambda: by_name(x)) == {"linear_forward"}


def pre_norm(x, update, matrix, ratio):
    total = x + F.dropout(update, ratio)
    return F.layer_norm(total, [64]) @ matrix, total


@pytest.mark.parametrize(
    ("function", "replaced"),
    [
        (lambda x, u, m: gate(x.sin(), u, 0.1).cos(), ["norm_multiply_dropout"]),
        (lambda x, u, m: gate(x.sin(), u, 0.0).cos(), []),
        (lambda x, u, m: F.layer_norm(x @ m, [64]) @ m, ["layer_norm"]),
        (lambda x, u, m: F.layer_norm(m @ m, [64]) @ m, []),
        (lambda x, u, m: F.layer_norm(x, [64]) @ m + x, []),
        (lambda x, u, m: F.layer_norm(x.detach(), [64]), []),
        (lambda x, u, m: pre_norm(x, u, m, 0.1), ["add_norm"]),
        (lambda x, u, m: F.silu(x[:, :32]) * x[:, 32:], []),
        (lambda x, u, m: [x[i : i + 3] @ m for i in range(5)], ["slices"]),
    ],
)
def test_the_gpu_leaves_what_inductor_fuses(gpu, function, replaced):
    tensors = leaves((2**18, 64), (2**18, 64), (64, 64), device=gpu, dtype=torch.bfloat16)
    found = fusegrad.explain(function, *tensors).replaced
    assert [name for name in found if name != "matmul"] == replaced
