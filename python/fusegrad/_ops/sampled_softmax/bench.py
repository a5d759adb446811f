"""The cases of `sampled_softmax_loss`."""

import math
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

from ..._core.benchmark import Benchmark, Case, Problem, Work, cancellation_in_rows
from ..._core.dtypes import accumulation_dtype
from . import sampled_softmax_loss

_TEMPERATURE = 0.05
_EPS = 1e-6
_PADDED_LENGTH = 200
# MovieLens-20M numbers its items up to 131,262, and 26,744 of them occur.
_SHARE_THAT_OCCURS = 26_744 / 131_263
_GATHERED_ELEMENTS = {"cuda": 2**27, "cpu": 2**22}


def _losses(queries: Tensor, rows: Tensor, ids: Tensor) -> Tensor:
    logits = (queries[:, None] @ rows.mT).squeeze(1)
    logits = logits.to(torch.promote_types(logits.dtype, torch.float32)) / _TEMPERATURE
    left_out = functional.pad(ids[:, 1:] == ids[:, :1], (1, 0))
    return -logits.masked_fill(left_out, -torch.inf).log_softmax(1)[:, 0]


def _loss_formula(
    queries: Tensor, weight: Tensor, positives: Tensor, negatives: Tensor, table_first: bool
) -> Tensor:
    """`table_first` normalises the table instead of the gathered rows, which is less work."""
    ids = torch.cat([positives[:, None], negatives], 1)
    if table_first:
        rows = functional.embedding(ids, functional.normalize(weight, dim=-1, eps=_EPS))
    else:
        rows = functional.normalize(functional.embedding(ids, weight), dim=-1, eps=_EPS)
    return _losses(queries, rows, ids).mean()


def _loss_in_chunks(
    queries: Tensor, weight: Tensor, positives: Tensor, negatives: Tensor
) -> Tensor:
    """The same value, from only the rows that occur and a few queries at a time."""
    used, ids = torch.cat([positives[:, None], negatives], 1).unique(return_inverse=True)
    table = functional.normalize(weight[used], dim=-1, eps=_EPS)
    elements = max(_GATHERED_ELEMENTS[ids.device.type], table.numel())
    step = max(1, elements // (ids.shape[1] * table.shape[1]))

    def losses(queries: Tensor, table: Tensor, ids: Tensor) -> Tensor:
        return _losses(queries, functional.embedding(ids, table), ids)

    chunks = zip(queries.split(step), ids.split(step), strict=True)
    parts = [
        checkpoint(losses, some, table, theirs, use_reentrant=False) for some, theirs in chunks
    ]
    return torch.cat(parts).mean()


def _loss(case: Case) -> Problem:
    rows, width, count, negatives = case.shape
    items = torch.randperm(rows)[: math.ceil(rows * _SHARE_THAT_OCCURS)]
    ids = items[
        torch.randint(len(items), (count, 1 if "shared" in case.variant else negatives + 1))
    ]
    queries = case.leaf(count, width)
    queries = functional.normalize(queries, dim=-1).detach().requires_grad_()
    weight = case.leaf(rows, width)
    read = ids.nbytes + queries.nbytes + len(ids.unique()) * width * weight.itemsize
    return Problem(
        inputs={
            "queries": queries,
            "weight": weight,
            "positives": ids[:, 0].contiguous(),
            "negatives": ids[:, 1:].contiguous(),
        },
        row_inputs=(),
        fusegrad=partial(sampled_softmax_loss, temperature=_TEMPERATURE, normalize=True),
        formula=partial(_loss_formula, table_first=case.variant == "table-first"),
        definition=_loss_in_chunks,
        forward=Work(read),  # ids, queries, rows named
        backward=Work(read + queries.nbytes + weight.nbytes),  # those; d_queries, d_weight
        absolute_tolerance=cancellation_in_rows(width),
    )


def _loss_with_options(
    queries: Tensor,
    weight: Tensor,
    positives: Tensor,
    negatives: Tensor,
    weights: Tensor,
    positive_rows: Tensor | None = None,
) -> Tensor:
    return sampled_softmax_loss(
        queries,
        weight,
        positives,
        negatives,
        temperature=_TEMPERATURE,
        normalize=True,
        weights=weights,
        positive_rows=positive_rows,
    )


def _formula_with_options(
    queries: Tensor,
    weight: Tensor,
    positives: Tensor,
    negatives: Tensor,
    weights: Tensor,
    positive_rows: Tensor | None = None,
    in_chunks: bool = False,
) -> Tensor:
    unit = partial(functional.normalize, dim=-1, eps=_EPS)
    wide = torch.promote_types(queries.dtype, torch.float32)
    own = unit(functional.embedding(positives, weight) if positive_rows is None else positive_rows)

    def losses(queries: Tensor, own: Tensor, positives: Tensor, ids: Tensor) -> Tensor:
        rows = unit(functional.embedding(ids, weight))
        others = queries @ rows.mT if ids.dim() == 1 else (queries[:, None] @ rows.mT).squeeze(1)
        others = others.to(wide).masked_fill(ids == positives[:, None], -torch.inf)
        logits = torch.cat([(queries * own).sum(1, keepdim=True).to(wide), others], 1)
        return -(logits / _TEMPERATURE).log_softmax(1)[:, 0]

    if not in_chunks:
        return (losses(queries, own, positives, negatives) * weights).sum() / weights.sum()
    each = negatives.shape[-1] * (1 if negatives.dim() == 1 else weight.shape[1])
    step = max(1, _GATHERED_ELEMENTS[weight.device.type] // max(each, 1))
    parts = []
    for some in (slice(first, first + step) for first in range(0, len(queries), step)):
        ids = negatives if negatives.dim() == 1 else negatives[some]
        arguments = queries[some], own[some], positives[some], ids
        parts.append(checkpoint(losses, *arguments, use_reentrant=False))
    return (torch.cat(parts) * weights).sum() / weights.sum()


def _with_options(case: Case, plain: Problem) -> Problem:
    """The variant's words are "shared", "rows" for positive rows, and "padded"."""
    words, inputs = case.variant.split("-"), dict(plain.inputs)
    _, width, count, negatives = case.shape
    if "shared" in words:
        inputs["negatives"] = torch.randint(len(inputs["weight"]), (negatives,))
    # Sequences that are 40% full on average.
    lengths = torch.randint(int(0.8 * _PADDED_LENGTH) + 1, (count // _PADDED_LENGTH + 1, 1)) + 1
    counts = (torch.arange(_PADDED_LENGTH) < lengths).flatten()[:count] | ("padded" not in words)
    inputs["weights"] = counts.to(accumulation_dtype(case.dtype))
    if "rows" in words:
        inputs["positive_rows"] = case.leaf(count, width)
    flops = 2 * int(counts.sum()) * negatives * width if "shared" in words else 0
    named = torch.cat([inputs["positives"], inputs["negatives"].flatten()]).unique()
    weight, others = inputs["weight"], [t for name, t in inputs.items() if name != "weight"]
    read = sum(each.nbytes for each in others) + len(named) * width * weight.itemsize
    written = sum(each.nbytes for each in inputs.values() if each.requires_grad)
    return replace(
        plain,
        inputs=inputs,
        fusegrad=_loss_with_options,
        formula=_formula_with_options,
        definition=partial(_formula_with_options, in_chunks=True),
        forward=Work(read, flops),
        backward=Work(read + written, 2 * flops),
    )


def _problem(case: Case) -> Problem:
    return _loss(case) if case.variant in ("", "table-first") else _with_options(case, _loss(case))


_MOVIELENS = Case(
    (131_263, 256, 25_600, 128), torch.float32, wall_time=True, with_memory=True, tf32=True
)
_SHARED = replace(_MOVIELENS, shape=(131_263, 256, 25_600, 8192), variant="shared")
_ON_A_CPU = Case((131_263, 256, 2560, 128), torch.float32, slow=True)

BENCHMARKS = [
    Benchmark(
        "sampled_softmax_loss",
        _problem,
        gpu_cases=(
            _MOVIELENS,
            replace(_MOVIELENS, variant="table-first"),
            replace(_MOVIELENS, shape=(131_263, 256, 256_000, 128), with_peers=False),
            replace(_MOVIELENS, shape=(131_263, 256, 12_000, 128), variant="rows"),
            replace(_MOVIELENS, variant="padded"),
            replace(_MOVIELENS, variant="shared"),
            _SHARED,
            replace(_SHARED, tf32=False, variant="shared-exact"),
            replace(_SHARED, dtype=torch.bfloat16),
            replace(_SHARED, dtype=torch.bfloat16, variant="shared-padded"),
        ),
        cpu_cases=(
            _ON_A_CPU,
            replace(_ON_A_CPU, variant="table-first"),
            replace(_ON_A_CPU, variant="padded"),
            replace(_ON_A_CPU, shape=(131_263, 256, 2560, 2048), variant="shared"),
        ),
        sizes=("ROWS", "WIDTH", "QUERIES", "NEGATIVES"),
    )
]
