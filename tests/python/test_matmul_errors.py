"""Bad arguments to the products: the kernels and the formulas refuse them in the same words."""

import re

import pytest
import torch
from tables import taking

from fusegrad import dot, linear, matmul, matmul_backward

MULTIPLIABLE = "must be multipliable, but have shapes"


@pytest.fixture(params=["", "portable"])
def refuses(request, device):
    def check(message, function, *arguments):
        """A tuple stands for a tensor of that shape."""
        given = [torch.ones(each) if type(each) is tuple else each for each in arguments]
        given = [each.to(device) if torch.is_tensor(each) else each for each in given]
        with taking(request.param), pytest.raises(ValueError, match=re.escape(message)):
            function(*given)

    return check


@pytest.mark.parametrize(
    ("a", "b"),
    [
        ((3,), (4,)),
        ((2, 3), (4,)),
        ((3,), (4, 3)),
        ((2, 1), (3, 2)),
        ((2, 3, 4), (3, 4, 5)),
        ((0, 3, 4), (2, 4, 5)),
        ((5, 2, 3, 4), (3, 4, 5)),
    ],
    ids=str,
)
def test_mismatched_shapes_are_both_shown(refuses, a, b):
    message = f"a and b {MULTIPLIABLE} {list(a)} and {list(b)}"
    refuses(f"matmul: {message}", matmul, a, b)
    refuses(f"matmul: {message}", matmul, torch.ones(a).long(), torch.ones(b).long())
    refuses(message, matmul_backward, (2,), a, b)


@pytest.mark.parametrize(
    ("message", "call"),
    [
        ("matmul: a must have at least one dimension, but has shape []", (matmul, (), (3,))),
        ("matmul: b must have at least one dimension, but has shape []", (matmul, (3,), ())),
        ("matmul: b must be float32, but is float16", (matmul, (3,), torch.ones(3).half())),
        (
            "matmul: a must be a floating-point or complex tensor, but is int64",
            (matmul, torch.arange(3), (3,)),
        ),
        ("matmul: 'b' must be a tensor, but is list", (matmul, (1,), [1.0])),
        (
            "grad must have shape [2, 4], but has [4, 2]",
            (matmul_backward, (4, 2), (2, 3), (3, 4)),
        ),
        (
            "grad must be float32, but is float64",
            (matmul_backward, torch.ones(2).double(), (2, 3), (3,)),
        ),
        (
            "a must be a dense tensor, but is sparse or nested",
            (matmul_backward, (2,), torch.ones(2, 3).to_sparse(), (3,)),
        ),
        (
            "mask must be a pair of booleans, but is [True]",
            (matmul_backward, (), (3,), (3,), [True]),
        ),
        (
            "dot: a and b must be vectors of one length, but have shapes [3] and [4]",
            (dot, (3,), (4,)),
        ),
        ("of one length, but have shapes [2, 2] and [2, 2]", (dot, (2, 2), (2, 2))),
        ("dot: b must be float32, but is float64", (dot, (3,), torch.ones(3).double())),
        ("dot: 'a' must be a tensor, but is float", (dot, 1.0, (3,))),
        (f"linear: input and weight {MULTIPLIABLE} [2, 3] and [3, 4]", (linear, (2, 3), (3, 4))),
        (f"linear: input and weight {MULTIPLIABLE} [2, 3] and [4]", (linear, (2, 3), (4,))),
        ("linear: input must have at least one dimension", (linear, (), (3, 1))),
        (f"linear: input and weight {MULTIPLIABLE} [3] and [2, 4, 3]", (linear, (3,), (2, 4, 3))),
        (
            "linear: bias must broadcast to shape [2, 4], but has [3]",
            (linear, (2, 3), (4, 3), (3,)),
        ),
        (
            "linear: bias must have shape [4], but has [3]",
            (torch.ops.fusegrad.linear_forward, (2, 3), (4, 3), (3,)),
        ),
        (
            "grad must have shape [2, 4], but has [2, 3]",
            (torch.ops.fusegrad.linear_backward, (2, 3), (2, 3), (4, 3)),
        ),
        (
            "linear: weight must be float32, but is bfloat16",
            (linear, (2, 3), torch.ones(4, 3).bfloat16()),
        ),
        (
            "linear: bias must be float32, but is float64",
            (linear, (2, 3), (4, 3), torch.ones(4).double()),
        ),
        ("linear: 'bias' must be a tensor, but is float", (linear, (2, 3), (4, 3), 1.0)),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_bad_argument(refuses, message, call):
    refuses(message, *call)


@pytest.mark.parametrize("function", [matmul, linear])
def test_operands_on_two_devices(gpu, function):
    here, there = torch.ones(4, 4), torch.ones(4, 4, device=gpu)
    for operands in ((here, there), (there, here)):
        with pytest.raises(ValueError, match=f"{function.__name__}: .* must be on "):
            function(*operands)
