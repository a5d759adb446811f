"""The backend finds the norms in the spellings that people use, and in no look-alike."""

import pytest
import torch
import torch.nn.functional as F
from compiling import Rewritten, leaves
from inputs import operators_run

EPS = 0.05  # Large enough that a misplaced one shows.
ROWS = (3, 5, 12)


def norm(x, w=None, b=None):
    return F.layer_norm(x, x.shape[-1:], w, b, EPS)


def from_var_mean(x, w, b, **options):
    var, mean = torch.var_mean(x, dim=-1, keepdim=True, **options)
    return (x - mean) * torch.rsqrt(var + EPS) * w + b


def as_in_bert(x, w, b):
    u = x.mean(-1, keepdim=True)
    s = (x - u).pow(2).mean(-1, keepdim=True)
    return w * ((x - u) / torch.sqrt(s + EPS)) + b


def from_the_left(x, w, b):
    var = x.var(2, unbiased=False, keepdim=True)
    return b + w * (x - x.mean(axis=2, keepdims=True)) / (EPS + var) ** 0.5


def from_sums(x, w, b):
    centred = x - x.sum(-1, keepdim=True) / x.shape[-1]
    var = torch.sum(centred * centred, [-1], True) / x.size(-1)
    return torch.add(torch.mul(1 / (var + EPS).sqrt(), other=centred).mul(w), b)


def in_place(x, w, b):
    y = x * x.square().mean(-1, keepdim=True).add_(EPS).rsqrt_()
    y *= w
    return y


def as_in_llama(x, w, b=None):
    wide = x.to(torch.float32)
    wide = wide * torch.rsqrt(wide.pow(2).mean(-1, keepdim=True) + EPS)
    return w * wide.to(x.dtype)


def as_in_t5(x, w, b):
    x = x * torch.rsqrt(x.to(torch.float32).pow(2).mean(-1, keepdim=True) + EPS)
    return w * x.to(w.dtype)


def as_in_gemma(x, w, b):
    normed = x.float() * torch.rsqrt(x.float().pow(2).mean(-1, keepdim=True) + EPS)
    return (normed * (1.0 + w.float())).type_as(x)


def mean_square(x, dim=-1):
    return (x * x).mean(dim, keepdim=True)


NORMS = {
    "functional": ("layer_norm", norm),
    "keywords": (
        "layer_norm",
        lambda x, w, b: F.layer_norm(bias=b, input=x, normalized_shape=[12]),
    ),
    "builtin": ("layer_norm", lambda x, w, b: torch.layer_norm(x, (12,), w, b, EPS, False)),
    "aten": ("layer_norm", lambda x, w, b: torch.ops.aten.layer_norm.default(x, [12], w)),
    "two dimensions": ("layer_norm", lambda x, w, b: F.layer_norm(x, (5, 12)) * w),
    "affine outside": ("layer_norm", lambda x, w, b: norm(x) * w + b),
    "weight twice": ("layer_norm", lambda x, w, b: norm(x, w) * w + b),
    "bias, then weight": ("layer_norm", lambda x, w, b: (norm(x) + b) * w),
    "var_mean": ("layer_norm", lambda *t: from_var_mean(*t, correction=0)),
    "var_mean, biased": ("layer_norm", lambda *t: from_var_mean(*t, unbiased=False)),
    "bert": ("layer_norm", as_in_bert),
    "from the left": ("layer_norm", from_the_left),
    "sums": ("layer_norm", from_sums),
    "rms": ("rms_norm", lambda x, w, b: F.rms_norm(x, (12,), w, EPS)),
    "rms, default eps": ("rms_norm", lambda x, w, b: F.rms_norm(x * 1e-8, (12,))),
    "rms, divided": ("rms_norm", lambda x, w, b: x / (mean_square(x) + EPS).sqrt() * w + b),
    "rms, power": ("rms_norm", lambda x, w, b: (mean_square(x) + EPS).pow(-0.5) * x),
    "rms, in place": ("rms_norm", in_place),
}


@pytest.mark.parametrize("name", NORMS)
def test_norms(device, name):
    operator, function = NORMS[name]
    report = Rewritten(function).assert_same(*leaves(ROWS, 12, 12, device=device))
    assert report.replaced == [operator]


LOOK_ALIKES = {
    "unbiased": from_var_mean,
    "eps outside": lambda x, w, b: x / (mean_square(x).sqrt() + EPS),
    "other dimension": lambda x, w, b: x * (mean_square(x, 1) + EPS).rsqrt(),
    "other tensor": lambda x, w, b: x * (mean_square(x + b) + EPS).rsqrt(),
    "uncentred": lambda x, w, b: x * (x.var(-1, False, True) + EPS).rsqrt(),
    "centred once": lambda x, w, b: (x - x.mean(-1, True)) * (mean_square(x) + EPS).rsqrt(),
    "fourth power": lambda x, w, b: x * (x.pow(4).mean(-1, True) + EPS).rsqrt(),
    "sum": lambda x, w, b: x * ((x * x).sum(-1, True) / 11 + EPS).rsqrt(),
    "scaled eps": lambda x, w, b: x * torch.add(mean_square(x), EPS, alpha=3).rsqrt(),
    "negative eps": lambda x, w, b: x * (mean_square(x) + -EPS).rsqrt(),
    "times the root": lambda x, w, b: x * (mean_square(x) + EPS).sqrt(),
    "floored": lambda x, w, b: x.div((mean_square(x) + EPS).sqrt(), rounding_mode="floor"),
}


@pytest.mark.parametrize("name", LOOK_ALIKES)
def test_look_alikes_are_left(name):
    assert Rewritten(LOOK_ALIKES[name]).assert_same(*leaves(ROWS, 12, 12)).replaced == []


@pytest.mark.parametrize("function", [as_in_llama, as_in_t5, as_in_gemma])
@pytest.mark.parametrize("x_dtype", [torch.bfloat16, torch.float32], ids=str)
@pytest.mark.parametrize("w_dtype", [torch.bfloat16, torch.float32], ids=str)
def test_casts_keep_their_dtypes(device, function, x_dtype, w_dtype):
    tensors = leaves(ROWS, dtype=x_dtype, device=device) + leaves(12, dtype=w_dtype, device=device)
    tolerance = 1e-5 if x_dtype == w_dtype == torch.float32 else 0.02
    report = Rewritten(function).assert_same(*tensors, None, tolerance=tolerance)
    assert report.replaced == ["rms_norm"]


def gate_of_groups(x, u, w, b):
    normed = F.group_norm(x.view(-1, 4, 3), 4, w[:4], b[:4], EPS).view(-1, 12)
    return torch.cat([u, x, u * normed], dim=1)


def silu_in_both(x, u, w, b):
    gate = F.silu(u)
    return torch.concat((gate, x, gate * norm(x, w, b)), axis=-1)


GATES = {
    "plain": lambda x, u, w, b: norm(x, w, b) * u,
    "swapped": lambda x, u, w, b: u.mul(norm(x, w)),
    "silu": lambda x, u, w, b: torch.mul(F.silu(u), norm(x, w, b)),
    "silu, written out": lambda x, u, w, b: norm(x) * (u * u.sigmoid()),
    "sigmoid": lambda x, u, w, b: norm(x, None, b) * torch.sigmoid(u),
    "by itself": lambda x, u, w, b: norm(x, w, b) * x,
    "written out": lambda x, u, w, b: as_in_bert(x, w, b) * u,
    "u and x": lambda x, u, w, b: torch.cat([u, x, norm(x, w, b) * u], -1),
    "x": lambda x, u, w, b: torch.cat([x, norm(x, w, b) * u], 1),
    "silu of u": lambda x, u, w, b: torch.cat([F.silu(u), norm(x, w, b) * u], dim=-1),
    "raw u": lambda x, u, w, b: torch.cat([u, norm(x, w, b) * u.sigmoid()], dim=-1),
    "silu in both": silu_in_both,
    "groups": lambda x, u, w, b: F.group_norm(x, 3, w, b, EPS) * u,
    "a weight a group": gate_of_groups,
}


def aten_calls(call):
    return {name.removeprefix("aten::") for name in operators_run(call)}


@pytest.mark.parametrize("name", GATES)
def test_gates_with_dropout(device, name):
    gate = GATES[name]
    rewritten = Rewritten(lambda *tensors: F.dropout(gate(*tensors), 0.25))
    tensors = leaves((64, 12), (64, 12), 12, 12, device=device)
    y = rewritten(*tensors)
    assert 0.18 < (y == 0).double().mean() < 0.32
    expected, incoming = gate(*tensors) * (y != 0) / 0.75, torch.randn_like(y)
    torch.testing.assert_close(
        *([z, *torch.autograd.grad(z, tensors, incoming, allow_unused=True)] for z in (y, expected))
    )
    assert "norm_multiply_dropout" in rewritten.report.replaced
    assert not aten_calls(lambda: rewritten(*tensors)) & {
        "dropout",
        "cat",
        "mul",
        "silu",
        "sigmoid",
    }


def projected(x, u, concatenates=False):
    u, v = F.silu(torch.cat([u, x + 1], -1)).split([12, 12], dim=-1)
    y = norm(x) * u
    return torch.cat([u, y], -1) if concatenates else y, v.cos()


PARTIAL_GATES = {
    "activated, then split": projected,
    "split, and concatenated": lambda x, u: projected(x, u, True),
    "not training": lambda x, u: F.dropout(norm(x) * u, 0.5, training=False),
    "along rows": lambda x, u: torch.cat([x, norm(x) * u]),
    "other order": lambda x, u: torch.cat([x, u, norm(x) * u], -1),
    "gate first": lambda x, u: torch.cat([norm(x) * u, x], -1),
    "shared activation": lambda x, u: (norm(x) * (gate := F.silu(u)), gate),
}


@pytest.mark.parametrize("name", PARTIAL_GATES)
def test_what_a_gate_cannot_take_stays_outside(name):
    report = Rewritten(PARTIAL_GATES[name]).assert_same(*leaves((4, 12), (4, 12)))
    assert report.replaced == ["norm_multiply_dropout"]


def test_a_broadcast_factor_is_no_gate():
    report = Rewritten(lambda x, u: norm(x) * u).assert_same(*leaves(ROWS, (5, 12)))
    assert report.replaced == ["layer_norm"]


@pytest.mark.parametrize("restore", [lambda mean: mean.unsqueeze(-1), lambda mean: mean[..., None]])
def test_a_mean_may_get_its_dimension_back_afterwards(restore):
    rewritten = Rewritten(lambda x: x * (restore(x.square().mean(-1)) + EPS).rsqrt())
    assert rewritten.assert_same(*leaves(ROWS)).replaced == ["rms_norm"]


def test_groups_may_be_viewed_as_another_tensor():
    rewritten = Rewritten(lambda x, u: u * F.group_norm(x.view(-1, 2, 3), 2).view_as(u))
    assert rewritten.assert_same(*leaves((5, 6), (5, 6))).replaced == ["norm_multiply_dropout"]
