import tables
import torch
from samples import IDS, TABLE, Operand, Sample, bad_calls, module

import fusegrad

PLANS = tables.PLANS


def _shares(ids, rows, padding_idx, by_frequency):
    """The part of its summed gradient that each row gets."""
    shares = torch.ones(rows, dtype=torch.float64, device=ids.device)
    if by_frequency:
        shares /= ids.flatten().bincount(minlength=rows).clamp(min=1)
    if padding_idx is not None:
        shares[padding_idx] = 0
    return shares[:, None]


def embedding(ids, weight, padding_idx=None, *, scale_grad_by_freq=False):
    if padding_idx is not None or scale_grad_by_freq:
        shares = _shares(ids, len(weight), padding_idx, scale_grad_by_freq)
        weight = weight.detach() + shares * (weight - weight.detach())
    return weight.index_select(0, ids.flatten().long()).reshape(*ids.shape, weight.shape[1])


def embedding_dense_backward(grad, ids, rows, padding_idx, by_frequency):
    terms = grad.reshape(ids.numel(), grad.shape[-1])
    sums = grad.new_zeros(rows, grad.shape[-1]).index_add(0, ids.flatten().long(), terms)
    return sums * _shares(ids, rows, None if padding_idx == -1 else padding_idx, by_frequency)


def _sums(*options):
    return lambda f, grad, ids: f(grad, ids, 7, *options)


SAMPLES = [
    Sample("embedding", [IDS, TABLE]),
    Sample("embedding", [IDS, TABLE], lambda f, *t: f(*t, 1), "padded", False),
    Sample(
        "embedding",
        [IDS, TABLE],
        lambda f, *t: f(*t, 1, scale_grad_by_freq=True),
        "by frequency",
        False,
    ),
    Sample("embedding_dense_backward", [Operand("r n d"), IDS], _sums(-1, False)),
    Sample("embedding_dense_backward", [Operand("r n d"), IDS], _sums(1, True), "with options"),
    Sample("nn.Embedding", [TABLE, IDS], module(7, 12, padding_idx=1)),
]

WEIGHT, ZEROS = torch.ones(5, 4), torch.zeros(3, 2, dtype=torch.int64)
GOOD = {"input": ZEROS, "weight": WEIGHT}
GOOD_SUMS = {
    "grad": torch.ones(3, 2, 4),
    "indices": ZEROS,
    "num_weights": 5,
    "padding_idx": -1,
    "scale_grad_by_freq": False,
}
NOT_FLOATING = "must be float16, bfloat16, float32 or float64, but is int64"
OF_A_TABLE = [
    ({"weight": WEIGHT[0]}, "weight must have 2 dimensions, but has shape [4]"),
    ({"weight": WEIGHT[0], "padding_idx": 0}, "weight must have 2 dimensions, but has shape [4]"),
    ({"padding_idx": 5}, "padding_idx must be in [-5, 5), but is 5"),
    ({"padding_idx": -6}, "padding_idx must be in [-5, 5), but is -6"),
    ({"padding_idx": "a"}, "padding_idx must be an integer, but is str"),
    ({"padding_idx": 1.5}, "padding_idx must be an integer, but is float"),
    ({"weight": None}, "'weight' must be a tensor, but is NoneType"),
]
BAD_CALLS = bad_calls(
    fusegrad.embedding,
    GOOD,
    [
        *OF_A_TABLE,
        ({"weight": WEIGHT.long()}, f"weight {NOT_FLOATING}"),
        ({"input": ZEROS.float()}, "indices must be int32 or int64, but is float32"),
        ({"input": ZEROS.byte()}, "indices must be int32 or int64, but is uint8"),
        ({"input": [0]}, "'input' must be a tensor, but is list"),
    ],
)
BAD_CALLS += bad_calls(
    fusegrad.embedding_dense_backward,
    GOOD_SUMS,
    [
        ({"grad": torch.ones(3, 2, 4).long()}, f"grad {NOT_FLOATING}"),
        ({"grad": torch.ones(6, 4)}, "grad must have 3 dimensions, but has shape [6, 4]"),
        ({"grad": torch.ones(2, 3, 4)}, "grad must have shape [3, 2, 4], but has [2, 3, 4]"),
        ({"indices": ZEROS.float()}, "indices must be int32 or int64, but is float32"),
        ({"num_weights": -1}, "num_weights must not be negative, but is -1"),
        ({"padding_idx": 5}, "padding_idx must be -1 or in [0, 5), but is 5"),
        ({"padding_idx": None}, "padding_idx must be an integer, but is NoneType"),
        ({"num_weights": 5.0}, "num_weights must be an integer, but is float"),
        (
            {"num_weights": 2**62},
            f"num_weights must give a table of under 2^63 bytes, but is {2**62}",
        ),
        ({"padding_idx": -2}, "padding_idx must be -1 or in [0, 5), but is -2"),
    ],
)
