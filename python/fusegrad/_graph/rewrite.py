"""What an operator tells the compile backend: where it fits a graph, and the calls to put there."""

import functools
import operator
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from enum import IntEnum, auto
from typing import Any, NamedTuple

import torch
from torch.fx import Graph, Node
from torch.fx.node import map_arg

from .._core.operator import Operator
from .spellings import operands, read, unwidened
from .torch_private import keeping_sizes_symbolic, without_fakes
from .values import KNOWN_VALUE, dtype_of, example, holds_tensors, is_float, is_tensor, tensors_in


class Builder:
    """Adds calls at the graph's insertion point, with the fake values that Inductor expects."""

    def __init__(
        self, graph: Graph, origin: Node, resolve: Callable[[Node], Node], trains: bool = False
    ) -> None:
        self._graph, self._origin, self._resolve, self._trains = graph, origin, resolve, trains
        self._fake_mode = next(tensors_in(example(origin))).fake_mode  # type: ignore[attr-defined]
        self.last_run: Node | None = None
        self.shared: list[Node] = []
        # Whether an operator that has the choice should save less, and compute more in backward.
        self.recompute = False

    def call(self, target: Callable[..., Any] | str, *arguments: Any, **keywords: Any) -> Node:
        """A string names a method of the first argument."""
        given: Any = map_arg((arguments, keywords), self._resolve)
        kind = "call_method" if isinstance(target, str) else "call_function"
        node = self._graph.create_node(kind, target, *given)
        function = getattr(torch.Tensor, target) if isinstance(target, str) else target
        fakes, named_fakes = map_arg(given, example)
        with self._fake_mode, keeping_sizes_symbolic(), torch.set_grad_enabled(self._trains):
            value = function(*fakes, **named_fakes)
        node.meta = {**self._origin.meta, "example_value": value}
        for key in ("unbacked_bindings", KNOWN_VALUE):
            node.meta.pop(key, None)
        return node

    def run(self, kind: type[Operator], **arguments: Any) -> Node:
        """Calls one of our operators."""
        self.last_run = self.call(kind.kernel.overload, *kind(**arguments).arguments().values())
        return self.last_run

    def share(self, node: Node) -> Node:
        """Marks a value without a gradient, which other rewrites may make by the same steps."""
        self.shared.append(node := self._resolve(node))
        return node

    def constant(self, value: torch.Tensor) -> Node:
        # From a GPU this is a copy, which a trial's fake mode would refuse.
        with without_fakes():
            listed = value.tolist()
        node = self.call(torch.tensor, listed, dtype=value.dtype, device=value.device)
        node.meta[KNOWN_VALUE] = value
        return self.share(node)

    def parts(self, count: int, call: Node) -> list[Node]:
        """The first `count` of a call's outputs."""
        return [self.call(operator.getitem, call, index) for index in range(count)]

    def size(self, node: Node, dim: int) -> int | Node:
        size = example(node).shape[dim]
        return size if isinstance(size, int) else self.call("size", node, dim)

    def sum(self, a: int | Node, b: int | Node) -> int | Node:
        return a + b if isinstance(a, int) and isinstance(b, int) else self.call(operator.add, a, b)

    def cast(self, node: Node, dtype: torch.dtype) -> Node:
        node = self._resolve(node)
        return node if dtype_of(node) == dtype else self.call("to", node, dtype)


@dataclass(eq=False)
class Rewrite:
    """`build` computes the values of `replaces` from those of `reads`."""

    operator: str
    replaces: Sequence[Node]
    reads: Sequence[Node | None]
    build: Callable[[Builder], Sequence[Node]]
    # Why the operator cannot stand in.
    mismatch: str | None = None
    # Why it would gain nothing. It is asked only of a safe rewrite, whose tensors are plain.
    no_gain: Callable[[], str | None] = lambda: None
    # Whether the results are views of the tensor that it reads.
    makes_views: bool = False
    # Steps that it repeats, and that stay for their other users.
    repeats: Sequence[Node] = ()
    # Whether other rewrites must leave those alone, since they too will go or be put off.
    reserves_repeats: bool = False
    # Those of them, in order, that stay only because the graph returns the last.
    late_steps: Sequence[Node] = ()
    # Whether it takes a dropout mask from fusegrad's random stream in place of PyTorch's.
    draws: bool = False
    # Whether it lays its result out as the model did, though that is not in rows.
    keeps_layout: bool = False
    # Whether it gives a table a sparse gradient, for whose size backward waits.
    is_sparse: bool = False
    # Whether it counts on PyTorch's flash attention, which the model might switch off.
    needs_flash: bool = False

    @functools.cached_property
    def inputs(self) -> list[Node]:
        return [node for node in self.reads if node is not None]

    @functools.cached_property
    def covered(self) -> set[Node]:
        """The nodes from the inputs to the results, the results included."""
        found: set[Node] = set()
        pending = list(self.replaces)
        while pending:
            node = pending.pop()
            if node not in found and node not in self.inputs and holds_tensors(node):
                found.add(node)
                pending += operands(node)
        return found

    @functools.cached_property
    def removed(self) -> set[Node]:
        """The values that will no longer exist. An input's cast may stay for its other users."""
        inner = self.covered.difference(self.replaces, self.repeats)
        return {node for node in inner if unwidened(node) not in self.inputs}


class NearMiss(Exception):
    """Raised while a pattern is read. Its message names the step that the operator cannot take."""


class Stage(IntEnum):
    """Each goes over the whole graph in turn, so an earlier one has the first claim on a node."""

    ATTENTION = auto()
    LAYERS = auto()
    NORMS = auto()
    LOSSES = auto()
    DOTS = auto()
    ROTATIONS = auto()
    SINGLE_STEPS = auto()


# The rewrites of a round are in the graph before the next round's patterns look at it.
ROUNDS = ([Stage.ATTENTION], [Stage.LAYERS], [each for each in Stage if each > Stage.LAYERS])


class Pattern(NamedTuple):
    # The names of its rewrites, as `explain` shows them and `fusegrad.skip` takes them.
    operators: tuple[str, ...]
    # The rewrites at a node, best first.
    find: Callable[[Node], Iterable[Rewrite]]
    stage: Stage = Stage.SINGLE_STEPS
    # Of the patterns of one stage that fit a node, the higher is tried first.
    priority: int = 0
    # For a node that none of its rewrites covers: why not, if it nearly fits.
    near_miss: Callable[[Node], str | None] | None = None


def same_call(node: Node, kind: type[Operator]) -> Iterator[Rewrite]:
    """Replaces a call of an ATen operator by ours, which has the same name and arguments."""
    target = kind.kernel.overload
    name = target.overloadpacket.__name__
    if (call := read(node, name)) and is_float(node):
        arguments = list(vars(call).values())
        reads = [each for each in arguments if is_tensor(each)]
        yield Rewrite(name, [node], reads, lambda builder: [builder.call(target, *arguments)])
