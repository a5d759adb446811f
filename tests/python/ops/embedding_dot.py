import tables
import torch
from samples import IDS, ROWS, TABLE, Sample, bad_calls

import fusegrad

from .embedding import NOT_FLOATING, OF_A_TABLE, WEIGHT, ZEROS, embedding

PLANS = tables.PLANS


def embedding_dot(queries, weight, ids, *, normalize=False, eps=1e-6, padding_idx=None):
    rows = embedding(ids, weight, padding_idx)
    if normalize:
        rows = rows / (rows * rows).sum(-1, keepdim=True).clamp(min=eps**2).sqrt()
    return (queries[:, None] * rows).sum(-1)


def _dots(variant, **options):
    def call(f, *tensors):
        return f(*tensors, **options)

    return Sample("embedding_dot", [ROWS, TABLE, IDS], call, variant, "padding_idx" not in options)


SAMPLES = [
    _dots(""),
    _dots("normalized", normalize=True),
    _dots("with short rows", normalize=True, eps=2.5),
    _dots("padded", padding_idx=1),
    _dots("normalized and padded", normalize=True, padding_idx=1),
]

QUERIES = torch.ones(3, 4)
GOOD = {"queries": QUERIES, "weight": WEIGHT, "indices": ZEROS}
OF_THE_FACTORS = [
    *OF_A_TABLE,
    ({"queries": QUERIES.long(), "weight": WEIGHT.long()}, f"queries {NOT_FLOATING}"),
    ({"queries": QUERIES[None]}, "queries must have 2 dimensions, but has shape [1, 3, 4]"),
    ({"weight": WEIGHT[:, :3]}, "weight must have shape [5, 4], but has [5, 3]"),
    ({"weight": WEIGHT.half()}, "weight must be float32, but is float16"),
    ({"queries": QUERIES.double()}, "weight must be float64, but is float32"),
    (
        {"queries": QUERIES.half(), "weight": WEIGHT.bfloat16()},
        "weight must be float16 or float32, but is bfloat16",
    ),
    ({"queries": [1.0]}, "'queries' must be a tensor, but is list"),
]
BAD_CALLS = bad_calls(
    fusegrad.embedding_dot,
    GOOD,
    [
        *OF_THE_FACTORS,
        ({"indices": ZEROS[0]}, "indices must have 2 dimensions, but has shape [2]"),
        ({"indices": ZEROS[:2]}, "indices must have shape [3, 2], but has [2, 2]"),
        ({"indices": ZEROS.float()}, "indices must be int32 or int64, but is float32"),
        ({"eps": "a"}, "eps must be a number, but is str"),
        ({"eps": torch.ones(())}, "eps must be a number, but is a tensor"),
        ({"eps": -1.0}, "eps must not be negative or NaN, but is -1"),
        ({"eps": torch.nan}, "eps must not be negative or NaN, but is nan"),
    ],
)
