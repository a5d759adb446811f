"""The cases of `embedding` and `sampled_softmax_loss`."""

import math
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

import fusegrad

from ._model import (
    Case,
    Growth,
    Operator,
    Percent,
    Problem,
    Speedup,
    Work,
    cancellation_in_rows,
    random_leaf,
    sum_eps,
)

_SKEWS = ("uniform", "zipf", "equal")
_ZIPF_EXPONENT = 1.05

_TEMPERATURE = 0.05
_EPS = 1e-6
# MovieLens-20M numbers its items up to 131,262, and 26,744 of them occur.
_SHARE_THAT_OCCURS = 26_744 / 131_263
_GATHERED_ELEMENTS = {"cuda": 2**27, "cpu": 2**22}


def _ids(skew: str, rows: int, count: int, device: torch.device) -> Tensor:
    if skew == "uniform":
        return torch.randint(rows, (count,), device=device)
    if skew == "equal":
        return torch.full((count,), rows // 2, device=device)
    odds = torch.arange(1, rows + 1, dtype=torch.float64, device=device) ** -_ZIPF_EXPONENT
    draws = torch.rand(count, dtype=torch.float64, device=device) * odds.sum()
    ranks = torch.searchsorted(odds.cumsum(0), draws).clamp(max=rows - 1)
    # The popular rows lie anywhere in the table.
    return torch.randperm(rows, device=device)[ranks]


def _embedding(case: Case, device: torch.device) -> Problem:
    rows, width, count = case.shape
    ids = _ids(case.variant, rows, count, device)
    weight = random_leaf((rows, width), case.dtype, device)
    row_bytes = width * weight.itemsize
    forward = Work(ids.nbytes + (len(ids.unique()) + count) * row_bytes)  # ids, rows named; y
    return Problem(
        inputs={"ids": ids, "weight": weight},
        row_inputs=("ids",),
        fusegrad=fusegrad.embedding,
        formula=lambda ids, weight: functional.embedding(ids, weight),
        # A CPU's wall times would add the two up, and its target is for backward.
        forward=forward if device.type == "cuda" else None,
        backward=Work(ids.nbytes + count * row_bytes + weight.nbytes),  # ids, d_y; d_weight
        # One row may sum all the ids' gradients, to nearly nothing, in a table of zeros.
        absolute_tolerance=8 * sum_eps(case.dtype) * math.sqrt(int(ids.bincount().max())),
    )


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


def _loss(case: Case, device: torch.device) -> Problem:
    rows, width, count, negatives = case.shape
    items = torch.randperm(rows, device=device)[: math.ceil(rows * _SHARE_THAT_OCCURS)]
    ids = items[torch.randint(len(items), (count, negatives + 1), device=device)]
    queries = random_leaf((count, width), case.dtype, device)
    queries = functional.normalize(queries, dim=-1).detach().requires_grad_()
    weight = random_leaf((rows, width), case.dtype, device)
    read = ids.nbytes + queries.nbytes + len(ids.unique()) * width * weight.itemsize
    return Problem(
        inputs={
            "queries": queries,
            "weight": weight,
            "positives": ids[:, 0].contiguous(),
            "negatives": ids[:, 1:].contiguous(),
        },
        row_inputs=(),
        fusegrad=partial(fusegrad.sampled_softmax_loss, temperature=_TEMPERATURE, normalize=True),
        formula=partial(_loss_formula, table_first=case.variant == "table-first"),
        definition=_loss_in_chunks,
        forward=Work(read),  # ids, queries, rows named
        backward=Work(read + queries.nbytes + weight.nbytes),  # those; d_queries, d_weight
        absolute_tolerance=cancellation_in_rows(width),
    )


# Rows, width and ids; the dtype; and the target for backward.
_TABLES = (
    ((1_000_000, 128, 2**20), torch.float32, 70),
    ((131_072, 256, 2**20), torch.bfloat16, 60),
    ((4000, 64, 3_300_000), torch.float32, 65),
    ((50_257, 768, 65_536), torch.bfloat16, 45),
    ((50_257, 768, 2048), torch.bfloat16, 50),
    ((129, 1, 5_120_000), torch.float32, 20),
)

_MOVIELENS = Case(
    (131_263, 256, 25_600, 128),
    Speedup(6, peers=("compile",)),
    torch.float32,
    wall_time=True,
    most_bytes=1e9,
    tf32=True,
)
_MOVIELENS_ON_A_CPU = Case((131_263, 256, 2560, 128), Speedup(3), torch.float32, slow=True)

EMBEDDINGS = (
    Operator(
        "embedding",
        _embedding,
        gpu_cases=tuple(
            Case(shape, Percent(backward=percent), dtype, skew)
            for shape, dtype, percent in _TABLES
            for skew in _SKEWS
        ),
        cpu_cases=tuple(
            Case((rows, width, count // 10), Speedup(1.5), dtype, skew, slow=rows > 4000)
            for (rows, width, count), dtype, _ in _TABLES
            for skew in _SKEWS
        ),
        sizes=("ROWS", "WIDTH", "IDS"),
        variants=_SKEWS,
    ),
    Operator(
        "sampled_softmax_loss",
        _loss,
        gpu_cases=(
            _MOVIELENS,
            replace(_MOVIELENS, variant="table-first", target=None),
            Case(
                (131_263, 256, 256_000, 128),
                Growth(_MOVIELENS.name, factor=10),
                torch.float32,
                wall_time=True,
                with_peers=False,
            ),
        ),
        cpu_cases=(
            _MOVIELENS_ON_A_CPU,
            replace(_MOVIELENS_ON_A_CPU, variant="table-first", target=None),
        ),
        sizes=("ROWS", "WIDTH", "QUERIES", "NEGATIVES"),
    ),
)
