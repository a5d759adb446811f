"""Whether a rewrite keeps the meaning of the graph, and where its calls go."""

from collections.abc import Iterable

from torch.fx import Node

from .._graph.effects import Effects
from .._graph.memo import once
from .._graph.rewrite import Rewrite
from .._graph.source import mention
from .._graph.spellings import called, is_in_place, operands, value_readers
from .._graph.torch_private import is_plain_fake
from .._graph.values import example, is_permuted, tensors_in

# These see a tensor's own gradient, which a rewrite may route past it.
_WATCHERS = ("register_hook", "retain_grad", "grad", "backward")


def position(rewrite: Rewrite, effects: Effects) -> int:
    """The place of the node that the calls follow: the first result, or an input that is later."""
    first_result = min(effects.place[node] for node in rewrite.replaces)
    return max(first_result, *(effects.place[node] for node in rewrite.inputs))


def waits(rewrite: Rewrite, effects: Effects) -> bool:
    """Whether its first result comes later than in the model."""
    return position(rewrite, effects) > min(effects.place[node] for node in rewrite.replaces)


def _use(node: Node, user: Node) -> str:
    how = "returned" if user.op == "output" else f"used by {mention(user)}"
    return f"the result of {mention(node)} is also {how}"


def _wrong_tensors(rewrite: Rewrite) -> str | None:
    tensors = list(tensors_in([example(node) for node in (*rewrite.inputs, *rewrite.covered)]))
    if not all(is_plain_fake(tensor) for tensor in tensors):
        return "a tensor is of a subclass, or inside a `torch.func` transform"
    own = [*rewrite.inputs, *rewrite.covered.difference(rewrite.repeats)]
    devices = {tensor.device for tensor in tensors_in([example(node) for node in own])}
    if len(devices) > 1:
        return "its tensors are on different devices"
    if (kind := devices.pop().type) not in ("cpu", "cuda"):
        return f"fusegrad has no kernels for {kind}"
    results = tensors_in([example(node) for node in rewrite.replaces])
    if not (rewrite.makes_views or rewrite.keeps_layout) and any(map(is_permuted, results)):
        return "its result is not laid out in rows, as fusegrad's would be"
    return None


def _reads_own_step(rewrite: Rewrite) -> str | None:
    """As in `y * sigmoid(y)` for a norm y, where the steps up to y would have to stay."""
    reached = {each for node in rewrite.covered for each in operands(node)}
    if reached.issuperset(rewrite.inputs) and rewrite.covered.issuperset(rewrite.replaces):
        return None
    return "one of its inputs is the result of one of its steps"


@once
def _watchers(node: Node) -> list[Node]:
    return [user for user in node.users if called(user) in _WATCHERS]


@once
def _users_in_order(node: Node) -> list[Node]:
    return sorted(node.users)


def _other_use(rewrite: Rewrite, effects: Effects) -> str | None:
    def first_outside(users: Iterable[Node]) -> Node | None:
        return next((user for user in users if user not in rewrite.covered), None)

    # A step stays for a user of its sizes or dtype, which is harmless unless one is in place.
    overwrites = any(map(is_in_place, rewrite.covered))
    for node in sorted(rewrite.covered, key=effects.place.__getitem__):
        users = node.users if overwrites else value_readers(node)
        if node in rewrite.removed and (user := first_outside(users)):
            return _use(node, user)
        if node is not rewrite.replaces[-1] and (user := first_outside(_watchers(node))):
            return _use(node, user)
    where = position(rewrite, effects)
    for node in rewrite.replaces:
        if (user := first_outside(_users_in_order(node))) and effects.place[user] <= where:
            return f"{_use(node, user)}, before the other inputs exist"
    return None


def _writer(rewrite: Rewrite, effects: Effects, end: int) -> Node | None:
    """A call that may change one of its tensors after a step has made it or first read it."""
    # Autograd refuses a write to one of several views that a function returned, wherever it is.
    if rewrite.makes_views:
        return effects.writer_between([*rewrite.inputs, *rewrite.covered], 0, len(effects.nodes))
    where, starts = position(rewrite, effects), dict[Node, int]()
    for step in sorted(rewrite.covered, key=effects.place.__getitem__):
        for node in (step, *operands(step)):
            starts.setdefault(node, min(effects.place[step], where))
    writers = (effects.writer_between([node], start, end) for node, start in starts.items())
    return min(filter(None, writers), key=effects.place.__getitem__, default=None)


def _may_train(step: Node) -> bool:
    return any(each.requires_grad for each in tensors_in([*map(example, operands(step))]))


def _interference(rewrite: Rewrite, effects: Effects) -> str | None:
    involved = [*rewrite.inputs, *rewrite.covered]
    # The mode makes no difference to a repeated step through which no gradient could pass.
    idle = {node for node in rewrite.repeats if not _may_train(node)}
    places = [effects.place[node] for node in rewrite.covered - idle]
    span = min(places), max(places)
    if writer := _writer(rewrite, effects, span[1]) or effects.reshaper(involved):
        return f"{mention(writer)} may change one of its tensors in place"
    if rewrite.makes_views and effects.storages(rewrite.inputs) & effects.returned:
        return "a view is returned, and the caller may change it in place"
    if change := effects.mode_change_between(*span):
        return f"{mention(change)} lies between its steps"
    if effects.in_forward_mode(span[1]):
        return "it is differentiated in forward mode"
    return None


def hazard(rewrite: Rewrite, effects: Effects) -> str | None:
    """Why the rewrite must not happen, if there is a reason."""
    return (
        rewrite.mismatch
        or _wrong_tensors(rewrite)
        or _reads_own_step(rewrite)
        or _interference(rewrite, effects)
        or _other_use(rewrite, effects)
    )


def hazard_of_delay(rewrite: Rewrite, effects: Effects, is_region: bool) -> str | None:
    """Why its late steps could not run after the graph, if there is a reason."""
    if not rewrite.late_steps:
        return None
    first, last = rewrite.late_steps[0], rewrite.late_steps[-1]
    involved = [each for step in rewrite.late_steps for each in (step, *step.all_input_nodes)]
    if is_region or effects.writer_between(involved, effects.place[first], len(effects.nodes)):
        return _use(last, effects.nodes[-1])
    return None
