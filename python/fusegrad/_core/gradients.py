"""The backward operator, which follows from the forward one's declaration."""

import contextlib
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, ClassVar

import torch
from torch import Tensor

from .declaration import Labels, Output, as_list
from .dtypes import accumulation_dtype, widen
from .operator import Operator, records_gradients
from .torch_private import transforms_active


def unwanted(gradients: Sequence[Tensor], wanted: int) -> list[Tensor]:
    return [each for index, each in enumerate(gradients) if not wanted >> index & 1]


class Gradients(Operator):
    """The base of an operator's nested `Backward`, which need only say what it `takes`.

    That names the C++ function's arguments, in order:

    - `d_out` or `d_<result>`, an incoming gradient, with a `?` if it may be None;
    - forward's arguments and results, of which the tensors are saved;
    - `wanted`, whose bit i asks for gradient i;
    - `parameter_dtypes`. Unless it is set, the gradients named in `widens` have the `wide` dtype.
    """

    takes: ClassVar[str]
    # The arguments whose gradients it returns, if another operator returns the later ones.
    gives: ClassVar[tuple[str, ...]] = ()
    widens: ClassVar[tuple[str, ...]] = ()
    # The arguments that have gradients, if the subclass gives a `backward` of its own.
    differentiable: ClassVar[tuple[str, ...]] = ()
    wanted, parameter_dtypes = -1, True

    # These are set by `declare`.
    Forward: ClassVar[type[Operator]]
    # By incoming gradient, the result that it belongs to.
    incoming: ClassVar[dict[str, str]]

    if TYPE_CHECKING:

        def __init__(self, *arguments: Any, **keywords: Any) -> None: ...
        def __getattr__(self, name: str) -> Any: ...

    def forward_call(self, **others: Any) -> Any:
        """A forward call that has these gradients. `others` stand in for unsaved arguments."""
        kind, arguments = self.Forward, self.arguments()
        call = kind(**{name: arguments[name] for name in kind.names if name in arguments}, **others)
        for name in kind.results:
            setattr(call, name, arguments.get(name))
        return call

    def _wanted(self, forward: Operator) -> list[str]:
        names = [name.removeprefix("d_") for name in self.results]
        return [
            name
            for index, name in enumerate(names)
            if self.wanted >> index & 1 and getattr(forward, name) is not None
        ]

    def outputs(self) -> list[Output]:
        forward = self.forward_call()
        first, wanted = forward.first_tensor(), self._wanted(forward)
        results = dict(zip(forward.results, forward.outputs(), strict=True))
        for name in self.tensors:
            given, expected = getattr(self, name), results.get(self.incoming.get(name, name))
            if given is not None and expected is not None:
                self.check.device(name, given, first)
                self.check.shape(name, given, [0] if expected.shape is None else expected.shape)
                self.check.dtype(name, given, expected.dtype)
        outputs = []
        for name in [each.removeprefix("d_") for each in self.results]:
            given = getattr(forward, name)
            is_wide = given is None or (name in self.widens and not self.parameter_dtypes)
            dtype = accumulation_dtype(first.dtype) if is_wide else given.dtype
            outputs.append(Output(given.shape if name in wanted else None, dtype))
        return outputs

    def formula(self) -> Any:
        """Autograd over forward's formula, which gives every higher order too."""
        keeps_graph = transforms_active() or records_gradients(*self.arguments().values())
        infers = torch.is_inference_mode_enabled()
        with (
            torch.inference_mode(False) if infers else contextlib.nullcontext(),
            torch.enable_grad(),
        ):
            forward = self.forward_call()
            # Adding it makes a variable of any tensor, and keeps whatever history that has.
            zero = torch.zeros(
                (), dtype=torch.float32, device=forward.first_tensor().device, requires_grad=True
            )
            for name, spec in forward.tensors.items():
                if spec.grad and (given := getattr(forward, name)) is not None:
                    setattr(forward, name, widen(given) + zero)
            results = dict(zip(forward.results, as_list(forward.formula()), strict=True))
            pairs = [(results[of], getattr(self, name)) for name, of in self.incoming.items()]
            pairs = [(y, d_y.reshape(y.shape).to(y.dtype)) for y, d_y in pairs if d_y is not None]
            inputs = {name: getattr(forward, name) for name in self._wanted(forward)}
            gradients = _vector_jacobian_product(pairs, inputs, keeps_graph)
        return [gradients.get(name.removeprefix("d_")) for name in self.results]

    def labels(self) -> dict[str, Labels]:
        forward = self.forward_call()
        labels = forward.labels()
        labels |= {name: labels[of] for name, of in self.incoming.items()}
        return labels | {f"d_{name}": labels.get(name, ()) for name in self._wanted(forward)}


def _vector_jacobian_product(
    pairs: list[tuple[Tensor, Tensor]], inputs: dict[str, Tensor], keeps_graph: bool
) -> dict[str, Tensor]:
    """Each gradient has memory of its own, as an operator's outputs must."""
    found: Sequence[Tensor | None] = [None] * len(inputs)
    if pairs and inputs:
        outputs, incoming = zip(*pairs, strict=True)
        found = torch.autograd.grad(
            outputs, list(inputs.values()), incoming, create_graph=keeps_graph, allow_unused=True
        )
    return {
        name: torch.zeros_like(input) if gradient is None else gradient.clone()
        for (name, input), gradient in zip(inputs.items(), found, strict=True)
    }
