"""The cases of `sampled_softmax_loss`."""

import math
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

from ..._core.benchmark import Benchmark, Case, Problem, Work, cancellation_in_rows
from . import sampled_softmax_loss

_TEMPERATURE = 0.05
_EPS = 1e-6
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
    ids = items[torch.randint(len(items), (count, negatives + 1))]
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


_MOVIELENS = Case(
    (131_263, 256, 25_600, 128), torch.float32, wall_time=True, with_memory=True, tf32=True
)
_ON_A_CPU = Case((131_263, 256, 2560, 128), torch.float32, slow=True)

BENCHMARKS = [
    Benchmark(
        "sampled_softmax_loss",
        _loss,
        gpu_cases=(
            _MOVIELENS,
            replace(_MOVIELENS, variant="table-first"),
            replace(_MOVIELENS, shape=(131_263, 256, 256_000, 128), with_peers=False),
        ),
        cpu_cases=(_ON_A_CPU, replace(_ON_A_CPU, variant="table-first")),
        sizes=("ROWS", "WIDTH", "QUERIES", "NEGATIVES"),
    )
]
