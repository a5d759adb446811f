"""`linear_cross_entropy` on DTensors, against PyTorch's loss of the whole logits."""

import pytest
import torch
import torch.nn.functional as F
from sharding import S0, S1, R, assert_matches, bytes_sent, leaf, spread

import fusegrad

WIDTH = 4
# The head's placements, the input's and the target's.
LAYOUTS = {
    "classes": (S0, R, R),
    "both on one axis": (S0, S0, S0),
    "classes and positions": (S0, S1, R),
    "rows": (R, S0, S0),
    "width": (S1, R, R),
}
GRIDS = {
    "rows by classes": ((R, S0), (S0, R), (S0, R)),
    "classes twice": ((S0, S0), (S0, R), (S0, R)),
    "rows twice": ((R, R), (S0, S1), (S0, S1)),
}
EVERY_OPTION = {"ignore_index": 0, "label_smoothing": 0.2, "logit_scale": 0.7, "softcap": 2.0}


def ours(x, head, target, bias=None, weight=None, **options):
    return fusegrad.linear_cross_entropy(
        x, head, target, linear_bias=bias, weight=weight, **options
    )


def formula(x, head, target, bias=None, weight=None, logit_scale=1, softcap=None, **options):
    logits = logit_scale * F.linear(x, head, bias)
    logits = softcap * torch.tanh(logits / softcap) if softcap else logits
    return F.cross_entropy(logits.movedim(-1, 1), target, weight, **options)


def operands(layout, classes, batch=3, dtype=torch.float64):
    """The last is the class weights, whole on every rank."""
    head, input, target = layout
    whole = (R,) * len(head) if isinstance(head, tuple) else R
    return [
        (leaf(batch, 5, WIDTH, dtype=dtype), input),
        (leaf(classes, WIDTH, dtype=dtype), head),
        (torch.randint(classes, (batch, 5)), target),
        (leaf(classes, dtype=dtype), whole if head == S1 else head),
        (torch.rand(classes, dtype=dtype) + 0.5, whole),
    ]


def assert_all_match(mesh, layout):
    for reduction in ("mean", "sum", "none"):
        given = operands(layout, 7)
        assert_matches(
            ours, formula, mesh, *given, count=False, reduction=reduction, **EVERY_OPTION
        )
    # Some ranks hold no class, or no row.
    for classes, batch in ((1, 3), (2, 1), (130, 2)):
        given = operands(layout, classes, batch)[:3]
        given[2][0][0, :3] = -100
        assert_matches(ours, formula, mesh, *given, count=False)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_the_loss_is_that_of_the_whole_head(mesh, layout):
    assert_all_match(mesh, LAYOUTS[layout])


@pytest.mark.four_ranks
@pytest.mark.parametrize("layout", GRIDS)
def test_on_two_dimensions(grid, layout):
    assert_all_match(grid, GRIDS[layout])


def test_smoothing_beside_a_target_that_is_ruled_out(mesh):
    given = operands(LAYOUTS["classes"], 7)
    target, bias, weight = (tensor.detach() for tensor, _ in given[2:])
    target[0, 0], bias[0], weight[0] = 0, -1e30, 0
    assert_matches(ours, formula, mesh, *given, count=False, label_smoothing=0.2)


def traffic(mesh, layout, classes, batch):
    x, head, *others = (spread(t, mesh, at) for t, at in operands(layout, classes, batch))

    def step():
        d_x, d_head = torch.autograd.grad(ours(x, head, *others, **EVERY_OPTION), [x, head])
        assert d_head.placements[-1] == S0
        d_x.redistribute(placements=x.placements)

    return bytes_sent(step)


@pytest.mark.four_ranks
@pytest.mark.parametrize("layout", ["classes", "both on one axis", "rows by classes"])
def test_the_bytes_follow_the_rows_and_not_the_classes(mesh, grid, layout):
    given = (grid, GRIDS[layout]) if layout in GRIDS else (mesh, LAYOUTS[layout])
    few = traffic(*given, 9, 4)
    assert traffic(*given, 2001, 4) == few
    # For each row: itself, its gradient, its target and five numbers, all of eight bytes.
    assert 0 < traffic(*given, 9, 8) - few <= 4 * 5 * (2 * WIDTH + 6) * 8


def test_the_mean_of_no_rows_is_nan_with_zero_gradients(mesh):
    x, head, target = (spread(t, mesh, at) for t, at in operands(LAYOUTS["classes"], 7)[:3])
    loss = ours(x, head, torch.full_like(target, -100))
    assert loss.full_tensor().isnan()
    assert not any(each.full_tensor().any() for each in torch.autograd.grad(loss, [x, head]))


def test_a_rank_whose_classes_are_all_ruled_out(mesh):
    given = operands(LAYOUTS["classes"], 2 * mesh.size())[:4]
    given[2][0].clamp_(min=2)
    given[3][0].detach()[:2] = -torch.inf
    assert_matches(ours, formula, mesh, *given, count=False)


@pytest.mark.parametrize("layout", ["classes", "rows"])
@pytest.mark.parametrize("bad", [-1, 7])
def test_a_bad_target_raises_on_every_rank(mesh, layout, bad):
    given = operands(LAYOUTS[layout], 7)[:3]
    given[2][0][0, 0] = bad
    with pytest.raises(IndexError, match=rf"target must be in \[0, 7\), but holds {bad}"):
        ours(*(spread(t, mesh, at) for t, at in given))


def test_second_derivatives(mesh):
    def penalty(loss, x, head, target):
        (slopes,) = torch.autograd.grad(loss(x, head, target), head, create_graph=True)
        return (slopes * slopes).sum()

    functions = [lambda *given, loss=loss: penalty(loss, *given) for loss in (ours, formula)]
    assert_matches(*functions, mesh, *operands(LAYOUTS["classes"], 7)[:3], count=False)


def test_a_compiled_graph_is_whole(mesh):
    compiled = torch.compile(ours, backend="aot_eager", fullgraph=True, dynamic=False)
    given = operands(LAYOUTS["both on one axis"], 7)
    assert_matches(compiled, formula, mesh, *given, count=False, **EVERY_OPTION)
