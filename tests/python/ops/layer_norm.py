import inputs
import torch
from oracle import normalize
from samples import PARAMETER, ROWS, Sample, bad_calls, module

import fusegrad

PLANS = inputs.PLANS


def layer_norm(x, shape, weight=None, bias=None, eps=1e-5, centered=True):
    normed = normalize(x, eps, tuple(range(-len(shape), 0)), centered)
    return normed * (1 if weight is None else weight) + (0 if bias is None else bias)


def rms_norm(x, shape, weight=None, eps=None, weight_offset=0):
    scale = None if weight is None else weight + weight_offset
    return layer_norm(x, shape, scale, None, eps, centered=False)


SAMPLES = [
    Sample("layer_norm", [ROWS, PARAMETER, PARAMETER], lambda f, x, *t: f(x, x.shape[-1:], *t)),
    Sample(
        "rms_norm",
        [ROWS, PARAMETER],
        lambda f, x, weight: f(x, x.shape[-1:], weight, 1e-5, weight_offset=1.0),
    ),
    Sample("nn.LayerNorm", [PARAMETER, PARAMETER, ROWS], module(12)),
    Sample("nn.RMSNorm", [PARAMETER, ROWS], module(12)),
]

X, NAN = torch.ones(3, 8), float("nan")
_TRAILING = "normalized_shape must be one or more trailing sizes"
_OF_BOTH = [
    ({"normalized_shape": [4]}, f"{_TRAILING} of input [3, 8]"),
    ({"normalized_shape": []}, _TRAILING),
    ({"normalized_shape": [1, 3, 8]}, _TRAILING),
    ({"weight": torch.ones(1)}, "weight must have shape [8], but has [1]"),
    ({"eps": NAN}, "eps must not be negative or NaN, but is nan"),
    ({"eps": -1.0}, "eps must not be negative or NaN, but is -1"),
    ({"input": X.long()}, "input must be float16, bfloat16, float32 or float64"),
]
_GOOD = {"input": X, "normalized_shape": [8]}
BAD_CALLS = [
    *bad_calls(
        fusegrad.layer_norm,
        _GOOD,
        [*_OF_BOTH, ({"bias": X[0].half()}, "bias must be float32, but is float16")],
    ),
    *bad_calls(fusegrad.rms_norm, _GOOD, _OF_BOTH),
]
NORMS = {
    "layer_norm": lambda m, x, w, eps: m.layer_norm(x, x.shape[-1:], w, None, eps),
    "rms_norm": lambda m, x, w, eps: m.rms_norm(x, x.shape[-1:], w, eps),
}
