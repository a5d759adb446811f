import torch
from samples import ROWS, BadCall, Sample, bad_calls

import fusegrad

PLANS = {"cpu": [], "cuda": []}
RANGES = [slice(1, 5), slice(None, None, 2), slice(-3, None), slice(4, 2)]


def _positions(size, each, device):
    return torch.tensor(range(size)[each], dtype=torch.int64, device=device)


def slices(x, dim, ranges):
    return tuple(x.index_select(dim, _positions(x.shape[dim], each, x.device)) for each in ranges)


def slice_backward(grad, sizes, dim, start, end, step):
    where = _positions(sizes[dim], slice(start, end, step), grad.device)
    return grad.new_zeros(sizes).index_copy(dim, where, grad)


SAMPLES = [
    Sample("slices", [ROWS], lambda f, x: f(x, -1, RANGES[:3]), unread=(0,)),
    Sample(
        "slice_backward",
        [ROWS],
        lambda f, x: f(x, (x.shape[0], 2 * x.shape[1] + 2), -1, 2, None, 2),
    ),
]

ONES = torch.ones(2, 3)
GOOD = {"grad": ONES, "input_sizes": [2, 7], "dim": 1, "start": 1, "end": 7, "step": 2}
BAD_CALLS = bad_calls(
    fusegrad.slice_backward,
    GOOD,
    [
        ({"grad": [1.0]}, "'grad' must be a tensor, but is list"),
        ({"grad": ONES[:1]}, "grad must have shape [2, 3], but has [1, 3]"),
        ({"input_sizes": []}, "input_sizes must have at least one dimension, but is []"),
        ({"input_sizes": [2, -7]}, "input_sizes must not be negative, but is [2, -7]"),
        ({"dim": 2}, "dim must be in [-2, 1], but is 2"),
        ({"start": 1.0}, "start must be an integer, but is float"),
        ({"step": -1}, "step must be positive, but is -1"),
        ({"out": ONES}, "out must have shape [2, 7], but has [2, 3]"),
        ({"out": torch.ones(2, 7).half()}, "out must be float32, but is float16"),
    ],
)
BAD_CALLS += [
    BadCall(fusegrad.slices, arguments, {}, f"slices: {text}")
    for arguments, text in [
        ((None, 0, RANGES), "'input' must be a tensor, but is NoneType"),
        ((ONES[0, 0], 0, RANGES), "the shape of input must have at least one dimension, but is []"),
        ((ONES, -3, RANGES), "dim must be in [-2, 1], but is -3"),
        ((ONES, 0, slice(1)), "ranges must be a sequence of slices, but is slice"),
        ((ONES, 0, [(0, 1)]), "ranges must hold only slices, but holds tuple"),
        ((ONES, 0, [slice(0, 1, 0)]), "step must be positive, but is 0"),
    ]
]
BAD_CALLS += [
    BadCall(
        torch.ops.fusegrad.slices_backward,
        (grads, [2, 7], 1, [0, 2], [3, 5], [1, 1]),
        {},
        f"slices: {text}",
    )
    for grads, text in [
        ([], "grads must have at least one tensor, but has none"),
        (
            [ONES],
            "each list of bounds must have as many entries as grads, 1, but they have [2, 2, 2]",
        ),
        ([ONES, ONES.T], "grad 1 must have shape [2, 3], but has [3, 2]"),
        ([ONES, ONES.half()], "grad 1 must be float32, but is float16"),
    ]
]
