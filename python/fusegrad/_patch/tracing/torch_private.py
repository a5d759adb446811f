"""The tracer's uses of PyTorch's private interfaces."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from types import BuiltinFunctionType
from typing import Any

import torch
from torch import Tensor
from torch._dispatch.python import enable_python_dispatcher
from torch._dynamo.source import ConstantSource
from torch._subclasses import fake_tensor
from torch.fx._symbolic_trace import is_fx_tracing
from torch.fx.experimental import symbolic_shapes
from torch.nn import Module

ASSERTIONS = (torch._assert, torch._check)
# All False whenever a recorded graph runs.
TRACING_TESTS = (
    *filter(None, (getattr(torch.jit, name, None) for name in ("is_scripting", "is_tracing"))),
    is_fx_tracing,
    *(torch.compiler.is_compiling, torch.compiler.is_dynamo_compiling, torch.compiler.is_exporting),
)
OPERATOR_TYPES = (torch._ops.OpOverloadPacket, torch._ops.OpOverload)
OPERATOR_HOLDERS = (type(torch.ops), torch._ops._OpNamespace, torch._ops.OpOverloadPacket)
_NATIVE_HOMES = [
    getattr(torch._C, name) for name in ("_VariableFunctions", "_nn", "_linalg", "_special")
]
_PURE_NAMESPACES = ("aten", "prim", "prims", "fusegrad")
_INDEXING = ("index", "gather", "scatter", "embedding", "take", "put", "one_hot", "interleave")


def is_native(function: Any) -> bool:
    """Whether it is one of PyTorch's functions on tensors that are written in C++."""
    if type(function) is not BuiltinFunctionType:
        return False
    return any(getattr(home, function.__name__, None) is function for home in _NATIVE_HOMES)


def operator_name(target: Any) -> str:
    return getattr(target, "overloadpacket", target)._qualified_op_name


def children_of(container: Module) -> dict[str, Any]:
    return container._modules


def writes_so_far(tensor: Tensor) -> int:
    return tensor._version


class FakeMode(fake_tensor.FakeTensorMode):
    """Also notes whether a call drew random numbers, used indices, or may have had an effect."""

    def __init__(self) -> None:
        super().__init__(shape_env=symbolic_shapes.ShapeEnv(), allow_fallback_kernels=False)
        self.drew = self.had_effect = self.indexed = False
        self._symbols = 0

    def dispatch(self, func: Any, *args: Any, **kwargs: Any) -> Any:
        name = func.__name__
        self.drew |= torch.Tag.nondeterministic_seeded in func.tags
        self.indexed |= any(word in name for word in _INDEXING)
        is_foreign = func.namespace not in _PURE_NAMESPACES
        self.had_effect |= is_foreign or "batch_norm" in name or "assert" in name
        # Some shape rules in C++ would turn a symbol into the number that it is in this call.
        with enable_python_dispatcher():
            return super().dispatch(func, *args, **kwargs)

    def symbol(self, value: int, shared: bool = True) -> Any:
        """A size that is `value` in this call. Equal ones are one symbol if they are `shared`."""
        kinds, sizes = symbolic_shapes.DimDynamic, self.shape_env
        assert sizes is not None
        self._symbols += 1
        source = ConstantSource(f"size_{self._symbols}")
        symbol = sizes.create_symbol(value, source, kinds.DUCK if shared else kinds.DYNAMIC)
        return sizes.create_symintnode(symbol, hint=value, source=source)

    def conditions(self, sizes: Sequence[Any]) -> Callable[[Sequence[int]], bool]:
        """Tells whether other values of `sizes` meet all that has been assumed of them."""
        assert self.shape_env is not None
        text = self.shape_env.produce_guards_expression(sizes, ignore_static=False) or "True"
        test = eval(f"lambda L: {text}", dict(symbolic_shapes.SYMPY_INTERP))
        names = [f"t{index}" for index in range(len(sizes))]
        return lambda values: test(dict(zip(names, values, strict=True)))


def expression(number: Any) -> Any:
    """A symbolic number's formula, with the equalities that have been assumed so far."""
    return number.node.expr


@contextlib.contextmanager
def unobserved() -> Iterator[None]:
    """Hides what happens here from a surrounding checkpoint, and from anomaly detection."""
    records = torch.is_grad_enabled()
    detects = torch.is_anomaly_enabled(), torch.is_anomaly_check_nan_enabled()
    was_silent, fake_tensor.log.disabled = fake_tensor.log.disabled, True
    torch.set_anomaly_enabled(False)
    try:
        with (
            torch.inference_mode(False),
            torch.set_grad_enabled(records),
            torch.autograd.graph.saved_tensors_hooks(Tensor.detach, lambda saved: saved),
        ):
            yield
    finally:
        torch.set_anomaly_enabled(*detects)
        fake_tensor.log.disabled = was_silent
