"""A rewrite gives the kind of result that it replaces, and one that is refused leaves no trace."""

import pytest
import torch
import torch.nn.functional as F
from compiling import Rewritten, assert_same, leaves
from torch.utils.checkpoint import checkpoint

import fusegrad
from fusegrad._compile import passes
from fusegrad._compile.backend import backend as fusegrad_backend
from fusegrad._compile.passes import Policy, rewrite_graph
from fusegrad._graph.rewrite import Pattern, Rewrite, Stage
from fusegrad._graph.spellings import spelled_name
from fusegrad._ops.norm_multiply_dropout import patterns

DATA_DEPENDENT = {"capture_dynamic_output_shape_ops": True, "capture_scalar_outputs": True}


def norm(x):
    return F.layer_norm(x, x.shape[-1:])


def unit_as(x, template):
    return x / x.norm(dim=-1, keepdim=True).expand_as(template)


REPEATED_ROWS = {
    "along the ids": lambda q, w, i: (F.embedding(i, w) * q[:, None].expand(-1, 5, -1)).sum(-1),
    "in front": lambda q, w, i: (w[i] * q[:, None].expand(3, -1, -1, -1)).sum(-1),
    "along another dimension": lambda q, w, i: torch.linalg.vecdot(
        w[i], q[:, None].expand(2, -1, 8, -1), dim=2
    ),
    "by their length": lambda q, w, i: (unit_as(w[i], q.new_ones(2, 5, 8)) * q[:, None]).sum(-1),
    "in the table": lambda q, w, i: (unit_as(w[:1], w)[i + 2] * q[:, None]).sum(-1),
}


@pytest.mark.parametrize("name", REPEATED_ROWS)
def test_rows_that_a_broadcast_repeats(device, name):
    ids = torch.zeros(2, 1, dtype=torch.long, device=device)
    report = Rewritten(REPEATED_ROWS[name]).assert_same(*leaves((2, 8), (3, 8), device=device), ids)
    assert report.replaced == ["embedding_dot" if name == "in the table" else "embedding"]


def test_a_sum_into_integers_is_no_mean():
    def function(x):
        return x * ((x * x).sum(-1, keepdim=True, dtype=torch.long) / 4 + 0.1).rsqrt().double()

    assert Rewritten(function).assert_same(torch.randn(3, 4).double()).replaced == []


def test_a_view_as_another_dtype_is_no_reshape():
    def function(x, u):
        return F.group_norm(x.view(torch.float16), 1).view(3, 1, 4) * u

    x, u = torch.randn(2, 3, 1, 4).half()
    assert Rewritten(function).assert_same(x.bfloat16(), u).replaced == []


def test_a_padding_row_that_depends_on_data_is_kept():
    def function(table, ids):
        return torch.embedding(table, ids, (ids == 1).sum().item())

    with torch._dynamo.config.patch(DATA_DEPENDENT):
        report = Rewritten(function).assert_same(*leaves((4, 3)), torch.tensor([1, 1, 2]))
    assert "depends on data" in report.left_alone[0].reason


def test_a_float32_result_reaches_our_dots_as_float32():
    def function(x, table, ids):
        with torch.autocast("cpu", torch.bfloat16):
            return F.embedding(ids, table) @ norm(x.float())[:, :, None]

    tensors = *leaves((3, 8), dtype=torch.bfloat16), *leaves((7, 8), dtype=torch.float32)
    report = Rewritten(function).assert_same(*tensors, torch.randint(7, (3, 5)), tolerance=0.03)
    assert report.replaced == ["layer_norm", "embedding_dot"]


def test_a_result_that_is_only_rounded_again_is_not_widened():
    def function(x, matrix):
        with torch.autocast("cpu", torch.bfloat16):
            return norm(x.float()).view(2, 2, 8) @ matrix

    def backend(module, _):
        rewrite_graph(module, Policy(always=True, skip=frozenset(["matmul"])))
        methods.extend(node.target for node in module.graph.nodes if node.op == "call_method")
        return module.forward

    methods, tensors = [], leaves((4, 8), (8, 8), dtype=torch.bfloat16)
    assert_same(torch.compile(function, backend=backend), function, *tensors, tolerance=0.02)
    assert methods == ["view"]


SPOILERS = {
    "shape [1, 4] for [4, 4]": lambda builder, y, x: builder.call("narrow", y, 0, 0, 1),
    "float32 for float64": lambda builder, y, x: builder.call("float", y),
    "on meta": lambda builder, y, x: builder.call("to", y, "meta"),
    "strides [1, 4] for [4, 1]": lambda builder, y, x: builder.call("t", y),
    "shares its memory": lambda builder, y, x: builder.call("view", x, 4, 4),
    "raised ZeroDivisionError": lambda builder, y, x: 1 / 0,
}


@pytest.mark.parametrize("words", SPOILERS)
def test_a_faulty_rule_gives_way_to_the_next(monkeypatch, words):
    def spoiled(gate):
        rewrite = sound(gate)
        build, spoil = rewrite.build, SPOILERS[words]
        rewrite.build = lambda builder: [spoil(builder, *build(builder), gate.norm.x)]
        return rewrite

    sound = patterns._Gate.rewrite
    monkeypatch.setattr(patterns._Gate, "rewrite", spoiled)
    report = Rewritten(lambda x, u: norm(x) * u).assert_same(*leaves((4, 4), (4, 4)))
    assert report.replaced == ["layer_norm"]
    assert words in report.left_alone[0].reason


def broken(*_):
    raise KeyError("a fault")


@pytest.mark.parametrize("part", ["find", "near_miss", "no_gain"])
def test_a_pattern_that_raises_gives_way_to_the_next(monkeypatch, part):
    def find(node):
        if spelled_name(node) == "layer_norm":
            yield Rewrite("add_norm", [node], node.all_input_nodes, broken, no_gain=broken)

    faulty = {
        "find": Pattern(("add_norm",), broken, Stage.NORMS),
        "near_miss": Pattern(("add_norm",), lambda _: [], near_miss=broken),
        "no_gain": Pattern(("add_norm",), find, Stage.NORMS),
    }
    monkeypatch.setattr(passes, "_PATTERNS", [faulty[part], *passes._PATTERNS])
    report = fusegrad.explain(norm, *leaves((4, 4)))
    assert report.replaced == ["layer_norm"]
    assert {each.reason for each in report.left_alone} == {"reading it raised KeyError: 'a fault'"}


def test_a_fault_while_the_graph_changes_leaves_it_whole(monkeypatch, caplog):
    def function(x, u):
        return checkpoint(norm, norm(x) * u, use_reentrant=False)

    def apply(graph, rewrites, *others):
        calls = sound(graph, rewrites, *others)
        return broken() if rewrites and rewrites[0].operator == "layer_norm" else calls

    def compiler(module, inputs):
        assert "fusegrad." not in "".join(each.code for each in module.modules())
        return torch._dynamo.lookup_backend("aot_eager")(module, inputs)

    sound, given = passes.apply, leaves((4, 4), (4, 4))
    monkeypatch.setattr(passes, "apply", apply)
    monkeypatch.setattr("fusegrad._compile.backend.inductor", lambda *_: compiler)
    assert_same(
        torch.compile(function, backend=fusegrad_backend), function, *given, tolerance=1e-12
    )
    assert "left a graph alone: rewriting it raised KeyError" in caplog.text
    report = fusegrad.explain(function, *given)
    assert (report.replaced, report.left_alone[0].operator) == ([], "a whole graph")


def assumptions_added(function, *arguments, **settings):
    """The findings, and the guards, assertions and symbols that came with them."""

    def backend(module, _):
        sizes = torch._guards.TracingContext.get().fake_mode.shape_env

        def assumptions():
            asserts = [
                each.expr for some in sizes.deferred_runtime_asserts.values() for each in some
            ]
            guards = [each.expr for each in sizes.guards]
            return {*asserts, *guards, *sizes.replacements, *sizes.pending_fresh_unbacked_symbols}

        before = assumptions()
        found.extend([rewrite_graph(module, Policy(always=True)), assumptions() - before])
        return module.forward

    found = []
    torch.compiler.reset()
    compiled = torch.compile(function, backend=backend, fullgraph=True, **settings)
    assert_same(compiled, function, *arguments, tolerance=1e-9)
    return found


def test_a_refused_norm_does_not_fix_its_eps():
    def function(x, eps):
        scale = (x.square().mean(-1, keepdim=True) + eps).rsqrt()
        return x * scale, scale

    (finding,), added = assumptions_added(function, *leaves((3, 4)), 0.1, dynamic=True)
    assert "also returned" in finding.reason
    assert not added


def test_a_padding_row_from_the_end_does_not_fix_the_tables_size():
    rewritten = Rewritten(lambda w, i: F.embedding(i, w, -2), "aot_eager", dynamic=True)
    for rows in (5, 7):
        tensors = *leaves((rows, 4)), torch.arange(rows).repeat(2)
        assert set(rewritten.assert_same(*tensors).replaced) == {"embedding"}
    assert len(rewritten.graphs) == 1


@pytest.mark.parametrize("is_dynamic", [False, True])
@torch._dynamo.config.patch(DATA_DEPENDENT)
def test_a_trial_that_asserts_leaves_nothing_behind(monkeypatch, is_dynamic):
    def demanding(gate):
        def build(builder):
            torch._check(gate.norm.x.meta["example_value"].shape[0] <= 5)
            raise RuntimeError("after its assertion")

        rewrite = sound(gate)
        rewrite.build = build
        return rewrite

    def function(x, mask):
        x = x if is_dynamic else x[mask]
        return norm(x) * x.sin()

    sound = patterns._Gate.rewrite
    monkeypatch.setattr(patterns._Gate, "rewrite", demanding)
    given = *leaves((5, 4)), torch.arange(5) != 2
    findings, added = assumptions_added(function, *given, dynamic=is_dynamic)
    assert [(each.operator, each.reason is None) for each in findings] == [
        ("norm_multiply_dropout", False),
        ("layer_norm", True),
    ]
    assert not added


def sampled_loss(q, table, positives, negatives):
    logits = (F.embedding(torch.cat([positives, negatives], 1), table) * q[:, None]).sum(-1)
    logits = logits.masked_fill(F.pad(negatives == positives, (1, 0)), -torch.inf)
    return -logits.log_softmax(1)[:, 0].mean()


# a, b and c are equal masks, each of which gives its result a size of its own.
SELECTIONS = {
    "gates": lambda x, i, a, b, c: x[a] * norm(x[b]) * norm(x[c]),
    "concatenation": lambda x, i, a, b, c: torch.cat([u := x[a], y := x[b], norm(y) * u], 1),
    "sums": lambda x, i, a, b, c: norm(norm(x[a] + x[b]) + x[c]),
    "columns": lambda x, i, a, b, c: F.layer_norm(y := x.T[:, a], y.shape[-1:]),
    "dots": lambda x, i, a, b, c: (x[i[a]] * x[b][:, None]).sum(-1),
    "table": lambda x, i, a, b, c: F.embedding(i[b] % 2, x[a]),
    "loss": lambda x, i, a, b, c: sampled_loss(x[a], x, i[b][:, :1], i[c]),
    "slices": lambda x, i, a, b, c: (y := x[a])[:, :4].sin() + y[:, 2:6].cos(),
    "products": lambda x, i, a, b, c: F.linear(x[a], x[b].T @ x[c]),
    "a count": lambda x, i, a, b, c: norm(x[: a.sum().item()]) * x[: b.sum().item()].sum(0),
}


@pytest.mark.parametrize("name", SELECTIONS)
@pytest.mark.parametrize("always", [False, True])
@torch._dynamo.config.patch(DATA_DEPENDENT)
def test_sizes_that_depend_on_data(device, name, always):
    rewritten = Rewritten(SELECTIONS[name], "aot_eager", always)
    for kept in (3, 6):
        masks = [torch.arange(6, device=device) < kept for _ in range(3)]
        ids = torch.randint(6, (6, 3), device=device)
        report = rewritten.assert_same(*leaves((6, 16), device=device), ids, *masks)
    assert report.graphs == 1
    assert report.replaced or not always


@torch._dynamo.config.patch(DATA_DEPENDENT)
def test_sizes_that_depend_on_data_under_inductor(device):
    function, masks = SELECTIONS["gates"], [torch.arange(6, device=device) != 2] * 3
    compiled = torch.compile(function, backend="fusegrad", fullgraph=True)
    assert_same(compiled, function, *leaves((6, 16), device=device), None, *masks, tolerance=1e-9)
