"""Runs the operators' patterns over a graph, and applies the rewrites that are safe and faster."""

import logging
import math
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from torch.fx import Graph, GraphModule, Node

from .._core.report import Finding
from .._core.routing import needs_formula, portable_requested
from .._graph.effects import Effects, subgraphs
from .._graph.memo import remembering
from .._graph.rewrite import ROUNDS, Pattern, Rewrite, Stage
from .._graph.source import source_line
from .._graph.spellings import called
from .._graph.values import LATE_STEPS, example, tensors_in
from .._ops import gathered
from .._ops.jagged.padding import share_waits
from .failures import described, saved_graphs
from .insertion import apply
from .safety import hazard, hazard_of_delay, position, waits
from .tidying import tidy
from .trial import rejection

# Other subgraphs, such as FlexAttention's, must stay as Inductor can lower them.
_REGIONS = ("activation_checkpoint", "invoke_subgraph", "autograd_function_apply")
_PATTERNS: list[Pattern] = sorted(gathered("patterns", "PATTERNS"), key=lambda each: -each.priority)
OPERATORS = tuple(sorted(name for each in _PATTERNS for name in each.operators))


@dataclass(frozen=True)
class Policy:
    always: bool = False
    skip: frozenset[str] = frozenset()
    # Whether dropout may take its masks from fusegrad's stream.
    draws: bool = True
    # Whether a layer keeps less for backward, and computes it again.
    recompute: bool = False
    # Whether CUDA graphs will capture the result.
    is_captured: bool = False
    # Whether the graph is part of another, which needs all its results at once.
    is_region: bool = False
    # Whether the graph, or one around it, says which of PyTorch's attention kernels may run.
    picks_kernels: bool = False


class _Note(NamedTuple):
    node: Node
    finding: Finding
    rewrite: Rewrite | None = None


def _near_miss(pattern: Pattern, node: Node) -> str | None:
    try:
        return pattern.near_miss(node) if pattern.near_miss else None
    except Exception as error:
        return f"reading it raised {described(error)}"


class _Selection:
    """The rewrites of one graph, of which no two share a node."""

    def __init__(self, module: GraphModule, policy: Policy) -> None:
        self.policy, self.effects = policy, Effects(module)
        self.chosen: list[Rewrite] = []
        self.notes: list[_Note] = []
        self._taken: set[Node] = set()
        self._removed: set[Node] = set()
        self._proposed: dict[str, set[Node]] = defaultdict(set)
        # Where the results that wait for an input are made, and where each input is first read.
        self._made_at: dict[Node, int] = {}
        self._read_at: dict[Node, int] = {}

    def choose(self, node: Node, patterns: Iterable[Pattern]) -> None:
        """Takes the first rewrite that is allowed, and notes why the better ones were not."""
        reasons: dict[str, str | None] = {}
        for pattern in patterns:
            try:
                if self._settles(pattern.find(node), reasons):
                    break
            except Exception as error:
                reasons.setdefault(pattern.operators[0], f"reading it raised {described(error)}")
        for name, reason in reasons.items():
            self._note(node, name, reason, None if reason else self.chosen[-1])

    def _settles(self, proposals: Iterable[Rewrite], reasons: dict[str, str | None]) -> bool:
        """Whether no further proposal need be tried."""
        for rewrite in proposals:
            self._proposed[rewrite.operator] |= rewrite.covered
            if self._clashes(rewrite) or (rewrite.draws and not self.policy.draws):
                continue
            if reason := self._refusal(rewrite):
                reasons.setdefault(rewrite.operator, reason)
                continue
            if no_gain := None if self.policy.always else rewrite.no_gain():
                # A smaller one would gain even less.
                reasons[rewrite.operator] = no_gain
                return True
            if reason := rejection(rewrite):
                reasons.setdefault(rewrite.operator, reason)
                continue
            self._take(rewrite)
            reasons[rewrite.operator] = None
            return True
        return False

    def _clashes(self, rewrite: Rewrite) -> bool:
        """With one that is chosen: they share a step, or one reads what the other makes later."""
        shares = not self._taken.isdisjoint([*rewrite.removed, *rewrite.replaces])
        if shares or not self._removed.isdisjoint(rewrite.inputs):
            return True
        where = position(rewrite, self.effects)
        if any(self._made_at.get(node, -1) >= where for node in rewrite.inputs):
            return True
        is_read = any(self._read_at.get(node, math.inf) <= where for node in rewrite.replaces)
        return is_read and waits(rewrite, self.effects)

    def _take(self, rewrite: Rewrite) -> None:
        self.chosen.append(rewrite)
        self._taken.update(rewrite.removed, rewrite.replaces)
        self._removed |= rewrite.removed
        if rewrite.reserves_repeats:
            self._taken.update(rewrite.repeats)
        if rewrite.late_steps:
            rewrite.late_steps[-1].meta[LATE_STEPS] = [each.name for each in rewrite.late_steps]
        where = position(rewrite, self.effects)
        if waits(rewrite, self.effects):
            self._made_at.update(dict.fromkeys(rewrite.replaces, where))
        for node in rewrite.inputs:
            self._read_at[node] = min(self._read_at.get(node, where), where)

    def note_near_misses(self, patterns: Iterable[Pattern]) -> None:
        for pattern in patterns:
            name = pattern.operators[0]
            for node in self.effects.nodes:
                if node not in self._proposed[name] and (reason := _near_miss(pattern, node)):
                    self._note(node, name, reason)

    def _note(
        self, node: Node, operator: str, reason: str | None, taken: Rewrite | None = None
    ) -> None:
        self.notes.append(_Note(node, Finding(operator, source_line(node), reason), taken))

    def _refusal(self, rewrite: Rewrite) -> str | None:
        if rewrite.operator in self.policy.skip:
            return "the option `fusegrad.skip` names it"
        if portable_requested():
            return "`fusegrad.portable()` is active"
        if rewrite.is_sparse and self.policy.is_captured:
            return "its sparse gradient would wait for the GPU, which a CUDA graph cannot"
        if rewrite.needs_flash and self.policy.picks_kernels:
            return "`sdpa_kernel` may rule out the kernels that take grouped heads"
        if reason := hazard(rewrite, self.effects):
            return reason
        if reason := hazard_of_delay(rewrite, self.effects, self.policy.is_region):
            return reason
        tensor = next(tensors_in(example(rewrite.replaces[0])))
        return "this build has no kernels for the GPU" if needs_formula(tensor) else None


def _select(module: GraphModule, policy: Policy, stages: Sequence[Stage]) -> _Selection:
    with remembering(module.graph):
        selection = _Selection(module, policy)
        for stage in stages:
            patterns = [each for each in _PATTERNS if each.stage == stage]
            for node in selection.effects.nodes:
                selection.choose(node, patterns)
        selection.note_near_misses(each for each in _PATTERNS if each.stage in stages)
    return selection


def _number(graph: Graph, places: dict[Node, int]) -> None:
    """A node that a rewrite added takes the place in the model's code of the one before it."""
    place = 0
    for node in graph.nodes:
        place = places.setdefault(node, place)


def _rewrite_once(
    module: GraphModule, policy: Policy, done: dict[GraphModule, list[Finding]]
) -> list[Finding]:
    if module in done:
        return done[module]
    graph = module.graph
    if any("sdpa_kernel" in called(node) for node in graph.nodes):
        policy = replace(policy, picks_kernels=True)
    places = {node: place for place, node in enumerate(graph.nodes)}
    # Each with the call that it reports, which a later round may swallow.
    findings: list[tuple[int, Finding, Node | None]] = []
    for stages in ROUNDS:
        selection = _select(module, policy, stages)
        before = set(graph.nodes)
        calls = apply(graph, selection.chosen, selection.effects, policy.recompute)
        gone = before.difference(graph.nodes)
        findings = [each for each in findings if each[2] not in gone]
        for node, finding, taken in selection.notes:
            findings.append((places[node], finding, calls[taken] if taken else None))
        _number(graph, places)
    for node in graph.nodes:
        if any(name in called(node) for name in _REGIONS):
            for inner in subgraphs(module, node):
                if inner not in done:
                    tidy(inner.graph)
                inside = _rewrite_once(inner, replace(policy, is_region=True), done)
                findings += [(places[node], each, None) for each in inside]
    graph.lint()
    module.recompile()
    done[module] = [each[1] for each in sorted(findings, key=lambda each: each[0])]
    return done[module]


def _prepare(module: GraphModule) -> None:
    tidy(module.graph)
    # Not in a region, whose caller's node has named the sizes of its results.
    share_waits(module)


def rewrite_graph(module: GraphModule, policy: Policy) -> list[Finding]:
    """Changes `module` in place. The findings are in the order of the model's code.

    Those of a region that is run several times appear once for each use.
    """
    _prepare(module)
    return _rewrite_once(module, policy, {})


def rewrite_or_keep(module: GraphModule, policy: Policy) -> list[Finding]:
    """As `rewrite_graph`, but a fault leaves the model's steps as they were."""
    restore = saved_graphs(module)
    try:
        _prepare(module)
        # The sizes that it has renamed stay so, and only this graph goes with them.
        restore = saved_graphs(module)
        return _rewrite_once(module, policy, {})
    except Exception as error:
        restore()
        reason = f"rewriting it raised {described(error)}"
        logging.getLogger("fusegrad").warning("fusegrad left a graph alone: %s", reason)
        lines = (source_line(node) for node in module.graph.nodes if called(node))
        return [Finding("a whole graph", next(lines, ""), reason)]
