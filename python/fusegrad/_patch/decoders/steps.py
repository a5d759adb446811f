"""Records a short `forward` as a list of calls. Children stay whole, hooks and all."""

import dis
import functools
import itertools
import operator
from collections.abc import Callable, Iterator
from types import CodeType
from typing import Any, NamedTuple

import torch
from torch.nn import Module

from ..._layers.interception import builtin_functions, is_own_function
from ..._ops.gated import GELUS, activate
from ..assumptions import Assumptions, is_constant
from ..bytecode import objection
from ..refusal import Refusal, require
from ..stand_ins import Real
from ..symbols import assume_own_method, refusing
from .calling import CallingSandbox

# None of these changes a tensor.
_METHODS = ("chunk", "clamp", "contiguous", "float", "sigmoid", "split", "to", "type_as")
_FUNCTIONS = ("chunk", "clamp", "sigmoid", "split")
_GELU = torch.nn.functional.gelu


class Step(NamedTuple):
    """One recorded call, whose arguments are constants and `Value`s."""

    function: Callable[..., Any]
    args: tuple[Any, ...]
    kwargs: dict[str, Any]

    def inputs(self) -> list["Value"]:
        return [each for each in (*self.args, *self.kwargs.values()) if type(each) is Value]


def call_child(module: Module, source: Any, /, *args: Any, **kwargs: Any) -> Any:
    return source(module)(*args, **kwargs)


def _call_method(name: str, tensor: Any, /, *args: Any, **kwargs: Any) -> Any:
    return getattr(tensor, name)(*args, **kwargs)


def _operator(function: Callable[..., Any], is_reflected: bool = False) -> Callable[..., Any]:
    def method(value: "Value", other: object) -> "Value":
        return value._recorder.add(function, *((other, value) if is_reflected else (value, other)))

    return method


class Value:
    """The module, its input or a step's result. The code can learn nothing about it."""

    def __init__(self, recorder: "Recorder") -> None:
        self._recorder = recorder
        # How many tensors it holds, if it is the result of `chunk`.
        self._parts = 0

    def __getattr__(self, name: str) -> Any:
        if name == "dtype":
            return self._recorder.add(getattr, self, name)
        if name == "mul":
            assume_own_method(self._recorder.assumptions, name)
            return functools.partial(self._recorder.multiply, self)
        require(name in _METHODS, f"it uses Tensor.{name}")
        return functools.partial(self._recorder.method, name, self)

    def __iter__(self) -> Iterator["Value"]:
        require(self._parts, "it unpacks something other than the result of chunk")
        return iter([self[index] for index in range(self._parts)])

    __mul__, __rmul__ = _operator(operator.mul), _operator(operator.mul, True)
    __add__, __radd__ = _operator(operator.add), _operator(operator.add, True)
    __sub__, __rsub__ = _operator(operator.sub), _operator(operator.sub, True)
    __truediv__, __getitem__ = _operator(operator.truediv), _operator(operator.getitem)
    # Without these Python would turn `x *= y`, which changes a tensor, into `x * y`.
    __iadd__ = __isub__ = __imul__ = __itruediv__ = refusing("it changes a tensor in place")
    __bool__ = __len__ = __contains__ = __eq__ = __ne__ = __hash__ = __repr__ = __format__ = (
        refusing("it looks at a tensor")
    )


def _is_fixed(value: object) -> bool:
    if type(value) is slice:
        return is_constant((value.start, value.stop, value.step))
    if type(value) is tuple:
        return all(map(_is_fixed, value))
    return value is ... or is_constant(value)


@functools.lru_cache(maxsize=256)
def _objection(code: CodeType) -> str | None:
    """Also objects to `is None` on a result: a child may return None, but a `Value` is not."""
    for before, step in itertools.pairwise(
        each for each in dis.get_instructions(code) if each.opname != "LOAD_CONST"
    ):
        is_test = step.opname == "IS_OP" or step.opname.endswith("_NONE")
        if is_test and before.opname not in ("LOAD_ATTR", "LOAD_GLOBAL"):
            return "tests whether a computed value is None"
    return objection(code)


class Recorder(CallingSandbox):
    """`values` has the module, its input and then the result of each of the `steps`."""

    objection = staticmethod(_objection)

    def __init__(self, module: Module, assumptions: Assumptions) -> None:
        super().__init__(module, assumptions, self._recording, lambda _: None)
        self.assumptions = assumptions
        self.steps: list[Step] = []
        self.values = [Value(self), Value(self)]
        # Why children without parameters were not read as activations.
        self.doubts: list[str] = []

    def add(self, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Value:
        are_known = all(
            type(each) is Value or _is_fixed(each) for each in (*args, *kwargs.values())
        )
        require(are_known, "it computes with a parameter or an object of its own")
        return self._append(Step(function, args, kwargs))

    def method(self, name: str, tensor: Value, /, *args: Any, **kwargs: Any) -> Value:
        result = self.add(_call_method, name, tensor, *args, **kwargs)
        if name == "chunk":
            result._parts = args[0] if args else kwargs["chunks"]
        return result

    def multiply(self, input: Value, other: Value) -> Value:
        return self.add(operator.mul, input, other)

    def call(self, real: Real, /, *args: Any, **kwargs: Any) -> Any:
        child = real.value
        if not issubclass(type(child), Module):
            return super().call(real, *args, **kwargs)
        if next(child.parameters(), None) is None:
            count = len(self.steps)
            try:
                result = super().call(real, *args, **kwargs)
                is_one = [step.function for step in self.steps[count:]] == [activate]
                require(is_one and result is self.values[-1], "it is no single call of one")
                return result
            except Exception as error:  # It is then called as it is.
                self.doubts.append(f"{real.label} is not read as SiLU or GELU: {error}")
                del self.steps[count:], self.values[count + 2 :]
        result = self.add(call_child, *args, **kwargs)
        self.steps[-1] = Step(call_child, (self.values[0], real.source, *args), kwargs)
        return result

    def _append(self, step: Step) -> Value:
        self.steps.append(step)
        self.values.append(Value(self))
        return self.values[-1]

    def _recording(self, function: Any) -> Callable[..., Any] | None:
        if is_own_function(function, "silu"):
            return self._silu
        if is_own_function(function, "dropout"):
            return functools.partial(self._dropout, function)
        if function is _GELU and type(function) is type(builtin_functions.mul):
            return lambda input, approximate="none": self.add(activate, input, GELUS[approximate])
        if function is builtin_functions.mul:
            return self.multiply
        for name in _FUNCTIONS:
            if function is getattr(builtin_functions, name):
                assume_own_method(self.assumptions, name)
                return functools.partial(self.method, name)
        return None

    def _silu(self, input: Value, inplace: bool = False) -> Value:
        if inplace:
            raise Refusal("it changes a tensor in place")
        return self.add(activate, input, "silu")

    def _dropout(
        self,
        dropout: Any,
        input: Value,
        p: float = 0.5,
        training: bool = True,
        inplace: bool = False,
    ) -> Value:
        require(not inplace, "it changes a tensor in place")
        return self.add(dropout, input, p, training)


class Program:
    """Runs steps again, and lets go of each value after its last use.

    `made` has the value of the module, of its input and of each step.
    """

    def __init__(self, steps: list[Step], made: list[Value], returned: Value) -> None:
        place = {id(value): index for index, value in enumerate(made)}
        last_use = {id(each): index for index, step in enumerate(steps) for each in step.inputs()}
        last_use.pop(id(returned), None)

        def slot(each: Any) -> tuple[int, Any]:
            return (place[id(each)], None) if type(each) is Value else (-1, each)

        self._returned = place[id(returned)]
        self._calls = [
            (
                step.function,
                [*map(slot, step.args)],
                {name: slot(each) for name, each in step.kwargs.items()},
                [place[key] for key, last in last_use.items() if last == index],
            )
            for index, step in enumerate(steps)
        ]

    def __call__(self, module: Module, input: Any) -> Any:
        values = [module, input]
        for function, args, kwargs, spent in self._calls:
            values.append(
                function(
                    *[each if at < 0 else values[at] for at, each in args],
                    **{name: each if at < 0 else values[at] for name, (at, each) in kwargs.items()},
                )
            )
            for at in spent:
                values[at] = None
        return values[self._returned]
