"""The choice between plain PyTorch and fusegrad. No other file tells them apart."""

from collections.abc import Callable
from dataclasses import dataclass

from torch import Tensor, nn

from hstu.config import ModelConfig
from hstu.errors import InputError
from hstu.layer import PlainLayer
from hstu.loss import sampled_softmax_loss

OPERATOR_NAMES = ("torch", "fusegrad")
LARGEST_FUSED_HEAD = 256


@dataclass(frozen=True)
class Operators:
    """What the model is built from."""

    embedding: type[nn.Embedding]
    layer: Callable[[ModelConfig], nn.Module]
    loss: Callable[..., Tensor]


def load_operators(name: str) -> Operators:
    """The operators for one of `OPERATOR_NAMES`."""
    if name == "torch":
        return Operators(nn.Embedding, PlainLayer, sampled_softmax_loss)
    try:
        # Imported here so that the plain model runs where fusegrad is not installed.
        import fusegrad.nn
    except ImportError as error:
        raise InputError(
            f"cannot import fusegrad ({error}); run `pip install .`, or pass --ops torch"
        ) from None

    def layer(config: ModelConfig) -> nn.Module:
        if config.head_size > LARGEST_FUSED_HEAD:
            return PlainLayer(config)
        shape = config.width, config.heads, config.head_size, config.positions
        return fusegrad.nn.HSTULayer(*shape, dropout_ratio=config.dropout)

    return Operators(fusegrad.nn.Embedding, layer, fusegrad.sampled_softmax_loss)
