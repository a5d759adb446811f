"""An operator's place in the autograd graph.

The node is attached after the kernel has run, and returns only the outputs that have a gradient.
The others then cost autograd no host time. For the same reason, names become positions at import.
"""

import functools
from collections.abc import Callable, Sequence
from operator import itemgetter
from typing import Any

import torch
from torch import Tensor

from .torch_private import direct_apply


@functools.cache
def as_bits(flags: Sequence[bool]) -> int:
    return sum(flag << index for index, flag in enumerate(flags))


def only(needs: Sequence[bool], gradients: Sequence[Tensor]) -> list[Tensor | None]:
    """The gradients, with None for each that is not needed, which a kernel returns empty."""
    return [each if need else None for each, need in zip(gradients, needs, strict=False)]


def picker(names: Sequence[str], among: Sequence[str]) -> Callable[[Any], tuple[Any, ...]]:
    places = [among.index(name) for name in names]
    # Given one position, `itemgetter` would return no tuple.
    if len(places) > 1:
        return itemgetter(*places)
    return itemgetter(slice(places[0], places[0] + 1) if places else slice(0))


class Node:
    def __init__(self, kind: Any) -> None:
        fields, options = (*kind.names, *kind.results), kind.options
        inputs = [name for name, spec in kind.tensors.items() if spec.grad]
        saved, options_of = picker(kind.saves, fields), picker(options, fields)
        with_gradient = sum(spec.grad for spec in kind.results.values())

        def forward(ctx: Any, *given: Any) -> Any:
            call, values, outputs = given[-1]
            ctx.set_materialize_grads(False)
            is_tuple = type(outputs) is tuple
            ctx.save_for_backward(*saved(values + (outputs if is_tuple else (outputs,))))
            ctx.options = options_of(values)
            call.remember(ctx, outputs)
            return outputs[:with_gradient] if is_tuple else outputs

        def backward(ctx: Any, *incoming: Tensor | None) -> tuple[Tensor | None, ...]:
            if incoming[0] is None and all(each is None for each in incoming):
                return (None,) * (len(inputs) + 1)
            return *kind.backward(ctx, *incoming), None

        members = {"forward": staticmethod(forward), "backward": staticmethod(backward)}
        self.apply = direct_apply(type(kind.__name__, (torch.autograd.Function,), members))
        self.inputs_of = picker(inputs, fields)
        self._kind, self._kept = kind, (*kind.saves, *options)
        if kind.Backward is not None:
            known = (*kind.Backward.incoming, *self._kept, "wanted", "parameter_dtypes")
            self._arrange = picker(kind.Backward.names, known)

    def restore(self, ctx: Any) -> Any:
        """The call, with its options and, of its tensors and results, only the saved ones."""
        call = self._kind(*[None] * len(self._kind.names))
        vars(call).update(zip(self._kept, (*ctx.saved_tensors, *ctx.options), strict=True))
        return call

    def gradients(self, ctx: Any, needs: Sequence[bool], incoming: Sequence[Any]) -> Any:
        """Those that the node `needs`, from the operator's `Backward`, and None for the others."""
        values = (*incoming, *ctx.saved_tensors, *ctx.options, as_bits(needs), True)
        found = self._kind.Backward.compute(*self._arrange(values))
        if type(found) is not tuple:
            return (found,)
        return found if all(needs[:-1]) else only(needs, found)
