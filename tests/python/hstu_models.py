"""HSTU recommenders in plain PyTorch, in the research style and in the production style.

They import nothing of fusegrad's. Jagged batches are padded and unpadded by fbgemm's operators,
for which there are stand-ins where fbgemm is not installed.
"""

import torch
import torch.nn.functional as F
from torch import nn
from torch.autograd.profiler import record_function


def _places(offsets, length, total):
    """The row of each padded place, and `total` for the places that have none."""
    rows = offsets[:-1, None] + torch.arange(length, device=offsets.device)
    return torch.where(rows < offsets[1:, None], rows, total).long()


def _pad(values, offsets, length, fill):
    filler = values.new_full((1, *values.shape[1:]), fill)
    return torch.cat([values, filler])[_places(offsets, length, len(values))]


def _unpad(dense, offsets, total):
    total = int(offsets[-1]) if total is None else total
    values = dense.new_zeros(total + 1, *dense.shape[2:])
    values[_places(offsets, dense.shape[1], total)] = dense
    return values[:total].clone()


def _define_fbgemm():
    """Like fbgemm's, these are opaque to the compiler, and unpadding's size depends on data."""
    own = torch.library.Library("stand_ins", "DEF")
    own.define("pad(Tensor values, Tensor offsets, SymInt length, float fill) -> Tensor")
    own.define("unpad(Tensor dense, Tensor offsets, SymInt? total) -> Tensor")
    own.impl("pad", torch.compiler.disable(_pad), "CompositeExplicitAutograd")
    own.impl("unpad", torch.compiler.disable(_unpad), "CompositeExplicitAutograd")
    pad, unpad = torch.ops.stand_ins.pad.default, torch.ops.stand_ins.unpad.default

    @torch.library.register_fake(pad, lib=own)
    def _(values, offsets, length, fill):
        return values.new_empty(offsets.shape[0] - 1, length, *values.shape[1:])

    @torch.library.register_fake(unpad, lib=own)
    def _(dense, offsets, total):
        total = torch.library.get_ctx().new_dynamic_size() if total is None else total
        return dense.new_empty(total, *dense.shape[2:])

    def remember(ctx, inputs, output):
        ctx.save_for_backward(inputs[1])
        ctx.shape = inputs[0].shape

    def pad_backward(ctx, d_out):
        return unpad(d_out, *ctx.saved_tensors, ctx.shape[0]), None, None, None

    def unpad_backward(ctx, d_out):
        return pad(d_out, *ctx.saved_tensors, ctx.shape[1], 0.0), None, None

    torch.library.register_autograd(pad, pad_backward, setup_context=remember, lib=own)
    torch.library.register_autograd(unpad, unpad_backward, setup_context=remember, lib=own)

    def complete_cumsum(t_in):
        return F.pad(t_in.cumsum(0, dtype=t_in.dtype), (1, 0))

    def to_dense(values, offsets, max_lengths, padding_value=0.0):
        return pad(values, offsets[0], max_lengths[0], padding_value)

    def to_jagged(dense, x_offsets, total=None):
        return unpad(dense, x_offsets[0], total), x_offsets

    fbgemm = torch.library.Library("fbgemm", "FRAGMENT")
    for schema, function in {
        "asynchronous_complete_cumsum(Tensor t_in) -> Tensor": complete_cumsum,
        "jagged_to_padded_dense(Tensor values, Tensor[] offsets, SymInt[] max_lengths, "
        "float padding_value=0.) -> Tensor": to_dense,
        "dense_to_jagged(Tensor dense, Tensor[] x_offsets, SymInt? total_L=None) "
        "-> (Tensor, Tensor[])": to_jagged,
    }.items():
        name = fbgemm.define(schema)
        fbgemm.impl(name, torch.compiler.disable(function), "CompositeImplicitAutograd")
    return own, fbgemm


_LIBRARIES = None if hasattr(torch.ops.fbgemm, "dense_to_jagged") else _define_fbgemm()


def offsets_of(lengths):
    return torch.ops.fbgemm.asynchronous_complete_cumsum(lengths)


def padded(rows, offsets, length):
    return torch.ops.fbgemm.jagged_to_padded_dense(rows, [offsets], [length], padding_value=0.0)


def unpadded(dense, offsets, total=None):
    return torch.ops.fbgemm.dense_to_jagged(dense, [offsets], total)[0]


def unit_rows(rows, floor=1e-6):
    return rows / torch.linalg.norm(rows, ord=2, dim=-1, keepdim=True).clamp(min=floor)


def log_bucket(gaps):
    return (gaps.abs().clamp(min=1).log() / 0.301).long()


class TimeAndPositionBias(nn.Module):
    """A term for each distance, and one for the time from a key to the item after the query."""

    def __init__(self, length, buckets=128, bucket_of=log_bucket):
        super().__init__()
        self.length, self.buckets, self.bucket_of = length, buckets, bucket_of
        self.by_gap = nn.Parameter(0.3 * torch.randn(buckets + 1))
        self.by_distance = nn.Parameter(0.3 * torch.randn(2 * length - 1))

    def forward(self, times):
        n = self.length
        # Rows one shorter than the period shift by one place each.
        tiled = F.pad(self.by_distance[: 2 * n - 1], [0, n]).repeat(n)
        shifted = tiled[..., :-n].reshape(1, n, 3 * n - 2)
        extended = torch.cat([times, times[:, n - 1 : n]], dim=1)
        gaps = extended[:, 1:].unsqueeze(2) - extended[:, :-1].unsqueeze(1)
        bucket = torch.clamp(self.bucket_of(gaps), min=0, max=self.buckets).detach()
        by_gap = torch.index_select(self.by_gap, dim=0, index=bucket.view(-1))
        return shifted[:, :, n - 1 : 1 - n] + by_gap.view(times.size(0), n, n)


class ResearchLayer(nn.Module):
    """Returns its result and its state. With that state, a later call updates only `changed` rows.

    `visible` is `[N, N]`, with 1.0 where a query sees a key. `times` is `[B, N]` or None.
    """

    def __init__(self, width, heads, head_size, value_size, bias=None, dropout=0.0, concat=False):
        super().__init__()
        self.width, self.heads = width, heads
        self.head_size, self.value_size = head_size, value_size
        self.dropout, self.concat, self.eps = dropout, concat, 1e-6
        self.relative_bias = bias
        self.project = nn.Parameter(0.3 * torch.randn(width, 2 * heads * (value_size + head_size)))
        self.merge = nn.Linear(heads * value_size * (3 if concat else 1), width)

    def attend(self, dense_q, dense_k, v, offsets, times, visible):
        batch, n = offsets.size(0) - 1, visible.size(-1)
        shape = batch, n, self.heads, self.head_size
        scores = torch.einsum("bihd,bjhd->bhij", dense_q.view(shape), dense_k.view(shape))
        if times is not None and self.relative_bias is not None:
            scores = scores + self.relative_bias(times).unsqueeze(1)
        weights = F.silu(scores) / n * visible.unsqueeze(0).unsqueeze(0)
        dense_v = padded(v, offsets, n).reshape(batch, n, self.heads, self.value_size)
        mixed = torch.einsum("bhij,bjhd->bihd", weights, dense_v)
        return unpadded(mixed.reshape(batch, n, self.heads * self.value_size), offsets)

    def forward(self, x, offsets, times, visible, changed=None, state=None, keep_state=False):
        if changed is not None:
            x = x[changed]
        normed = F.layer_norm(x, [self.width], eps=self.eps)
        sizes = [self.heads * self.value_size] * 2 + [self.heads * self.head_size] * 2
        u, v, q, k = torch.split(F.silu(torch.mm(normed, self.project)), sizes, dim=1)
        if changed is not None:
            old = state[0], unpadded(state[1], offsets), unpadded(state[2], offsets)
            v, q, k = [a.index_copy(0, changed, b) for a, b in zip(old, (v, q, k), strict=True)]
        dense_q, dense_k = [padded(each, offsets, visible.size(-1)) for each in (q, k)]
        attended = self.attend(dense_q, dense_k, v, offsets, times, visible)
        if changed is not None:
            attended = attended[changed]
        attended = F.layer_norm(attended, [self.heads * self.value_size], eps=self.eps)
        gated = torch.cat([u, attended, u * attended], dim=-1) if self.concat else u * attended
        out = self.merge(F.dropout(gated, p=self.dropout, training=self.training)) + x
        if changed is not None:
            out = state[3].index_copy(0, changed, out)
        return out, (v.contiguous() if keep_state else v, dense_q, dense_k, out)


class ResearchStack(nn.Module):
    """Takes and gives a padded batch, and runs its layers on the jagged one."""

    def __init__(self, layers, autocast_dtype=None):
        super().__init__()
        self.layers, self.autocast_dtype = nn.ModuleList(layers), autocast_dtype

    def forward(self, x, offsets, times, visible, changed=None, states=None, keep_states=False):
        if x.dim() == 3:
            x = unpadded(x, offsets)
        kept = []
        # Without a dtype of its own, it switches the caller's autocast off.
        with torch.autocast(x.device.type, self.autocast_dtype, self.autocast_dtype is not None):
            for index, layer in enumerate(self.layers):
                before = None if states is None else states[index]
                x, state = layer(
                    x, offsets, times, visible, changed, state=before, keep_state=keep_states
                )
                if keep_states:
                    kept.append(state)
        return padded(x, offsets, visible.size(1)), kept


class ResearchEncoder(nn.Module):
    """From padded item embeddings to unit vectors that predict each next item. Id 0 is padding."""

    def __init__(
        self,
        items=40,
        length=7,
        width=12,
        layers=2,
        heads=2,
        head_size=4,
        value_size=6,
        *,
        dropout=0.0,
        concat=False,
        relative_bias=True,
        autocast_dtype=None,
    ):
        super().__init__()
        self.width, self.dropout = width, nn.Dropout(dropout)
        self.items = nn.Embedding(items + 1, width, padding_idx=0)
        self.positions = nn.Embedding(length, width)
        biases = [TimeAndPositionBias(length) if relative_bias else None for _ in range(layers)]
        sizes = width, heads, head_size, value_size
        self.stack = ResearchStack(
            [ResearchLayer(*sizes, bias, dropout, concat) for bias in biases], autocast_dtype
        )
        self.register_buffer("future", torch.ones(length, length, dtype=torch.bool).triu(1))

    def encode(self, lengths, ids, embeddings, extras, **for_stack):
        places = torch.arange(ids.size(1), device=ids.device)
        x = self.dropout(embeddings * self.width**0.5 + self.positions(places))
        x = x * (ids != 0).unsqueeze(-1).to(x.dtype)
        visible = 1.0 - self.future.to(x.dtype)
        x, states = self.stack(x, offsets_of(lengths), extras.get("times"), visible, **for_stack)
        return unit_rows(x), states

    def forward(self, lengths, ids, embeddings, extras):
        return self.encode(lengths, ids, embeddings, extras)[0]

    def score(self, queries, candidates):
        """`[T, D]` and `[T, R, D]` give `[T, R]`, and no further losses."""
        return torch.bmm(candidates, queries.unsqueeze(2)).squeeze(2), {}


class UniformSampler(nn.Module):
    """Draws negatives from `pool`, and gives their ids and their rows of `table`."""

    def __init__(self, table, pool, normalize=True):
        super().__init__()
        self.table, self.count, self.normalize = table, len(pool), normalize
        self.register_buffer("pool", torch.tensor(pool))

    def prepare(self, rows):
        return unit_rows(rows) if self.normalize else rows

    def forward(self, positives, count):
        shape = (*positives.size(), count)
        draws = torch.randint(0, self.count, shape, dtype=positives.dtype, device=positives.device)
        ids = self.pool[draws.view(-1)].reshape(shape)
        return ids, self.prepare(self.table(ids))


class SampledSoftmaxLoss(nn.Module):
    """Takes padded tensors and a sampler. Returns the loss and a dict of further ones."""

    def __init__(self, model, negatives=5, temperature=0.05):
        super().__init__()
        self.model, self.negatives, self.temperature = model, negatives, temperature

    def on_rows(self, queries, ids, rows, weights, sampler):
        assert queries.size() == rows.size()
        drawn, drawn_rows = sampler(ids, count=self.negatives)
        right, further = self.model.score(queries, sampler.prepare(rows).unsqueeze(1))
        wrong, _ = self.model.score(queries, drawn_rows)
        wrong = torch.where(ids.unsqueeze(1) == drawn, -5e4, wrong / self.temperature)
        logits = torch.cat([right / self.temperature, wrong], dim=1)
        losses = -F.log_softmax(logits, dim=1)[:, 0]
        return (losses * weights).sum() / weights.sum(), further

    def forward(self, lengths, queries, ids, rows, weights, sampler, **unused):
        torch._assert(queries.size() == rows.size(), "each query needs its positive's row")
        offsets = offsets_of(lengths)
        return self.on_rows(
            unpadded(queries, offsets),
            unpadded(ids.unsqueeze(-1).float(), offsets).squeeze(1).long(),
            unpadded(rows, offsets),
            unpadded(weights.unsqueeze(-1), offsets).squeeze(1),
            sampler,
        )


def research_model(items=40, **options):
    """An encoder, its loss and its sampler."""
    model = ResearchEncoder(items, **options)
    sampler = UniformSampler(model.items, list(range(items, 0, -2)))
    return model, SampledSoftmaxLoss(model), sampler


def research_batch(lengths=(3, 6, 0, 1), length=7, items=40, device="cpu"):
    """Lengths, ids and times. After each history comes one more item, its last target."""
    lengths = torch.tensor(lengths)
    used = torch.arange(length) <= lengths[:, None]
    ids = torch.randint(1, items + 1, used.shape)
    times = 1_700_000_000 + (3 + 3 * torch.randn(used.shape)).exp().long().cumsum(1)
    return lengths.to(device), (ids * used).to(device), (times * used).to(device)


def research_loss(model, loss, sampler, lengths, ids, times):
    """A trainer's forward pass, in which the loss stands outside the model."""
    embeddings = model.items(ids)
    out = model(lengths, ids, embeddings, {"times": times})
    labels = ids[:, 1:]
    weights = (labels != 0).to(out.dtype)
    return loss(lengths, out[:, :-1], labels, embeddings[:, 1:], weights, sampler, times=times)[0]


def seen_pairs(n, lengths, targets, window, context):
    """`[B or 1, n, n]`. The context shares the first position, and the targets share the last."""
    position, end = torch.arange(n, device=lengths.device).view(1, n), lengths.view(-1, 1)
    if context > 0:
        position, end = (position - context + 1).clamp(min=0), end - context + 1
    if targets is not None:
        end = end - targets.view(-1, 1)
        position = torch.clamp(position, max=end)
    query, key = position.unsqueeze(2), position.unsqueeze(1)
    distance = query - key
    seen = torch.logical_or(torch.eye(n, dtype=torch.bool, device=lengths.device), distance > 0)
    if window > 0:
        seen = torch.logical_and(seen, distance <= window)
    if context > 0:
        seen = torch.logical_or(seen, torch.logical_and(query == 0, key < end.unsqueeze(2)))
    return seen


def _in_float32(tensor):
    return tensor.to(torch.promote_types(tensor.dtype, torch.float32))


class ProductionLayer(nn.Module):
    """Its parameters are cast to the dtype of `x`, and its norms run in float32 or better."""

    def __init__(
        self,
        width=12,
        heads=2,
        head_size=4,
        value_size=6,
        *,
        dropout=0.0,
        per_head_norm=False,
        window=0,
        context=0,
    ):
        super().__init__()
        self.heads, self.head_size, self.value_size = heads, head_size, value_size
        self.dropout, self.per_head_norm, self.alpha = dropout, per_head_norm, head_size**-0.5
        self.window, self.context, self.cached = window, context, None
        projected, values = 2 * heads * (value_size + head_size), heads * value_size
        normed = heads if per_head_norm else values
        self.first_gain = nn.Parameter(1 + 0.3 * torch.randn(width))
        self.first_shift = nn.Parameter(0.3 * torch.randn(width))
        self.project = nn.Parameter(0.3 * torch.randn(width, projected))
        self.project_shift = nn.Parameter(0.3 * torch.randn(projected))
        self.second_gain = nn.Parameter(1 + 0.3 * torch.randn(normed))
        self.second_shift = nn.Parameter(0.3 * torch.randn(normed))
        self.merge = nn.Parameter(0.3 * torch.randn(3 * values, width))

    def attend(self, q, k, v, offsets, n, targets):
        total = q.shape[0]

        def by_head(rows):
            size = rows.shape[2]
            dense = padded(rows.reshape(total, self.heads * size), offsets, n)
            return dense.view(-1, n, self.heads, size).transpose(1, 2)

        scores = torch.einsum("bhid,bhjd->bhij", by_head(q), by_head(k)) * self.alpha
        seen = seen_pairs(n, offsets[1:] - offsets[:-1], targets, self.window, self.context)
        mixed = torch.einsum("bhij,bhjd->bhid", F.silu(scores) / n * seen.unsqueeze(1), by_head(v))
        return unpadded(mixed.transpose(1, 2).flatten(2, 3), offsets, total)

    def gate(self, u, attended, dtype):
        u, attended = _in_float32(u), _in_float32(attended)
        affine = [_in_float32(each.to(dtype)) for each in (self.second_gain, self.second_shift)]
        if self.per_head_norm:
            by_head = attended.view(-1, self.heads, self.value_size)
            normed = F.group_norm(by_head, self.heads, *affine, 1e-6).view(-1, u.shape[1])
        else:
            normed = F.layer_norm(attended, (attended.shape[-1],), *affine, 1e-6)
        joined = torch.cat([u, attended, u * normed], dim=1)
        return F.dropout(joined, p=self.dropout, training=self.training).to(dtype)

    def forward(self, x, offsets, max_length, targets=None, keep_cache=False):
        torch._assert(max_length > 0, "max_length must be positive")
        with record_function("project and attend"):
            affine = [_in_float32(each.to(x.dtype)) for each in (self.first_gain, self.first_shift)]
            normed = F.layer_norm(_in_float32(x), [x.shape[-1]], *affine, 1e-6).to(x.dtype)
            projected = torch.addmm(
                self.project_shift.to(x.dtype), normed, self.project.to(x.dtype)
            )
            sizes = [self.heads * self.value_size] * 2 + [self.heads * self.head_size] * 2
            u, v, q, k = torch.split(projected, sizes, dim=1)
            q, k = q.view(-1, self.heads, self.head_size), k.view(-1, self.heads, self.head_size)
            v = v.view(-1, self.heads, self.value_size)
            attended = self.attend(q, k, v, offsets, max_length, targets)
        self.cached = (k.detach(), v.detach()) if keep_cache else self.cached
        with record_function("gate and merge"):
            gated = self.gate(F.silu(u), attended, x.dtype)
            return torch.addmm(x, gated, self.merge.to(x.dtype)).to(x.dtype)


class ProductionStack(nn.Module):
    def __init__(self, layers=2, **options):
        super().__init__()
        self.layers = nn.ModuleList([ProductionLayer(**options) for _ in range(layers)])

    def forward(self, x, offsets, max_length, targets=None, keep_cache=False):
        for layer in self.layers:
            x = layer(x, offsets, max_length, targets=targets, keep_cache=keep_cache)
        return x


def production_batch(lengths=(4, 7, 0, 3), targets=(1, 3, 0, 0), width=12, device="cpu"):
    """The arguments of a production layer or stack."""
    x = torch.randn(sum(lengths), width).to(device).requires_grad_()
    offsets = offsets_of(torch.tensor(lengths, device=device))
    return x, offsets, max(lengths), torch.tensor(targets, device=device)
