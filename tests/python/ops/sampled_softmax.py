import math

import oracle
import tables
import torch
from samples import IDS, ROWS, TABLE, Operand, Sample, bad_calls

import fusegrad

from .embedding import WEIGHT, ZEROS
from .embedding_dot import OF_THE_FACTORS, QUERIES, embedding_dot

PLANS = tables.PLANS


def sampled_softmax_loss(
    queries,
    weight,
    positives,
    negatives,
    *,
    temperature=1.0,
    weights=None,
    log_q=None,
    remove_hits=True,
    hit_logit=-math.inf,
    reduction="mean",
    positive_rows=None,
    **options,
):
    if positive_rows is None:
        positive = embedding_dot(queries, weight, positives[:, None], **options)
    else:
        own = torch.arange(len(queries), device=queries.device)[:, None]
        positive = embedding_dot(queries, positive_rows, own, **options | {"padding_idx": None})
    negatives = negatives.expand(len(queries), -1)
    # In parts, since a repeated negative's equal terms would drift in one long sum.
    dots = [embedding_dot(queries, weight, part, **options) for part in negatives.split(16, 1)]
    positive, logits = positive / temperature, torch.cat(dots, 1) / temperature
    if log_q is not None:
        positive, logits = positive - log_q[positives, None], logits - log_q[negatives]
    if remove_hits:
        logits = logits.masked_fill(negatives == positives[:, None], hit_logit)
    losses = (logits - positive).exp().sum(1).log1p()
    weights = torch.ones_like(losses) if weights is None else weights
    losses = losses * weights
    return {"none": losses, "sum": losses.sum(), "mean": losses.sum() / weights.sum()}[reduction]


def _loss(variant, *weights, weigh=lambda weights: weights, unread=(), **options):
    def call(f, queries, table, positives, negatives, *given):
        more = {"weights": weigh(*given)} if given else {}
        return f(queries, table, positives, negatives, temperature=0.7, **more, **options)

    operands = [ROWS, TABLE, Operand("r", "ids"), IDS, *weights]
    return Sample(
        "sampled_softmax_loss", operands, call, variant, "padding_idx" not in options, unread
    )


def _with_every_option(variant, negatives, roundings=0, **options):
    def call(f, queries, table, positives, negatives, rows, weights, log_q):
        given = {"positive_rows": rows, "weights": weights, "log_q": log_q, "hit_logit": -0.5}
        return f(queries, table, positives, negatives, normalize=True, **given, **options)

    operands = [ROWS, TABLE, Operand("r", "ids"), negatives, ROWS]
    operands += [Operand("r", "counts"), Operand("v", "counts")]
    return Sample("sampled_softmax_loss", operands, call, variant, roundings=roundings)


SAMPLES = [
    _with_every_option("unreduced", IDS, reduction="none"),
    # Tensor cores take the slopes in 16 bits.
    _with_every_option("shared", Operand("n", "ids"), roundings=1, reduction="sum"),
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
        ({"negatives": ZEROS[0, 0]}, "negatives must have 1 or 2 dimensions, but has shape []"),
        ({"negatives": ZEROS[:2]}, "negatives must have shape [3, 2], but has [2, 2]"),
        ({"negatives": QUERIES}, "negatives must be int32 or int64, but is float32"),
        ({"weights": torch.ones(2)}, "weights must have shape [3], but has [2]"),
        ({"negatives": QUERIES[0]}, "negatives must be int32 or int64, but is float32"),
        ({"positive_rows": QUERIES[:2]}, "positive_rows must have shape [3, "),
        ({"positive_rows": QUERIES.double()}, "positive_rows must be float32, but is float64"),
        ({"positive_rows": 1}, "'positive_rows' must be a tensor, but is int"),
        ({"log_q": torch.ones(99)}, "log_q must have shape ["),
        ({"log_q": torch.ones(99), "negatives": ZEROS[0]}, "log_q must have shape ["),
        ({"hit_logit": math.inf}, "hit_logit must be finite or -inf, but is inf"),
        ({"hit_logit": math.nan}, "hit_logit must be finite or -inf, but is nan"),
        ({"reduction": "max"}, "reduction must be 'mean', 'sum' or 'none', but is 'max'"),
        ({"temperature": None}, "temperature must be a number, but is NoneType"),
        ({"temperature": 0.0}, "temperature must be positive, but is 0"),
        ({"temperature": torch.nan}, "temperature must be positive, but is nan"),
        ({"temperature": torch.ones(())}, "temperature must be a number, but is a tensor"),
    ],
)
