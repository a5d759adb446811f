import inputs
import torch
from samples import ROWS, Operand, Sample, bad_calls

import fusegrad

PLANS = inputs.PLANS


def var_mean(x, dim=None, correction=1, keepdim=False):
    mean = x.mean(dim, keepdim=True)
    squares = ((x - mean) ** 2).sum(dim, keepdim=keepdim)
    return squares / (x.numel() // mean.numel() - correction), mean.reshape(squares.shape)


SAMPLES = [
    Sample("var_mean", [ROWS], lambda f, x: f(x, -1), "of rows"),
    Sample("var_mean", [ROWS], lambda f, x: f(x, 0), "of columns"),
    Sample(
        "var_mean", [Operand("2 r d")], lambda f, x: f(x, (0, 2), keepdim=True), "of two dimensions"
    ),
]

X = torch.ones(3, 8)
BAD_CALLS = bad_calls(
    fusegrad.var_mean,
    {"input": X},
    [
        ({"dim": 2}, "dim must be in [-2, 1], but is 2"),
        ({"dim": (1, -1)}, "dim must name each dimension once, but is [1, -1]"),
        ({"input": X.long()}, "input must be float16, bfloat16, float32 or float64"),
    ],
)
