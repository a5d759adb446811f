"""The functions that mirror PyTorch's, on the samples with which PyTorch tests its own."""

import pytest
import torch
from inputs import on_path
from torch.utils._pytree import tree_leaves

import fusegrad

# By the name of PyTorch's OpInfo.
MIRRORS = {
    "dot": fusegrad.dot,
    "matmul": fusegrad.matmul,
    "var_mean": fusegrad.var_mean,
    "nn.functional.embedding": lambda weight, ids, **options: fusegrad.embedding(
        ids, weight, **options
    ),
    "nn.functional.embedding_bag": lambda weight, ids, **options: fusegrad.embedding_bag(
        ids, weight, **options
    ),
    "nn.functional.layer_norm": fusegrad.layer_norm,
    "nn.functional.linear": fusegrad.linear,
    "nn.functional.rms_norm": fusegrad.rms_norm,
}


@pytest.fixture(scope="module")
def infos():
    # Only now: the import is slow, and replaces Hypothesis's profile.
    import hypothesis
    from torch.testing._internal.common_methods_invocations import op_db

    hypothesis.settings.load_profile("seeded")
    return op_db


def results(function, sample):
    """Each call gets copies, since `max_norm` changes the table."""
    given = sample.transform(
        lambda t: t.detach().clone().requires_grad_(t.requires_grad) if torch.is_tensor(t) else t
    )
    outputs = tree_leaves(function(given.input, *given.args, **given.kwargs))
    tensors = filter(torch.is_tensor, tree_leaves((given.input, given.args, given.kwargs)))
    leaves = [each for each in tensors if each.requires_grad]
    # Not of ones, which a norm would take to zero.
    incoming = [
        torch.arange(y.numel(), device=y.device).view(y.shape).sin().to(y.dtype) for y in outputs
    ]
    gradients = torch.autograd.grad(outputs, leaves, incoming)
    return [each.to_dense() for each in (*outputs, *gradients)]


def reference(info, sample):
    """PyTorch's bags refuse a sparse gradient by frequency, and some miscount for a dense one."""
    if not (info.name.endswith("embedding_bag") and sample.kwargs.get("scale_grad_by_freq")):
        return info.op

    def by_frequency(weight, ids, *, scale_grad_by_freq, sparse=False, **options):
        y = info.op(weight, ids, **options)
        counts = ids.flatten().bincount(minlength=len(weight)).clamp(min=1)
        weight.register_hook(lambda gradient: gradient / counts[:, None])
        return y

    return by_frequency


@pytest.mark.filterwarnings("ignore:var_mean")
@pytest.mark.parametrize("name", MIRRORS)
@pytest.mark.parametrize("path", ["kernels", "portable"])
def test_values_and_gradients_are_pytorchs(infos, device, name, path):
    count = 0
    for info in (each for each in infos if each.name == name):
        for sample in info.sample_inputs(device, torch.float64, requires_grad=True):
            if any(
                type(each) is float and each < 0 for each in (*sample.args, *sample.kwargs.values())
            ):
                # The one difference: PyTorch takes it, and gives NaN for a row of small variance.
                with on_path(path), pytest.raises(ValueError, match="eps must not be negative"):
                    results(MIRRORS[name], sample)
                continue
            with on_path(path):
                actual = results(MIRRORS[name], sample)
            expected = results(reference(info, sample), sample)
            torch.testing.assert_close(
                actual,
                expected,
                rtol=1e-9,
                atol=1e-9,
                equal_nan=True,
                msg=lambda text, s=sample: f"{s}: {text}",
            )
            count += 1
    assert count > 0
