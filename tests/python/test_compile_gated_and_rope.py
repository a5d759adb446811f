"""The backend finds `gated` and `rope` by what a model computes."""

import math

import pytest
import torch
from compiling import Rewritten, leaves
from torch.nn import functional

ROOT = math.sqrt(2 / math.pi)


def calls(rewritten, name):
    nodes = [node for module in rewritten.modules for node in module.graph.nodes]
    return [node for node in nodes if node.target is getattr(torch.ops.fusegrad, name).default]


def cubic(x):
    return ROOT * (x + 0.044715 * torch.pow(x, 3.0))


GATES = [
    lambda x, u: functional.silu(x) * u,
    lambda x, u: u * (x * x.sigmoid()),
    lambda x, u: u * x * torch.sigmoid(x),
    lambda x, u: functional.silu(x * 2).mul_(u + 1),
    lambda x, u: functional.gelu(x) * u,
    lambda x, u: u * functional.gelu(x, approximate="tanh"),
    lambda x, u: x * 0.5 * (1.0 + torch.erf(x / math.sqrt(2.0))) * u,
    lambda x, u: 0.5 * x * (1.0 + torch.tanh(cubic(x))) * u,
    lambda x, u: 0.5 * x * (1 + torch.tanh(x * 0.7978845608 * (1 + 0.044715 * x * x))) * u,
    lambda x, u: (x / 2 + x / 2 * cubic(x).tanh()) * u,
]
NOT_GATES = [
    lambda x, u: x * torch.sigmoid(1.702 * x) * u,
    lambda x, u: x.sigmoid() * u,
    lambda x, u: u * u.sigmoid().detach() * x,
    lambda x, u: functional.silu(x) * u[:1],
    lambda x, u: functional.silu(x) * x,
    lambda x, u: functional.silu(x).half() * u,
    lambda x, u: x * (1.0 + torch.tanh(cubic(x))) * u,
    lambda x, u: 0.5 * x * (1.0 + torch.tanh(ROOT * (x + 0.0447 * x**3))) * u,
    lambda x, u: 0.5 * x * (1.0 + torch.erf(x)) * u,
]


@pytest.mark.parametrize(("forms", "count"), [(GATES, len(GATES)), (NOT_GATES, 0)])
def test_each_way_to_write_a_gate_and_its_near_misses(device, forms, count):
    rewritten = Rewritten(lambda x, u: [form(x, u) for form in forms])
    tensors = leaves((5, 12), (5, 12), device=device, dtype=torch.float32)
    rewritten.assert_same(*tensors, tolerance=1e-6)
    assert len(calls(rewritten, "gated_forward")) == count


def test_a_short_constant_is_another_function_in_float64():
    assert not Rewritten(GATES[-2]).assert_same(*leaves((5, 12), (5, 12))).replaced


def test_halves_that_are_widened_and_rounded_back_stay_in_16_bits(device):
    def model(both):
        gate, up = both.chunk(2, -1)
        return (functional.silu(gate.float()) * up.float()).type_as(both)

    rewritten = Rewritten(model)
    rewritten.assert_same(*leaves((5, 24), device=device, dtype=torch.bfloat16), tolerance=2**-7)
    (call,) = calls(rewritten, "gated_forward")
    assert call.meta["example_value"].dtype == torch.bfloat16


def by_slices(x):
    return torch.cat((-x[..., x.shape[-1] // 2 :], x[..., : x.shape[-1] // 2]), dim=-1)


def by_chunk(x):
    low, high = x.chunk(2, -1)
    return torch.cat([-high, low], 3)


def by_split(x):
    low, high = torch.split(x, x.size(3) // 2, dim=3)
    return torch.concat([high * -1, low], -1)


def whole(x, cos, sin, turn=by_slices):
    return x * cos.unsqueeze(1) + turn(x) * sin.unsqueeze(1)


def attention(rotate):
    def model(q, k, cos, sin):
        return [rotate(each.transpose(1, 2), cos, sin) for each in (q, k)]

    return model


def operands(device="cpu", dtype=torch.float64, of_tables=torch.float64, width=8, length=5):
    heads = leaves((2, length, 4, 8), (2, length, 3, 8), device=device, dtype=dtype)
    return heads + leaves(*[(2, length, width)] * 2, device=device, dtype=of_tables)


def assert_one_call(rewritten):
    """Nothing of full size is left to PyTorch."""
    (call,) = calls(rewritten, "rope_forward")
    assert call.args[1] is not None
    left = {getattr(node.target, "__name__", node.target) for node in call.graph.nodes}
    assert left.isdisjoint(["cat", "concat", "mul", "add", "to"])


ROTATIONS = {
    "slices": whole,
    "chunk": lambda x, cos, sin: whole(x, cos, sin, by_chunk),
    "split": lambda x, cos, sin: whole(x, cos, sin, by_split),
    "other order": lambda x, cos, sin: sin[:, None] * by_slices(x) + cos[:, None] * x,
}


@pytest.mark.parametrize("name", ROTATIONS)
def test_queries_and_keys_become_one_call(device, name):
    rewritten = Rewritten(attention(ROTATIONS[name]))
    rewritten.assert_same(*operands(device))
    assert_one_call(rewritten)


def of_first_channels(x, cos, sin):
    width = cos.shape[-1]
    return torch.cat([whole(x[..., :width], cos, sin), x[..., width:]], -1)


@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize(("rotate", "width"), [(whole, 8), (of_first_channels, 4)])
def test_all_channels_or_some_at_any_length(rotate, width, dynamic):
    rewritten = Rewritten(attention(rotate), dynamic=dynamic)
    for length in (5, 7) if dynamic else (5,):
        rewritten.assert_same(*operands(width=width, length=length))
    assert_one_call(rewritten)


def test_heads_after_positions_and_tables_without_a_batch():
    def model(q, k, cos, sin):
        return [x * cos + by_chunk(x) * sin for x in (q, k)]

    rewritten = Rewritten(model)
    rewritten.assert_same(*operands()[:2], *leaves((5, 1, 8), (5, 1, 8)))
    assert_one_call(rewritten)


@pytest.mark.parametrize(
    "rotate",
    [
        whole,
        lambda x, cos, sin: whole(x, cos, sin).to(x.dtype),
        lambda x, cos, sin: whole(x.float(), cos, sin).type_as(x),
    ],
)
def test_float32_tables_beside_16_bits(device, rotate):
    rewritten = Rewritten(attention(rotate))
    rewritten.assert_same(*operands(device, torch.bfloat16, torch.float32), tolerance=2**-6)
    assert_one_call(rewritten)


def test_rotations_that_depend_on_each_other_stay_apart():
    rewritten = Rewritten(lambda x, cos, sin: whole(whole(x, cos, sin).sin(), cos, sin))
    rewritten.assert_same(*leaves((2, 3, 5, 8), (1, 5, 8), (1, 5, 8)))
    assert [call.args[1] for call in calls(rewritten, "rope_forward")] == [None, None]


NOT_QUARTER_TURNS = [
    lambda x: torch.stack((-x[..., 1::2], x[..., ::2]), -1).flatten(-2),
    lambda x: torch.cat((-x[..., 1::2], x[..., ::2]), -1),
    lambda x: torch.cat((x[..., 4:], -x[..., :4]), -1),
    lambda x: torch.cat((-x[..., :4], x[..., 4:]), -1),
    lambda x: torch.cat((-x[..., 3:], x[..., :3]), -1),
    lambda x: torch.cat((-x[..., 3:7], x[..., :4]), -1),
    lambda x: torch.cat((-x[..., 4:], x[..., [1, 0, 2, 3]]), -1),
    lambda x: torch.cat((-x[..., 4:, :], x[..., :4, :]), -2),
    lambda x: by_slices(x.detach()),
    lambda x: by_slices(x.mT),
]


def test_near_misses_are_left_alone():
    def model(x, cos, sin):
        by_head = x * cos + by_slices(x) * sin
        odd = whole(x[..., :7], cos[:1, :, :7], sin[:1, :, :7])
        return [by_head, odd, *(whole(x, cos[:1], sin[:1], each) for each in NOT_QUARTER_TURNS)]

    rewritten = Rewritten(model, skip=["slices"])
    assert not rewritten.assert_same(*leaves((2, 3, 8, 8), (3, 8, 8), (3, 8, 8))).replaced


def test_other_channels_of_another_tensor_stay_in_their_cat():
    def model(x, cos, sin):
        return torch.cat([whole(x[..., :4], cos, sin), x[..., 2:6]], -1)

    rewritten = Rewritten(model)
    rewritten.assert_same(*leaves((2, 3, 5, 8), (1, 5, 4), (1, 5, 4)))
    (call,) = calls(rewritten, "rope_forward")
    assert call.args[0].meta["example_value"].shape[-1] == 4


@pytest.mark.parametrize(
    ("length", "trains", "reason"),
    [(2**15, True, None), (2**15, False, "needs no gradient"), (5, True, "too small")],
)
def test_only_a_large_rotation_that_trains_is_faster_than_inductor(device, length, trains, reason):
    def model(q, k, cos, sin):
        return *attention(whole)(q, k, cos, sin), GATES[0](cos, sin)

    rewritten = Rewritten(model, always=False, skip=["slices"])
    rewritten(*(each.requires_grad_(trains) for each in operands(device, length=length)))
    reasons = {each.operator: each.reason for each in rewritten.report.left_alone}
    assert "Inductor is as fast" in reasons["gated"]
    assert rewritten.report.replaced == ([] if reason else ["rope"])
    assert reason is None or reason in reasons["rope"]
