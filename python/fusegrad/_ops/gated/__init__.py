"""The gate of a feed-forward layer: SwiGLU and GEGLU."""

import torch
from torch import Tensor
from torch.nn import functional

from ..._core.declare import declare
from ..._core.dtypes import widen
from ..._core.fields import FLOAT, like, result, tensor
from ..._core.gradients import Gradients
from ..._core.operator import Operator

# In the order of the C++ enumeration.
ACTIVATIONS = ("silu", "gelu", "gelu_tanh")
# The activation for each value of `approximate` in `F.gelu`.
GELUS = {"none": "gelu", "tanh": "gelu_tanh"}


@declare("gated_forward")
class Gated(Operator):
    gate: Tensor = tensor("*shape", FLOAT, grad=True)
    up: Tensor = tensor("*shape", like("gate"), grad=True)
    activation: int = 0

    out: Tensor = result("*shape", like("gate"))

    splits = ("*shape",)

    class Backward(Gradients):
        takes = "d_out gate up activation wanted"

    def formula(self) -> Tensor:
        return activate(widen(self.gate), ACTIVATIONS[self.activation]) * widen(self.up)

    def check_options(self) -> None:
        if not 0 <= self.activation < len(ACTIVATIONS):
            raise self.check.error(f"activation must be 0, 1 or 2, but is {self.activation}")

    def autocast(self) -> None:
        gate, up = self.gate, self.up
        if gate.dtype != up.dtype and gate.is_floating_point() and up.is_floating_point():
            dtype = torch.promote_types(gate.dtype, up.dtype)
            self.gate, self.up = gate.to(dtype), up.to(dtype)


def activate(x: Tensor, activation: str) -> Tensor:
    if activation == "silu":
        return functional.silu(x)
    return functional.gelu(x, approximate="none" if activation == "gelu" else "tanh")


def gated(gate: Tensor, up: Tensor, activation: str = "silu") -> Tensor:
    """The gate of a feed-forward layer, in one pass each way.

        out = activation(gate) * up

    `activation` is "silu", "gelu" or "gelu_tanh". Backward keeps only `gate` and `up`, which are
    read in place when they are the halves of one tensor.

    Shapes: `gate`, `up` and the result have one shape and, outside autocast, one dtype.

    >>> fusegrad.gated(torch.tensor([0.0, 20.0]), torch.tensor([5.0, 2.0]))
    tensor([ 0., 40.])
    """
    if activation not in ACTIVATIONS:
        raise Gated.check.error(
            f"activation must be 'silu', 'gelu' or 'gelu_tanh', but is {activation!r}"
        )
    return Gated(gate, up, ACTIVATIONS.index(activation)).apply()
