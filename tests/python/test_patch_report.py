"""`fusegrad.explain_patch` says what `patch` does, and does nothing itself."""

import pickle

import pytest
import torch
from language_models import tiny
from patching import Norm, norm_with, small_model
from torch import nn

import fusegrad


class Scaled(nn.Embedding):
    def forward(self, ids):
        return 2 * super().forward(ids)


class BiasedLayerNorm(Norm):
    def __init__(self):
        super().__init__()
        self.bias = nn.Parameter(torch.zeros(8))


def near_misses():
    hooked = nn.Linear(8, 8)
    hooked.forward = torch.neg
    return nn.ModuleDict(
        {
            "plain": nn.Sequential(nn.Linear(8, 8), nn.ReLU(), nn.PReLU(8), nn.BatchNorm1d(8)),
            "scale": norm_with(lambda self, x: x * self.weight, "LayerScale"),
            "scaled": Scaled(4, 8),
            "hooked": hooked,
            "attention": nn.MultiheadAttention(8, 2),
            "clipped": norm_with(lambda self, x: self._norm(x.clamp(-9, 9)) * self.weight, "Block"),
            "gated": norm_with(lambda self, x, gate: self._norm(x) * self.weight * gate),
            "biased": BiasedLayerNorm(),
            "built": fusegrad.nn.RMSNorm(8),
        }
    )


def test_what_is_replaced_and_where():
    model = small_model()
    before = pickle.dumps(list(map(type, model))), [set(vars(each)) for each in model]
    report = fusegrad.explain_patch(model)
    assert report.replaced == [
        "embedding",
        "layer_norm",
        "linear",
        "rms_norm",
        "rms_norm",
        "linear",
    ]
    assert [each.source for each in report.findings] == ["0", "1", "2", "3", "5", "6"]
    assert repr(report).startswith("6 replaced, 0 left alone\n")
    assert (pickle.dumps(list(map(type, model))), [set(vars(each)) for each in model]) == before


def test_near_misses_come_with_their_reasons():
    assert fusegrad.explain_patch(near_misses()).left_alone == [
        ("embedding", "scaled", "Scaled has a forward of its own"),
        ("linear", "hooked", "its forward has been replaced on the instance"),
        (
            "linear",
            "attention.out_proj",
            "MultiheadAttention reads its parameters and never calls it",
        ),
        ("rms_norm", "clipped", "it uses Tensor.clamp"),
        ("rms_norm", "gated", "its forward does not take exactly one argument"),
        ("layer_norm", "biased", "it has 2 parameters, where an RMS norm has one weight"),
        ("rms_norm", "built", "it is a fusegrad.nn module, and on the kernels already"),
    ]


@pytest.mark.parametrize("make", [small_model, near_misses, lambda: tiny("LlamaForCausalLM")])
def test_the_report_names_what_patch_changes_and_holds_afterwards(make):
    model = make()
    report = fusegrad.explain_patch(model)
    classes = {path: type(module) for path, module in model.named_modules()}
    patched = fusegrad.patch(model).named_modules()
    changed = [path for path, module in patched if type(module) is not classes[path]]
    assert changed == [each.source for each in report.findings if each.reason is None]
    assert fusegrad.explain_patch(model) == report


def test_a_patched_norm_that_has_stopped_being_one():
    module = fusegrad.patch(Norm())
    module.eps = torch.ones(8)
    (finding,) = fusegrad.explain_patch(module).left_alone
    assert finding.reason == "it uses self.eps, a Tensor, which can change unseen"
