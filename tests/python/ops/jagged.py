import itertools

import torch
from samples import ROWS, Operand, Sample, bad_calls

import fusegrad

PLANS = {"cpu": [], "cuda": []}


def pad(values, offsets, max_length, fill=0):
    parts = [values[start:end] for start, end in itertools.pairwise(offsets.tolist())]
    filled = [
        torch.cat([each, each.new_full((max_length - len(each), *each.shape[1:]), fill)])
        for each in parts
    ]
    return torch.stack(filled) if filled else values.new_empty(0, max_length, *values.shape[1:])


def unpad(dense, offsets, total):
    edges = offsets.tolist()
    parts = [rows[: end - start] for rows, start, end in zip(dense, edges, edges[1:], strict=False)]
    before, after = (dense.new_zeros(n, *dense.shape[2:]) for n in (edges[0], total - edges[-1]))
    return torch.cat([before, *parts, after])


def integers(values, device):
    """Without a copy from the host, which a CUDA graph could not capture."""
    return torch.stack([torch.full((), each, device=device) for each in values])


def offsets_for(rows):
    """Two sequences of up to three and four rows, an empty one, and rows to spare."""
    return integers([0, 3, 3, 7], rows.device).clamp(max=rows.shape[0])


SAMPLES = [
    Sample("jagged.pad", [ROWS], lambda f, x: f(x, offsets_for(x), 5, 0.5)),
    Sample(
        "jagged.unpad",
        [Operand("3 4 d")],
        lambda f, x: f(x, integers([1, 4, 4, 8], x.device), 9),
    ),
]

OFFSETS = torch.tensor([0, 1, 3])
OF_OFFSETS = [
    ({"offsets": [0, 3]}, "'offsets' must be a tensor, but is list"),
    ({"offsets": OFFSETS[None]}, "offsets must have 1 dimensions, but has shape [1, 3]"),
    ({"offsets": OFFSETS.float()}, "offsets must be int32 or int64, but is float32"),
]
OF_LENGTHS = [
    *OF_OFFSETS,
    ({"offsets": OFFSETS[:0]}, "offsets must have at least one element, but has none"),
    ({"max_length": -1}, "max_length must be in [0, 2^30), but is -1"),
    ({"max_length": 2.0}, "max_length must be an integer, but is float"),
]
BAD_CALLS = bad_calls(
    fusegrad.jagged.pad,
    {"values": torch.ones(3, 2), "offsets": OFFSETS, "max_length": 2},
    [
        *OF_LENGTHS,
        ({"values": torch.ones(())}, "values must have at least one dimension, but has shape []"),
        ({"fill": "a"}, "fill must be a number, but is str"),
        ({"values": OFFSETS, "fill": 0.5}, "fill must be a value of int64, but is 0.5"),
        ({"values": OFFSETS.byte(), "fill": -1}, "fill must be a value of uint8, but is -1"),
    ],
)
BAD_CALLS += bad_calls(
    fusegrad.jagged.unpad,
    {"dense": torch.ones(2, 2), "offsets": OFFSETS, "total": 3},
    [
        *OF_OFFSETS,
        ({"dense": torch.ones(2)}, "dense must have at least 2 dimensions, but has shape [2]"),
        ({"offsets": OFFSETS[:2]}, "offsets must have shape [3], but has [2]"),
        ({"total": -1}, "total must not be negative, but is -1"),
    ],
)
