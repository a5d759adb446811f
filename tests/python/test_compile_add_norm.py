"""The backend finds a norm of a sum, and keeps the meaning of what is around it."""

import pytest
import torch
import torch.nn.functional as F
from compiling import Rewritten, leaves
from test_compile_norms import ROWS, as_in_bert, aten_calls, in_place, norm

import fusegrad


def test_modules(device):
    class Block(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.norm, self.act = torch.nn.LayerNorm(12), torch.nn.SiLU()
            self.drop, self.rms = torch.nn.Dropout(0.5, inplace=True), torch.nn.RMSNorm(12)

        def forward(self, x, u):
            return self.rms(x + self.drop(self.drop(self.norm(x) * self.act(u)).sin()))

    block, tensors = Block().to(device, torch.float64), leaves(ROWS, ROWS, device=device)
    rewritten = Rewritten(block)
    rewritten(*tensors)
    assert rewritten.report.replaced == ["norm_multiply_dropout", "add_norm"]
    assert "dropout_" not in aten_calls(lambda: rewritten(*tensors))
    block.eval()
    rewritten.assert_same(*tensors)


@pytest.mark.parametrize("normalize", [norm, as_in_bert, in_place])
@pytest.mark.parametrize("dropped_first", [False, True])
def test_dropout_residual_and_norm(device, normalize, dropped_first):
    def block(x, residual, w, b, drop=lambda x: torch.dropout(x, 0.25, train=True)):
        total = drop(x) + residual if dropped_first else residual.add(drop(x))
        early = total.sin()
        return normalize(total, w, b), total, early

    rewritten, tensors = Rewritten(block), leaves((64, 12), (64, 12), 12, 12, device=device)
    outputs = rewritten(*tensors)
    kept = outputs[1] != tensors[1]
    assert 0.68 < kept.double().mean() < 0.82
    expected = block(*tensors, drop=lambda x: x * kept / 0.75)
    incoming = [torch.randn_like(each) for each in outputs]
    torch.testing.assert_close(
        *(
            [*z, *torch.autograd.grad(z, tensors, incoming, allow_unused=True)]
            for z in (outputs, expected)
        )
    )
    assert rewritten.report.replaced == ["add_norm"]


@pytest.mark.parametrize("feeds_product", [False, True])
def test_autocast_with_a_float32_residual(device, feeds_product):
    def block(x, residual, w, b, matrix):
        with torch.autocast(device, torch.bfloat16):
            total = residual + x @ matrix
            gated = norm(total @ matrix, w, b) * F.silu(x @ matrix)
            outputs = norm(total, w, b), gated
            if feeds_product:
                outputs = [F.linear(each.view(-1, 12), matrix) for each in outputs]
        return total, *outputs

    tensors = leaves(ROWS, ROWS, 12, 12, (12, 12), device=device, dtype=torch.float32)
    report = Rewritten(block).assert_same(*tensors, tolerance=0.03)
    assert {"add_norm", "norm_multiply_dropout"} <= set(report.replaced)


def weight_is_looked_up_later(x, u, table, ids):
    total = x + u
    return F.layer_norm(total, [4], table[ids])


def weight_is_a_total_that_waits(x, u, table, ids):
    total, weight = x + u, table[:4] + 1 * table[:4].sin()
    other = F.layer_norm(weight, [4], x.sum(0))
    return F.layer_norm(total, [4], weight), other


@pytest.mark.parametrize("function", [weight_is_looked_up_later, weight_is_a_total_that_waits])
def test_one_rewrite_may_make_the_input_of_another(function):
    report = Rewritten(function).assert_same(*leaves((3, 4), (3, 4), 7), torch.arange(4))
    assert "add_norm" in report.replaced


def dropped_is_used(x, u):
    dropped = F.dropout(x, 1.0)
    return norm(dropped + u), dropped + 1


def input_is_written_by_an_operator(x, u):
    x = x.detach().sin()
    normed = norm(x)
    fusegrad.add_norm(u.detach(), x, inplace=True)
    return normed * u


def unsaved_tensors_are_written_afterwards(x, u):
    def written_out(rows):
        centred = rows - rows.mean(-1, keepdim=True)
        return centred * (centred.square().mean(-1, keepdim=True) + 0.1).rsqrt()

    x = x.sin()
    x += written_out(x)
    total = x.cos() + u
    total += written_out(total)
    return total


@pytest.mark.parametrize(
    ("function", "replaced", "reason"),
    [
        (dropped_is_used, ["add_norm"], None),
        (input_is_written_by_an_operator, ["layer_norm"], "`add_norm_inplace`"),
    ],
)
def test_values_that_are_shared_or_overwritten(function, replaced, reason):
    report = Rewritten(function, "aot_eager").assert_same(*leaves((4, 4), (4, 4)))
    assert report.replaced == replaced
    assert [reason in each.reason for each in report.left_alone] == [True] * (reason is not None)


def test_tensors_that_are_not_saved_may_be_written_afterwards():
    report = Rewritten(unsaved_tensors_are_written_afterwards).assert_same(*leaves((4, 4), (4, 4)))
    assert report.replaced == ["layer_norm", "add_norm"]
