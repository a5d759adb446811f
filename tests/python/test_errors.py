"""Bad arguments get the same message from the kernels, the formula and the fake rule."""

import contextlib
import re

import pytest
import torch
from inputs import on_path

import fusegrad

NAN = float("nan")
BAD_ARGUMENTS = [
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
]


@pytest.mark.parametrize(("changes", "message"), BAD_ARGUMENTS, ids=[m for _, m in BAD_ARGUMENTS])
@pytest.mark.parametrize("path", ["kernels", "portable", "meta"])
def test_bad_argument_is_named(device, path, changes, message):
    arguments = {"x": torch.ones(3, 8), "u": torch.ones(3, 8), **changes}
    target = "meta" if path == "meta" else device
    arguments = {k: v.to(target) if torch.is_tensor(v) else v for k, v in arguments.items()}
    route = on_path(path)
    with route, pytest.raises(ValueError, match=re.escape(f"norm_multiply_dropout: {message}")):
        fusegrad.norm_multiply_dropout(**arguments)


@pytest.mark.parametrize("dtype", [torch.bool, torch.complex64, torch.int16])
def test_unsupported_dtype(dtype):
    x = torch.ones(3, 8, dtype=dtype)
    with pytest.raises(ValueError, match="norm_multiply_dropout: x must"):
        fusegrad.norm_multiply_dropout(x, x)


@pytest.mark.parametrize("name", ["x", "u"])
def test_argument_that_is_no_tensor(name):
    arguments = {"x": torch.ones(8), "u": torch.ones(8), name: [1.0] * 8}
    with pytest.raises(RuntimeError, match=f"norm_multiply_dropout.*'{name}'.*list"):
        fusegrad.norm_multiply_dropout(**arguments)


@pytest.mark.parametrize(
    ("name", "others"),
    [("layer_norm", [8]), ("rms_norm", [8]), ("var_mean", []), ("add_norm", [torch.ones(8)])],
)
def test_first_argument_that_is_none(name, others):
    with pytest.raises(ValueError, match=r"'(x|input)' must be a tensor, but is NoneType"):
        getattr(fusegrad, name)(None, *others)


@pytest.mark.parametrize("route", [contextlib.nullcontext, fusegrad.portable])
def test_missing_dimension_is_an_index_error_as_in_pytorch(device, route):
    with route(), pytest.raises(IndexError, match="var_mean: dim must be in"):
        fusegrad.var_mean(torch.ones(3, 8, device=device), 5)


@pytest.mark.parametrize("name", ["d_out", "mean", "var", "mask"])
def test_backward_checks_what_forward_saved(device, name):
    x = torch.randn(3, 16, device=device)
    outputs = torch.ops.fusegrad.norm_multiply_dropout_forward(x, x, None, None, 1e-5, 0.5)
    saved = dict(zip(["d_out", "mean", "var", "mask"], outputs, strict=True))
    saved[name] = saved[name][:-1]
    with pytest.raises(ValueError, match=f"{name} must have shape"):
        torch.ops.fusegrad.norm_multiply_dropout_backward(
            x=x, u=x, weight=None, bias=None, dropout_ratio=0.5, **saved
        )


@pytest.mark.parametrize("name", ["x", "u", "weight"])
def test_tensors_on_two_devices(gpu, name):
    arguments = {each: torch.ones(8, device=gpu) for each in ("x", "u", "weight")}
    arguments[name] = arguments[name].cpu()
    with pytest.raises(ValueError, match=r"must be on \S+, but is on"):
        fusegrad.norm_multiply_dropout(**arguments)


X = torch.ones(3, 8)
BAD_CALLS = [
    (
        "layer_norm",
        (X, [4]),
        {},
        "normalized_shape must be one or more trailing sizes of input [3, 8]",
    ),
    ("layer_norm", (X, []), {}, "normalized_shape must be one or more trailing sizes"),
    ("layer_norm", (X, [1, 3, 8]), {}, "normalized_shape must be one or more trailing sizes"),
    ("layer_norm", (X, [8], torch.ones(1)), {}, "weight must have shape [8], but has [1]"),
    ("layer_norm", (X, [8], None, X[0].half()), {}, "bias must be float32, but is float16"),
    ("layer_norm", (X, [8]), {"eps": NAN}, "eps must not be negative or NaN, but is nan"),
    ("layer_norm", (X, [8]), {"eps": -1.0}, "eps must not be negative or NaN, but is -1"),
    ("rms_norm", (X, [8]), {"eps": NAN}, "eps must not be negative or NaN, but is nan"),
    ("rms_norm", (X.long(), [8]), {}, "input must be float16, bfloat16, float32 or float64"),
    ("rms_norm", (X, [8]), {"eps": -1.0}, "eps must not be negative or NaN, but is -1"),
    ("add_norm", (X, X[0]), {}, "residual must have shape [3, 8], but has [8]"),
    ("add_norm", (X.half(), X.double()), {}, "residual must be float16 or float32, but is float64"),
    ("add_norm", (X, X, X), {}, "weight must have shape [8], but has [3, 8]"),
    ("add_norm", (X[0, 0], X[0, 0]), {}, "x must have at least one dimension"),
    ("add_norm", (X, X), {"dropout_ratio": 2.0}, "dropout_ratio must be in [0, 1], but is 2"),
    ("add_norm", (X, X), {"dropout_ratio": -0.1}, "dropout_ratio must be in [0, 1], but is -0.1"),
    ("add_norm", (X, X), {"dropout_ratio": NAN}, "dropout_ratio must be in [0, 1], but is nan"),
    ("add_norm", (X, X), {"dropout_ratio": 1.5, "training": False}, "dropout_ratio must be in"),
    ("add_norm", (X, X), {"eps": -1.0}, "eps must not be negative or NaN, but is -1"),
    ("add_norm", (X, X), {"eps": NAN}, "eps must not be negative or NaN, but is nan"),
    ("add_norm", (X, X), {"kind": "batch"}, "kind must be 'layer' or 'rms', but is 'batch'"),
    ("var_mean", (X, 2), {}, "dim must be in [-2, 1], but is 2"),
    ("var_mean", (X, (1, -1)), {}, "dim must name each dimension once, but is [1, -1]"),
    ("var_mean", (X.long(),), {}, "input must be float16, bfloat16, float32 or float64"),
]


@pytest.mark.parametrize("call", BAD_CALLS, ids=[f"{each[0]}: {each[3]}" for each in BAD_CALLS])
@pytest.mark.parametrize("path", ["kernels", "portable", "meta"])
def test_bad_argument_of_a_norm_is_named(device, path, call):
    name, arguments, options, message = call
    target = "meta" if path == "meta" else device
    arguments = [each.to(target) if torch.is_tensor(each) else each for each in arguments]
    route = on_path(path)
    with route, pytest.raises(ValueError, match=re.escape(f"{name}: {message}")):
        getattr(fusegrad, name)(*arguments, **options)


@pytest.mark.parametrize(
    ("argument", "call"),
    [
        ("add_norm: 'x'", lambda x: fusegrad.add_norm(None, x)),
        ("add_norm: 'residual'", lambda x: fusegrad.add_norm(x, None)),
        ("add_norm: 'residual'", lambda x: fusegrad.add_norm(x, None, inplace=True)),
        ("norm_multiply_dropout: 'u'", lambda x: fusegrad.norm_multiply_dropout(x, None)),
        ("layer_norm: 'input'", lambda x: fusegrad.layer_norm(None, 4)),
        ("rms_norm: 'input'", lambda x: fusegrad.rms_norm(None, 4)),
    ],
)
@pytest.mark.parametrize(
    "context", [contextlib.nullcontext, fusegrad.portable, lambda: torch.autocast("cpu")]
)
def test_a_missing_tensor_is_named(argument, call, context):
    with context(), pytest.raises(ValueError, match=f"{argument} must be a tensor, but is None"):
        call(torch.ones(2, 4))


@pytest.mark.parametrize(
    ("rows", "width", "message"),
    [
        (2**61, 64, "rows times width must be at most 2^62"),
        (0, 2**63 - 1, "rows times width must be at most 2^62"),
        (-1, 8, "rows and width must not be negative, but are -1 and 8"),
    ],
)
@pytest.mark.parametrize("path", ["kernels", "portable"])
def test_a_mask_of_no_possible_size(device, path, rows, width, message):
    with on_path(path), pytest.raises(ValueError, match=re.escape(f"dropout_mask: {message}")):
        torch.ops.fusegrad.dropout_mask(torch.tensor([1], device=device), rows, width, 0.5)
