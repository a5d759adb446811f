import math

import torch
from samples import ROWS, Sample, bad_calls

import fusegrad

PLANS = {"cpu": ["isa=baseline", "isa=avx2"], "cuda": ["access=1", "access=2", "threads=512"]}
ACTIVATIONS = ["silu", "gelu", "gelu_tanh"]


def gated(gate, up, activation="silu"):
    if activation == "gelu":
        return gate * torch.erfc(-gate / math.sqrt(2)) / 2 * up
    cubic = math.sqrt(8 / math.pi) * (gate + 0.044715 * gate**3)
    return gate * torch.sigmoid(gate if activation == "silu" else cubic) * up


SAMPLES = [
    Sample("gated", [ROWS, ROWS], lambda f, gate, up, name=name: f(gate, up, name), name)
    for name in ACTIVATIONS
]

X = torch.ones(3, 8)
BAD_CALLS = bad_calls(
    fusegrad.gated,
    {"gate": X, "up": X},
    [
        ({"up": X[0]}, "up must have shape [3, 8], but has [8]"),
        ({"up": X.half()}, "up must be float32, but is float16"),
        ({"gate": X.long()}, "gate must be float16, bfloat16, float32 or float64, but is int64"),
        ({"activation": "relu"}, "activation must be 'silu', 'gelu' or 'gelu_tanh', but is 'relu'"),
    ],
)
