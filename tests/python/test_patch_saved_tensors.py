"""A program may overwrite, before backward, any tensor that the original module did not save."""

import itertools

import pytest
import torch
from inputs import calls_made
from patching import NORMS, Norm, norm_with, patched_copy, randomized
from torch import nn

pytestmark = [
    pytest.mark.usefixtures("_kernels_at_any_size"),
    pytest.mark.filterwarnings("ignore:Mismatch dtype"),
]
MODULES = {
    "Linear": lambda: nn.Linear(8, 8),
    "Linear without bias": lambda: nn.Linear(8, 8, bias=False),
    "LayerNorm": lambda: nn.LayerNorm(8),
    "RMSNorm": lambda: nn.RMSNorm(8),
    "RMSNorm without weight": lambda: nn.RMSNorm(8, elementwise_affine=False),
    **{name: lambda forward=forward: norm_with(forward) for name, forward in NORMS.items()},
}
DTYPES = [(torch.float32,) * 2, (torch.bfloat16,) * 2, (torch.bfloat16, torch.float32)]


def gradients(module, values, input_trains, autocast, overwritten=None):
    leaf = values.detach().requires_grad_(input_trains)
    x = leaf.clone() if leaf.is_floating_point() else leaf.repeat_interleave(2)[::2]
    with torch.autocast(x.device.type, torch.bfloat16, enabled=autocast):
        y = module(x)
    loss = (y * torch.arange(8, device=x.device).cos()).sum()
    leaves = [each for each in (leaf, *module.parameters()) if each.requires_grad]
    targets = {None: [], "input": [x], "output": [y], "parameters": list(module.parameters())}
    with torch.no_grad():
        before = [each.clone() for each in targets[overwritten]]
        for each in targets[overwritten]:
            each.zero_()
    try:
        return torch.autograd.grad(loss, leaves)
    finally:
        with torch.no_grad():
            for each, old in zip(targets[overwritten], before, strict=True):
                each.copy_(old)


@pytest.mark.parametrize("overwritten", ["input", "parameters", "output"])
@pytest.mark.parametrize("name", MODULES)
def test_overwriting_is_allowed_wherever_it_was(device, name, overwritten):
    flags = [False, True]
    for dtypes, input_trains, weight_trains, autocast, strided in itertools.product(
        DTYPES, flags, flags, flags, flags
    ):
        theirs = randomized(MODULES[name]()).to(device, dtypes[1]).requires_grad_(weight_trains)
        x = torch.randn(2, 3, 8, device=device, dtype=dtypes[0])
        arguments = x.transpose(0, 1) if strided else x, input_trains, autocast
        try:
            gradients(theirs, *arguments, overwritten)
        except (RuntimeError, ValueError):
            continue
        ours = patched_copy(theirs)
        actual, expected = gradients(ours, *arguments, overwritten), gradients(ours, *arguments)
        assert all(map(torch.equal, actual, expected))


def test_strided_ids_of_a_table_with_max_norm_may_be_overwritten(device):
    theirs = nn.Embedding(5, 8, max_norm=1.0, device=device)
    arguments = torch.tensor([4, 1, 4], device=device), False, False, "input"
    ours = patched_copy(theirs)
    torch.testing.assert_close(gradients(ours, *arguments), gradients(theirs, *arguments))


def test_a_residual_may_be_added_in_place(device):
    theirs, results = Norm().to(device, torch.bfloat16), []
    x = torch.randn(3, 8, device=device, dtype=torch.bfloat16, requires_grad=True)
    for norm in (patched_copy(theirs), theirs):
        h = x.clone()
        h += norm(h)
        results.append(torch.autograd.grad(h.sum(), (x, norm.weight)))
        assert len(results) == 2 or "LayerNormBackward" in str(h.grad_fn.next_functions)
    for actual, expected in zip(*results, strict=True):
        torch.testing.assert_close(
            actual, expected, rtol=0, atol=2**-6 * expected.abs().max().item()
        )


@pytest.mark.parametrize(
    ("name", "dtype", "records", "copies"),
    [
        ("llama", torch.float32, True, 0),
        ("llama", torch.bfloat16, True, 1),
        ("llama", torch.bfloat16, False, 0),
        ("t5", torch.bfloat16, True, 0),
        ("gemma", torch.bfloat16, True, 2),
    ],
)
def test_only_what_the_original_did_not_save_is_copied(device, name, dtype, records, copies):
    norm = patched_copy(norm_with(NORMS[name])).to(device, dtype)
    x = torch.randn(3, 8, device=device, dtype=dtype, requires_grad=True)
    with torch.set_grad_enabled(records):
        calls = calls_made(lambda: norm(x))
    assert "fusegrad::layer_norm_forward" in calls
    assert calls.count("aten::clone") == copies
