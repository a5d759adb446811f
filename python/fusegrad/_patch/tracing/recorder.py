"""Takes the traced code's steps on fake tensors, and writes them down as Dynamo would."""

import functools
import operator
import sys
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import SymFloat, SymInt, Tensor
from torch.autograd.graph import saved_tensors_hooks
from torch.fx import Graph, Node
from torch.fx.node import map_arg

from ..._graph.values import example, is_tensor, tensors_in
from ..._layers.interception import is_own_method
from ..assumptions import ABSENT, is_constant
from ..refusal import Refusal, require
from ..sandbox import Globals
from ..stand_ins import behind, is_stand_in
from .graphs import DRAWS, HAS_EFFECT, INDEXES, ancestors, extracted, memory_of
from .guards import Guards
from .proxies import Number, Proxy, Shape, TensorProxy, node_of, rebind
from .torch_private import FakeMode, expression, writes_so_far

_OPTIONS = (torch.memory_format, torch.layout, type(...))


def is_literal(value: object) -> bool:
    return is_constant(value) or type(value) in _OPTIONS


class Measure(NamedTuple):
    """Integers that each call reads from a tensor before the graph runs."""

    node: Node
    read: Callable[[Tensor], Sequence[Any]]
    sizes: list[Any]
    # A step whose value `read` gives after the integers, since it has that at hand.
    makes: Node | None


def _only_value(tensor: Tensor) -> tuple[int]:
    return (int(tensor.item()),)


def _save(storages: set[object], fake: Tensor) -> Tensor:
    """Autograd holds this where the collector cannot see, so it must not lead to the model."""
    storages.update([fake.untyped_storage()] if is_tensor(fake) else [])
    return fake.detach()


def _traced_line() -> str:
    frame: Any = sys._getframe()
    while frame and type(frame.f_globals) is not Globals:
        frame = frame.f_back
    lines: list[str] = []
    while frame and len(lines) < 2:
        if type(frame.f_globals) is Globals:
            lines.insert(0, f'File "{frame.f_code.co_filename}", line {frame.f_lineno}')
        frame = frame.f_back
    return "\n".join(lines)


class Recorder:
    """`contents` gives a local copy of a container that a stand-in hides, or refuses."""

    def __init__(self, guards: Guards, contents: Callable[[Any], Any]) -> None:
        self.graph, self.mode = Graph(), FakeMode()
        # Each placeholder's value in the traced call.
        self.real: dict[Node, Any] = {}
        self.measures: dict[tuple[Node, object], Measure] = {}
        # The storages that the steps change, and those that they keep for backward.
        self.written: set[object] = set()
        self.saved: set[object] = set()
        self._guards, self._contents = guards, contents
        self._sizes: dict[object, Node] = {}
        self._given: set[object] = set()
        self._last_input: Node | None = None

    def placeholder(self, fake: Any, real: Any = None) -> Node:
        """One without a real value is not known until the measures have been read."""
        graph, last = self.graph, self._last_input
        with graph.inserting_after(last) if last else graph.inserting_before(None):
            node = self._last_input = graph.placeholder("given")
        node.target, node.meta["example_value"] = node.name, fake
        self._given |= memory_of(node)
        if real is not None:
            self.real[node] = real
        if type(fake) is SymInt:
            self._sizes.setdefault(expression(fake), node)
        return node

    def assume_own_method(self, name: str) -> None:
        for kind in (Tensor, torch.nn.Parameter):
            method = self._guards.attribute(kind, name)
            is_own = method is ABSENT or is_own_method(method, name)
            require(is_own, f"Tensor.{name} has been replaced")

    def record(self, target: Any, /, *args: Any, **kwargs: Any) -> Any:
        """A string names a method of the first argument."""
        given: list[TensorProxy] = []
        args = self._argument(args, given)
        kwargs = {name: self._argument(each, given) for name, each in kwargs.items()}
        # PyTorch has no shape rules for the overloads that take a generator.
        named = {name: each for name, each in kwargs.items() if name != "generator"}
        fakes, named_fakes = map_arg((args, named), example)
        tensors = [example(node_of(each)) for each in given]
        before = list(map(writes_so_far, tensors))
        function = getattr(Tensor, target) if type(target) is str else target
        self.mode.drew = self.mode.had_effect = self.mode.indexed = False
        with self.mode, saved_tensors_hooks(functools.partial(_save, self.saved), Tensor.detach):
            value = function(*fakes, **named_fakes)
        node = self.add(target, args, kwargs, value)
        pairs = zip(given, tensors, before, strict=True)
        changed = [proxy for proxy, fake, count in pairs if writes_so_far(fake) != count]
        for proxy in changed:
            self.written |= memory_of(node_of(proxy))
        require(self.written.isdisjoint(self._given), "it changes an argument or its own state")
        node.meta[DRAWS], node.meta[INDEXES] = self.mode.drew, self.mode.indexed
        node.meta[HAS_EFFECT] = bool(changed) or self.mode.drew or self.mode.had_effect
        for proxy, fake in zip(given, tensors, strict=True):
            if value is fake:
                if changed:
                    rebind(proxy, node)
                return proxy
        return self._result(node, value)

    def add(self, target: Any, args: Any, kwargs: Any, value: Any) -> Node:
        kind = "call_method" if type(target) is str else "call_function"
        node = self.graph.create_node(kind, target, args, kwargs)
        node.meta.update(example_value=value, stack_trace=_traced_line())
        return node

    def question(self, tensor: TensorProxy, name: str, /, *args: Any, **kwargs: Any) -> Any:
        """Sizes come from the inputs' where they can, so that they keep no step alive."""
        node = node_of(tensor)
        answer = getattr(example(node), name)(*args, **kwargs)
        if not isinstance(answer, tuple):
            return self._size(answer, lambda: self.add(name, (node, *args), kwargs, answer))
        sizes = [
            self._size(each, functools.partial(self.add, name, (node, dim), {}, each))
            for dim, each in enumerate(answer)
        ]
        if name != "size":
            return tuple(sizes)
        return Shape(sizes) if Number in map(type, sizes) else torch.Size(sizes)

    def value_of(self, tensor: TensorProxy) -> Any:
        (size,) = self.measure(tensor, _only_value)
        return bool(size) if tensor.dtype == torch.bool else size

    def measure(
        self,
        tensor: TensorProxy,
        read: Callable[[Tensor], Sequence[Any]],
        source: Node | None = None,
    ) -> list[Any]:
        """The steps to the tensor will run before all others, and before any branch is checked.

        So none may have an effect, or take indices.
        With a `source`, `read` takes that in its place, and also makes the tensor.
        """
        node = node_of(tensor)
        steps = ancestors([node])
        is_early = all(
            not (each.meta.get(HAS_EFFECT) or each.meta.get(INDEXES))
            and (each.op != "placeholder" or each in self.real)
            and self.written.isdisjoint(memory_of(each))
            and not any(fake.is_floating_point() for fake in tensors_in(example(each)))
            for each in steps
        )
        require(is_early, "it looks at values that it has computed")
        if (node, read) not in self.measures:
            compute, inputs = extracted([source or node])
            values = read(compute(*map(self.real.get, inputs))[0])[: -1 if source else None]
            require(min(values) >= 0, "it reads a negative number from a tensor")
            sizes = [self.mode.symbol(each, index == 0) for index, each in enumerate(values)]
            nodes = [self.placeholder(each) for each in sizes]
            self.measures[node, read] = Measure(source or node, read, nodes, source and node)
        nodes = self.measures[node, read].sizes
        return [self._size(example(each), lambda each=each: each) for each in nodes]  # type: ignore[misc]

    def _size(self, size: Any, make: Callable[[], Node]) -> Any:
        if type(size) is not SymInt:
            return size
        formula = expression(size)
        if formula.is_number:
            return int(formula)
        if formula not in self._sizes:
            self._sizes[formula] = self._from_known(formula) or make()
        return Number(self, self._sizes[formula])

    def _from_known(self, formula: Any) -> Any:
        """A node or an integer, if it is a sum or product of known sizes. Else None."""
        if formula.is_Integer or formula in self._sizes:
            return int(formula) if formula.is_Integer else self._sizes[formula]
        parts = [self._from_known(each) for each in formula.args]
        if not (formula.is_Add or formula.is_Mul) or None in parts:
            return None
        step = operator.add if formula.is_Add else operator.mul
        return functools.reduce(
            lambda a, b: self.add(step, (a, b), {}, step(example(a), example(b))), parts[::-1]
        )

    def _argument(self, value: Any, tensors: list[TensorProxy]) -> Any:
        kind = type(value)
        if issubclass(kind, Proxy):
            if kind is TensorProxy:
                tensors.append(value)
            return node_of(value)
        if is_stand_in(value) and type(generator := behind(value).value) is torch.Generator:
            return self.add(lambda: generator, (), {}, generator)
        if is_stand_in(value):
            return self._argument(self._contents(value), tensors)
        if issubclass(kind, (tuple, list)):
            parts = [self._argument(each, tensors) for each in value]
            return parts if kind is list else tuple(parts)
        if kind is slice:
            return slice(*self._argument((value.start, value.stop, value.step), tensors))
        require(is_literal(value), f"it hands PyTorch a {kind.__name__}")
        return value

    def _result(self, node: Node, value: Any) -> Any:
        kind = type(value)
        if isinstance(value, Tensor):
            return TensorProxy(self, node)
        if kind is SymInt:
            return self._size(value, lambda: node)
        if kind is SymFloat:
            return Number(self, node)
        if isinstance(value, (tuple, list)):
            parts = (self.add(operator.getitem, (node, n), {}, v) for n, v in enumerate(value))
            return kind([self._result(each, example(each)) for each in parts])
        # Another library's operator may give something else for real tensors.
        if value is None or (is_literal(value) and not node.meta.get(HAS_EFFECT)):
            return value
        raise Refusal(f"it gets a {kind.__name__} from PyTorch")
