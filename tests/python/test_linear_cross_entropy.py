"""The loss's values and gradients, against its definition and against PyTorch."""

import math

import inputs
import oracle
import pytest
import torch
from attending import tf32
from hypothesis import given
from hypothesis import strategies as st
from tables import taking
from torch.nn import functional

import fusegrad
from fusegrad._ops.linear_cross_entropy import SUMMARIES, LinearCrossEntropy
from ops.linear_cross_entropy import PLANS

loss_of = fusegrad.linear_cross_entropy
routes = pytest.mark.parametrize("route", ["", "strategy=chunks chunk=3", "portable"])
reductions = pytest.mark.parametrize("reduction", ["mean", "sum", "none"])


def problem(device, rows=10, classes=37, width=16, dtype=torch.float32):
    """Its logits have unit variance."""
    x = torch.randn(rows, width).to(device, dtype).requires_grad_()
    head = (torch.randn(classes, width) / max(width, 1) ** 0.5).to(device, dtype).requires_grad_()
    return x, head, torch.randint(max(classes, 1), (rows,)).to(device)


def results(function, x, head, target, d_loss=None, **options):
    """The loss, and then the gradients."""
    loss = function(x, head, target, **options)
    operands = x, head, options.get("linear_bias")
    leaves = [each for each in operands if each is not None and each.requires_grad]
    d_loss = torch.ones_like(loss) if d_loss is None else d_loss.to(loss)
    return [loss, *(torch.autograd.grad(loss, leaves, d_loss) if leaves else ())]


def exactly(x, head, target, d_loss=None, function=None, **options):
    options = {k: oracle.exact(v) if torch.is_tensor(v) else v for k, v in options.items()}
    function = function or oracle.linear_cross_entropy
    return results(function, oracle.exact(x), oracle.exact(head), target, d_loss, **options)


def assert_near(actual, expected, x, scale=0.0):
    """A GPU's logits and slopes have the input's precision, and the CPU's at least float32's.

    `scale` is the size of the terms that cancel, for all the results or for each.
    """
    scales = scale if isinstance(scale, list) else [scale] * len(expected)
    rounding = torch.finfo(x.dtype).eps if x.is_cuda else 0
    if x.is_cuda and x.itemsize == 4 and torch.backends.cuda.matmul.fp32_precision == "tf32":
        rounding = torch.finfo(torch.float16).eps
    # The definition's own sums round too.
    error = 4 * rounding + 32 * (torch.finfo(oracle.wide(x.dtype)).eps + 2**-52)
    for index, (ours, truth, terms) in enumerate(zip(actual, expected, scales, strict=True)):
        info, truth = torch.finfo(ours.dtype), truth.detach()
        finite = truth[truth.isfinite()].abs()
        largest = max(finite.max().item() if len(finite) else 0, terms)
        torch.testing.assert_close(
            ours.detach().double(),
            truth,
            rtol=info.eps / 2,
            atol=error * largest + info.tiny * info.eps,
            equal_nan=True,
            msg=lambda message, index=index: f"result {index}: {message}",
        )


def assert_definition(x, head, target, d_loss=None, scale=0.0, **options):
    actual = results(loss_of, x, head, target, d_loss, **options)
    assert actual[0].dtype == oracle.wide(x.dtype)
    assert_near(actual, exactly(x, head, target, d_loss, **options), x, scale)
    return actual


def as_pytorch(x, head, target, linear_bias=None, **options):
    logits = functional.linear(x, head, linear_bias)
    return functional.cross_entropy(logits.to(oracle.wide(logits.dtype)), target, **options)


@given(data=st.data())
def test_any_shape_layout_dtype_option_and_plan(device, data):
    def one_of(*values):
        return data.draw(st.sampled_from(values))

    def draw(shape, dtype, deviation=1.0):
        values = (deviation * torch.randn(shape)).to(device, dtype)
        layout = data.draw(inputs.layouts)
        return values if layout == "contiguous" else inputs.LAYOUTS[layout](values)

    def parameter(shape, deviation=1.0):
        return draw(shape, one_of(dtype, oracle.wide(dtype)), deviation)

    rows, dtype = one_of((), (1,), (7,), (2, 3), (70,), (3, 1, 45)), data.draw(inputs.dtypes)
    classes, width = one_of(1, 2, 7, 64, 127, 129, 1000, 2500), one_of(1, 3, 8, 50, 64, 256, 264)
    x, head = draw((*rows, width), dtype), parameter((classes, width), width**-0.5)
    bias = one_of(None, parameter([classes]))
    for each in (x, head, bias):
        if each is not None:
            each.requires_grad_(one_of(True, True, False))
    options = {
        "linear_bias": bias,
        "weight": one_of(None, parameter([classes]).sigmoid() + 0.5),
        "reduction": one_of("mean", "sum", "none"),
        "ignore_index": one_of(-100, classes, -1),
        "label_smoothing": one_of(0.0, 0.0, 0.1, 1.0),
        "logit_scale": one_of(1.0, 1.0, 0.3, -1.5),
        "softcap": one_of(None, None, 0.8, 30.0),
    }
    target = torch.randint(classes, rows, dtype=one_of(torch.int32, torch.int64))
    target.view(-1)[1 :: one_of(1, 3, 1000)] = options["ignore_index"]
    d_loss = torch.randn(rows if options["reduction"] == "none" else ()).clamp(-2, 2)
    scale = 0.0
    # With few classes, or one row for all, a gradient's terms cancel and leave their own rounding.
    # So does 1 - tanh^2, where the cap binds.
    if classes <= 2 or head.stride(0) == 0 or options["softcap"] == 0.8:
        counted = int((target != options["ignore_index"]).sum())
        # The target's term and the others', each with a class weight of up to 1.5.
        slope = 3 * abs(options["logit_scale"]) * d_loss.abs().max().item()
        slope /= counted if options["reduction"] == "mean" else 1
        factors = head.abs().max().item(), counted**0.5 * x.abs().max().item(), counted**0.5
        pairs = zip((x, head, bias), factors, strict=True)
        scale = [0, *(slope * f for each, f in pairs if each is not None and each.requires_grad)]
    with taking(one_of("", "", "portable", *PLANS[device])):
        assert_definition(x, head, target.to(device), d_loss, scale, **options)


@routes
@reductions
@pytest.mark.parametrize("smoothing", [0.0, 0.3])
def test_the_options_mean_what_they_do_in_pytorch(device, route, reduction, smoothing):
    x, head, target = problem(device, dtype=torch.float64)
    bias, weight = torch.rand(2, len(head), dtype=x.dtype, device=device)
    options = {"linear_bias": bias.requires_grad_(), "weight": weight, "reduction": reduction}
    options |= {"label_smoothing": smoothing, "ignore_index": int(target[3])}
    with taking(route):
        actual = results(loss_of, x, head, target, **options)
    assert_near(actual, results(as_pytorch, x, head, target, **options), x)


@routes
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("ignored", [-100, 0])
def test_ignored_rows_are_not_read(device, route, dtype, ignored):
    x, head, _ = problem(device, dtype=dtype)
    kept, target = [1, 4, 9], torch.full((10,), ignored, device=device)
    target[kept] = torch.tensor([5, 36, 1], device=device)
    loss, d_kept, d_head = exactly(x[kept], head, target[kept])
    x.detach()[target == ignored] = math.nan
    with taking(route):
        actual = results(loss_of, x, head, target, ignore_index=ignored)
    assert_near([actual[0], actual[1][kept], actual[2]], [loss, d_kept, d_head], x)
    assert not actual[1][target == ignored].any()


@routes
@reductions
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16], ids=str)
@pytest.mark.parametrize(("rows", "classes"), [(4, 5), (0, 5), (4, 0)])
def test_nothing_counts(device, route, reduction, dtype, rows, classes):
    x, head, target = problem(device, rows, classes, dtype=dtype)
    bias = head.new_ones(classes, requires_grad=True)
    with taking(route):
        loss, *gradients = results(
            loss_of, x, head, target * 0 - 100, linear_bias=bias, reduction=reduction
        )
    assert loss.isnan() if reduction == "mean" else not loss.any()
    assert [each.shape for each in gradients] == [x.shape, head.shape, bias.shape]
    assert not any(each.any() for each in gradients)


@routes
@reductions
def test_no_columns_leave_the_bias(device, route, reduction):
    x, head, target = problem(device, width=0)
    bias = torch.randn(len(head), device=device, requires_grad=True)
    with taking(route):
        assert_definition(x, head, target, linear_bias=bias, reduction=reduction)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("classes", [1, 127, 129, 50_257])
@pytest.mark.parametrize("options", [{}, {"label_smoothing": 0.1}, {"softcap": 30.0}], ids=str)
def test_padding_is_no_class(device, dtype, classes, options):
    x, head, target = problem(device, 3, classes, 8, dtype)
    head.detach().fill_(-2.5)
    loss, _ = assert_definition(torch.ones_like(x), head, target, scale=0.25, **options)
    assert loss.item() == pytest.approx(math.log(classes), rel=1e-6, abs=1e-6)


@routes
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_each_row_has_its_own_upstream_gradient(device, route, dtype):
    x, head, target = problem(device, 4, dtype=dtype)
    for trains_head in (True, False):
        with taking(route):
            d_loss = torch.tensor([0, 2, -1, 0.5])
            assert_definition(x, head.requires_grad_(trains_head), target, d_loss, reduction="none")


@reductions
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16], ids=str)
@pytest.mark.parametrize("width", [16, 264])
def test_backward_twice_with_other_factors(device, reduction, dtype, width):
    x, head, target = problem(device, width=width, dtype=dtype)
    bias = head.new_zeros(len(head), requires_grad=True)
    options = {"linear_bias": bias, "reduction": reduction}
    loss, (_, *truths) = loss_of(x, head, target, **options), exactly(x, head, target, **options)
    for factor in (0.25, -3):
        actual = torch.autograd.grad((factor * loss).sum(), [x, head, bias], retain_graph=True)
        assert_near(actual, [factor * each for each in truths], x)


@pytest.mark.parametrize("route", ["", "strategy=chunks chunk=16384", "strategy=chunks chunk=16"])
def test_small_float16_gradients_survive_in_any_number_of_chunks(device, route):
    x, head, target = problem(device, 16_384, 200, 8, torch.float16)
    # Its slopes are near 2^-17 before they are divided by the number of rows.
    bias = torch.zeros(200, device=device).index_fill(0, target.new_tensor(0), -6).requires_grad_()
    arguments = x, head, target.clamp(min=1), torch.tensor(2.0**16)
    with taking(route):
        actual = assert_definition(*arguments, linear_bias=bias)
    *_, d_head, d_bias = exactly(*arguments, linear_bias=bias)
    assert_near([actual[2][0], actual[3][0]], [d_head[0], d_bias[0]], x)


@routes
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_a_head_that_is_tied_to_the_table(device, route, dtype):
    def tied(function):
        return lambda _, table, target: function(table[target.flip(0)], table, target)

    x, table, _ = problem(device, dtype=dtype)
    arguments = x.detach(), table, torch.arange(10, device=device)
    with taking(route):
        actual = results(tied(loss_of), *arguments)
    expected = exactly(*arguments, function=tied(oracle.linear_cross_entropy))
    # Autograd rounds each use's gradient, and then their sum.
    oracle.assert_rounded(actual[1], expected[1], scale=0, roundings=8 if x.is_cuda else 2)


@routes
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("fill", [-math.inf, torch.finfo(torch.float32).min])
def test_a_bias_may_rule_classes_out(device, route, dtype, fill):
    x, head, target = problem(device, classes=300, dtype=dtype)
    bias = torch.zeros(300, device=device).index_fill(0, torch.arange(200).to(device), fill)
    arguments = x, head, target % 100 + 200
    with taking(route):
        actual = results(loss_of, *arguments, linear_bias=bias.requires_grad_())
    assert_near(actual, exactly(*arguments, function=as_pytorch, linear_bias=bias), x)


@routes
@pytest.mark.parametrize(
    ("fill", "own_weight"), [(-1e9, 0), (torch.finfo(torch.float32).min, 0), (-1e36, 1)]
)
def test_smoothing_beside_a_target_that_is_ruled_out(device, route, fill, own_weight):
    x, head, _ = problem(device, rows=4, classes=1000)
    target, weight = torch.arange(4, device=device), torch.ones(1000, device=device)
    bias = torch.zeros_like(weight)
    bias[0], weight[0] = fill, own_weight
    options = {"linear_bias": bias, "weight": weight, "label_smoothing": 0.1}
    with taking(route):
        actual = results(loss_of, x, head, target, **options)
    assert_near(actual, exactly(x, head, target, function=as_pytorch, **options), x)


@pytest.mark.parametrize("smoothing", [0.0, 0.1])
def test_the_error_does_not_grow_with_the_mean_logit(device, smoothing):
    x, head, target = problem(device, classes=5000, width=1)
    bias = (2.0**20 + torch.randn(5000)).to(device).requires_grad_()
    assert_definition(x.detach() * 0, head, target, linear_bias=bias, label_smoothing=smoothing)


def test_a_confident_row_keeps_its_small_loss_and_gradient(device):
    x = torch.tensor([[25.0, 0.0]], device=device, requires_grad=True)
    target = torch.zeros(1, dtype=torch.long, device=device)
    loss, d_x = results(loss_of, x, torch.eye(2, device=device), target)
    expected = math.exp(-25)
    assert [loss.item(), *d_x[0].tolist()] == pytest.approx(
        [expected, -expected, expected], rel=1e-5, abs=0
    )


@routes
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16], ids=str)
def test_nan_in_a_row_that_counts_shows(device, route, dtype):
    x, head, target = problem(device, dtype=dtype)
    x.detach()[2, 0] = math.nan
    with taking(route):
        losses, d_x, d_head = results(loss_of, x, head, target, reduction="none")
    assert losses.isnan().tolist() == d_x.isnan().any(1).tolist() == [i == 2 for i in range(10)]
    assert d_head.isnan().all()


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
@pytest.mark.parametrize("width", [50, 320])
def test_autocast_gives_float32_parameters_unrounded_gradients(device, dtype, width):
    x, head, target = problem(device, 200, width=width)
    bias = torch.randn(len(head), device=device, requires_grad=True)
    with torch.autocast(device, dtype):
        actual = results(loss_of, x, head, target, linear_bias=bias)
        plain = results(as_pytorch, x, head, target, linear_bias=bias)
    assert [each.dtype for each in actual] == [each.dtype for each in plain]
    expected = exactly(x, head, target, linear_bias=bias)
    for ours, theirs, truth in zip(actual[1:], plain[1:], expected[1:], strict=True):
        assert (ours - truth).norm() <= 1.1 * (theirs - truth).norm()
    assert not any(torch.equal(each, each.to(dtype).float()) for each in actual[2:])


@routes
def test_the_classes_weights_may_be_trained(device, route):
    x, head, target = problem(device, dtype=torch.float64)
    weight = torch.rand(len(head), dtype=x.dtype, device=device, requires_grad=True)
    with taking(route):
        actual, expected = (
            torch.autograd.grad(f(x, head, target, weight=weight, label_smoothing=0.1), [x, weight])
            for f in (loss_of, oracle.linear_cross_entropy)
        )
    assert_near(actual, expected, x)


@routes
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16], ids=str)
@pytest.mark.parametrize("smoothing", [0.0, 0.1])
@pytest.mark.parametrize("classes", [0, 1, 70])
def test_summaries_of_some_of_the_classes(device, route, dtype, smoothing, classes):
    def ours(x, head, target):
        return LinearCrossEntropy(x, head, target, None, None, SUMMARIES, -100, smoothing).run()[0]

    def formula(x, head, target):
        logits, own = x @ head.T, torch.arange(classes, device=device) == target[:, None]
        others = [row[~mask].logsumexp(0) for row, mask in zip(logits, own, strict=True)]
        parts = [torch.stack(others), (logits * own).sum(1), logits.sum(1) * (smoothing > 0)]
        return torch.stack(parts, 1).masked_fill(target[:, None] == -100, 0)

    x, head, _ = problem(device, 4, classes, dtype=dtype)
    arguments = x, head, torch.tensor([classes - 1, -1, -100, -1]).to(device), torch.randn(4, 3)
    with taking(route):
        actual = results(ours, *arguments)
    assert_near(actual, exactly(*arguments, function=formula), x)


@reductions
def test_slopes_from_the_formula_serve_the_backward_kernel(device, reduction):
    """As when a compiled forward pass runs under `portable`, and its backward pass does not."""
    x, head, target = problem(device)
    target[[0, 5]] = -100
    number, ahead = ["none", "mean", "sum"].index(reduction), 1 if reduction == "none" else 3
    arguments = x, head, target, None, None, number, -100, 0.0, 1.0, None, ahead
    with torch.no_grad():
        with fusegrad.portable():
            loss, *saved = torch.ops.fusegrad.linear_cross_entropy_forward(*arguments)
        backward = torch.ops.fusegrad.linear_cross_entropy_backward
        gradients = backward(torch.ones_like(loss), *saved, *arguments)
    assert_near([loss, *gradients[:2]], exactly(x, head, target, reduction=reduction), x)


@pytest.mark.parametrize("route", ["", "portable"])
@pytest.mark.parametrize("bad", [37, -1, 2**32, -(2**63)])
def test_a_target_that_is_no_class(route, bad):
    x, head, target = problem("cpu")
    target[-1] = bad
    message = rf"^linear_cross_entropy: target must be in \[0, 37\), but holds {bad}"
    with taking(route), pytest.raises(IndexError, match=message):
        loss_of(x, head, target)


@pytest.mark.parametrize("width", [64, 200, 328])
def test_all_plans_agree_in_own_kernels(gpu, width):
    """Sweeps, and products with cut tiles."""
    x, head, target = problem(gpu, 700, 1500, width, torch.bfloat16)
    target[::3] = -100
    assert_definition(x, head, target)


@pytest.mark.parametrize("width", [128, 256, 520])
@pytest.mark.parametrize("kept", [0.02, 0.6, 1])
@pytest.mark.parametrize(("rows", "classes"), [(18_000, 3001), (3000, 18_001)])
def test_more_tiles_than_a_gpu_holds_at_once(gpu, width, kept, rows, classes):
    x, head, target = problem(gpu, rows, classes, width, torch.bfloat16)
    target[torch.rand(len(target), device=gpu) >= kept] = -100
    bias = torch.randn(len(head), device=gpu, requires_grad=True)
    # In a peaked softmax, the other classes weigh about as much as the target.
    assert_definition(x, head, target, linear_bias=bias, logit_scale=2.5)


@pytest.mark.parametrize("kind", [torch.bfloat16, torch.float16, torch.float32, "tf32"], ids=str)
@pytest.mark.parametrize("row_bytes", [100, 256, 512])
@pytest.mark.parametrize(("rows", "classes"), [(40_000, 301), (300, 40_001)])
def test_the_sweeps_that_any_gpu_has(gpu, kind, row_bytes, rows, classes):
    dtype = torch.float32 if kind == "tf32" else kind
    x, head, target = problem(gpu, rows, classes, row_bytes // dtype.itemsize, dtype)
    target[::17] = -100
    bias = torch.randn(classes, device=gpu, requires_grad=True)
    with taking("strategy=sweeps route=blas"), tf32(kind == "tf32"):
        assert_definition(x, head, target, torch.randn(rows), linear_bias=bias, reduction="none")


@pytest.mark.parametrize(
    "sizes", [(4000, 3000, 64), (200, 200_000, 128), (100_000, 50, 32), (100_000, 50, 8)], ids=str
)
@pytest.mark.parametrize("sharpness", [1, 8])
def test_narrow_float32_is_as_precise_as_pytorch(gpu, sizes, sharpness):
    x, head, target = problem(gpu, *sizes)
    arguments = (sharpness * x.detach()).requires_grad_(), head, target
    ours, plain = (results(f, *arguments, reduction="none") for f in (loss_of, as_pytorch))
    truths = exactly(*arguments, reduction="none")
    each = zip(ours, plain, truths, strict=True)
    ratios = [
        ((mine - truth).norm() / (theirs - truth).norm()).item() for mine, theirs, truth in each
    ]
    assert max(ratios) <= 1.1, ratios


@pytest.mark.parametrize("route", ["", "strategy=sweeps route=blas", "strategy=chunks"])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize("scale", [1e3, 1e5, 1e7, 1e9, 1e12])
def test_huge_logits_keep_their_slopes_in_16_bits(device, route, dtype, scale):
    _, head, target = problem(device, 200, 300, 64, dtype)
    # Each row's top class is far ahead of the rest.
    x = head.detach()[:200].clone().requires_grad_()
    with taking(route):
        assert_definition(
            x, head, target, torch.randn(200) / scale, reduction="none", logit_scale=scale
        )


@pytest.mark.parametrize("size", [1e4, 1e15])
def test_huge_float32_logits_give_finite_gradients(device, size):
    x, head, target = problem(device, 70, 300, 64)
    x = (size * x.detach()).requires_grad_()
    actual = results(loss_of, x, head, target)
    torch.testing.assert_close(
        actual, results(as_pytorch, x, head, target), rtol=1e-2, atol=1e-6 * size
    )
