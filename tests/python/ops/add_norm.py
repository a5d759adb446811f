import inputs
import oracle
import torch
from oracle import dropout
from samples import PARAMETER, ROWS, SEED, Sample, bad_calls

import fusegrad
from ops.layer_norm import layer_norm

PLANS = inputs.PLANS


def add_norm(
    x,
    residual,
    weight=None,
    bias=None,
    eps=1e-5,
    dropout_ratio=0.0,
    *,
    seed=None,
    kind="layer",
    inplace=False,
    stored=None,
):
    total = dropout(x, dropout_ratio, seed) + residual
    source = total if stored is None else total + (stored - total).detach()
    return layer_norm(source, x.shape[-1:], weight, bias, eps, kind == "layer"), total


_OPERANDS = [ROWS, ROWS, PARAMETER, PARAMETER]
SAMPLES = [
    Sample("add_norm", _OPERANDS),
    Sample(
        "add_norm", [*_OPERANDS, SEED], lambda f, *t: f(*t[:4], 0.5, 0.4, seed=t[4]), "with dropout"
    ),
    Sample(
        "add_norm",
        _OPERANDS,
        lambda f, x, residual, *t: f(x, residual.to(oracle.wide(x.dtype)), *t, kind="rms"),
        "of a wide stream",
        unread=(1,),
    ),
    Sample(
        "add_norm",
        [ROWS, ROWS, PARAMETER, SEED],
        lambda f, x, r, w, s: f(x, r * 1, w, dropout_ratio=0.4, seed=s, kind="rms", inplace=True),
        "in place",
        unread=(1,),
    ),
]

X, NAN = torch.ones(3, 8), float("nan")
BAD_CALLS = bad_calls(
    fusegrad.add_norm,
    {"x": X, "residual": X},
    [
        ({"residual": X[0]}, "residual must have shape [3, 8], but has [8]"),
        ({"residual": None, "inplace": True}, "'residual' must be a tensor, but is NoneType"),
        (
            {"x": X.half(), "residual": X.double()},
            "residual must be float16 or float32, but is float64",
        ),
        ({"weight": X}, "weight must have shape [8], but has [3, 8]"),
        ({"x": X[0, 0], "residual": X[0, 0]}, "x must have at least one dimension"),
        ({"dropout_ratio": 2.0}, "dropout_ratio must be in [0, 1], but is 2"),
        ({"dropout_ratio": -0.1}, "dropout_ratio must be in [0, 1], but is -0.1"),
        ({"dropout_ratio": NAN}, "dropout_ratio must be in [0, 1], but is nan"),
        ({"dropout_ratio": 1.5, "training": False}, "dropout_ratio must be in"),
        ({"eps": -1.0}, "eps must not be negative or NaN, but is -1"),
        ({"eps": NAN}, "eps must not be negative or NaN, but is nan"),
        ({"kind": "batch"}, "kind must be 'layer' or 'rms', but is 'batch'"),
    ],
)


def _total(x, u, ratio=0.5, training=True):
    y, total = fusegrad.add_norm(u, 0 * x, dropout_ratio=ratio, training=training)
    return total + 0 * y  # A gradient on the total alone would not reach the backward kernel.


DROPOUTS = {"add_norm": _total}
NORMS = {"add_norm": lambda m, x, w, eps: m.add_norm(x, torch.zeros_like(x), w, None, eps)[0]}
