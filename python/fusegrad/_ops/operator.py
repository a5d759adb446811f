"""Defines a dispatcher operator, and routes each call to its kernel or its formula."""

import re
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from .._routing import needs_formula, portable_requested
from .._torch_private import below_autograd, defaults_and_written
from .checks import ArgumentError

_library = torch.library.Library("fusegrad", "DEF")
_ARGUMENT_ERROR = re.compile(r"\w+: [\w ]+ must ")


def records_gradients(arguments: Sequence[Any]) -> bool:
    if torch.is_grad_enabled():
        for argument in arguments:
            if isinstance(argument, Tensor) and argument.requires_grad:
                return True
    return False


class Operator:
    """An operator in `torch.ops.fusegrad`, whose CPU and CUDA kernels the library registers.

    `fake` validates the arguments and makes empty outputs. `formula` computes the outputs from
    differentiable ATen calls. `differentiate` runs the kernel under autograd; an operator without
    it, as every backward operator is, takes its derivatives from the formula. All three get every
    argument, by position. `trace` may rewrite the arguments of a call through `torch.ops`.
    """

    def __init__(
        self,
        schema: str,
        *,
        fake: Callable[..., Any],
        formula: Callable[..., Any],
        differentiate: Callable[..., Any] | None = None,
        trace: Callable[..., Sequence[Any]] = lambda *arguments: arguments,
    ) -> None:
        name = _library.define(schema, tags=(torch.Tag.pt2_compliant_tag,))
        self.overload = getattr(torch.ops.fusegrad, name).default
        self.formula = formula
        self._differentiate = differentiate or formula
        defaults, self._written = defaults_and_written(self.overload)

        def complete(function: Callable[..., Any]) -> Callable[..., Any]:
            # The dispatcher leaves out trailing arguments that equal their defaults.
            return lambda *arguments: function(*arguments, *defaults[len(arguments) :])

        _library.impl(name, complete(formula), "CompositeExplicitAutograd")
        _library.impl(name, complete(formula), "FuncTorchBatchedDecomposition")
        _library.impl(name, complete(lambda *given: self._route(trace(*given))), "Autograd")
        torch.library.register_fake(f"fusegrad::{name}", complete(fake), lib=_library)

    def __call__(self, *arguments: Any) -> Any:
        if not isinstance(arguments[0], Tensor):
            return self.overload(*arguments)  # The dispatcher words the error.
        if torch.compiler.is_compiling():
            return (self.formula if portable_requested() else self.overload)(*arguments)
        # Routing here spares an eager call a second trip through the dispatcher.
        return self._route(arguments)

    def _route(self, arguments: Sequence[Any]) -> Any:
        if needs_formula(arguments[0]):
            return self.formula(*arguments)
        if records_gradients(arguments):
            return self._differentiate(*arguments)
        return self.kernel(*arguments)

    def kernel(self, *arguments: Any) -> Any:
        for index in self._written:
            torch.autograd.graph.increment_version(arguments[index])
        try:
            with below_autograd():
                return self.overload(*arguments)
        except RuntimeError as error:
            # Every C++ exception arrives as a RuntimeError, so the wording tells them apart.
            message = str(error)
            if message.startswith("CUDA out of memory"):
                raise torch.OutOfMemoryError(message) from None
            if _ARGUMENT_ERROR.match(message):
                raise ArgumentError(message) from None
            raise


def composite(schema: str, function: Callable[..., Any]) -> Callable[..., Any]:
    """An operator that Dynamo records whole, and that runs `function` when autograd traces it."""
    name = _library.define(schema, tags=(torch.Tag.pt2_compliant_tag,))
    _library.impl(name, function, "CompositeImplicitAutograd")
    _library.impl(name, function, "FuncTorchBatchedDecomposition")
    return getattr(torch.ops.fusegrad, name).default


def wanted_bits(needs: Sequence[bool]) -> int:
    """A backward operator's `wanted` argument: bit i is set if gradient i is needed."""
    bits = 0
    for index, needed in enumerate(needs):
        bits |= needed << index
    return bits


def only_wanted(gradients: Sequence[Tensor], wanted: int) -> list[Tensor | None]:
    return [gradient if wanted >> index & 1 else None for index, gradient in enumerate(gradients)]
