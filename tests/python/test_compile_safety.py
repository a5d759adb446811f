"""A value that is used elsewhere, or changed in place, keeps its meaning; `explain` says so."""

import inspect

import pytest
import torch
import torch.nn.functional as F
from compiling import Rewritten, assert_same, leaves
from torch.autograd import forward_ad

import fusegrad


def norm(x):
    return F.layer_norm(x, x.shape[-1:])


def norm_is_returned(x, u):
    normed = norm(x)
    return normed * u, normed


def mean_is_used(x, u):
    mean = x.mean(-1, keepdim=True)
    return (x - mean) * (x.var(-1, False, True) + 0.1).rsqrt() + mean


def norm_is_written(x, u):
    normed = norm(x)
    total = normed.sum()
    normed.add_(1)
    return normed * u, total


def norm_is_written_through_a_view(x, u):
    normed = norm(x)
    normed.view(-1)[::2] = 3
    return normed * u


def norm_is_written_by_a_flag(x, u):
    normed = norm(x)
    F.relu(normed[0], True)
    return normed * u


def input_is_written_through_an_alias(x, u):
    x = x.detach().sin()
    row = x[1]
    normed = norm(x)
    row *= u.detach()[0]
    return normed * u


def input_is_written_as_out(x, u):
    x = x.detach().sin()
    normed = norm(x)
    torch.cos(u.detach(), out=x)
    return normed * u


def total_is_written(x, u):
    total = x + u
    total.T[0].zero_()
    return norm(total), total


def input_is_reshaped_later(x, u):
    x = x.detach().sin()
    y = x * (x.square().mean(1, keepdim=True) + 0.1).rsqrt()
    return y * u, x.unsqueeze_(0)


def norm_has_no_gradient(x, u):
    with torch.no_grad():
        normed = norm(x)
    return normed * u


def weight_comes_from_the_total(x, u):
    total = x + u
    return F.layer_norm(total, [4], total.mean(0))


def result_is_viewed_in_its_own_order(x, u):
    return (u.T * norm(x)).T.view(-1)


def slice_is_written(x, u):
    x = x.sin()
    left, right = x[:, :2], x[:, 1:]
    left.mul_(2)
    return left.cos(), right.cos()


def slice_is_returned(x, u):
    x = x.sin()
    return x[:, :2].T, x[:, 1:].cos()


def rows_are_used(x, u):
    rows = x[torch.tensor([[0, 1], [1, 1], [3, 2], [0, 3]])]
    return (rows * u[:, None]).sum(-1), rows.square().mean()


def table_is_written(x, u):
    table = x.detach().sin()
    rows = table[torch.tensor([[0, 1], [1, 1], [3, 2], [0, 3]])]
    table[1] = 0
    return (rows * u[:, None]).sum(-1)


# What is replaced, and words of the reason for leaving something.
CASES = {
    norm_is_returned: (["layer_norm"], "is also returned"),
    mean_is_used: ([], "is also used by `add`"),
    norm_is_written: (["layer_norm"], "`add_`"),
    norm_is_written_through_a_view: (["layer_norm"], "`setitem`"),
    norm_is_written_by_a_flag: (["layer_norm"], "`relu`"),
    input_is_written_through_an_alias: (["layer_norm"], "in place"),
    input_is_written_as_out: (["layer_norm"], "`cos`"),
    total_is_written: (["layer_norm"], "`zero_`"),
    input_is_reshaped_later: ([], "`unsqueeze_`"),
    norm_has_no_gradient: (["layer_norm"], "lies between"),
    weight_comes_from_the_total: (["layer_norm"], "before the other inputs exist"),
    result_is_viewed_in_its_own_order: (["layer_norm"], "not laid out in rows"),
    slice_is_written: ([], "`mul_`"),
    slice_is_returned: ([], "a view is returned"),
    rows_are_used: (["embedding"], "is also used by `square`"),
    table_is_written: (["embedding"], "`setitem`"),
}


@pytest.mark.parametrize("function", CASES)
def test_meaning_is_kept(function):
    replaced, reason = CASES[function]
    report = Rewritten(function, "aot_eager").assert_same(*leaves((4, 4), (4, 4)))
    assert report.replaced == replaced
    assert [reason in each.reason for each in report.left_alone] == [True] * (reason is not None)


def test_arguments_may_share_memory_in_a_later_call():
    def function(x, other, u):
        normed = norm(x)
        other.add_(u)
        return normed * u

    report = Rewritten(function).assert_same(*torch.randn(3, 4, 4, dtype=torch.float64))
    assert report.replaced == ["layer_norm"]


def test_a_write_to_something_else_is_no_obstacle():
    def function(x, u):
        other = u.sin()
        normed = norm(x)
        other[0] = 1
        return (normed * u).relu_(), other

    report = Rewritten(function, "aot_eager").assert_same(*leaves((4, 4), (4, 4)))
    assert report.replaced == ["norm_multiply_dropout"]


def test_transforms_and_portable_are_left_to_pytorch():
    x, u = leaves((3, 4, 4), (3, 4, 4))
    report = Rewritten(lambda x, u: torch.vmap(lambda a, b: norm(a) * b)(x, u)).assert_same(x, u)
    assert report.replaced == []
    with fusegrad.portable():
        assert fusegrad.explain(norm_is_returned, x, u).replaced == []


def test_explain_names_the_line_and_leaves_no_trace():
    def model(x, *, u):
        y = F.dropout(norm(x) * u, 0.5)
        torch._dynamo.graph_break()
        return norm_is_returned(y, u)

    x, u = leaves((4, 4), (4, 4))
    state = torch.get_rng_state()
    reports = [fusegrad.explain(model, x, u=u) for _ in range(10)]
    assert torch.equal(state, torch.get_rng_state())
    assert reports[0] == reports[-1]
    assert reports[0].replaced == ["norm_multiply_dropout", "layer_norm"]
    line = f"{__file__}:{inspect.getsourcelines(norm)[1] + 1}"
    assert [each[:2] for each in reports[0].left_alone] == [("norm_multiply_dropout", line)]
    assert all(words in str(reports[0]) for words in ("2 graphs", line, "is also returned"))


def test_explain_looks_inside_a_compiled_module():
    module = torch.compile(torch.nn.LayerNorm(4))
    assert fusegrad.explain(module, torch.randn(3, 4)).replaced == ["layer_norm"]


def activation_lends_its_dtype(x, u):
    gate = F.silu(u * 2, inplace=True)
    return norm(x) * gate, x.detach().long().type_as(gate)


def norm_gates_itself(x, u):
    x = x.detach().sin()
    normed = norm(x)
    x.mul_(x)
    return normed * normed.sigmoid() + u


def total_is_its_own_bias(x, u):
    total = x[0] + u[0]
    return norm(total) + total


def input_is_written_by_a_special_method(x, u):
    x = x.detach().sin()
    normed = norm(x)
    x.__imul__(x)
    return normed * u


def input_is_renormalised(x, u):
    x = x.detach() * 9
    normed = F.layer_norm(x, [4], eps=1.0)
    bags = F.embedding_bag(torch.tensor([[0, 1]]), x, max_norm=1.0)
    return normed * u, bags


def input_is_written_as_a_named_output(x, u):
    x = x.detach().sin()
    normed = norm(x)
    torch.ops.aten.sort(u.detach(), values=x, indices=torch.empty(4, 4, dtype=torch.long))
    return normed * u


@pytest.mark.parametrize(
    ("function", "replaced"),
    [
        (activation_lends_its_dtype, ["norm_multiply_dropout"]),
        (norm_gates_itself, ["layer_norm"]),
        (total_is_its_own_bias, ["layer_norm"]),
        (input_is_written_by_a_special_method, ["layer_norm"]),
        (input_is_written_as_a_named_output, ["layer_norm"]),
        (input_is_renormalised, ["layer_norm"]),
    ],
)
def test_steps_that_are_shared_or_overwritten(function, replaced):
    assert Rewritten(function).assert_same(*leaves((4, 4), (4, 4))).replaced == replaced


def test_a_hook_on_the_total_sees_the_gradient_of_the_norm():
    def function(x, u):
        total = x + u
        normed = norm(total)
        total.register_hook(lambda gradient: gradient * 2)
        return normed + total.sin()

    # Not against eager: PyTorch 2.10 ends the graph at the hook, which misses the norm's share.
    rewritten = Rewritten(function, "aot_eager", fullgraph=False)
    stock = torch.compile(function, backend="aot_eager")
    assert_same(rewritten, stock, *leaves((4, 4), (4, 4)), tolerance=1e-9)


def test_a_repeated_region_keeps_its_gradients():
    block = torch.compiler.nested_compile_region(lambda x, u: norm(x) * u)
    rewritten = Rewritten(lambda x, u: block(block(x, u), u), "aot_eager")
    assert rewritten.assert_same(*leaves((4, 4), (4, 4))).replaced == ["norm_multiply_dropout"] * 2


def test_forward_mode_is_left_to_pytorch():
    def function(x, u):
        with forward_ad.dual_level():
            return forward_ad.unpack_dual(norm(forward_ad.make_dual(x, u)) * u).tangent

    assert Rewritten(function).assert_same(*torch.randn(2, 4, 4).double()).replaced == []


def test_slices_inside_a_transform_are_left_to_pytorch():
    def loss(x):
        rows = x.view(8, 2)
        return rows[:2].sin().sum() + rows[1:].sum()

    rewritten = Rewritten(lambda x: torch.func.grad(loss)(x), always=False)
    assert rewritten.assert_same(*leaves((4, 4))).replaced == []


def test_gains_are_weighed_beside_a_transform(device):
    def function(x):
        return norm(x), torch.vmap(lambda row: row.view(2, 2).sin())(x.cos())

    report = Rewritten(function, always=False).assert_same(*leaves((4, 4), device=device))
    assert [each.operator for each in report.findings] == ["layer_norm"]


def test_looking_for_a_norm_fixes_no_size():
    def function(x):
        rows = x.shape[0]
        return x * (rows / x.exp()), x * x.sigmoid() ** rows, x / (x.exp() + rows).sqrt()

    rewritten = Rewritten(function, dynamic=True)
    for rows in (3, 5):
        rewritten.assert_same(*leaves((rows, 4)))
    assert len(rewritten.graphs) == 1


@pytest.mark.parametrize(
    "function",
    [
        lambda x: F.group_norm(torch.reshape(input=x, shape=(4, 2, 2)), 2).view(4, 4) * x,
        lambda x: norm(torch.ops.aten.contiguous(self=x)),
        lambda x: torch.ops.aten.einsum(equation="nd,nd->n", tensors=[x, norm(x)]),
    ],
)
def test_calls_without_positional_arguments(function):
    assert len(Rewritten(function).assert_same(*leaves((4, 4))).replaced) == 1


def test_casts_of_a_result_stay_copies():
    def function(x):
        normed = norm(x.float())
        first, second = normed[0].half(), normed.half()
        first.add_(1)
        return first * 2, second * 2

    report = Rewritten(function).assert_same(*leaves((4, 4), dtype=torch.half), tolerance=1e-2)
    assert report.replaced == ["layer_norm"]
