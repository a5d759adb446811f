import itertools

import tables
import torch
from samples import IDS, TABLE, Operand, Sample, bad_calls, module

import fusegrad
from ops.embedding import NOT_FLOATING, OF_A_TABLE, WEIGHT, ZEROS, embedding
from ops.jagged import integers

PLANS = tables.PLANS


def embedding_bag(
    input,
    weight,
    offsets=None,
    *,
    mode="mean",
    per_sample_weights=None,
    include_last_offset=False,
    padding_idx=None,
    scale_grad_by_freq=False,
):
    """`vmap` never sees it, so it may look at the ids."""
    ids = input.flatten().long()
    if offsets is None:
        edges = [bag * input.shape[1] for bag in range(len(input) + 1)]
    else:
        edges = offsets.tolist() + ([] if include_last_offset else [len(ids)])
    sizes = torch.tensor([b - a for a, b in itertools.pairwise(edges)], device=ids.device).long()
    bags = torch.repeat_interleave(sizes)
    kept = torch.arange(len(bags), device=ids.device)
    if padding_idx is not None:
        kept = kept[ids[kept] != padding_idx % len(weight)]
    bags, rows = bags[kept], embedding(ids[kept], weight, scale_grad_by_freq=scale_grad_by_freq)
    if per_sample_weights is not None:
        rows = rows * per_sample_weights.flatten()[kept, None]
    counts = bags.bincount(minlength=len(sizes))
    if mode == "max":
        # A stable sort by value and then by bag puts each bag's first greatest at its start.
        order = rows.detach().argsort(dim=0, descending=True, stable=True)
        order = order.gather(0, bags[order].argsort(dim=0, stable=True))
        rows = rows.gather(0, order[(counts.cumsum(0) - counts)[counts > 0]])
        bags = counts.nonzero().flatten()
    sums = weight.new_zeros(len(sizes), weight.shape[1]).index_add(0, bags, rows)
    return sums / counts.clamp(min=1)[:, None] if mode == "mean" else sums


def offsets_for(ids):
    """Empty bags, a long one, and a tenth of the ids after the last offset."""
    return integers([0, 0, 2, 2, 8, 9], ids.device) * ids.shape[0] // 10


def _weighted(f, ids, table, factors):
    options = {"mode": "sum", "per_sample_weights": factors, "include_last_offset": True}
    return f(ids, table, offsets_for(ids), padding_idx=1, **options)


FLAT_IDS = Operand("r", "ids")
SAMPLES = [
    Sample("embedding_bag", [IDS, TABLE], lambda f, *t: f(*t, padding_idx=1)),
    Sample("embedding_bag", [FLAT_IDS, TABLE, Operand("r", "optional")], _weighted, "weighted"),
    Sample(
        "embedding_bag",
        [FLAT_IDS, TABLE],
        lambda f, ids, table: f(ids, table, offsets_for(ids), mode="max"),
        "max",
    ),
    Sample("nn.EmbeddingBag", [TABLE, IDS], module(7, 12, mode="sum", padding_idx=1)),
]

GOOD = {"input": ZEROS, "weight": WEIGHT}
FLAT = {"input": ZEROS.flatten(), "offsets": torch.tensor([0, 2])}
SUMMED = {"mode": "sum", "per_sample_weights": torch.ones(3, 2)}
RANKS = "indices must have 1 dimension with offsets or 2 without, but has shape"
BAD_CALLS = bad_calls(
    fusegrad.embedding_bag,
    GOOD,
    [
        *OF_A_TABLE,
        ({"weight": WEIGHT.long()}, f"weight {NOT_FLOATING}"),
        ({"input": ZEROS.float()}, "indices must be int32 or int64, but is float32"),
        ({"input": ZEROS[0]}, f"{RANKS} [2] without"),
        ({"offsets": FLAT["offsets"]}, f"{RANKS} [3, 2] with them"),
        (FLAT | {"offsets": [0, 2]}, "'offsets' must be a tensor, but is list"),
        (FLAT | {"offsets": ZEROS}, "offsets must have 1 dimensions, but has shape [3, 2]"),
        (FLAT | {"offsets": torch.zeros(2)}, "offsets must be int32 or int64, but is float32"),
        (
            FLAT | {"offsets": ZEROS[0, :0], "include_last_offset": True},
            "offsets must have at least one element, but has none",
        ),
        ({"mode": "min"}, "mode must be 'sum', 'mean' or 'max', but is 'min'"),
        (SUMMED | {"mode": "max"}, "mode must be 'sum' with per_sample_weights, but is 'max'"),
        (
            SUMMED | {"per_sample_weights": torch.ones(2, 3)},
            "per_sample_weights must have shape [3, 2], but has [2, 3]",
        ),
        (
            SUMMED | {"per_sample_weights": torch.ones(3, 2).half()},
            "per_sample_weights must be float32, but is float16",
        ),
        ({"mode": "max", "sparse": True}, "mode must be 'sum' or 'mean' with sparse, but is 'max'"),
        (
            {"mode": "max", "scale_grad_by_freq": True},
            "mode must be 'sum' or 'mean' with scale_grad_by_freq, but is 'max'",
        ),
    ],
)
