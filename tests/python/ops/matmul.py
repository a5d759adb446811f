import products
import torch
from samples import BadCall, Operand, Sample

import fusegrad

PLANS = products.PLANS
matmul = dot = products.matmul


def matmul_backward(grad, a, b):
    return (grad @ b.mT).sum_to_size(a.shape), (a.mT @ grad).sum_to_size(b.shape)


SAMPLES = [
    Sample("dot", [Operand("d"), Operand("d")]),
    Sample("matmul", [Operand("2 1 r d"), Operand("3 d 2")]),
    Sample("matmul_backward", [Operand("2 r 3"), Operand("2 r d"), Operand("d 3")]),
]

MULTIPLIABLE = "must be multipliable, but have shapes"


def bad(message, function, *arguments):
    """A tuple stands for a tensor of that shape."""
    given = tuple(torch.ones(each) if type(each) is tuple else each for each in arguments)
    return BadCall(function, given, {}, message)


def _mismatched(a, b):
    message = f"matmul: a and b {MULTIPLIABLE} {list(a)} and {list(b)}"
    yield bad(message, fusegrad.matmul, a, b)
    yield bad(message, fusegrad.matmul, torch.ones(a).long(), torch.ones(b).long())
    yield bad(message, fusegrad.matmul_backward, (2,), a, b)


_MISMATCHED = [
    ((3,), (4,)),
    ((2, 3), (4,)),
    ((3,), (4, 3)),
    ((2, 1), (3, 2)),
    ((2, 3, 4), (3, 4, 5)),
    ((0, 3, 4), (2, 4, 5)),
    ((5, 2, 3, 4), (3, 4, 5)),
]
BAD_CALLS = [
    *(call for shapes in _MISMATCHED for call in _mismatched(*shapes)),
    bad("matmul: a must have at least one dimension, but has shape []", fusegrad.matmul, (), (3,)),
    bad("matmul: b must have at least one dimension, but has shape []", fusegrad.matmul, (3,), ()),
    bad("matmul: b must be float32, but is float16", fusegrad.matmul, (3,), torch.ones(3).half()),
    bad(
        "matmul: a must be a floating-point or complex tensor, but is int64",
        fusegrad.matmul,
        torch.arange(3),
        (3,),
    ),
    bad("matmul: 'b' must be a tensor, but is list", fusegrad.matmul, (1,), [1.0]),
    bad(
        "matmul: grad must have shape [2, 4], but has [4, 2]",
        fusegrad.matmul_backward,
        (4, 2),
        (2, 3),
        (3, 4),
    ),
    bad(
        "matmul: grad must be float32, but is float64",
        fusegrad.matmul_backward,
        torch.ones(2).double(),
        (2, 3),
        (3,),
    ),
    bad(
        "matmul: a must be a dense tensor, but is sparse or nested",
        fusegrad.matmul_backward,
        (2,),
        torch.ones(2, 3).to_sparse(),
        (3,),
    ),
    bad(
        "matmul: mask must be a pair of booleans, but is [True]",
        fusegrad.matmul_backward,
        (),
        (3,),
        (3,),
        [True],
    ),
    bad(
        "dot: a and b must be vectors of one length, but have shapes [3] and [4]",
        fusegrad.dot,
        (3,),
        (4,),
    ),
    bad(
        "dot: a and b must be vectors of one length, but have shapes [2, 2] and [2, 2]",
        fusegrad.dot,
        (2, 2),
        (2, 2),
    ),
    bad("dot: b must be float32, but is float64", fusegrad.dot, (3,), torch.ones(3).double()),
    bad("dot: 'a' must be a tensor, but is float", fusegrad.dot, 1.0, (3,)),
]
