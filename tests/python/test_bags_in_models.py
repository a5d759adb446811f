"""`patch` and the compile backend take PyTorch's bags, or say why not."""

import copy

import pytest
import torch
import torch.nn.functional as F
from compiling import Rewritten, leaves
from inputs import kernels_run
from torch import nn

import fusegrad

IDS, OFFSETS = torch.tensor([[4, 1, 4], [0, 6, 1]]), torch.tensor([0, 0, 4, 6])
# The layer's options, and the arguments of its call.
CALLS = {
    "mean": ({"padding_idx": -1}, [IDS]),
    "max": ({"mode": "max", "include_last_offset": True}, [IDS.flatten(), OFFSETS]),
    "weighted": ({"mode": "sum"}, [IDS.flatten().int(), OFFSETS, *leaves((6,))]),
    "sparse": ({"sparse": True, "padding_idx": 0}, [IDS.T]),
    "shortened": ({"max_norm": 0.5}, [IDS]),
}


def twins(device="cpu", **options):
    theirs = nn.EmbeddingBag(7, 4, **options, device=device, dtype=torch.float64)
    return fusegrad.patch(copy.deepcopy(theirs)), theirs


def step(layer, arguments):
    y, trained = layer(*arguments), [each for each in arguments if each.requires_grad]
    gradients = torch.autograd.grad(y, [layer.weight, *trained], y.detach())
    return y, layer.weight, [(each.is_sparse, each.to_dense()) for each in gradients]


@pytest.mark.parametrize("name", CALLS)
def test_a_patched_layer_computes_the_same_on_the_kernels(device, name):
    options, arguments = CALLS[name]
    (ours, theirs), arguments = twins(device, **options), [each.to(device) for each in arguments]
    assert fusegrad.explain_patch(theirs).replaced == ["embedding_bag"]
    torch.testing.assert_close(step(ours, arguments), step(theirs, arguments))
    assert "embedding_bag_forward" in kernels_run(lambda: ours(*arguments))
    assert type(fusegrad.unpatch(ours)) is nn.EmbeddingBag


def test_what_only_pytorch_takes_or_refuses_stays_so():
    ours, theirs = twins(mode="sum")
    narrow = IDS.flatten().to(torch.uint8), OFFSETS
    nested = (torch.nested.nested_tensor_from_jagged(IDS.flatten(), OFFSETS),)
    for arguments in (narrow, nested):
        assert torch.equal(ours(*arguments), theirs(*arguments))
    for layer in twins(mode="mean"):
        with pytest.raises(NotImplementedError):
            layer(IDS, per_sample_weights=IDS.double())


def test_strided_arguments_may_be_overwritten_as_before():
    gradients = []
    for layer in twins(mode="sum"):
        ids, factors = IDS.clone().T, IDS.double().T
        y = layer(ids, per_sample_weights=factors)
        ids.zero_(), factors.zero_(), layer.weight.detach().zero_()
        gradients += torch.autograd.grad(y.sum(), layer.weight)
    torch.testing.assert_close(*gradients)


def test_patch_says_why_it_leaves_frequencies_alone():
    report = fusegrad.explain_patch(nn.EmbeddingBag(7, 4, scale_grad_by_freq=True))
    assert report.replaced == []
    assert "scale_grad_by_freq" in str(report)


@pytest.mark.parametrize("name", ["mean", "max", "weighted"])
def test_the_backend_takes_bags(device, name):
    options, arguments = CALLS[name]

    def pool(table, ids, offsets=None, factors=None):
        return F.embedding_bag(ids, table, offsets, per_sample_weights=factors, **options).sin()

    compiled = Rewritten(pool, "aot_eager", always=False, dynamic=True)
    tensors = [each.to(device) for each in (*leaves((7, 4)), *arguments)]
    report = compiled.assert_same(*tensors)
    assert report.replaced == ["embedding_bag"], report.left_alone


@pytest.mark.parametrize("option", ["max_norm", "scale_grad_by_freq"])
def test_the_backend_says_why_it_leaves_a_bag(option):
    given = {option: 0.5 if option == "max_norm" else True}
    compiled = Rewritten(lambda table, ids: F.embedding_bag(ids, table * 1, **given))
    compiled(*leaves((7, 4)), IDS)
    assert compiled.report.replaced == []
    assert option in str(compiled.report)


def test_a_patched_sparse_layer_compiles_whole_and_stays_sparse(device):
    (ours, theirs), arguments = twins(device, sparse=True), [IDS.to(device)]
    torch.compiler.reset()
    compiled = torch.compile(ours, backend="fusegrad", fullgraph=True)
    torch.testing.assert_close(step(compiled, arguments), step(theirs, arguments))
    assert "embedding_bag_backward" in kernels_run(lambda: step(compiled, arguments))


def test_two_features_may_share_a_sparse_table(device):
    def both(layer, ids):
        return layer(ids) * layer(ids // 2)

    def gradient(function, layer):
        return torch.autograd.grad(function(layer, IDS.to(device)).sum(), layer.weight)[0]

    ours, theirs = twins(device, sparse=True)
    torch.compiler.reset()
    actual = gradient(torch.compile(both, backend="fusegrad"), ours)
    assert actual.is_sparse
    torch.testing.assert_close(actual.to_dense(), gradient(both, theirs).to_dense())
