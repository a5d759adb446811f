"""Defines a dispatcher operator, and routes each call to its kernel or its formula."""

import re
from collections.abc import Callable, Sequence
from typing import Any, ClassVar

import torch
from torch import Tensor, is_grad_enabled
from torch.compiler import is_compiling, is_dynamo_compiling

from .._callbacks import pytorch_error_behind
from .._fingerprint import tag_compile_caches
from .._routing import PLAIN_TYPES, is_dtensor, needs_formula, traces_formulas
from .._torch_private import (
    argument_names,
    below_autograd,
    defaults_and_written,
    direct_apply,
    direct_call,
    intercept_calls,
    required_tensors,
)
from .checks import Check, argument_error

_library = torch.library.Library("fusegrad", "DEF")
_ARGUMENT_ERROR = re.compile(r"\w+: [\w ]+ must ")


def records_gradients(arguments: Sequence[Any]) -> bool:
    if is_grad_enabled():
        for argument in arguments:
            if isinstance(argument, Tensor) and argument.requires_grad:
                return True
    return False


def _tagging(function: Callable[..., Any]) -> Callable[..., Any]:
    """For one that a compiler runs when it meets the operator."""

    def call(*arguments: Any) -> Any:
        first = arguments[0]
        for tensor in first[:1] if isinstance(first, list) else [first]:
            if type(tensor) not in PLAIN_TYPES:
                tag_compile_caches(tensor.device)
        return function(*arguments)

    return call


def _tie_graph_to_rank() -> None:
    """Leaves a dead node that names the rank, whose place in the mesh a trace makes constant.

    Ranks whose devices have one name would otherwise share an entry of PyTorch's compile cache.
    """
    if is_dynamo_compiling():
        torch.empty(torch.distributed.get_rank(), device="meta")


class Node(torch.autograd.Function):
    """An operator's place in the autograd graph, attached after its kernel has run.

    `forward` gets the operator's first `inputs` arguments, then `(other arguments, outputs)`, and
    returns only the outputs that have a gradient. The rest then cost autograd no host time.
    """

    inputs: ClassVar[int]


class Operator:
    """An operator in `torch.ops.fusegrad`, whose CPU and CUDA kernels the library registers.

    `fake` validates the arguments and makes empty outputs. `formula` computes the outputs from
    differentiable ATen calls. When gradients are recorded, `node` is attached to the kernel's
    outputs. Without one, or in a call that `unless` picks, `differentiate` runs instead, or else
    the formula, as for most backward operators. These functions get every argument, by position.
    `trace` may rewrite the arguments of a call through `torch.ops`. Through an argument named
    `conjugated`, the kernels take conjugate views without a copy.
    A call on DTensors goes to the rule that `_distributed` has under the operator's `name`.
    """

    def __init__(
        self,
        schema: str,
        *,
        fake: Callable[..., Any],
        formula: Callable[..., Any],
        node: type[Node] | None = None,
        unless: Callable[..., bool] | None = None,
        differentiate: Callable[..., Any] | None = None,
        trace: Callable[..., Sequence[Any]] = lambda *arguments: arguments,
    ) -> None:
        name = _library.define(schema, tags=(torch.Tag.pt2_compliant_tag,))
        self.overload = getattr(torch.ops.fusegrad, name).default
        self.name, self.fake, self.formula = name, fake, formula
        self.check = Check(name.removesuffix("_forward"))
        self._first_argument = re.split("[ ,)]+", schema.partition(" ")[2])[0]
        self._dispatch = direct_call(self.overload)
        intercept_calls(self.overload, self._called_by_name)
        self._attach = None if node is None else direct_apply(node)
        self._inputs = 0 if node is None else node.inputs
        self._unless = unless
        self._differentiate = differentiate or formula
        self._required = required_tensors(self.overload)
        defaults, self._written = defaults_and_written(self.overload)
        self.names = names = argument_names(self.overload)
        self._conjugated = names.index("conjugated") if "conjugated" in names else 0

        def with_defaults(function: Callable[..., Any]) -> Callable[..., Any]:
            # The dispatcher leaves out trailing arguments that equal their defaults.
            return lambda *arguments: function(*arguments, *defaults[len(arguments) :])

        def complete(function: Callable[..., Any]) -> Callable[..., Any]:
            if self._conjugated:
                return with_defaults(lambda *given: function(*self._conjugate_views(given)))
            return with_defaults(function)

        _library.impl(name, complete(formula), "CompositeExplicitAutograd")
        _library.impl(name, complete(formula), "FuncTorchBatchedDecomposition")
        _library.impl(
            name, _tagging(complete(lambda *given: self._route(trace(*given)))), "Autograd"
        )
        if self._conjugated:
            _library.impl(name, with_defaults(self._with_conjugate_mask), "Conjugate")
        torch.library.register_fake(f"fusegrad::{name}", _tagging(complete(fake)), lib=_library)

    def __call__(self, *arguments: Any) -> Any:
        if not isinstance(arguments[0], Tensor):
            self.check.tensor(self._first_argument, arguments[0])
        if is_compiling():
            if is_dtensor(arguments[0]):
                _tie_graph_to_rank()
            elif traces_formulas():
                return self.formula(*arguments)
            return self.overload(*arguments)
        # Routing here spares an eager call a second trip through the dispatcher.
        return self._route(arguments)

    def gradients(self, needs: Sequence[bool], *arguments: Any) -> tuple[Tensor | None, ...]:
        """A `Node`'s result for its `needs_input_grad`, from a backward operator.

        That ends in `int wanted`, whose bit i asks for gradient i, and `bool parameter_dtypes`.
        """
        count = len(needs) - 1
        if all(needs[:count]):
            return *self(*arguments, (1 << count) - 1, True), None
        wanted = 0
        for index in range(count):
            wanted |= needs[index] << index
        gradients = self(*arguments, wanted, True)
        return *[gradients[index] if needs[index] else None for index in range(count)], None

    def _called_by_name(self, /, *arguments: Any, **keywords: Any) -> Any:
        """Spares a compiled graph the dispatcher's trip into Python, half of its host time."""
        is_plain = arguments and type(arguments[0]) in PLAIN_TYPES and not keywords
        if is_plain and not is_grad_enabled() and not needs_formula(arguments[0]):
            return self._kernel(arguments)
        return self._dispatch(*arguments, **keywords)

    def _with_conjugate_mask(self, *arguments: Any) -> Any:
        """The stable ABI cannot read a tensor's conjugate bit, so the bits become an argument."""
        plain, mask = list(arguments), arguments[self._conjugated]
        for index, argument in enumerate(plain):
            if isinstance(argument, Tensor) and argument.is_conj():
                plain[index], mask = argument.conj(), mask ^ 1 << index
        plain[self._conjugated] = mask
        return self._dispatch(*plain)

    def _conjugate_views(self, arguments: Sequence[Any]) -> list[Any]:
        """The reverse: bit i of `conjugated` becomes a conjugate view of argument i."""
        mask = arguments[self._conjugated]
        given = [each.conj() if mask >> index & 1 else each for index, each in enumerate(arguments)]
        given[self._conjugated] = 0
        return given

    def on_shards(self, arguments: Sequence[Any]) -> Any:
        # Only now, because importing DTensor is slow. Its rules in turn call the operators.
        from .._distributed import run_on_shards

        return run_on_shards(self, arguments)

    def _route(self, arguments: Sequence[Any]) -> Any:
        first = arguments[0]
        if type(first) not in PLAIN_TYPES and is_dtensor(first):
            return self.on_shards(arguments)
        if needs_formula(first):
            self._check_required(arguments)
            self._check_storages(arguments)
            return self.formula(*arguments)
        if not records_gradients(arguments):
            return self._kernel(arguments)
        if self._attach is None or (self._unless and self._unless(*arguments)):
            self._check_storages(arguments)
            return self._differentiate(*arguments)
        outputs, inputs = self._kernel(arguments), self._inputs
        # Autograd gives the very tensors that the node returns their history.
        self._attach(*arguments[:inputs], (arguments[inputs:], outputs))
        return outputs

    def _check_storages(self, arguments: Sequence[Any]) -> None:
        self.check.storages(**dict(zip(self.names, arguments, strict=False)))

    def _check_required(self, arguments: Sequence[Any]) -> None:
        for index, name in self._required.items():
            if index < len(arguments):
                self.check.tensor(name, arguments[index])

    def _kernel(self, arguments: Sequence[Any]) -> Any:
        for index in self._written:
            self.check.tensor(self._required[index], arguments[index])
            torch.autograd.graph.increment_version(arguments[index])
        try:
            with below_autograd():
                return self._dispatch(*arguments)
        except (RuntimeError, ValueError) as error:
            if cause := pytorch_error_behind(error):
                raise cause from None
            # Looking past the first argument only now keeps the search off every plain call.
            if any(map(is_dtensor, arguments)):
                raise self.check.not_distributed(self._first_argument) from None
            self._check_required(arguments)
            # A C++ exception's class varies with PyTorch's version, so the wording decides.
            message = str(error)
            if _ARGUMENT_ERROR.match(message):
                raise argument_error(message) from None
            raise


def composite(schema: str, function: Callable[..., Any]) -> Callable[..., Any]:
    """An operator that Dynamo records whole, and that runs `function` when autograd traces it."""
    name = _library.define(schema, tags=(torch.Tag.pt2_compliant_tag,))
    _library.impl(name, _tagging(function), "CompositeImplicitAutograd")
    _library.impl(name, function, "FuncTorchBatchedDecomposition")
    return getattr(torch.ops.fusegrad, name).default
