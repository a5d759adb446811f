import inputs
import torch
from oracle import dropout, normalize
from samples import PARAMETER, ROWS, SEED, Sample, bad_calls, module

import fusegrad

PLANS = inputs.PLANS
ACTIVATIONS = {None: lambda u: u, "sigmoid": torch.sigmoid, "silu": lambda u: u * torch.sigmoid(u)}


def norm_multiply_dropout(
    x, u, weight=None, bias=None, eps=1e-5, dropout_ratio=0.0, *, seed=None, groups=1, **options
):
    width = x.shape[-1]
    normed = normalize(x.reshape(*x.shape[:-1], groups, width // groups), eps).reshape(x.shape)
    if weight is not None:
        normed = normed * weight.repeat_interleave(width // len(weight))
    if bias is not None:
        normed = normed + bias.repeat_interleave(width // len(bias))
    parts = [ACTIVATIONS[options.get("concat_u_activation")](u)] if options.get("concat_u") else []
    parts += [x] if options.get("concat_x") else []
    parts += [ACTIVATIONS[options.get("u_activation")](u) * normed]
    return dropout(torch.cat(parts, -1), dropout_ratio, seed)


def _with_dropout(variant, groups=1, **options):
    def call(f, x, u, weight, bias, seed):
        count = 1 if x.shape[-1] % groups else groups
        return f(x, u, weight, bias, 0.5, 0.4, seed=seed, groups=count, **options)

    return Sample("norm_multiply_dropout", [ROWS, ROWS, PARAMETER, PARAMETER, SEED], call, variant)


SAMPLES = [
    Sample("norm_multiply_dropout", [ROWS, ROWS, PARAMETER, PARAMETER]),
    _with_dropout("with dropout"),
    _with_dropout(
        "concatenated",
        u_activation="silu",
        concat_u=True,
        concat_u_activation="sigmoid",
        concat_x=True,
    ),
    _with_dropout("in groups", groups=2, u_activation="silu", concat_u=True),
    Sample(
        "nn.NormMultiplyDropout", [PARAMETER, PARAMETER, ROWS, ROWS, SEED], module(12, 1e-5, 0.4)
    ),
]

X, NAN = torch.ones(3, 8), float("nan")
BAD_CALLS = bad_calls(
    fusegrad.norm_multiply_dropout,
    {"x": X, "u": X},
    [
        ({"u": torch.ones(3, 4)}, "u must have shape [3, 8], but has [3, 4]"),
        ({"u": torch.ones(8)}, "u must have shape [3, 8], but has [8]"),
        ({"u": torch.ones(3, 8).half()}, "u must be float32, but is float16"),
        (
            {"x": torch.ones(3, 8).long()},
            "x must be float16, bfloat16, float32 or float64, but is int64",
        ),
        ({"x": torch.ones(()), "u": torch.ones(())}, "x must have at least one dimension"),
        ({"weight": torch.ones(7)}, "weight must have shape [8], a value per column, or [1]"),
        ({"bias": torch.ones(1, 8)}, "bias must have shape [8], a value per column, or [1]"),
        ({"weight": torch.ones(8).double()}, "weight must be float32, but is float64"),
        ({"eps": -1.0}, "eps must not be negative or NaN, but is -1"),
        ({"eps": NAN}, "eps must not be negative or NaN, but is nan"),
        ({"dropout_ratio": -0.1}, "dropout_ratio must be in [0, 1], but is -0.1"),
        ({"dropout_ratio": 1.5}, "dropout_ratio must be in [0, 1], but is 1.5"),
        ({"dropout_ratio": NAN}, "dropout_ratio must be in [0, 1], but is nan"),
        ({"dropout_ratio": 1.5, "training": False}, "dropout_ratio must be in [0, 1], but is 1.5"),
        ({"seed": torch.tensor([1, 2])}, "seed must have one element, but has 2"),
        ({"seed": torch.ones(1)}, "seed must be int64, but is float32"),
        ({"groups": 3}, "groups must be a positive divisor of the width 8, but is 3"),
        ({"groups": 0}, "groups must be a positive divisor of the width 8, but is 0"),
        ({"u_activation": "relu"}, "u_activation must be None, 'silu' or 'sigmoid', but is 'relu'"),
    ],
)


def gate(x, u, ratio=0.5, training=True):
    return fusegrad.norm_multiply_dropout(x, u, dropout_ratio=ratio, training=training)


DROPOUTS = {"gate": gate}
NORMS = {"gate": lambda m, x, w, eps: m.norm_multiply_dropout(x, torch.ones_like(x), w, None, eps)}
