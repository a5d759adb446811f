"""Runs a call: on its kernel with an autograd node, from its formula, or on DTensors' shards."""

from typing import TYPE_CHECKING, Any, ClassVar

import torch
from torch import Tensor, is_grad_enabled
from torch.compiler import is_compiling, is_dynamo_compiling

from .declaration import Declaration
from .kernel import Kernel
from .routing import PLAIN_TYPES, is_dtensor, kernel_suffices, needs_formula, traces_formulas
from .torch_private import any_autocast_enabled, any_requires_grad

# Importing DTensor is slow, so that waits for the first one.
if TYPE_CHECKING:
    from .shards import Shards as Shards
else:
    Shards = Any


def records_gradients(*arguments: Any) -> bool:
    if is_grad_enabled():
        for argument in arguments:
            if isinstance(argument, Tensor) and argument.requires_grad:
                return True
    return False


def _tie_graph_to_rank() -> None:
    """Leaves a dead node that names the rank, whose place in the mesh a trace makes constant.

    Ranks whose devices have one name would otherwise share an entry of PyTorch's compile cache.
    """
    if is_dynamo_compiling():
        torch.empty(torch.distributed.get_rank(), device="meta")


class Operator(Declaration):
    """A declaration that can be run, once `declare` has registered it.

    Its derivatives come from a nested class `Backward`, or from `saves` and `backward`. With
    neither, a call that records gradients takes the formula.
    """

    Backward: ClassVar[Any] = None

    # These are set by `declare`.
    kernel: ClassVar[Kernel]
    node: ClassVar[Any] = None

    def apply(self) -> Any:
        """As `run`, but it obeys autocast."""
        if any_autocast_enabled():
            self.check_tensors()
            self.autocast()
        return self._trace() if is_compiling() else self.route()

    def run(self) -> Any:
        # Routing here spares an eager call a second trip through the dispatcher.
        return self._trace() if is_compiling() else self.route()

    @classmethod
    def compute(cls, *arguments: Any) -> Any:
        """As `cls(*arguments).run()`, and quicker in a backward pass."""
        if not is_compiling() and kernel_suffices(arguments[0]):
            return cls.kernel.call(arguments)
        return cls(*arguments).run()

    def _trace(self) -> Any:
        self.check.tensor(self.names[0], first := self.first_tensor())
        if is_dtensor(first):
            _tie_graph_to_rank()
        elif traces_formulas():
            return self.evaluate()
        arguments = self.arguments().values()
        # A tracer must see a write that has a gradient as the copy that it is.
        if self.kernel.written and records_gradients(*arguments):
            return self.differentiate()
        return self.kernel.overload(*arguments)

    def route(self) -> Any:
        arguments = self.kernel.arguments_of(self)
        first = arguments[0]
        if type(first) not in PLAIN_TYPES:
            self.check.tensor(self.names[0], first := self.first_tensor())
            if is_dtensor(first):
                return self.run_on_shards()
        if needs_formula(first):
            self.check_tensors()
            return self.evaluate()
        if not (is_grad_enabled() and any_requires_grad(*self.kernel.tensors_of(arguments))):
            return self.kernel.call(arguments)
        if not self.uses_node():
            self.check_tensors()
            return self.differentiate()
        return self.attach(self.kernel.call(arguments), arguments)

    def attach(self, outputs: Any, arguments: tuple[Any, ...] = ()) -> Any:
        """Gives this call's results their history, in place."""
        arguments = arguments or self.kernel.arguments_of(self)
        self.node.apply(*self.node.inputs_of(arguments), (self, arguments, outputs))
        return outputs

    @classmethod
    def from_dispatcher(cls, *arguments: Any) -> Any:
        return cls(*arguments)

    def prepare_for_tracing(self) -> None:
        """May change the arguments of a call that came through `torch.ops`."""

    def uses_node(self) -> bool:
        """Whether the kernels serve this call when it records gradients."""
        return self.node is not None

    def differentiate(self) -> Any:
        """Serves it otherwise."""
        return self.evaluate()

    def remember(self, ctx: Any, outputs: Any) -> None:
        """May keep more for the backward pass than `saves` and the options."""

    @classmethod
    def backward(cls, ctx: Any, *incoming: Any) -> Any:
        """A gradient for each argument that has `grad`. `cls.node.restore(ctx)` gives the call."""
        return cls.node.gradients(ctx, ctx.needs_input_grad, incoming)

    def run_on_shards(self) -> Any:
        from .shards import Shards

        return self.on_shards(Shards(self))

    def on_shards(self, shards: Shards) -> Any:
        return shards.join(shards.split(self).run())
