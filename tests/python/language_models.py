"""Tiny models from `transformers`, with random weights."""

import pytest
import torch
from inputs import kernels_run

LOSS = "linear_cross_entropy"
ALL_THREE = {"gated", "rope", LOSS}

_TOKENS = {"vocab_size": 32, "bos_token_id": 1, "eos_token_id": 2}
_SIZES = {
    "hidden_size": 16,
    "intermediate_size": 24,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
}


def tiny(name, **settings):
    """`name` is that of a model's class. Skips the test if the library is missing."""
    kind = getattr(pytest.importorskip("transformers"), name)
    return kind(kind.config_class(**_TOKENS | _SIZES | settings))


def decoder(family, **settings):
    """A causal model whose weights are large enough for a wrong term to show."""
    name = "GPT2LMHeadModel" if family == "GPT2" else f"{family}ForCausalLM"
    usual = {"num_key_value_heads": 1, "head_dim": 8, "pad_token_id": 0, "initializer_range": 0.4}
    return tiny(name, **usual | settings)


def tokens(device="cpu"):
    """More of them than the models are wide, with a prompt that has no labels."""
    ids = torch.randint(3, 32, (3, 7), generator=torch.Generator().manual_seed(0)).to(device)
    return {"input_ids": ids, "labels": ids.masked_fill(torch.arange(7, device=device) < 2, -100)}


def training_step(model, **more):
    """The loss, the gradients and the logits."""
    torch.manual_seed(1)  # For the same dropout.
    model.zero_grad()
    output = model(**tokens(next(model.parameters()).device), **more)
    output.loss.backward()
    gradients = {name: each.grad for name, each in model.named_parameters()}
    return output.loss, gradients, output.logits


def fused_in(call):
    """Which of a language model's three operators the call runs."""
    ran = kernels_run(call)
    return {name for name in ALL_THREE if f"{name}_forward" in ran}
