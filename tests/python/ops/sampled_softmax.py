import oracle
import tables
import torch
from samples import IDS, ROWS, TABLE, Operand, Sample, bad_calls

import fusegrad

from .embedding import WEIGHT, ZEROS
from .embedding_dot import OF_THE_FACTORS, QUERIES, embedding_dot

PLANS = tables.PLANS


def sampled_softmax_loss(
    queries, weight, positives, negatives, *, temperature=1.0, weights=None, **options
):
    positive = embedding_dot(queries, weight, positives[:, None], **options)
    # In parts, since a repeated negative's equal terms would drift in one long sum.
    dots = [embedding_dot(queries, weight, part, **options) for part in negatives.split(16, 1)]
    margins = (torch.cat(dots, 1) - positive) / temperature
    losses = (margins.exp() * (negatives != positives[:, None])).sum(1).log1p()
    return losses.mean() if weights is None else (losses * weights).sum() / weights.sum()


def _loss(variant, *weights, weigh=lambda weights: weights, unread=(), **options):
    def call(f, queries, table, positives, negatives, *given):
        more = {"weights": weigh(*given)} if given else {}
        return f(queries, table, positives, negatives, temperature=0.7, **more, **options)

    operands = [ROWS, TABLE, Operand("r", "ids"), IDS, *weights]
    return Sample(
        "sampled_softmax_loss", operands, call, variant, "padding_idx" not in options, unread
    )


SAMPLES = [
    _loss(""),
    _loss("normalized", Operand("r", "counts"), normalize=True),
    _loss("padded", normalize=True, padding_idx=1),
    _loss(
        "with trained weights",
        Operand("r"),
        weigh=lambda w: 2 + w.to(oracle.wide(w.dtype)).tanh(),
        unread=(4,),
    ),
]

GOOD = {"queries": QUERIES, "weight": WEIGHT, "positives": ZEROS[:, 0], "negatives": ZEROS}
BAD_CALLS = bad_calls(
    fusegrad.sampled_softmax_loss,
    GOOD,
    [
        *OF_THE_FACTORS,
        ({"positives": ZEROS[:2, 0]}, "positives must have shape [3], but has [2]"),
        ({"positives": ZEROS[:, :1]}, "positives must have shape [3], but has [3, 1]"),
        ({"positives": QUERIES[:, 0]}, "positives must be int32 or int64, but is float32"),
        ({"negatives": ZEROS[0]}, "negatives must have 2 dimensions, but has shape [2]"),
        ({"negatives": ZEROS[:2]}, "negatives must have shape [3, 2], but has [2, 2]"),
        ({"negatives": QUERIES}, "negatives must be int32 or int64, but is float32"),
        ({"weights": torch.ones(2)}, "weights must have shape [3], but has [2]"),
        ({"temperature": None}, "temperature must be a number, but is NoneType"),
        ({"temperature": 0.0}, "temperature must be positive, but is 0"),
        ({"temperature": torch.nan}, "temperature must be positive, but is nan"),
        ({"temperature": torch.ones(())}, "temperature must be a number, but is a tensor"),
    ],
)
