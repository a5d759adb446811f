"""Calls of `hstu_attention`, and how near the formula their results must be."""

import contextlib
import itertools

import oracle
import torch
from inputs import LAYOUTS

import fusegrad

BIASES = ("bias", "position_bias", "time_bias")


def logarithmic(gaps):
    return (gaps.clamp(min=1).float().log() / 0.301).long()


def offsets_of(lengths, device, dtype=torch.int64):
    return torch.tensor([0, *itertools.accumulate(lengths)], dtype=dtype, device=device)


def leaf(shape, dtype, device, layout="contiguous"):
    return LAYOUTS[layout](torch.randn(shape).to(device, dtype)).detach().requires_grad_()


def jagged(lengths, device, dtype=torch.float32, heads=2, sizes=(16, 8), spare=0):
    """The arguments, by name."""
    rows = sum(lengths) + spare
    call = {
        name: leaf((rows, heads, size), dtype, device)
        for name, size in zip("qkv", (sizes[0], *sizes), strict=True)
    }
    offsets, alpha = offsets_of(lengths, device), max(sizes[0], 1) ** -0.5
    return call | {"offsets": offsets, "max_length": max(lengths, default=0), "alpha": alpha}


def with_tables(call, heads=()):
    q = call["q"]
    length = call.get("max_length", q.shape[1])
    gaps = (torch.rand(q.shape[:-2]) * 12).exp().long()
    return call | {
        "position_bias": leaf((2 * length + 3, *heads), oracle.wide(q.dtype), q.device),
        "time_bias": leaf((129, *heads), oracle.wide(q.dtype), q.device),
        "time_edges": fusegrad.time_edges(logarithmic, 128).to(q.device),
        "times": (1_700_000_000 + gaps.cumsum(-1)).to(q.device),
    }


def results(call, incoming=None, function=fusegrad.hstu_attention):
    """By name: the output, and each gradient. The same shape gets the same incoming gradient."""
    out = function(**call)
    if incoming is None:
        incoming = torch.randn(out.shape, generator=torch.Generator().manual_seed(1))
        incoming = incoming.bfloat16().half()
    leaves = {name: t for name, t in call.items() if torch.is_tensor(t) and t.requires_grad}
    if not (leaves and out.requires_grad):
        return {"out": out} | {name: torch.zeros_like(t) for name, t in leaves.items()}
    gradients = torch.autograd.grad(
        out, list(leaves.values()), incoming.to(out), materialize_grads=True
    )
    return {"out": out.detach()} | dict(zip(leaves, gradients, strict=True))


def exact_results(call, incoming=None):
    twins = {name: oracle.exact(t) if torch.is_tensor(t) else t for name, t in call.items()}
    return results(twins, incoming, oracle.hstu_attention)


def assert_right(call, actual=None):
    q = call["q"]
    term_error = 32 * torch.finfo(oracle.wide(q.dtype)).eps
    # A GPU's tensor cores round each term's factor, as the plain formula does.
    if q.is_cuda and q.itemsize == 2:
        term_error = torch.finfo(q.dtype).eps
    elif q.is_cuda and q.itemsize == 4 and torch.backends.cuda.matmul.fp32_precision == "tf32":
        term_error = 2**-8
    actual = actual or results(call)
    length = max(call.get("max_length", q.shape[1]), 1)
    scale = call.get("scale") or 1 / length
    for name, truth in exact_results(call).items():
        assert actual[name].dtype == call.get(name, q).dtype
        # Terms of about `scale` each may have cancelled.
        terms = max(call["v"].numel() * length / max(truth.numel(), 1), 1) if name in BIASES else 1
        largest = max(truth.abs().max().item() if truth.numel() else 0, scale * terms**0.5)
        info = torch.finfo(actual[name].dtype)
        torch.testing.assert_close(
            actual[name].double(),
            truth,
            rtol=info.eps / 2,
            atol=term_error * largest + info.tiny * info.eps,
            msg=lambda message, name=name: f"{name}: {message}",
        )


@contextlib.contextmanager
def tf32(allowed=True):
    before = torch.get_float32_matmul_precision()
    torch.set_float32_matmul_precision("high" if allowed else "highest")
    try:
        yield
    finally:
        torch.set_float32_matmul_precision(before)
