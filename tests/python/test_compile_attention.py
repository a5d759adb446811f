"""The backend finds padded attention however it is spelt, and leaves other functions alone."""

import math

import pytest
import torch
import torch.nn.functional as F
from attention_graphs import Attending, options_of
from compiling import leaves

import fusegrad
from fusegrad._graph.values import RELIED_ON

B, N, H, D = 3, 5, 2, 4


class Parts:
    """Steps that the cases share. q, k and v are `[B, N, H, D]`."""

    def __init__(self, q, k, v, bias, table, times, allowed):
        self.q, self.k, self.v, self.bias, self.table = q, k, v, bias, table
        self.times, self.allowed, self.n = times, allowed, q.shape[1]
        self.j = torch.arange(self.n, device=q.device)
        self.i = self.j[:, None]

    def scores(self):
        return torch.einsum("bihd,bjhd->bhij", self.q, self.k)

    def mix(self, weights):
        return (weights @ self.v.transpose(1, 2)).transpose(1, 2).flatten(2)

    def biased(self, bias):
        return self.mix(F.silu(self.scores() + bias))

    def ones(self, **options):
        return torch.ones(self.n, self.n, device=self.q.device, **options)

    def gaps(self):
        return self.times[:, :, None] - self.times[:, None]

    def by_bucket(self, buckets):
        return self.biased(self.table[:, 0][buckets].unsqueeze(1))


def arguments(device, n=N, dtype=torch.float64):
    tensors = leaves(*[(B, n, H, D)] * 3, (B, H, n, n), (2 * N - 1, H), device=device, dtype=dtype)
    times = 1_700_000_000 + (2 ** (9 * torch.rand(B, n))).long()
    return *tensors, times.to(device), (torch.rand(B, n, n) < 0.7).to(device)


def check(cases, device, **settings):
    """All in one graph, since a trace takes longer than a case."""
    compiled = Attending(lambda *given: [case(Parts(*given)) for _, case in cases], **settings)
    compiled.assert_same(*arguments(device))
    return compiled


def assert_found(cases, device, **settings):
    compiled = check(cases, device, **settings)
    assert not compiled.reasons
    assert [*map(options_of, compiled.calls)] == [options for options, _ in cases]
    return compiled


def heads_in_the_batch(p):
    q, k, v = (x.permute(0, 2, 1, 3).reshape(-1, p.n, D) for x in (p.q, p.k, p.v))
    scores = torch.bmm(q, k.mT).view(-1, H, p.n, p.n) + p.bias[:, :1]
    mixed = torch.bmm(F.silu(scores).flatten(0, 1), v)
    return mixed.view(-1, H, p.n, D).transpose(1, 2).reshape(-1, p.n, H * D)


def with_baddbmm(p):
    q, k, v = (x.movedim(2, 1).flatten(0, 1) for x in (p.q, p.k, p.v))
    scores = torch.baddbmm(p.bias.flatten(0, 1), q, k.transpose(-1, -2), beta=2, alpha=0.5)
    return F.silu(scores).bmm(v)


def keys_first(p):
    scores = torch.einsum("...jhd,...ihd->...hji", p.k, p.q).triu()
    return p.v.permute(0, 2, 3, 1).matmul(F.silu(scores))


def sequence_first(p):
    q, k, v = (x.transpose(0, 1) for x in (p.q, p.k, p.v))
    return torch.einsum(
        "i j b h, j b h d -> i b h d", F.silu(torch.einsum("ibhd,jbhd->ijbh", q, k)), v
    )


def in_place(p):
    scores = p.scores()
    scores *= 0.5
    scores += p.bias
    scores.masked_fill_(p.j > p.i, -1e9)
    return p.mix(F.silu(scores, inplace=True).div_(p.n))


def one_head(p):
    return F.silu(p.q[:, :, 0] @ p.k[:, :, 0].mT) @ p.v[:, :, 1]


def shared_keys(p):
    k, v = (x[:, None, :, 0] for x in (p.k, p.v))
    return F.silu(p.q.transpose(1, 2) @ k.mT) @ v


def test_products_and_views(device):
    cases = [
        ("", lambda p: p.mix(F.silu(p.scores()))),
        ("bias", heads_in_the_batch),
        ("bias", with_baddbmm),
        ("causal", keys_first),
        ("", sequence_first),
        ("causal bias", in_place),
        ("", one_head),
        ("", shared_keys),
        ("", lambda p: F.silu(p.q[0, :, 0] @ p.k[0, :, 0].T) @ p.v[0, :, 0]),
        # Views that scramble the heads are the model's own business.
        ("", lambda p: (F.silu(p.scores()) @ p.v.view(B, H, p.n, D)).reshape(B, p.n, H * D)),
        # One query, which a bias makes into several.
        (
            "bias",
            lambda p: p.mix(F.silu(p.q[:1].transpose(1, 2) @ p.k[:1].permute(0, 2, 3, 1) + p.bias)),
        ),
    ]
    assert_found(cases, device)


def test_scalings_and_spellings_of_silu(device):
    def scaled_factors(p):
        q, k = p.q.transpose(1, 2) / math.sqrt(D), 3 * p.k.permute(0, 2, 3, 1)
        return F.silu(q @ k) @ (p.v.transpose(1, 2) * 2) / p.n

    cases = [
        ("", scaled_factors),
        ("bias", lambda p: p.mix(0.25 * F.silu(-(p.bias - p.scores() / 3) * 2))),
        ("", lambda p: p.mix((s := p.scores() * 0.5).sigmoid() / p.n * s)),
        ("causal", lambda p: p.mix((s := p.scores()).tril() / (1 + torch.exp(-s)))),
        ("", lambda p: p.mix(F.dropout(torch.nn.SiLU()(p.scores()), 0.0) * (1 / p.n))),
        # Tensors that are the same for all keys, or for all queries.
        ("", lambda p: p.mix(F.silu(p.scores() * p.table[0, :, None, None]) / p.table[1, 0])),
        ("", lambda p: p.mix(F.silu(p.scores() * p.bias[:, :, :1]) / p.bias[:, :1, :, :1])),
        ("", lambda p: p.mix(F.silu(p.scores() / p.bias[..., :1]) * p.bias[0, 0, 0])),
    ]
    first, second, third, *_ = assert_found(cases, device).calls
    assert (first.alpha, first.scale) == pytest.approx((1.5, 2 / N))
    assert (second.alpha, second.scale, third.scale) == (pytest.approx(2 / 3), 0.25, None)


def with_lengths_and_targets(p):
    lengths, targets = p.times[:, 0] % (p.n + 1), p.times[:, 1] % 3
    i, j = (x.clamp(max=(lengths - targets).view(-1, 1, 1)) for x in (p.i, p.j))
    return p.mix(F.silu(p.scores()) * ((p.i == p.j) | (i > j))[:, None])


MASKS = [
    ("causal", lambda p: p.mix(F.silu(p.scores()) * p.ones().tril())),
    (
        "causal",
        lambda p: p.mix(F.silu(p.scores().masked_fill(p.ones(dtype=torch.bool).triu(1), -1e4))),
    ),
    ("causal", lambda p: p.mix(F.silu(p.scores() * (p.i >= p.j)))),
    ("causal bias", lambda p: p.mix(F.silu((p.scores() + p.bias) * (1 - p.ones().triu(1))))),
    ("causal window=2", lambda p: p.mix(F.silu(p.scores()).tril().where(p.i - p.j < 3, 0))),
    ("window=1", lambda p: p.mix(torch.where((p.i - p.j).abs() > 1, 0, F.silu(p.scores())))),
    ("causal mask", lambda p: p.mix(F.silu(p.scores()).tril(-1))),
    ("mask", lambda p: p.mix(F.silu(p.scores()).triu())),
    ("mask", lambda p: p.mix(F.silu(p.scores()) * (p.allowed[:, None].double() / p.n))),
    ("causal mask", lambda p: p.mix(F.silu(p.scores()) * (p.allowed & (p.j <= p.i))[:, None])),
    (
        "causal mask",
        lambda p: p.mix(
            F.silu(p.scores().masked_fill(~p.allowed[:, None, :1], torch.finfo(p.q.dtype).min))
            * (p.ones().triu(1) < 0.5).int()
            * p.allowed[:, None, :, :1]
        ),
    ),
    ("mask", lambda p: p.mix(F.silu(p.scores()).masked_fill(p.bias > 0, 0))),
    ("bias", lambda p: p.biased((1 - p.allowed[:, None].double()) * -1e9)),
    ("causal targets", with_lengths_and_targets),
]


def test_masks(device):
    assert_found(MASKS, device)


def skewed(table, n):
    """Row i is the table from n - 1 - i on."""
    return table.unfold(0, n, 1).flip(0)


def log_buckets(gaps):
    return gaps.abs().clamp(min=1).log2().long().clamp(max=2 * N - 2)


def added_up(p):
    total = torch.zeros(B, p.n, p.n, dtype=p.q.dtype, device=p.q.device)
    total += p.table[:, 1].index_select(0, log_buckets(p.gaps()).view(-1)).view(B, p.n, p.n)
    total += skewed(p.table[:, 0], p.n)
    return p.biased(total.unsqueeze(1))


def from_the_next_item(p):
    times = F.pad(p.times, (0, 1))
    with torch.no_grad():
        buckets = log_buckets(times.roll(-1, 1).unsqueeze(2) - times.unsqueeze(1))
    return p.biased(F.embedding(buckets, p.table)[:, :-1, :-1].permute(0, 3, 1, 2))


def test_biases_that_are_tables(device):
    def minutes(p):
        return (p.gaps().float().abs() / 6).sqrt().clamp(0, 2 * N - 2).long()

    def between(p):
        return torch.bucketize(p.gaps().abs(), torch.arange(2 * N - 2, device=p.q.device) ** 3)

    cases = [
        ("position_bias", lambda p: p.biased(p.table[p.j - p.i + N - 1].permute(2, 0, 1))),
        ("position_bias", lambda p: p.biased(p.table[p.i - p.j + N - 1].permute(2, 0, 1) / 2)),
        ("position_bias", lambda p: p.biased(p.table[:, 0][(p.i - p.j).abs() // 2])),
        ("position_bias", lambda p: p.biased(skewed(p.table.flatten()[3:12], p.n))),
        ("time_bias", lambda p: p.by_bucket(log_buckets(p.gaps()))),
        ("time_bias", lambda p: p.by_bucket(minutes(p))),
        ("time_bias", lambda p: p.by_bucket(between(p))),
        ("time_bias", from_the_next_item),
        ("time_bias", lambda p: p.by_bucket(log_buckets(p.gaps().clamp(min=0)))),
        ("time_bias", lambda p: p.by_bucket(log_buckets((-p.gaps().mT).relu()))),
        ("time_bias", lambda p: p.by_bucket((p.gaps() / 40 - 1).clamp(1, 2 * N - 2).long())),
        ("position_bias time_bias", added_up),
        ("bias time_bias", lambda p: p.biased(p.bias - 2 * p.table[:, 0][minutes(p)][:, None])),
    ]
    assert_found(cases, device)


def test_entries_that_distances_share_get_a_repeatable_gradient():
    def attend(q, table):
        places = torch.arange(q.shape[1])
        return F.silu(q @ q.mT + table[(places[:, None] - places).abs() // 2]) @ q

    report = fusegrad.explain(attend, torch.randn(2, 6, 4), torch.randn(3, requires_grad=True))
    assert sorted(report.replaced) == ["embedding", "hstu_attention"]


def test_biases_that_only_look_like_tables(device):
    last = 2 * N - 2
    cases = [
        lambda p: p.biased(p.table[:, 0][p.i + p.j]),
        lambda p: p.biased(F.embedding(p.j - p.i + N - 1, p.table, padding_idx=3).permute(2, 0, 1)),
        lambda p: p.biased(skewed(F.pad(p.table[2:, 0], (1, 1)), p.n)),
        lambda p: p.biased(skewed(p.table[:, 0], p.n).detach() * p.table[0, 0]),
        lambda p: p.by_bucket(log_buckets(p.gaps().clamp(max=0))),
        lambda p: p.by_bucket(log_buckets(p.gaps().clamp(min=-9))),
        lambda p: p.by_bucket(log_buckets(p.gaps().mT.clamp(min=0))),
        lambda p: p.by_bucket((p.gaps() + 2).clamp(0, last)),
        lambda p: p.by_bucket(log_buckets(p.gaps() + 1)),
        lambda p: p.by_bucket(log_buckets(p.gaps().div(4, rounding_mode="floor"))),
        lambda p: p.by_bucket(log_buckets(p.gaps().abs() - 20)),
        lambda p: p.by_bucket(p.gaps().abs() % last),
        lambda p: p.by_bucket(last - log_buckets(p.gaps())),
        lambda p: p.by_bucket(log_buckets(p.gaps()) - 2),
        lambda p: p.by_bucket(log_buckets(p.times.float()[:, :, None] - p.times.float()[:, None])),
        lambda p: p.by_bucket(log_buckets(p.gaps() * p.allowed)),
        lambda p: p.biased(p.q.transpose(1, 2) @ p.bias[0, 0, :D]),
    ]
    assert_found([("bias", case) for case in cases], device)


def changes_its_mask(p):
    mask = p.ones(dtype=torch.bool).tril()
    scores = F.silu(p.scores())
    mask[0, 3] = True
    return p.mix(scores * mask)


def test_a_mask_that_is_edited_in_place_is_read_as_it_is(device):
    assert_found([("mask", changes_its_mask)], device)


def changes_its_bias(p):
    bias = p.bias.clone()
    scores = p.scores() + bias
    bias.zero_()
    return p.mix(F.silu(scores)) + bias.sum()


def test_other_functions_are_left_with_a_reason(device):
    hidden = "in hidden pairs, whose SiLU is not 0"
    cases = [
        ("activation is `gelu`", lambda p: p.mix(F.gelu(p.scores()))),
        ("activation is `sigmoid`", lambda p: p.mix((s := p.scores()) * (1.7 * s).sigmoid())),
        ("activation is `sigmoid`", lambda p: p.mix((s := p.scores()).mT * s.sigmoid())),
        ("`clamp` at", lambda p: p.mix(F.silu(p.scores().clamp(max=1)))),
        ("`add` at", lambda p: p.mix(F.silu(p.scores()) + 1)),
        ("drops some", lambda p: p.mix(F.dropout(F.silu(p.scores()), 1.0))),
        (f"-9 {hidden}", lambda p: p.mix(F.silu(p.scores().masked_fill(p.j > p.i, -9)))),
        (f"-1 {hidden}", lambda p: p.mix(F.silu(p.scores().masked_fill(p.j > p.i, -1e4) / 1e4))),
        (f"0 plus a bias {hidden}", lambda p: p.mix(F.silu(p.scores().tril() + p.bias))),
        ("0 plus a bias", lambda p: p.mix(F.silu(p.scores() * p.ones().tril() + p.bias))),
        ("more than 0 and 1", lambda p: p.mix(F.silu(p.scores()) * p.bias.detach())),
        (
            "more than 0 and 1",
            lambda p: p.mix(F.silu(p.scores()) * (p.ones().tril() + p.ones().triu())),
        ),
        ("scales its bias", lambda p: p.mix(F.silu((p.scores() + p.bias) * p.table[0, 0]))),
        ("as many queries as keys", lambda p: p.mix(F.silu(p.scores()[:, :, 1:]))),
        (
            "each query with each key",
            lambda p: p.mix(F.silu(torch.einsum("bihd,bihd->bhi", p.q, p.k)[..., None] + p.bias)),
        ),
        ("is also used by `sum`", lambda p: p.mix(w := F.silu(p.scores())) * w.sum()),
        ("in place", changes_its_bias),
    ]
    compiled = check(cases, device)
    assert not compiled.calls
    for reason, (words, _) in zip(compiled.reasons, cases, strict=True):
        assert words in reason


def test_softmax_attention_and_layers_with_weights_are_not_mentioned():
    first, second = (torch.nn.Parameter(x) for x in leaves((D, N), (N, D)))
    cases = [
        (None, lambda p: p.mix(p.scores().softmax(-1))),
        (None, lambda p: F.silu(p.q[:, :, 0] @ first) @ second),
    ]
    compiled = check(cases, "cpu")
    assert (compiled.calls, compiled.reasons) == ([], [])


def test_one_graph_serves_every_length(device):
    cases = [
        ("bias", heads_in_the_batch),
        ("causal bias", in_place),
        ("", lambda p: p.mix(F.silu(p.scores() * p.n**-0.5) * (2 / p.n))),
        (
            "time_bias",
            lambda p: p.biased(torch.ones(9, device=p.q.device)[log_buckets(p.gaps())][:, None]),
        ),
        *MASKS[:7],
    ]
    compiled = Attending(lambda *given: [case(Parts(*given)) for _, case in cases])
    first = arguments(device, 7)
    for tensor in first:
        torch._dynamo.mark_dynamic(tensor, [dim for dim, n in enumerate(tensor.shape) if n == 7])
    compiled(*first)
    compiled.assert_same(*arguments(device, 11))
    assert [*map(options_of, compiled.calls)] == [options for options, _ in cases]


def test_a_mask_of_numbers_is_checked_at_each_call(device):
    def function(hidden, *given):
        p = Parts(*given)
        return p.mix(F.silu(p.scores()) * (1 - hidden))

    compiled, given = Attending(function), arguments(device)
    for hidden in (torch.ones(N, N).triu(1), torch.eye(N), torch.rand(N, N), torch.eye(N) * 2):
        compiled.assert_same(hidden.to(given[0]), *given)
    assert [*map(options_of, compiled.calls)] == ["mask"]


def test_a_mask_that_is_only_compared_needs_no_check(device):
    def function(seen, *given):
        p = Parts(*given)
        return p.mix(F.silu(p.scores()).masked_fill(seen == 0, 0) * seen[0])

    compiled = Attending(function)
    compiled.assert_same(torch.ones(N, N, device=device).triu(), *arguments(device))
    assert len(compiled.calls) == 1
    assert not any(RELIED_ON in node.meta for node in compiled.nodes)


@torch._dynamo.config.patch(capture_dynamic_output_shape_ops=True)
def test_sizes_that_depend_on_data(device):
    def function(q, k, v, kept):
        q, k, v = q[:, kept], k[:, kept], v[:, kept]
        weights = F.silu(torch.einsum("bihd,bjhd->bhij", q, k)).tril() / q.shape[1]
        return torch.einsum("bhij,bjhd->bihd", weights, v)

    compiled, kept = Attending(function, then="aot_eager"), torch.arange(N, device=device) != 2
    compiled.assert_same(*arguments(device)[:3], kept)
    assert [*map(options_of, compiled.calls)] == ["causal"]


def test_autocast_and_casts(device):
    def function(*given):
        p = Parts(*given)
        with torch.autocast(p.q.device.type, torch.bfloat16):
            narrow = p.mix(F.silu(p.scores() + p.bias).tril() / p.n)
        q, k, v = (x.half() for x in (p.q, p.k, p.v))
        scores = torch.einsum("bihd,bjhd->bhij", q, k).float() + p.bias.half()
        return narrow, torch.einsum("bhij,bjhd->bihd", F.silu(scores).to(v.dtype), v)

    compiled = Attending(function)
    compiled.assert_same(*arguments(device, dtype=torch.float32), tolerance=0.02)
    dtypes = [call.q.meta["example_value"].dtype for call in compiled.calls]
    assert dtypes == [torch.bfloat16, torch.float16]
