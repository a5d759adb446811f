"""HSTU layers with telling parameters, their batches, and their definition in float64."""

import oracle
import torch
from attending import logarithmic, offsets_of

import fusegrad

STYLES = ("research", "production")
WIDTH, HEADS, HEAD_SIZE, VALUE_SIZE, LENGTH = 12, 2, 4, 6, 8


def layer_of(style, device="cpu", dtype=torch.float64, **options):
    """No parameter is so near 0 or 1 that leaving it out could go unseen."""
    sizes = WIDTH, HEADS, HEAD_SIZE, LENGTH
    layer = fusegrad.nn.HSTULayer(*sizes, style=style, **{"value_size": VALUE_SIZE, **options})
    for name, parameter in layer.named_parameters():
        torch.nn.init.normal_(parameter, float("norm_weight" in name), 0.3)
    return layer.to(device, dtype)


def batch_for(layer, lengths=(5, 0, 8, 3), spare=0, dtype=None):
    """The arguments of a call, by name."""
    like, rows = layer.in_weight, sum(lengths) + spare
    x = torch.randn(rows, layer.width).to(like.device, dtype or like.dtype)
    batch = {"x": x.requires_grad_(), "offsets": offsets_of(lengths, like.device)}
    if layer.time_bias is None:
        return batch | {"targets": torch.tensor([n // 3 for n in lengths], device=like.device)}
    times = 1_700_000_000 + (torch.rand(rows + 1) * 14).exp().long().cumsum(0).to(like.device)
    return batch | {"times": times[:-1], "query_times": times[1:]}


def definition(layer, x, offsets, times=None, query_times=None, targets=None, kept=1):
    """Each style as it is published. `layer` lends its options and its parameters."""
    heads, size, values = layer.heads, layer.head_size, layer.heads * layer.value_size
    silu, is_research = torch.nn.functional.silu, layer.style == "research"
    normed = oracle.normalize(x, layer.eps)
    if is_research:
        projected = silu(normed @ layer.in_weight)
    else:
        normed = normed * layer.in_norm_weight + layer.in_norm_bias
        projected = normed @ layer.in_weight + layer.in_bias
    u, *vqk = projected.split([values, values, heads * size, heads * size], 1)
    v, q, k = (each.unflatten(1, (heads, -1)) for each in vqk)
    options = {name: getattr(layer, name) for name in ("causal", "window", "context")}
    options |= {"alpha": 1 if is_research else size**-0.5, "position_bias": layer.position_bias}
    if times is not None:
        edges = fusegrad.time_edges(logarithmic, 128).to(x.device)
        options |= {"time_bias": layer.time_bias, "time_edges": edges, "query_times": query_times}
    a = oracle.hstu_attention(
        q, k, v, offsets, layer.max_length, targets=targets, times=times, **options
    )
    normed = oracle.normalize(a if layer.per_head_norm else a.flatten(1), layer.eps)
    if not is_research:
        shape = (heads, 1) if layer.per_head_norm else (values,)
        normed = normed * layer.out_norm_weight.view(shape) + layer.out_norm_bias.view(shape)
    u, a, normed = u if is_research else silu(u), a.flatten(1), normed.flatten(1)
    gated = u * normed
    if layer.concat:
        gated = torch.cat([u, normed if is_research else a, gated], 1)
    return x + (gated * kept) @ layer.out_weight + (layer.out_bias if is_research else 0)


def results(layer, batch, run=None):
    """By name: the output, and each gradient. The same shape gets the same incoming gradient."""
    out = (layer if run is None else run)(**batch)
    incoming = torch.randn(out.shape, generator=torch.Generator().manual_seed(1)).bfloat16()
    leaves = {"x": batch["x"], **dict(layer.named_parameters())}
    for leaf in leaves.values():
        leaf.grad = None
    out.backward(incoming.to(out))
    return {"out": out.detach()} | {name: leaf.grad for name, leaf in leaves.items()}


def assert_near(actual, expected, tolerance):
    """`tolerance` is a share of each tensor's largest value."""
    assert actual.keys() == expected.keys()
    for name, truth in expected.items():
        if truth is None or truth.numel() == 0:
            assert actual[name] is None if truth is None else actual[name].shape == truth.shape
            continue
        error = (actual[name].double() - truth).abs().max()
        assert error <= tolerance * truth.abs().max(), f"{name}: {error / truth.abs().max()}"
