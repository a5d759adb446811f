"""The cases of `hstu_attention`. Its peers get sequences that are padded already."""

import itertools
import random
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor
from torch.nn import functional
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.checkpoint import checkpoint

from ..._core.benchmark import Benchmark, Case, Function, Problem, Work
from ..jagged import pad
from . import hstu_attention
from .edges import time_edges

_BUCKETS = 128
# Tensor cores round each term's weight, as the plain formula does. Some terms are this large where
# their sum is nearly nothing.
_LARGEST_TERM = 16


def _bucket_of(gaps: Tensor) -> Tensor:
    return (gaps.abs().clamp(min=1).float().log() / 0.301).long().clamp(max=_BUCKETS)


def _padded(scale: float, q: Tensor, k: Tensor, v: Tensor, *tables: Tensor) -> Tensor:
    items = torch.arange(q.shape[1], device=q.device)
    scores = torch.einsum("bihd,bjhd->bhij", q, k) * q.shape[-1] ** -0.5
    if tables:
        position_bias, time_bias, times = tables
        buckets = _bucket_of(times[:, :, None] - times[:, None])
        by_time = time_bias.index_select(0, buckets.flatten()).view(buckets.shape)
        by_distance = position_bias[items - items[:, None] + len(position_bias) // 2]
        scores = scores + (by_distance + by_time)[:, None]
    weights = functional.silu(scores) * scale * (items <= items[:, None])
    return torch.einsum("bhij,bjhd->bihd", weights, v)


def _one_by_one(padded: Function, lengths: list[int], *inputs: Tensor) -> Tensor:
    tables, by_row = inputs[3:5], [each.split(lengths) for each in (*inputs[:3], *inputs[5:])]
    parts = [
        checkpoint(
            padded,
            q[None],
            k[None],
            v[None],
            *tables,
            *[t[None] for t in times],
            use_reentrant=False,
        )[0]
        for q, k, v, *times in zip(*by_row, strict=True)
    ]
    return torch.cat(parts)


def _cudnn(*inputs: Tensor) -> Tensor:
    """Softmax attention, which shows what the card can do."""
    q, k, v = (each.transpose(1, 2) for each in inputs)
    with sdpa_kernel(SDPBackend.CUDNN_ATTENTION):
        return functional.scaled_dot_product_attention(q, k, v, is_causal=True).transpose(1, 2)


def lengths_of(case: Case) -> list[int]:
    """The same in every run."""
    (batch, length, *_), draw = case.shape, random.Random(0)
    return [length if "full" in case.variant else draw.randint(1, length) for _ in range(batch)]


def _build(case: Case) -> Problem:
    (_, length, heads, size), lengths = case.shape, lengths_of(case)
    offsets = torch.tensor([0, *itertools.accumulate(lengths)])
    inputs = {name: case.leaf(sum(lengths), heads, size) for name in "qkv"}
    options: dict[str, Tensor] = {}
    if "tables" in case.variant:
        inputs |= {"position_bias": case.leaf(2 * length - 1), "time_bias": case.leaf(_BUCKETS + 1)}
        # From a second to a month between events.
        inputs["times"] = (torch.rand(sum(lengths)) * 15).exp().long().cumsum(0)
        options["time_edges"] = time_edges(_bucket_of, _BUCKETS)

    def ours(*tensors: Tensor) -> Tensor:
        given = dict(zip(inputs, tensors, strict=True)) | options
        return hstu_attention(offsets=offsets, max_length=length, alpha=size**-0.5, **given)  # type: ignore[arg-type]

    rows, plain = inputs["q"].nbytes, partial(_padded, 1 / length)
    # One product over the pairs that are seen.
    flops = sum(each * (each + 1) for each in lengths) * heads * size
    term_error = torch.finfo(case.dtype).eps / 2 if offsets.is_cuda else 0.0
    problem = Problem(
        inputs=inputs,
        row_inputs=(),
        fusegrad=ours,
        formula=plain,
        definition=partial(_one_by_one, plain, lengths),
        forward=Work(4 * rows, 2 * flops),  # q, k, v; out
        backward=Work(7 * rows, 5 * flops),  # those with d_out for out; three gradients
        peers={"cudnn": _cudnn} if case.variant == "full" and offsets.is_cuda else {},
        absolute_tolerance=_LARGEST_TERM / length * term_error,
    )
    dense = {
        name: pad(each.detach(), offsets, length).requires_grad_(each.requires_grad)
        for name, each in inputs.items()
        if not name.endswith("bias")
    }
    return replace(problem, of_peers=replace(problem, inputs=inputs | dense))


_SHORT = (128, 200, 4, 64)
_GPU_CASES = (
    Case(_SHORT, variant="full"),
    *[Case(shape, variant="uniform") for shape in (_SHORT, (512, 1024, 4, 64), (64, 4096, 4, 128))],
    *[Case(shape, variant="full") for shape in ((32, 4096, 4, 128), (8, 8192, 4, 256))],
    Case(_SHORT, variant="full, tables"),
    Case(_SHORT, torch.float32, "full, tables", tf32=True),
    *[Case((*_SHORT[:3], size), variant="full") for size in (25, 32, 50)],
)

BENCHMARKS = [
    Benchmark(
        "hstu_attention",
        _build,
        _GPU_CASES,
        (Case((16, 200, 4, 64), torch.float32, "uniform, tables", slow=True),),
        sizes=("BATCH", "LENGTH", "HEADS", "SIZE"),
        variants=("full", "uniform", "uniform, tables"),
        sweep={
            "cuda": [(2**16 >> power, 2**power, 4, 64) for power in range(6, 14)],
            "cpu": [(2**11 >> power, 2**power, 4, 64) for power in range(5, 11)],
        },
    )
]
