import torch
from oracle import dropout, normalize
from samples import PARAMETER, ROWS, SEED, Operand, Sample, bad_calls, module

import fusegrad

from .attention import hstu_attention
from .jagged import OF_LENGTHS, OFFSETS, integers, offsets_for

PLANS = {"cpu": ["isa=baseline", "isa=avx2", "isa=avx512"], "cuda": ["arithmetic=mma"]}


def _affine(values, weight, bias):
    for parameter, apply in ((weight, torch.mul), (bias, torch.add)):
        if parameter is not None:
            repeats = values.shape[-1] // max(len(parameter), 1)
            values = apply(values, parameter.repeat_interleave(repeats))
    return values


def hstu_layer(
    x,
    offsets,
    max_length,
    in_weight,
    out_weight,
    heads,
    head_size,
    *,
    style="research",
    in_bias=None,
    out_bias=None,
    in_norm_weight=None,
    in_norm_bias=None,
    out_norm_weight=None,
    out_norm_bias=None,
    per_head_norm=False,
    concat=None,
    eps=1e-6,
    dropout_ratio=0.0,
    seed=None,
    recompute=False,
    **of_attention,
):
    production, rows = style == "production", torch.arange(len(x), device=x.device)[:, None]
    used = (offsets[0] <= rows) & (rows < offsets[-1])
    x = torch.where(used, x, 0)
    z = _affine(_affine(normalize(x, eps), in_norm_weight, in_norm_bias) @ in_weight, None, in_bias)
    keys = heads * head_size
    values = z.shape[1] // 2 - keys
    u, v, q, k = (z if production else z * z.sigmoid()).split([values, values, keys, keys], 1)
    u = u * u.sigmoid() if production else u
    q, k, v = (each.unflatten(1, (heads, each.shape[1] // heads)) for each in (q, k, v))
    of_attention.setdefault("alpha", head_size**-0.5 if production else 1.0)
    a = hstu_attention(q, k, v, offsets, max_length, **of_attention)
    normed = normalize(a, eps, (-1,) if per_head_norm else (-2, -1)).flatten(1)
    normed = _affine(normed, out_norm_weight, out_norm_bias)
    parts = [u, a.flatten(1) if production else normed, u * normed]
    gated = torch.cat(parts, 1) if (production if concat is None else concat) else parts[2]
    out = x + _affine(dropout(gated, dropout_ratio, seed) @ out_weight, None, out_bias)
    return torch.where(used, out, 0)


# With a large eps, no row's norm magnifies the roundings before it.
def _research(f, x, in_weight, out_weight, out_bias, position_bias, time_bias, seed):
    options = {"out_bias": out_bias, "position_bias": position_bias}
    if time_bias is not None:
        times = torch.arange(x.shape[0], device=x.device) ** 2
        options |= {"time_bias": time_bias, "times": times, "query_times": times + 1}
        options["time_edges"] = integers([2, 5], x.device)
    options |= {"concat": True, "eps": 0.5, "dropout_ratio": 0.4, "seed": seed}
    return f(x, offsets_for(x), 4, in_weight, out_weight, 2, 3, alpha=0.2, **options)


def _production(f, x, in_weight, out_weight, *vectors):
    names = "in_bias", "in_norm_weight", "in_norm_bias", "out_norm_weight", "out_norm_bias"
    options = dict(zip(names, vectors, strict=True))
    options |= {"per_head_norm": True, "concat": False, "window": 2, "recompute": True}
    options |= {"eps": 0.5}
    return f(x, offsets_for(x), 4, in_weight, out_weight, 2, 3, style="production", **options)


def _optional(*shapes):
    return [Operand(shape, "optional") for shape in shapes]


def _module(kind, in_weight, out_weight, out_bias, position_bias, x):
    build = module(12, 2, 3, 4, value_size=2, time_bias=False, eps=0.5)
    return build(kind, in_weight, out_weight, out_bias, position_bias, x, offsets_for(x))


IN_WEIGHT = Operand("d 20", deviation=0.05)
SAMPLES = [
    Sample(
        "hstu_layer",
        [ROWS, IN_WEIGHT, Operand("12 d"), PARAMETER, *_optional("9", "3 2"), SEED],
        _research,
        "research",
        roundings=8,
    ),
    Sample(
        "hstu_layer",
        [ROWS, IN_WEIGHT, Operand("4 d"), *_optional("20", "d", "d", "2", "4")],
        _production,
        "production",
        roundings=8,
    ),
    Sample(
        "nn.HSTULayer",
        [IN_WEIGHT, Operand("4 d"), PARAMETER, Operand("7"), ROWS],
        _module,
        roundings=8,
    ),
]

X, ONES = torch.ones(3, 5), torch.ones
BAD_CALLS = bad_calls(
    fusegrad.hstu_layer,
    {"x": X, "offsets": OFFSETS, "max_length": 2, "heads": 2, "head_size": 3}
    | {"in_weight": ONES(5, 20), "out_weight": ONES(4, 5)},
    [
        *OF_LENGTHS,
        ({"x": X.long()}, "x must be float16, bfloat16, float32 or float64, but is int64"),
        ({"x": X[None]}, "x must have 2 dimensions, but has shape [1, 3, 5]"),
        ({"style": "paper"}, "style must be 'research' or 'production', but is 'paper'"),
        ({"heads": 0}, "heads must be in [1, 2^31), but is 0"),
        ({"head_size": 257}, "head_size must be in [0, 256], but is 257"),
        ({"head_size": 6}, "in_weight must have 2 * 2 * (value size + 6) columns, for a value"),
        ({"in_weight": ONES(5, 22)}, "in_weight must have 2 * 2 * (value size + 3) columns, for"),
        ({"in_weight": ONES(4, 20)}, "in_weight must have shape [5, 20], but has [4, 20]"),
        ({"in_weight": ONES(5, 20).half()}, "in_weight must be float32, but is float16"),
        ({"concat": True}, "out_weight must have shape [12, 5], but has [4, 5]"),
        ({"in_bias": ONES(5)}, "in_bias must have shape [20], but has [5]"),
        ({"out_bias": ONES(4)}, "out_bias must have shape [5], but has [4]"),
        ({"in_norm_weight": ONES(4)}, "in_norm_weight must have shape [5], but has [4]"),
        ({"out_norm_bias": ONES(2)}, "out_norm_bias must have shape [4], but has [2]"),
        ({"eps": -1.0}, "eps must not be negative or NaN, but is -1"),
        ({"dropout_ratio": 1.5}, "dropout_ratio must be in [0, 1], but is 1.5"),
        ({"seed": torch.tensor([1, 2])}, "seed must have one element, but has 2"),
        ({"targets": torch.arange(3)}, "targets must have shape [2], but has [3]"),
        ({"window": -1}, "window must not be negative, but is -1"),
        ({"position_bias": ONES(4)}, "position_bias must have an odd number of entries, at"),
        ({"times": torch.arange(3)}, "time_bias must be given with time_edges or times, but is"),
    ],
)
