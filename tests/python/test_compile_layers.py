"""The backend finds a whole HSTU layer around its attention, and leaves its near misses."""

import copy
import types
from collections import namedtuple

import hstu_models
import pytest
import torch
import torch.nn.functional as F
from compiling import Rewritten, leaves
from layering import assert_near
from oracle import normalize
from torch.utils.checkpoint import checkpoint

import fusegrad
from fusegrad._compile.passes import Policy, rewrite_graph
from fusegrad._graph.spellings import spelled_name
from fusegrad._ops.hstu_layer import Layer

ROWS, WIDTH, HEADS, SIZE, LENGTH = 11, 6, 2, 4, 5
INNER = HEADS * SIZE


def norm(x, *affine, eps=1e-6):
    return F.layer_norm(x, x.shape[-1:], *affine, eps=eps)


def only_u(u, *others):
    return F.silu(u), *others


RESEARCH = {
    "first": lambda x, p: norm(x),
    "project": lambda y, p: F.silu(torch.mm(y, p.w)).split(INNER, dim=1),
    "options": lambda p: {"position_bias": p.table},
    "gate": lambda u, a, p: u * norm(a.flatten(1)),
    "end": lambda y, x, p: F.linear(y, p.out[:INNER].T, p.shift) + x,
}
PRODUCTION = {
    "first": lambda x, p: norm(x, p.gain, p.shift),
    "project": lambda y, p: only_u(*torch.addmm(p.b, y, p.w).chunk(4, -1)),
    "options": lambda p: {"alpha": 0.5, "window": 2, "context": 2},
    "gate": lambda u, a, p: torch.cat(
        [u, a.flatten(1), u * norm(a.flatten(1), *p.b[:16].chunk(2))], 1
    ),
    "end": lambda y, x, p: torch.addmm(x, y, p.out),
}
SHAPES = {
    "w": (WIDTH, 4 * INNER),
    "b": 4 * INNER,
    "out": (3 * INNER, WIDTH),
    "gain": WIDTH,
    "shift": WIDTH,
    "table": 2 * LENGTH - 1,
}
Parameters = namedtuple("Parameters", SHAPES)


def program(style, **changes):
    steps = types.SimpleNamespace(**style | changes)

    def layer(x, offsets, w, b, out, gain, shift, table):
        p = Parameters(w, b, out, gain, shift, table)
        u, v, q, k = steps.project(steps.first(x, p), p)
        heads = [each.reshape(-1, HEADS, SIZE) for each in (q, k, v)]
        a = fusegrad.hstu_attention(*heads, offsets, LENGTH, **steps.options(p))
        return steps.end(steps.gate(u, a, p), x, p)

    return layer


def arguments(device, rows=ROWS, offsets=(0, 5, 5, 9), dtype=torch.float64):
    """The last two rows belong to no sequence."""
    x, *parameters = leaves((rows, WIDTH), *SHAPES.values(), device=device, dtype=dtype)
    return x, torch.tensor(offsets, device=device), *parameters


def reordered(parts):
    u, q, k, v = parts
    return u, v, q, k


def added_in_place(y, x, p):
    y = y @ p.out[:INNER]
    y += x
    return y.add_(p.shift)


def with_normed(u, a, p):
    normed = norm(a.reshape(-1, INNER))
    return torch.concat((u, normed, normed * u), dim=-1)


def grouped(u, a, p, groups=HEADS):
    rows = a.view(-1, INNER)
    normed = F.group_norm(
        rows.view(-1, groups, INNER // groups), groups, *p.b[: 2 * groups].chunk(2), 1e-6
    )
    return torch.cat([u, rows, u * normed.view(-1, INNER)], 1)


def sliced(y, p):
    z = y @ p.w + p.b
    z = z * z.sigmoid()
    return z[:, :8], z[..., 8:16], z.narrow(1, 16, 8), z[:, -8:]


def apart(y, p):
    pairs = zip(p.w.T.chunk(4), p.b.chunk(4), strict=True)
    return only_u(*[F.linear(y, weight, bias) for weight, bias in pairs])


LAYERS = {
    "research": program(RESEARCH),
    "production": program(PRODUCTION),
    "concat": program(RESEARCH, gate=with_normed, end=lambda y, x, p: x + (y @ p.out + p.shift)),
    "grouped": program(PRODUCTION, gate=grouped),
    "written out": program(
        RESEARCH,
        first=lambda x, p: normalize(x, 1e-6) * p.gain + p.shift,
        project=sliced,
        end=added_in_place,
    ),
    "by head, in another order": program(
        RESEARCH,
        project=lambda y, p: reordered(F.silu(y @ p.w).view(-1, 4, HEADS, SIZE).unbind(1)),
        gate=lambda u, a, p: (u * norm(a, p.b[:SIZE], p.b[-SIZE:])).flatten(1),
    ),
    "four products": program(PRODUCTION, project=apart, gate=RESEARCH["gate"], end=RESEARCH["end"]),
    "each part activated": program(
        RESEARCH, project=lambda y, p: [F.silu(z) for z in F.linear(y, p.w.t()).tensor_split(4, 1)]
    ),
}


@pytest.mark.parametrize("name", LAYERS)
def test_a_layer_becomes_one_call(device, name):
    report = Rewritten(LAYERS[name]).assert_same(*arguments(device))
    assert [each for each in report.replaced if each != "slices"] == ["hstu_layer"], report


def interleaved(y, p):
    return [each.flatten(1) for each in F.silu(y @ p.w).view(-1, HEADS, 4, SIZE).unbind(2)]


def q_detached(y, p):
    u, v, q, k = RESEARCH["project"](y, p)
    return u, v, q.detach(), k


def other_u(u, a, p):
    return torch.cat([u.flip(1), a.flatten(1), u * norm(a.flatten(1))], 1)


NEAR_MISSES = {
    "not from a product": [
        program(RESEARCH, project=lambda y, p: F.gelu(y @ p.w).chunk(4, 1)),
        program(RESEARCH, project=interleaved),
        program(RESEARCH, project=q_detached),
        program(RESEARCH, project=lambda y, p: F.silu(F.silu(y @ p.w)).chunk(4, 1)),
    ],
    "SiLU is applied": [program(RESEARCH, project=lambda y, p: (y @ p.w).chunk(4, 1))],
    "one layer norm": [program(RESEARCH, first=lambda x, p: 2 * norm(x))],
    "RMS norm": [program(RESEARCH, first=lambda x, p: F.rms_norm(x, [WIDTH], eps=1e-6))],
    "different eps": [program(RESEARCH, first=lambda x, p: norm(x, eps=0.1))],
    "dense bias": [program(RESEARCH, options=lambda p: {"bias": p.w[:LENGTH, :LENGTH]})],
    "is not u times": [program(RESEARCH, gate=lambda u, a, p: u + norm(a.flatten(1)))],
    "does not join [u, a,": [
        program(PRODUCTION, gate=with_normed),
        program(PRODUCTION, gate=other_u),
    ],
    "neither whole rows nor heads": [program(PRODUCTION, gate=lambda *t: grouped(*t, groups=4))],
    "input is not added": [
        program(PRODUCTION, end=lambda y, x, p: y @ p.out),
        program(PRODUCTION, end=lambda y, x, p: y @ p.out + x.flip(0)),
    ],
    "is in float16": [
        program(RESEARCH, gate=lambda u, a, p: u.half().double() * norm(a.flatten(1)))
    ],
    "also returned": [program(PRODUCTION, end=lambda y, x, p: (torch.addmm(x, y, p.out), y))],
}


@pytest.mark.parametrize(
    ("reason", "layer"), [(reason, each) for reason, all in NEAR_MISSES.items() for each in all]
)
def test_a_near_miss_is_left_with_its_reason(reason, layer):
    rewritten = Rewritten(layer)
    with torch.no_grad():
        given = arguments("cpu")
        torch.testing.assert_close(rewritten(*given), layer(*given))
    (found,) = [
        each.reason for each in rewritten.report.left_alone if each.operator == "hstu_layer"
    ]
    assert reason in found
    assert "hstu_layer" not in rewritten.report.replaced


def calls_in(graph):
    return [Layer(*node.args) for node in graph.nodes if node.target is Layer.kernel.overload]


def rewritten_graph(function, *given, **policy):
    """Its result, and its calls of the layer."""
    graphs = []

    def backend(module, _):
        rewrite_graph(module, Policy(**policy))
        graphs.append(module.graph)
        return module

    torch.compiler.reset()
    out = torch.compile(function, backend=backend, fullgraph=True)(*given)
    return out, calls_in(graphs[0])


def test_dropout_joins_the_layer_unless_its_stream_must_stay(device):
    layer = program(PRODUCTION, end=lambda y, x, p: torch.addmm(x, F.dropout(y, 1.0), p.out))
    given = arguments(device)
    out, (call,) = rewritten_graph(layer, *given, recompute=True)
    assert (call.dropout_ratio, call.recompute) == (1, True)
    assert torch.equal(out, given[0])
    assert rewritten_graph(layer, *given, draws=False)[1] == []


def test_widths_that_may_vary_are_left():
    report = Rewritten(LAYERS["production"], dynamic=True).assert_same(*arguments("cpu"))
    assert "the width of the projection that gives u may vary" in [
        each.reason for each in report.left_alone
    ]


def test_any_number_of_rows():
    rewritten = Rewritten(LAYERS["research"])
    for rows, offsets in [(1, (0, 1)), (7, (0, 3, 7))]:
        rewritten.assert_same(*arguments("cpu", rows, offsets))
    assert rewritten.report.replaced == ["hstu_layer"] * 2


def trained(model, run, given):
    """By name: the output, and each parameter's gradient."""
    out = run(*given)
    incoming = torch.arange(out.numel()).sin().view(out.shape).to(out)
    names, parameters = zip(*model.named_parameters(), strict=True)
    gradients = torch.autograd.grad(out, parameters, incoming)
    return dict(zip(("out", *names), (out.detach(), *gradients), strict=True))


def layer_calls(rewritten):
    """None of the layers' own steps may be left beside them."""
    (module,) = rewritten.modules
    steps = {spelled_name(node) for node in module.graph.nodes}
    assert not steps & {"layer_norm", "group_norm", "mm", "addmm", "linear", "silu", "split"}
    assert rewritten.report.replaced.count("hstu_layer") == 2, rewritten.report
    return calls_in(module.graph)


def assert_as_accurate(model, rewritten, given, exact):
    """In 16 bits, over all the results: one tensor's error varies too much."""
    errors = [
        sum((found[name] - truth).norm() / truth.norm() for name, truth in exact.items())
        for found in (trained(model, run, given) for run in (rewritten, model))
    ]
    assert errors[0] < 1.5 * errors[1]


def encoder(device, **options):
    model = hstu_models.ResearchEncoder(**options).to(device, torch.float64).eval()
    lengths, ids, times = hstu_models.research_batch(device=device)
    del model.items
    return model, [lengths, ids, torch.randn(4, 7, 12).to(model.positions.weight), {"times": times}]


@pytest.mark.parametrize(
    "options",
    [{"heads": 1, "dropout": 0.2}, {"heads": 8, "concat": True, "relative_bias": False}],
    ids=str,
)
@torch._dynamo.config.patch(capture_dynamic_output_shape_ops=True)
def test_a_research_model_whose_rows_depend_on_data(device, options):
    model, given = encoder(device, **options)
    rewritten = Rewritten(model)
    assert_near(trained(model, rewritten, given), trained(model, model, given), 1e-10)
    assert not any(call.production or call.dropout_ratio for call in layer_calls(rewritten))


@torch._dynamo.config.patch(capture_dynamic_output_shape_ops=True)
def test_a_research_model_under_autocast(device):
    model, given = encoder(device, autocast_dtype=torch.bfloat16, concat=True)
    exact = trained(model, model, given)
    rewritten, given[2] = Rewritten(model.float()), given[2].float()
    assert_as_accurate(model, rewritten, given, exact)
    assert [call.inner_dtype for call in layer_calls(rewritten)] == [torch.bfloat16] * 2


@pytest.mark.parametrize(
    ("dtype", "autocasts", "options"),
    [
        (torch.float64, False, {"per_head_norm": True, "window": 3, "context": 2}),
        (torch.bfloat16, False, {}),
        (torch.float32, True, {"per_head_norm": True, "heads": 1}),
    ],
    ids=str,
)
def test_a_production_stack_keeps_its_parameters_uncast(device, dtype, autocasts, options):
    model = hstu_models.ProductionStack(**options).to(device)
    x, *others = hstu_models.production_batch(device=device)
    twin, given = copy.deepcopy(model).double(), [x.to(dtype), *others]
    exact = trained(twin, twin, [given[0].double(), *others])
    if dtype == torch.float64:
        rewritten = Rewritten(twin)
        assert_near(trained(twin, rewritten, given), exact, 1e-10)
    else:
        rewritten = Rewritten(model)
        with torch.autocast(device, torch.bfloat16, autocasts):
            assert_as_accurate(model, rewritten, given, exact)
    first, second = layer_calls(rewritten)
    assert second.x.args[0].target is Layer.kernel.overload
    assert first.inner_dtype == (torch.bfloat16 if autocasts else None)
    for name in ("x", "in_weight", "in_bias", "out_weight", "in_norm_bias", "out_norm_weight"):
        assert getattr(first, name).op == "placeholder"


def test_two_layers_may_share_the_casts_of_their_parameters():
    def twice(x, offsets, *parameters):
        narrow = [each.bfloat16() for each in parameters]
        return LAYERS["research"](
            LAYERS["research"](x.bfloat16(), offsets, *narrow), offsets, *narrow
        )

    _, calls = rewritten_graph(twice, *arguments("cpu", dtype=torch.float32))
    assert [call.in_weight.op for call in calls] == ["placeholder"] * 2


# The layer assigns to its cache, which PyTorch 2.11 otherwise refuses in a checkpoint.
@torch._dynamo.config.patch(skip_fwd_side_effects_in_bwd_under_checkpoint=True)
def test_a_layer_inside_a_checkpoint():
    layer, (x, *others) = hstu_models.ProductionLayer().double(), hstu_models.production_batch()
    rewritten = Rewritten(lambda *given: checkpoint(layer, *given, use_reentrant=False))
    given = [x.double(), *others]
    assert_near(trained(layer, rewritten, given), trained(layer, layer, given), 1e-10)
    assert rewritten.report.replaced == ["hstu_layer"]
