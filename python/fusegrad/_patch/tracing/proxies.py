"""Tensors and sizes as the traced code sees them. Each step on one goes to its recorder."""

import functools
import math
import operator
from collections.abc import Callable
from typing import Any, NoReturn, Protocol

import torch
from torch.fx import Node

from ..._graph.values import example
from ..refusal import Refusal, require

_ARITHMETIC = "add sub mul truediv floordiv mod pow and or xor lshift rshift"
_COMPARISONS = "eq ne lt le gt ge"
# Those that depend only on what each call is checked for.
_FACTS = "dtype device layout ndim is_cuda is_cpu is_meta is_sparse is_nested"
_QUESTIONS = "dim ndimension size stride numel nelement element_size get_device"
_QUESTIONS += " is_contiguous is_floating_point is_complex"
# The methods that ATen has no operator for, and its operators that look beyond a tensor's values.
_METHODS = "float double half bfloat16 long int short bool byte type"
_UNFOLLOWED = """
    backward retain_grad requires_grad_ detach_ set_ resize_ resize_as_ storage_offset as_strided
    record_stream is_set_to is_pinned pin_memory cpu cuda tolist t_ transpose_ squeeze_ unsqueeze_
    swapaxes_ swapdims_ as_strided_ data is_leaf
"""


class Recording(Protocol):
    def record(self, target: Any, /, *args: Any, **kwargs: Any) -> Any: ...
    def question(self, tensor: "TensorProxy", name: str, /, *args: Any, **kwargs: Any) -> Any: ...
    def value_of(self, tensor: "TensorProxy") -> Any: ...
    def assume_own_method(self, name: str) -> None: ...


class Proxy:
    __slots__ = ("_graph_node", "_recorder")

    def __init__(self, recorder: Recording, node: Node) -> None:
        self._recorder, self._graph_node = recorder, node


def node_of(proxy: Proxy) -> Node:
    return proxy._graph_node


def rebind(proxy: Proxy, node: Node) -> None:
    proxy._graph_node = node


def value_in(value: Any) -> Any:
    """A proxy's fake tensor or symbolic number. Anything else stands for itself."""
    return example(node_of(value)) if issubclass(type(value), Proxy) else value


class Number(Proxy):
    """A size that may differ between calls. To decide anything by it narrows those calls."""

    __slots__ = ()

    def __bool__(self) -> bool:
        return bool(value_in(self))

    def __index__(self) -> int:
        return operator.index(value_in(self))

    def __float__(self) -> float:
        return float(value_in(self))

    def __hash__(self) -> int:
        return hash(self._fixed())

    def __format__(self, style: str) -> str:
        return format(self._fixed(), style)

    def __repr__(self) -> str:
        return repr(self._fixed())

    def __neg__(self) -> Any:
        return self._recorder.record(operator.neg, self)

    def _fixed(self) -> float:
        return self.__index__() if type(value_in(self)) is torch.SymInt else self.__float__()


class Shape(tuple[Any, ...]):
    """A `torch.Size` that holds a `Number`."""

    def __getitem__(self, index: Any) -> Any:
        found = super().__getitem__(index)
        return Shape(found) if type(index) is slice else found

    def __add__(self, other: Any) -> "Shape":
        return Shape((*self, *other)) if isinstance(other, tuple) else NotImplemented

    def __repr__(self) -> str:
        return f"torch.Size({list(self)})"

    def numel(self) -> Any:
        return math.prod(self)


class TensorProxy(Proxy):
    __slots__ = ("_real_type",)

    def __init__(self, recorder: Recording, node: Node, kind: type = torch.Tensor) -> None:
        super().__init__(recorder, node)
        self._real_type = kind

    def __getattr__(self, name: str) -> Any:
        recorder = self._recorder
        if name.startswith("__"):
            raise AttributeError(name)
        recorder.assume_own_method(name)
        if name in _FACTS.split() or (name == "requires_grad" and torch.is_grad_enabled()):
            return getattr(value_in(self), name)
        if name == "shape":
            return recorder.question(self, "size")
        if name in _QUESTIONS.split():
            return functools.partial(recorder.question, self, name)
        if name == "item":
            return lambda: recorder.value_of(self)
        if name in ("T", "mT"):
            return recorder.record(getattr, self, name)
        is_step = name in _METHODS.split() or hasattr(torch.ops.aten, name)
        is_step = is_step and callable(getattr(torch.Tensor, name, None))
        require(is_step and name not in _UNFOLLOWED.split(), f"it uses Tensor.{name}")
        return functools.partial(recorder.record, name, self)

    def __bool__(self) -> bool:
        return bool(self._recorder.value_of(self))

    def __index__(self) -> int:
        return operator.index(self._recorder.value_of(self))

    def __len__(self) -> int:
        return operator.index(self.size(0))

    def __iter__(self) -> Any:
        return iter(self.unbind(0))

    def __repr__(self) -> NoReturn:
        raise Refusal("it prints a tensor")

    def __contains__(self, _: object) -> NoReturn:
        raise Refusal("it searches a tensor")


def real_type(proxy: TensorProxy) -> type:
    return proxy._real_type


def _tensor_step(name: str, function: Callable[..., Any], reflected: bool = False) -> None:
    def step(self: TensorProxy, *others: Any) -> Any:
        # `tensor == None` is no step.
        if name in ("__eq__", "__ne__") and (others[0] is None or type(others[0]) is str):
            return NotImplemented
        self._recorder.assume_own_method(name)
        return self._recorder.record(function, *((*others, self) if reflected else (self, *others)))

    setattr(TensorProxy, name, step)


def _number_step(name: str, step: Callable[[Number, Any], Any]) -> None:
    def method(self: Number, other: Any) -> Any:
        return step(self, other) if type(other) in (bool, int, float, Number) else NotImplemented

    setattr(Number, name, method)


def _add_operators(name: str) -> None:
    function = getattr(operator, f"__{name}__")
    _tensor_step(f"__{name}__", function)
    if name in _COMPARISONS.split():
        _number_step(f"__{name}__", lambda a, b: bool(function(value_in(a), value_in(b))))
    elif name in _ARITHMETIC.split():
        _tensor_step(f"__r{name}__", function, reflected=True)
        _tensor_step(f"__i{name}__", getattr(operator, f"__i{name}__"))
        _number_step(f"__{name}__", lambda a, b: a._recorder.record(function, a, b))
        _number_step(f"__r{name}__", lambda a, b: a._recorder.record(function, b, a))


for _name in f"{_ARITHMETIC} {_COMPARISONS} matmul neg pos abs invert getitem setitem".split():
    _add_operators(_name)
