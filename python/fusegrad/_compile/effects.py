"""What each node changes besides making its value, which limits how far a read may move."""

from collections.abc import Iterable
from typing import Any

from torch.fx import GraphModule, Node
from torch.fx.node import map_arg

from .spellings import called, is_in_place, overwrites_temporary, read, spelled_name
from .torch_private import is_plain_fake, output_keywords, writes_arguments
from .values import example, is_tensor, tensors_in

# These update an argument, though their names do not say so.
_WRITERS = ("batch_norm", "instance_norm", "embedding_bag")
_RESHAPERS = "t transpose swapaxes swapdims squeeze unsqueeze resize resize_as as_strided set"
# Calls without a value that no operator here depends on; casts are explicit in every rewrite.
_HARMLESS = ("autocast", "assert", "_check", "log_api_usage", "setitem")
# Stands for the memory of a tensor whose storage is unknown.
_EVERYTHING = "everything"


def subgraphs(module: GraphModule, node: Node) -> list[GraphModule]:
    """Those that a node such as a checkpoint runs."""
    named = [each.target for each in node.all_input_nodes if each.op == "get_attr"]
    found = [getattr(module, str(name), None) for name in named]
    return [each for each in found if isinstance(each, GraphModule)]


def _written(module: GraphModule, node: Node) -> list[Any]:
    """The arguments that it may write to."""
    if node.op in ("placeholder", "get_attr", "output"):
        return []
    if is_in_place(node) and overwrites_temporary(node):
        return []
    name, by_schema = spelled_name(node), writes_arguments(node.target)
    if inner := subgraphs(module, node):
        writes = any(_written(graph, each) for graph in inner for each in graph.graph.nodes)
    elif name is None:
        writes = by_schema is not False
    elif name in ("setitem", "__setitem__") or is_in_place(node):
        return [node.args[0]] if node.args else node.all_input_nodes
    else:
        lookup = read(node, "functional_embedding")
        renormalises = lookup and lookup.max_norm is not None
        has_out = bool(node.kwargs.keys() & {"out", *output_keywords(node.target)})
        writes = by_schema or name in _WRITERS or has_out or renormalises
    return node.all_input_nodes if writes else []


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
        self._writes = {
            node: found for node in self.nodes if (found := self.storages(_written(module, node)))
        }
        self._dual_levels = [self.place[n] for n in self.nodes if "dual_level" in called(n)]
        self._mode_changes = [node for node in self.nodes if _changes_mode(node)]
        self.returned = self.storages(self.nodes[-1].all_input_nodes)

    @staticmethod
    def storages(arguments: Iterable[Any]) -> set[object]:
        """Those behind the arguments, which their views share."""
        return {
            each.untyped_storage() if is_plain_fake(each) and is_tensor(each) else _EVERYTHING
            for each in tensors_in(map_arg(list(arguments), example))
        }

    def writers(self, nodes: Iterable[Node]) -> list[Node]:
        """The calls that may write to one of `nodes`, directly or through an alias."""
        memory = self.storages(nodes) | {_EVERYTHING}
        # Arguments may share memory in a later call, though they did not in the traced one.
        if memory & self._inputs:
            memory |= self._inputs
        return [node for node, written in self._writes.items() if written & memory]

    def is_written_after(self, node: Node, place: int) -> bool:
        """As autograd would notice in the traced call, had `node` been saved there."""
        memory, writes = self.storages([node]), self._writes.items()
        return any(self.place[writer] > place and written & memory for writer, written in writes)

    def in_forward_mode(self, place: int) -> bool:
        return any(self._dual_levels[0] < place < each for each in self._dual_levels)

    def reshaper(self, nodes: Iterable[Node]) -> Node | None:
        """A call that changes the shape of one in place. The recorded shapes are then the last."""
        values = {id(example(node)) for node in nodes}
        names = [f"{name}_" for name in _RESHAPERS.split()]
        found = (n for n in self.nodes if id(example(n)) in values and spelled_name(n) in names)
        return next(found, None)

    def first_between(self, candidates: Iterable[Node], start: int, end: int) -> Node | None:
        return next((node for node in candidates if start <= self.place[node] <= end), None)

    def mode_change_between(self, start: int, end: int) -> Node | None:
        return self.first_between(self._mode_changes, start, end)
