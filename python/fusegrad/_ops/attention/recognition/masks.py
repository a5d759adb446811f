"""Turns a model's masks into `causal`, `targets`, `window` and `context`, as far as is proved."""

import bisect
import functools
import itertools
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch.fx import Node

from ...._graph.arithmetic import Term, all_of, greatest, implies, least, value_at, variable
from ...._graph.arranging import Call, arranged
from ...._graph.axes import Placed, runs_over, unmoved
from ...._graph.values import dtype_of
from .factors import Mask, Triangle
from .frame import Frame, Mismatch
from .terms import KEY, QUERY, Terms

# Our kernels' longest sequence. No window or context that matters comes near a quarter of it.
_LONGEST = 2**30 - 1


class Rule(NamedTuple):
    causal: bool = False
    window: int = 0
    context: int = 0
    # A sum of the leaves and the length, which counts only from 0 to the length.
    targets: Term = Term(0)

    @property
    def takes_any_targets(self) -> bool:
        """Beside a context, fewer targets than none are not the same as none, and stay an error."""
        return self.context < 2

    def domain(self) -> Term:
        return Term(1) if self.takes_any_targets else self.targets >= 0

    def seen(self, length: Term) -> Term:
        """As `formula.seen_pairs`."""
        shift = max(self.context - 1, 0)
        has_targets = self.targets != Term(0)
        last = length - shift - (least(greatest(self.targets, 0), length) if has_targets else 0)
        query, key = (least(greatest(place - shift, 0), last) for place in (QUERY, KEY))
        distance = query - key if self.causal else greatest(query - key, key - query)
        seen = QUERY.equals(KEY) | (distance > 0)
        if self.window:
            seen &= distance <= self.window
        return seen | (query.equals(0) & (key < last)) if self.context else seen


def _guessed(seen: Term, targets: Term, no_targets: Mapping[str, int]) -> Rule:
    """From a few pairs of one very long sequence. It is only a guess until it is proved."""
    values, middle = {"size": _LONGEST, "length": _LONGEST, **no_targets}, _LONGEST // 2

    def sees(query: int, key: int) -> bool:
        return bool(value_at(seen, {**values, "query": query, "key": key}))

    def count(holds: Any) -> int:
        """How far from 0 it holds, or 0 if it does not end."""
        return bisect.bisect(range(middle // 2), False, key=lambda n: not holds(n)) % (middle // 2)

    causal, window = not sees(middle, middle + 1), count(lambda n: sees(middle, middle - n - 1))
    return Rule(causal, window, count(lambda n: sees(n, _LONGEST - 1)), targets)


def _guesses(truths: Sequence[Term], terms: Terms) -> Iterator[Rule]:
    frame, leaves = terms.frame, terms.leaves
    per_item = {name for name, leaf in leaves.items() if not set(leaf.axes) <= set(frame.batch)}
    seen = all_of(each for each in truths if each.variables.isdisjoint(per_item))
    names = sorted(seen.variables.intersection(leaves))
    for name in names[:3]:
        yield _guessed(seen, variable(name), {name: 0})
        yield _guessed(seen, terms.length - variable(name), {name: _LONGEST})
    # A padded batch with its lengths: the padding acts as more targets.
    for ends, last in itertools.permutations(names[:3], 2):
        targets = terms.length - variable(ends) + variable(last)
        yield _guessed(seen, targets, {ends: _LONGEST, last: 0})
    yield _guessed(seen, Term(0), dict.fromkeys(names, _LONGEST))
    yield Rule(causal=True)


@dataclass
class Masks:
    frame: Frame
    rule: Rule
    # The tensors that make up the rule's targets, each with its sign.
    targets: list[tuple[Placed, int]]
    # What the rule does not say.
    dense: list[Mask | Triangle]

    @property
    def reads(self) -> list[Node]:
        dense = (each.placed for each in self.dense if isinstance(each, Mask))
        return [each.node for each in (*dense, *(placed for placed, _ in self.targets))]

    def _dense(self, call: Call, mask: Mask | Triangle, device: torch.device) -> Node:
        frame = self.frame
        if isinstance(mask, Triangle):
            ones = call(torch.ones, [frame.length] * 2, dtype=torch.bool, device=device)
            kept = call("tril" if mask.is_lower else "triu", ones, mask.diagonal)
            mask = Mask(Placed(kept, (mask.rows, mask.columns)))
        node = mask.placed.node
        if mask.hides or dtype_of(node) != torch.bool:
            node = call("eq" if mask.hides else "ne", node, 0)
        groups = [frame.batch, [], [frame.query], [frame.key]]
        return arranged(call, mask.placed._replace(node=node), groups, broadcasts=True)

    def mask(self, call: Call, device: torch.device) -> Node | None:
        masks = [self._dense(call, each, device) for each in self.dense]
        return functools.reduce(functools.partial(call, "logical_and"), masks) if masks else None

    def count_of_targets(self, call: Call) -> Node | None:
        """The model takes more targets than items, where our operator would refuse them."""
        if not self.targets:
            return None
        length = call("diff", self.frame.offsets) if self.frame.offsets else self.frame.length
        is_sum = len(self.targets) > 1 or self.targets[0][1] < 0
        total = length if is_sum else None
        for placed, sign in self.targets:
            part = arranged(call, placed, [self.frame.batch])
            total = part if total is None else call(torch.add, call("mul", part, sign), total)
        total = call("clamp_min", total, 0) if self.rule.takes_any_targets else total
        return call("clamp_max", total, length)


def _truth(mask: Mask | Triangle, terms: Terms) -> Term:
    if isinstance(mask, Mask):
        return ~terms.is_set(mask.placed) if mask.hides else terms.is_set(mask.placed)
    orders = itertools.permutations([terms.frame.query, terms.frame.key])
    fits = any(runs_over(mask.rows, [a]) and runs_over(mask.columns, [b]) for a, b in orders)
    if not (seen := terms.kept_by(mask) if fits else None):
        raise Mismatch("a triangle is cut from other dimensions than the queries and the keys")
    return seen


def read_masks(masks: Sequence[Mask | Triangle], terms: Terms) -> Masks:
    frame, length = terms.frame, terms.length
    truths = [_truth(each, terms) for each in masks]
    bounds = [(place >= 0) & (place < length) for place in (QUERY, KEY)]
    inside = all_of([*bounds, length <= terms.size, terms.size <= _LONGEST])

    def left_by(rule: Rule) -> list[Mask | Triangle]:
        seen = inside & rule.domain() & rule.seen(length)
        return [mask for mask, each in zip(masks, truths, strict=True) if not implies(seen, each)]

    shown, best = inside & all_of(truths), None
    for rule in _guesses(truths, terms):
        if rule != Rule() and implies(shown & rule.domain(), rule.seen(length)):
            # Targets that leave a dense mask beside them are not worth their steps.
            if not (left := left_by(rule)) or (best is None and rule.targets == Term(0)):
                best = rule, left
            if not left:
                break
    rule, left = best or (Rule(), left_by(Rule()))
    dense = [m._replace(placed=unmoved(m.placed)) if isinstance(m, Mask) else m for m in left]
    if any(isinstance(mask, Mask) and frame.is_per_head(mask.placed) for mask in dense):
        raise Mismatch("its mask differs between the heads")
    signs = sorted((str(name), sign) for name, sign in rule.targets.parts)
    targets = [(terms.leaves[name], sign) for name, sign in signs if name in terms.leaves]
    return Masks(frame, rule, targets, dense)
