"""What it means to match an operator's definition in float64, and the parts that those share.

The definitions are in `ops`, and are attributes here too: the module can stand in for `fusegrad`.
"""

import importlib

import torch

FLOATS = [torch.float16, torch.bfloat16, torch.float32, torch.float64]


def __getattr__(name):
    # Only now, because the files of `ops` import this one.
    definitions = {} if name.startswith("_") else importlib.import_module("ops").DEFINITIONS
    if name not in definitions:
        raise AttributeError(name)
    return definitions[name]


def wide(dtype):
    return torch.float64 if dtype == torch.float64 else torch.float32


def exact(tensor):
    """A float64 leaf with the same values."""
    if tensor is None or not tensor.is_floating_point():
        return tensor
    return tensor.detach().double().requires_grad_(tensor.requires_grad)


def normalize(x, eps, dims=(-1,), centered=True):
    if centered:
        x = x - x.mean(dims, keepdim=True)
    return x / ((x * x).mean(dims, keepdim=True) + eps).sqrt()


def unpack_mask(mask, shape):
    columns = torch.arange(shape[-1], device=mask.device)
    rows = mask.reshape(*shape[:-1], (shape[-1] + 7) // 8).long()
    return (rows[..., columns // 8] >> (columns % 8) & 1).bool()


def dropout(values, ratio, seed):
    if ratio == 0:
        return values
    rows = values.shape[:-1].numel()
    mask = torch.ops.fusegrad.dropout_mask(seed.cpu(), rows, values.shape[-1], ratio)
    return values * unpack_mask(mask.to(values.device), values.shape) / (1 - ratio or 1)


def assert_rounded(actual, expected, name="", scale=1.0, roundings=0):
    """Within one rounding to its dtype, plus a few of the sums' own, taken at the largest value.

    `scale` is a floor for that largest value: the size of terms that may have cancelled.
    `roundings` are further ones to its dtype, of values up to that size.
    """
    assert actual.shape == expected.shape, name
    if expected.numel() == 0:
        return
    expected = expected.detach()
    largest = max(expected.abs().max().item(), scale)
    info = torch.finfo(actual.dtype)
    torch.testing.assert_close(
        actual.detach().double(),
        expected,
        rtol=info.eps / 2,
        atol=(16 * torch.finfo(wide(actual.dtype)).eps + roundings * info.eps / 2) * largest
        + info.tiny * info.eps,
        msg=lambda message: f"{name}: {message}",
    )


def as_tuple(outputs):
    return outputs if isinstance(outputs, tuple) else (outputs,)


def assert_matches(
    function, formula, tensors, *, scale=1.0, roundings=0, lay_out=lambda t: t, **options
):
    """Compares outputs and gradients, and checks that no input or incoming gradient changed."""
    twins = [exact(tensor) for tensor in tensors]
    outputs = as_tuple(function(*tensors, **options))
    expected = as_tuple(formula(*twins, **options))
    for index, (output, truth) in enumerate(zip(outputs, expected, strict=True)):
        assert_rounded(output, truth, f"output {index}", scale, roundings)

    wanted = [i for i, tensor in enumerate(tensors) if tensor is not None and tensor.requires_grad]
    pairs = [pair for pair in zip(outputs, expected, strict=True) if pair[1].requires_grad]
    if wanted:
        incoming = [lay_out(torch.randn_like(output.detach())) for output, _ in pairs]
        incoming_twins = [exact(each).clone() for each in incoming]
        gradients = torch.autograd.grad(
            [p[0] for p in pairs], [tensors[i] for i in wanted], incoming
        )
        truths = torch.autograd.grad(
            [p[1] for p in pairs], [twins[i] for i in wanted], incoming_twins
        )
        for index, gradient, truth in zip(wanted, gradients, truths, strict=True):
            assert gradient.dtype == tensors[index].dtype
            terms = max(tensors[0].numel() / max(gradient.numel(), 1), 1)
            assert_rounded(gradient, truth, f"gradient {index}", scale * terms**0.5, roundings)
        tensors, twins = [*tensors, *incoming], [*twins, *incoming_twins]
    for tensor, twin in zip(tensors, twins, strict=True):
        assert tensor is None or torch.equal(tensor.to(twin.dtype), twin)


def assert_same_bits_at_any_thread_count(call):
    """`call` returns tensors."""
    original, runs = torch.get_num_threads(), []
    try:
        for threads in (1, 2, 5):
            torch.set_num_threads(threads)
            runs.append(call())
    finally:
        torch.set_num_threads(original)
    for run in runs[1:]:
        assert all(map(torch.equal, run, runs[0]))
