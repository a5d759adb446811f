"""What each node changes besides making its value, which limits how far a read may move."""

import bisect
from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import Any, cast

from torch.fx import Graph, GraphModule, Node
from torch.fx.node import map_arg

from .memo import once, remembering
from .spellings import called, is_in_place, overwrites_temporary, read, spelled_name
from .torch_private import is_plain_fake, is_random, output_keywords, writes_arguments
from .values import example, is_tensor, tensors_in

# These update an argument, though their names do not say so.
_WRITERS = ("batch_norm", "native_batch_norm", "instance_norm")
_RESHAPERS = "t transpose swapaxes swapdims squeeze unsqueeze resize resize_as as_strided set"
# Calls without a value that no operator here depends on; casts are explicit in every rewrite.
_HARMLESS = ("autocast", "assert", "_check", "log_api_usage", "setitem")
_CALLS_BACK = ("grad", "backward", "register_hook", "retain_grad")
# Stands for the memory of a tensor whose storage is unknown.
_EVERYTHING = "everything"
# Stands for that of all arguments, which may share it in a later call.
_ARGUMENTS = "arguments"


def module_of(graph: Graph) -> GraphModule:
    return cast(GraphModule, graph.owning_module)


def subgraphs(module: GraphModule, node: Node) -> list[GraphModule]:
    """The graphs that `node` runs, as a checkpoint does."""
    named = [each.target for each in node.all_input_nodes if each.op == "get_attr"]
    found = [getattr(module, str(name), None) for name in named]
    return [each for each in found if isinstance(each, GraphModule)]


def _has_writes(module: GraphModule, known: dict[GraphModule, bool]) -> bool:
    if module not in known:
        with remembering(module.graph):
            known[module] = any(_written(module, node, known) for node in module.graph.nodes)
    return known[module]


def _written(module: GraphModule, node: Node, known: dict[GraphModule, bool]) -> list[Any]:
    """The arguments that it may write to. `known` says which subgraphs write."""
    if node.op in ("placeholder", "get_attr", "output"):
        return []
    if overwrites_temporary(node):
        return []
    name, by_schema = spelled_name(node), writes_arguments(node.target)
    if inner := subgraphs(module, node):
        writes = any(_has_writes(graph, known) for graph in inner)
    elif name is None:
        writes = by_schema is not False
    elif name in ("setitem", "__setitem__") or is_in_place(node):
        return [node.args[0]] if node.args else node.all_input_nodes
    else:
        lookup = read(node, name) if name.startswith("functional_embedding") else None
        renormalises = lookup is not None and lookup.max_norm is not None
        has_out = bool(node.kwargs.keys() & {"out", *output_keywords(node.target)})
        writes = by_schema or name in _WRITERS or has_out or renormalises
    return node.all_input_nodes if writes else []


def is_pure(node: Node) -> bool:
    """Whether it only makes a value: it writes, draws and asserts nothing, and names no size."""
    name = spelled_name(node)
    if name is None or example(node) is None or node.meta.get("unbacked_bindings"):
        return False
    has_effect = is_random(name) or name in _CALLS_BACK
    return not has_effect and not _written(module_of(node.graph), node, {})


def _changes_mode(node: Node) -> bool:
    """Such as turning gradients off, or switching streams."""
    if node.op != "call_function" or example(node) is not None or spelled_name(node) == "getitem":
        return False
    return not any(word in called(node) for word in _HARMLESS)


class Effects:
    """The order, writes and changes of mode of a graph, before any rewrite."""

    def __init__(self, module: GraphModule) -> None:
        self.nodes: list[Node] = list(module.graph.nodes)
        self.place = {node: index for index, node in enumerate(self.nodes)}
        inputs = (node for node in self.nodes if node.op in ("placeholder", "get_attr"))
        self._inputs = self.storages(inputs) - {_EVERYTHING}
        # The places of the writes to each storage, in order.
        self._writes: defaultdict[object, list[int]] = defaultdict(list)
        known: dict[GraphModule, bool] = {}
        for place, node in enumerate(self.nodes):
            for memory in self._with_arguments(self.storages(_written(module, node, known))):
                self._writes[memory].append(place)
        names = {f"{name}_" for name in _RESHAPERS.split()}
        self._reshapers = {id(example(n)): n for n in self.nodes if spelled_name(n) in names}
        self._dual_levels = [self.place[n] for n in self.nodes if "dual_level" in called(n)]
        self._mode_changes = [self.place[node] for node in self.nodes if _changes_mode(node)]
        self.returned = self.storages(self.nodes[-1].all_input_nodes)

    @staticmethod
    def storages(arguments: Iterable[Any]) -> set[object]:
        """The storages behind the arguments. A view has the same one as its base."""
        return {
            each.untyped_storage() if is_plain_fake(each) and is_tensor(each) else _EVERYTHING
            for each in tensors_in(map_arg(list(arguments), example))
        }

    def _with_arguments(self, memory: set[object]) -> set[object]:
        return memory | {_ARGUMENTS} if memory & self._inputs else memory

    def _first_between(self, places: Sequence[int], start: int, end: int) -> Node | None:
        index = bisect.bisect_left(places, start)
        return self.nodes[places[index]] if index < len(places) and places[index] <= end else None

    def writer_between(self, nodes: Iterable[Node], start: int, end: int) -> Node | None:
        """The first call that may write to one of `nodes`, directly or through an alias."""
        memory = self._with_arguments(self.storages(nodes)) | {_EVERYTHING}
        firsts = (self._first_between(self._writes[each], start, end) for each in memory)
        return min(filter(None, firsts), key=self.place.__getitem__, default=None)

    def is_written_after(self, node: Node, place: int) -> bool:
        """Whether its memory is written after the step at `place`, as autograd would notice."""
        return any(self._writes[each][-1:] > [place] for each in self.storages([node]))

    def in_forward_mode(self, place: int) -> bool:
        return bool(self._dual_levels) and self._dual_levels[0] < place < self._dual_levels[-1]

    def reshaper(self, nodes: Iterable[Node]) -> Node | None:
        """A call that changes the shape of one in place. The recorded shapes are then the last."""
        return next(filter(None, (self._reshapers.get(id(example(n))) for n in nodes)), None)

    def mode_change_between(self, start: int, end: int) -> Node | None:
        return self._first_between(self._mode_changes, start, end)


@once
def _effects_from(first: Node) -> Effects:
    return Effects(module_of(first.graph))


def changes_later(node: Node) -> bool:
    """Whether a later step writes to it, so that its own step no longer says what it holds."""
    effects = _effects_from(next(iter(node.graph.nodes)))
    return effects.is_written_after(node, effects.place[node])


def effects_of(module: GraphModule) -> Effects:
    """The module's `Effects`, for a caller that is not inside `remembering`."""
    with remembering(module.graph):
        return Effects(module)
