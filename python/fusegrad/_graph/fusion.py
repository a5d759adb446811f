"""Which steps Inductor would fuse, and a call to one of our kernels would keep apart."""

from collections.abc import Sequence

from torch.fx import Node

from .effects import Effects
from .memo import from_first_node, from_last_node, once
from .rewrite import Rewrite
from .source import mention
from .spellings import VIEWS, is_pointwise, name_of, readers
from .values import is_tensor, trains

_FUSED_BESIDE_POINTWISE = ("cast", "contiguous", "clone", "dropout", "cat", "sum", "mean", "gelu")


@once
def fuses(node: Node) -> bool:
    """Whether Inductor would compute it inside a neighbour's kernel."""
    name = name_of(node)
    if name is None or not is_tensor(node):
        return False
    if name in VIEWS and is_tensor(node.all_input_nodes[0]):
        # A reshape may have to copy.
        return Effects.storages([node]).isdisjoint(Effects.storages(node.all_input_nodes[:1]))
    return is_pointwise(node) or name in _FUSED_BESIDE_POINTWISE


@from_first_node
def _fused_producer(node: Node) -> Node | None:
    """The step that makes `node`, if its result need not reach memory."""
    if len(readers(node)) != 1:
        return None
    if fuses(node):
        return node
    is_view = name_of(node) in VIEWS and is_tensor(node.all_input_nodes[0])
    return _fused_producer(node.all_input_nodes[0]) if is_view else None


@from_last_node
def fused_reader(node: Node) -> Node | None:
    """A step that Inductor would fuse with the making of `node`, and that reads it or a view."""
    found = (
        fused_reader(user) if name_of(user) in VIEWS else user if fuses(user) else None
        for user in readers(node)
    )
    return next(filter(None, found), None)


@from_last_node
def _count_readers(node: Node) -> int:
    """Counts the steps that read `node` or one of its views."""
    return sum(_count_readers(user) if name_of(user) in VIEWS else 1 for user in readers(node))


@once
def _training_readers(node: Node) -> list[Node]:
    return [user for user in readers(node) if is_tensor(user) and trains(user)]


def lost_fusions(rewrite: Rewrite, rows: Sequence[Node]) -> list[str]:
    """The work that Inductor would do inside the norm's kernels, and must do apart beside ours."""
    lost = [mention(producer) for row in rows if (producer := _fused_producer(row))]
    result = rewrite.replaces[-1]
    if fused := fused_reader(result):
        lost.append(mention(fused))
    elif _count_readers(result) > 1 and trains(result):
        lost.append("the sum of its result's gradients")
    if trains(result) and any(user not in rewrite.covered for user in _training_readers(rows[0])):
        lost.append("the sum of its input's gradients")
    return lost
