"""Runs the rules over a graph, and applies the rewrites that are safe and faster."""

import functools
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass

from torch.fx import Graph, GraphModule, Node

from .._routing import needs_formula, portable_requested
from .dots import dot_rewrites
from .effects import Effects, subgraphs
from .gradients import gradient_rewrites
from .lookups import lookup_rewrites
from .losses import loss_rewrites
from .norm_rules import norm_rewrites
from .products import product_rewrites
from .report import Finding
from .rewrite import Builder, Rewrite
from .safety import hazard, position
from .slices import slice_rewrites
from .source import source_line
from .spellings import called, name_of, read, spelled_name, subject
from .values import example, holds_tensors, is_tensor, number, tensors_in, trains

# Other subgraphs, such as FlexAttention's, must stay as Inductor can lower them.
_REGIONS = ("activation_checkpoint", "invoke_subgraph", "autograd_function_apply")


@dataclass(frozen=True)
class Policy:
    always: bool = False
    skip: frozenset[str] = frozenset()
    # Whether dropout may take its masks from fusegrad's stream.
    draws: bool = True


def _unchanged_source(node: Node) -> Node | None:
    """The argument that a call such as `x.float()` of a float32 x returns as it is."""
    if spelled_name(node) == "dropout" and (call := read(node, "dropout")):
        return call.input if call.training is False or number(call.p) == 0 else None
    source = subject(node) if name_of(node) in ("cast", "contiguous") else None
    is_same = isinstance(source, Node) and is_tensor(node) and example(source) is example(node)
    return source if is_same else None


def _drop_identities(module: GraphModule) -> None:
    for node in list(module.graph.nodes):
        # A subgraph may not return one of its arguments.
        if (source := _unchanged_source(node)) and all(user.op != "output" for user in node.users):
            node.replace_all_uses_with(source)
            module.graph.erase_node(node)


class _Selection:
    """The rewrites of one graph, of which no two share a node."""

    def __init__(self, module: GraphModule, policy: Policy) -> None:
        self.policy, self.effects = policy, Effects(module)
        self.chosen: list[Rewrite] = []
        self.findings: list[tuple[int, Finding]] = []
        self._taken: set[Node] = set()
        self._removed: set[Node] = set()

    def choose(self, node: Node, proposals: Iterable[Rewrite]) -> None:
        """Takes the first that is allowed, and notes why the better ones were not."""
        reasons: dict[str, str | None] = {}
        for rewrite in proposals:
            own = rewrite.removed.union(rewrite.replaces)
            if own & self._taken or self._removed.intersection(rewrite.inputs):
                continue
            if reason := self._refusal(rewrite):
                reasons.setdefault(rewrite.operator, reason)
                continue
            no_gain = None if self.policy.always else rewrite.no_gain()
            reason = reasons[rewrite.operator] = no_gain or rewrite.rejection()
            if reason is None:
                self.chosen.append(rewrite)
                self._taken |= own
                self._removed |= rewrite.removed
            break
        for name, reason in reasons.items():
            finding = Finding(name, source_line(node), reason)
            self.findings.append((self.effects.place[node], finding))

    def _refusal(self, rewrite: Rewrite) -> str | None:
        if rewrite.operator in self.policy.skip:
            return "the option `fusegrad.skip` names it"
        if portable_requested():
            return "`fusegrad.portable()` is active"
        if reason := hazard(rewrite, self.effects):
            return reason
        tensor = next(tensors_in(example(rewrite.replaces[0])))
        return "this build has no kernels for the GPU" if needs_formula(tensor) else None


def _insert(graph: Graph, rewrite: Rewrite, effects: Effects, successors: dict[Node, Node]) -> None:
    """Adds its calls, and notes in `successors` which of them stand for its results."""
    where = position(rewrite, effects)
    copies: dict[Node, Node] = {}

    def resolve(node: Node) -> Node:
        if effects.place.get(node, -1) > where and not holds_tensors(node):
            # A bound of a later slice, which follows from sizes that are known already.
            return graph.node_copy(node, resolve)
        return copies.get(node, successors.get(node, node))

    builder = Builder(graph, rewrite.replaces[-1], resolve)
    # The operator may save a tensor for backward that the model's steps did not, and that the
    # model then changes. Autograd needs a copy of that, which Inductor drops again.
    saves = trains(rewrite.replaces[-1]) and not rewrite.makes_views
    with graph.inserting_before(effects.nodes[where + 1]):
        for node in rewrite.inputs:
            if saves and effects.is_written_after(node, where):
                copies[node] = builder.call("clone", node)
        for old, new in zip(rewrite.replaces, rewrite.build(builder), strict=True):
            if saves and old is not rewrite.replaces[-1] and effects.is_written_after(old, where):
                new = builder.call("clone", new)
            # A nested compile region learns from this which of its results have gradients.
            if trains(old) and not trains(new):
                example(new).requires_grad_()
            old.replace_all_uses_with(new, lambda user: user not in rewrite.covered)
            successors[old] = new


def _apply(module: GraphModule, rewrites: list[Rewrite], effects: Effects) -> None:
    graph = module.graph
    successors: dict[Node, Node] = {}
    for rewrite in sorted(rewrites, key=lambda each: position(each, effects)):
        _insert(graph, rewrite, effects, successors)
    covered = {node for rewrite in rewrites for node in rewrite.covered}
    for node in reversed(effects.nodes):
        if node in covered and not node.users:
            graph.erase_node(node)


def _rules(policy: Policy) -> Iterator[Callable[[Node], Iterable[Rewrite]]]:
    """An earlier rule has the first claim on a node."""
    yield functools.partial(norm_rewrites, draws=policy.draws)
    yield from (loss_rewrites, dot_rewrites, lookup_rewrites)
    yield from (slice_rewrites, product_rewrites, gradient_rewrites)


def rewrite_graph(module: GraphModule, policy: Policy) -> list[Finding]:
    """Changes `module` in place. The findings are in the order of the model's code."""
    _drop_identities(module)
    selection = _Selection(module, policy)
    nodes, findings = selection.effects.nodes, selection.findings
    for rule in _rules(policy):
        for node in nodes:
            selection.choose(node, rule(node))
    _apply(module, selection.chosen, selection.effects)
    for place, node in enumerate(nodes):
        if any(name in called(node) for name in _REGIONS):
            for inner in subgraphs(module, node):
                findings += [(place, finding) for finding in rewrite_graph(inner, policy)]
    module.graph.lint()
    module.recompile()
    return [finding for _, finding in sorted(findings, key=lambda pair: pair[0])]
