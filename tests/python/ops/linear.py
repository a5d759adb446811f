import products
import torch
from samples import ROWS, TABLE, Operand, Sample, module

import fusegrad

from .matmul import MULTIPLIABLE, bad

PLANS = products.PLANS
linear = products.linear

SAMPLES = [
    Sample("linear", [Operand("2 r d"), TABLE, Operand("v", "optional")]),
    Sample("nn.Linear", [TABLE, Operand("v"), ROWS], module(12, 7)),
]

BAD_CALLS = [
    bad(
        f"linear: input and weight {MULTIPLIABLE} [2, 3] and [3, 4]",
        fusegrad.linear,
        (2, 3),
        (3, 4),
    ),
    bad(f"linear: input and weight {MULTIPLIABLE} [2, 3] and [4]", fusegrad.linear, (2, 3), (4,)),
    bad("linear: input must have at least one dimension", fusegrad.linear, (), (3, 1)),
    bad(
        f"linear: input and weight {MULTIPLIABLE} [3] and [2, 4, 3]",
        fusegrad.linear,
        (3,),
        (2, 4, 3),
    ),
    bad(
        "linear: bias must broadcast to shape [2, 4], but has [3]",
        fusegrad.linear,
        (2, 3),
        (4, 3),
        (3,),
    ),
    bad(
        "linear: bias must have shape [4], but has [3]",
        torch.ops.fusegrad.linear_forward,
        (2, 3),
        (4, 3),
        (3,),
    ),
    bad(
        "linear: grad must have shape [2, 4], but has [2, 3]",
        torch.ops.fusegrad.linear_backward,
        (2, 3),
        (2, 3),
        (4, 3),
    ),
    bad(
        "linear: weight must be float32, but is bfloat16",
        fusegrad.linear,
        (2, 3),
        torch.ones(4, 3).bfloat16(),
    ),
    bad(
        "linear: bias must be float32, but is float64",
        fusegrad.linear,
        (2, 3),
        (4, 3),
        torch.ones(4).double(),
    ),
    bad("linear: 'bias' must be a tensor, but is float", fusegrad.linear, (2, 3), (4, 3), 1.0),
]
