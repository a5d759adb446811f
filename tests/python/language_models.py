"""Tiny models from `transformers`, with random weights."""

import pytest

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
