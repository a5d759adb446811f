"""The operators' definitions in float64 primitives, and what it means to match them."""

import torch

FLOATS = [torch.float16, torch.bfloat16, torch.float32, torch.float64]
ACTIVATIONS = {None: lambda u: u, "sigmoid": torch.sigmoid, "silu": lambda u: u * torch.sigmoid(u)}


def wide(dtype):
    return torch.float64 if dtype == torch.float64 else torch.float32


def exact(tensor):
    """A float64 leaf with the same values."""
    if tensor is None:
        return None
    return tensor.detach().double().requires_grad_(tensor.requires_grad)


def normalize(x, eps, dims=(-1,), centered=True):
    if centered:
        x = x - x.mean(dims, keepdim=True)
    return x / ((x * x).mean(dims, keepdim=True) + eps).sqrt()


def unpack_mask(mask, shape):
    columns = torch.arange(shape[-1], device=mask.device)
    rows = mask.reshape(*shape[:-1], (shape[-1] + 7) // 8).long()
    return (rows[..., columns // 8] >> (columns % 8) & 1).bool()


def dropout(values, ratio, seed):
    if ratio == 0:
        return values
    rows = values.shape[:-1].numel()
    mask = torch.ops.fusegrad.dropout_mask(seed.cpu(), rows, values.shape[-1], ratio)
    return values * unpack_mask(mask.to(values.device), values.shape) / (1 - ratio or 1)


def norm_multiply_dropout(
    x, u, weight=None, bias=None, eps=1e-5, dropout_ratio=0.0, *, seed=None, groups=1, **options
):
    width = x.shape[-1]
    normed = normalize(x.reshape(*x.shape[:-1], groups, width // groups), eps).reshape(x.shape)
    if weight is not None:
        normed = normed * weight.repeat_interleave(width // len(weight))
    if bias is not None:
        normed = normed + bias.repeat_interleave(width // len(bias))
    parts = [ACTIVATIONS[options.get("concat_u_activation")](u)] if options.get("concat_u") else []
    parts += [x] if options.get("concat_x") else []
    parts += [ACTIVATIONS[options.get("u_activation")](u) * normed]
    return dropout(torch.cat(parts, -1), dropout_ratio, seed)


def layer_norm(x, shape, weight=None, bias=None, eps=1e-5, centered=True):
    normed = normalize(x, eps, tuple(range(-len(shape), 0)), centered)
    return normed * (1 if weight is None else weight) + (0 if bias is None else bias)


def rms_norm(x, shape, weight=None, eps=None, weight_offset=0):
    scale = None if weight is None else weight + weight_offset
    return layer_norm(x, shape, scale, None, eps, centered=False)


def add_norm(
    x,
    residual,
    weight=None,
    bias=None,
    eps=1e-5,
    dropout_ratio=0.0,
    *,
    seed=None,
    kind="layer",
    stored=None,
):
    total = dropout(x, dropout_ratio, seed) + residual
    source = total if stored is None else total + (stored - total).detach()
    return layer_norm(source, x.shape[-1:], weight, bias, eps, kind == "layer"), total


def var_mean(x, dim=None, correction=1, keepdim=False):
    mean = x.mean(dim, keepdim=True)
    squares = ((x - mean) ** 2).sum(dim, keepdim=keepdim)
    return squares / (x.numel() // mean.numel() - correction), mean.reshape(squares.shape)


def _shares(ids, rows, padding_idx, by_frequency):
    """The part of its summed gradient that each row gets."""
    shares = torch.ones(rows, dtype=torch.float64, device=ids.device)
    if by_frequency:
        shares /= ids.flatten().bincount(minlength=rows).clamp(min=1)
    if padding_idx is not None:
        shares[padding_idx] = 0
    return shares[:, None]


def embedding(ids, weight, padding_idx=None, *, scale_grad_by_freq=False):
    if padding_idx is not None or scale_grad_by_freq:
        shares = _shares(ids, len(weight), padding_idx, scale_grad_by_freq)
        weight = weight.detach() + shares * (weight - weight.detach())
    return weight.index_select(0, ids.flatten().long()).reshape(*ids.shape, weight.shape[1])


def embedding_dense_backward(grad, ids, rows, padding_idx, by_frequency):
    terms = grad.reshape(ids.numel(), grad.shape[-1])
    sums = grad.new_zeros(rows, grad.shape[-1]).index_add(0, ids.flatten().long(), terms)
    return sums * _shares(ids, rows, None if padding_idx == -1 else padding_idx, by_frequency)


def embedding_dot(queries, weight, ids, *, normalize=False, eps=1e-6, padding_idx=None):
    rows = embedding(ids, weight, padding_idx)
    if normalize:
        rows = rows / (rows * rows).sum(-1, keepdim=True).clamp(min=eps**2).sqrt()
    return (queries[:, None] * rows).sum(-1)


def sampled_softmax_loss(
    queries, weight, positives, negatives, *, temperature=1.0, weights=None, **options
):
    positive = embedding_dot(queries, weight, positives[:, None], **options)
    # In parts, since a repeated negative's equal terms would drift in one long sum.
    dots = [embedding_dot(queries, weight, part, **options) for part in negatives.split(16, 1)]
    margins = (torch.cat(dots, 1) - positive) / temperature
    losses = (margins.exp() * (negatives != positives[:, None])).sum(1).log1p()
    return losses.mean() if weights is None else (losses * weights).sum() / weights.sum()


def assert_rounded(actual, expected, name="", scale=1.0):
    """Within one rounding to its dtype, plus a few of the sums' own, taken at the largest value.

    `scale` is a floor for that largest value: the size of terms that may have cancelled.
    """
    assert actual.shape == expected.shape, name
    if expected.numel() == 0:
        return
    expected = expected.detach()
    largest = max(expected.abs().max().item(), scale)
    info = torch.finfo(actual.dtype)
    torch.testing.assert_close(
        actual.detach().double(),
        expected,
        rtol=info.eps / 2,
        atol=16 * torch.finfo(wide(actual.dtype)).eps * largest + info.tiny * info.eps,
        msg=lambda message: f"{name}: {message}",
    )


def as_tuple(outputs):
    return outputs if isinstance(outputs, tuple) else (outputs,)


def assert_matches(function, formula, tensors, *, scale=1.0, lay_out=lambda t: t, **options):
    """Compares outputs and gradients, and checks that no input or incoming gradient changed."""
    twins = [exact(tensor) for tensor in tensors]
    outputs = as_tuple(function(*tensors, **options))
    expected = as_tuple(formula(*twins, **options))
    for index, (output, truth) in enumerate(zip(outputs, expected, strict=True)):
        assert_rounded(output, truth, f"output {index}", scale)

    wanted = [i for i, tensor in enumerate(tensors) if tensor is not None and tensor.requires_grad]
    pairs = [pair for pair in zip(outputs, expected, strict=True) if pair[1].requires_grad]
    if wanted:
        incoming = [lay_out(torch.randn_like(output.detach())) for output, _ in pairs]
        incoming_twins = [exact(each).clone() for each in incoming]
        gradients = torch.autograd.grad(
            [p[0] for p in pairs], [tensors[i] for i in wanted], incoming
        )
        truths = torch.autograd.grad(
            [p[1] for p in pairs], [twins[i] for i in wanted], incoming_twins
        )
        for index, gradient, truth in zip(wanted, gradients, truths, strict=True):
            assert gradient.dtype == tensors[index].dtype
            terms = max(tensors[0].numel() / max(gradient.numel(), 1), 1)
            assert_rounded(gradient, truth, f"gradient {index}", scale * terms**0.5)
        tensors, twins = [*tensors, *incoming], [*twins, *incoming_twins]
    for tensor, twin in zip(tensors, twins, strict=True):
        assert tensor is None or torch.equal(tensor.double(), twin)


def assert_same_bits_at_any_thread_count(call):
    """`call` returns tensors."""
    original, runs = torch.get_num_threads(), []
    try:
        for threads in (1, 2, 5):
            torch.set_num_threads(threads)
            runs.append(call())
    finally:
        torch.set_num_threads(original)
    for run in runs[1:]:
        assert all(map(torch.equal, run, runs[0]))
