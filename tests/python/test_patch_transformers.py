"""Tiny models from `transformers` train as before once patched."""

import pytest
import torch
from inputs import kernels_run
from language_models import tiny
from patching import patched_copy
from torch import nn

pytestmark = pytest.mark.usefixtures("_kernels_at_any_size")

DECODER = {"num_key_value_heads": 1, "head_dim": 8}
MODELS = {
    "GPT2LMHeadModel": {},
    "BertForMaskedLM": {},
    "LlamaForCausalLM": DECODER,
    "MistralForCausalLM": DECODER,
    "Qwen3ForCausalLM": DECODER,
    "GemmaForCausalLM": DECODER,
    "T5ForConditionalGeneration": {
        "d_kv": 8,
        "d_ff": 24,
        "num_layers": 1,
        "decoder_start_token_id": 0,
    },
}


def is_norm(module):
    return type(module).__name__.endswith("Norm")


def with_varied_norms(name, device):
    model = tiny(name, **MODELS[name])
    for norm in filter(is_norm, model.modules()):
        nn.init.uniform_(norm.weight, 0.5, 1.5)
    return model.to(device).train()


def loss_and_gradients(model, ids):
    torch.manual_seed(1)  # For the same dropout.
    loss = model(input_ids=ids, labels=ids).loss
    return loss, torch.cat([g.flatten() for g in torch.autograd.grad(loss, model.parameters())])


@pytest.mark.parametrize("name", MODELS)
def test_same_loss_and_gradients(device, name):
    theirs, ids = with_varied_norms(name, device), torch.randint(32, (2, 7), device=device)
    ours = patched_copy(theirs)
    torch.testing.assert_close(
        loss_and_gradients(ours, ids), loss_and_gradients(theirs, ids), rtol=1e-5, atol=2e-6
    )
    ran = kernels_run(lambda: loss_and_gradients(ours, ids))
    assert "layer_norm_backward" in ran
    # GPT-2's only linear layer is its head.
    assert "linear_backward" in ran or name == "GPT2LMHeadModel"
    # Gemma's embedding has a `forward` of its own, which scales the rows.
    assert "embedding_dense_backward" in ran or name == "GemmaForCausalLM"
    for norm in filter(is_norm, ours.modules()):
        assert norm(norm.weight[None]).grad_fn.name() == "LayerNormBackward"


@pytest.mark.parametrize("name", ["LlamaForCausalLM", "T5ForConditionalGeneration"])
def test_same_loss_under_autocast(device, name):
    theirs, ids = with_varied_norms(name, device).eval(), torch.randint(32, (2, 7), device=device)
    with torch.autocast(device, torch.bfloat16):
        actual, expected = (m(input_ids=ids, labels=ids) for m in (patched_copy(theirs), theirs))
    assert actual.logits.dtype == expected.logits.dtype
    torch.testing.assert_close(actual.loss, expected.loss, rtol=2**-7, atol=0)
