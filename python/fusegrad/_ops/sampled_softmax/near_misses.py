"""Says which step keeps a softmax of looked-up dots from being fusegrad's sampled softmax."""

from collections.abc import Iterator

from torch.fx import Node

from ..._graph.memo import from_first_node
from ..._graph.rewrite import NearMiss
from ..._graph.source import mention
from ..._graph.spellings import name_of, operands, read, subject, value_readers
from ..._graph.values import is_float, is_last_dim
from .arguments import losses_of
from .recognition.candidates import candidates_in
from .recognition.logits import is_looked_up_dots, is_step
from .recognition.softmaxes import Softmax, softmax_at

_SOFTMAXES = ("log_softmax", "logsumexp", "cross_entropy")
_MOST_STEPS = 3


@from_first_node
def _comes_from_lookup(node: Node) -> bool:
    """Whether only steps on single elements lie between it and a lookup's dots."""
    if not is_float(node):
        return False
    return is_looked_up_dots(node) or (
        is_step(node) and any(map(_comes_from_lookup, operands(node)))
    )


def _following(node: Node, steps: int = _MOST_STEPS) -> Iterator[Node]:
    yield node
    for user in value_readers(node)[:2] if steps else ():
        yield from _following(user, steps - 1)


def _reason(node: Node, name: str) -> str | None:
    if softmax := next(filter(None, map(softmax_at, _following(node))), None):
        losses_of(softmax)
        return None
    call = read(node, name)
    if not call or name == "cross_entropy" or not is_last_dim(call.dim, call.input):
        return f"{mention(node)} is not a plain softmax over the last dimension"
    candidates_in(Softmax([call.input]))
    return f"what follows {mention(node)} is not the loss of the first column alone"


def near_miss(node: Node) -> str | None:
    """For a node that no sampled softmax covers: why not, if it looks like the softmax of one."""
    name = name_of(node)
    if name not in _SOFTMAXES or not _comes_from_lookup(subject(node)):
        return None
    try:
        return _reason(node, name)
    except NearMiss as miss:
        return str(miss)
