"""One run of a module's code on fake tensors, which gives a graph or a reason why there is none."""

import operator
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import SymInt, Tensor
from torch.fx import Node
from torch.nn import Module

from ..._graph.effects import Effects
from ..._graph.values import KNOWN_BITS, KNOWN_VALUE, is_tensor, trains
from ..refusal import Refusal, require
from ..stand_ins import behind, is_stand_in
from .calls import Call, mapped
from .graphs import erase_unused, settle_sizes
from .guards import Guards
from .inputs import History, Signature, holds_bits, is_plain, may_be_a_mask, symbolic_strides
from .library import Library
from .objects import ModelSandbox, Setting
from .proxies import Number, Proxy, TensorProxy, node_of
from .recorder import Recorder, is_literal

UNKNOWN_STEP = "it takes a step that patch does not know"
Override = Callable[[Setting], Any]
as_it_is: Override = operator.attrgetter("value")


@dataclass
class Result:
    """Stands for one of the graph's results, in the containers that the code returns."""

    position: int


class Trace:
    """In a `trial` the arguments are made up, so no operator runs, and all is on the CPU."""

    def __init__(
        self,
        kind: type,
        module: Module,
        call: Call,
        history: History,
        override: Override = as_it_is,
        trial: bool = False,
        switched: bool = False,
    ) -> None:
        self.call, self.guards, self._history, self._trial = call, Guards(), history, trial
        self.recorder = Recorder(self.guards, lambda each: self.sandbox.contents(each))
        library = Library(self.recorder, self.guards, trial, switched)
        self.sandbox: ModelSandbox = ModelSandbox(
            module, self.guards, library, self._tensor, override
        )
        # The position of each tensor among the arguments and then the places, and its key.
        self.positions: dict[Node, int] = {}
        self.keys: dict[Node, object] = {}
        # The call's integers, and then the sizes and strides of the tensors at `dynamic`.
        self.numbers: list[Node] = []
        self._dynamic: list[int] = []
        self._proxies: dict[int, TensorProxy] = {}
        self.reason: str | None = None
        self.returned: Any = None
        try:
            self._run(kind)
        except Refusal as refusal:
            self.reason = str(refusal)
        except Exception as error:  # Foreign code may fail on a proxy in any way.
            first_line = str(error).strip().partition("\n")[0]
            self.reason = f"{UNKNOWN_STEP} ({first_line})"

    def tensors(self) -> list[Tensor]:
        return [*self.call.tensors, *self.guards.tensors()]

    def signature(self) -> Signature:
        return Signature(self.tensors(), self._dynamic)

    def overwritable(self) -> set[object]:
        """The storages that the caller or the model holds, and may change before backward."""
        results = next(iter(reversed(self.recorder.graph.nodes))).all_input_nodes
        if not any(trains(node) for node in results if is_tensor(node)):
            return set()
        held = (node for node in self.positions if type(self.recorder.real[node]) is Tensor)
        return Effects.storages([*held, *results]) - self.recorder.saved

    def _run(self, kind: type) -> None:
        integers = [self._integer(*each) for each in enumerate(self.call.integers)]
        tensors = [self._tensor(each) for each in self.call.tensors]
        args, kwargs = self.call.with_values(
            tensors.__getitem__,
            integers.__getitem__,
            lambda value: self.sandbox.admit(value, f"its {type(value).__name__}"),
        )
        before = mapped(id, (args, kwargs))
        returned = self.sandbox.run_model(kind, args, kwargs)
        require(mapped(id, (args, kwargs)) == before, "it changes a container that it is given")
        require(all(map(is_plain, self.tensors())), "it holds a tensor that is not a plain one")
        results: list[Node] = []

        def result(value: Any) -> Any:
            if issubclass(type(value), Proxy):
                results.append(node_of(value))
                return Result(len(results) - 1)
            if is_stand_in(value) and not behind(value).bound:
                return behind(value).value
            require(is_literal(value), f"it returns a {type(value).__name__}")
            return value

        self.returned, graph = mapped(result, returned), self.recorder.graph
        graph.output(tuple(results))
        settle_sizes(graph)
        # Only Python may have used a measure, but each call must take it again.
        measured = {each.node for each in self.recorder.measures.values()}
        erase_unused(graph, set(graph.nodes) - measured)

    def _number(self, size: Any, value: int) -> Node:
        self.numbers.append(self.recorder.placeholder(size, value))
        return self.numbers[-1]

    def _integer(self, position: int, value: int) -> Any:
        (varies,) = self._history.varying((self.call.form, -1 - position), [value], False)
        size = self.recorder.mode.symbol(value) if varies and value > 1 else value
        node = self._number(size, value)
        return Number(self.recorder, node) if type(size) is SymInt else value

    def _position(self, tensor: Tensor) -> tuple[int, object]:
        ids, given = list(map(id, self.tensors())), len(self.call.tensors)
        if id(tensor) not in ids:
            self.guards.entry({None: tensor}, None)
            return len(ids), id(tensor)
        index = ids.index(id(tensor))
        if index < given:
            return index, (self.call.form, index)
        return index, (id(self.guards.holders[index - given]), self.guards.names[index - given])

    def _tensor(self, tensor: Tensor) -> TensorProxy:
        if id(tensor) in self._proxies:
            return self._proxies[id(tensor)]
        position, key = self._position(tensor)
        require(
            self._trial or is_plain(tensor), f"it meets a {type(tensor).__name__} that is not plain"
        )
        is_mask = may_be_a_mask(tensor)
        is_shared = is_mask and tensor.numel() == tensor.shape[-1] ** 2
        # An argument's first size is nearly always that of a batch.
        is_batch = position < len(self.call.tensors) and tensor.dim() > 0 and not is_shared
        varying = self._history.varying(key, tensor.shape, is_batch and not self._trial)
        symbol = self.recorder.mode.symbol
        sizes = [symbol(n) if each else n for n, each in zip(tensor.shape, varying, strict=True)]
        strides = symbolic_strides(tensor, sizes, symbol)
        if any(varying):
            self._dynamic.append(position)
            for pair in zip((*sizes, *strides), (*tensor.shape, *tensor.stride()), strict=True):
                self._number(*pair)
        device = "cpu" if self._trial else tensor.device
        with self.recorder.mode:
            fake = torch.empty_strided(sizes, strides, dtype=tensor.dtype, device=device)
        # Otherwise its views would claim a gradient that no later step has.
        fake.requires_grad_(tensor.requires_grad and torch.is_grad_enabled())
        node = self.recorder.placeholder(fake, tensor)
        if is_shared and not any(varying) and self._history.is_steady(key):
            node.meta[KNOWN_VALUE] = tensor.to(device)
        elif is_mask and tensor.is_floating_point() and holds_bits(tensor):
            node.meta[KNOWN_BITS] = True
        self.positions[node], self.keys[node] = position, key
        self._proxies[id(tensor)] = TensorProxy(self.recorder, node, type(tensor))
        return self._proxies[id(tensor)]
