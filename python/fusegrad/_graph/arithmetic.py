"""Proves facts about integers that are made by sums and by choices.

A proof splits into cases at each choice, until only linear inequalities are left. Those have no
solution if Fourier-Motzkin elimination ends in a contradiction.
"""

import functools
import math
from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import dataclass

_MOST_CASES = 4000
_MOST_INEQUALITIES = 400


@dataclass(frozen=True)
class Term:
    """A constant, plus multiples of variables and of choices. A truth value is 0 or 1."""

    constant: int = 0
    parts: frozenset[tuple["str | _Choice", int]] = frozenset()

    def __add__(self, other: "Term | int") -> "Term":
        other, total = _term(other), Counter(dict(self.parts))
        total.update(dict(other.parts))
        parts = frozenset(pair for pair in total.items() if pair[1])
        return Term(self.constant + other.constant, parts)

    def __mul__(self, factor: int) -> "Term":
        parts = frozenset((atom, count * factor) for atom, count in self.parts if factor)
        return Term(self.constant * factor, parts)

    def __sub__(self, other: "Term | int") -> "Term":
        return self + _term(other) * -1

    def __ge__(self, other: "Term | int") -> "Term":
        return choice(self - other, 1, 0)

    def __le__(self, other: "Term | int") -> "Term":
        return _term(other) >= self

    def __gt__(self, other: "Term | int") -> "Term":
        return self >= _term(other) + 1

    def __lt__(self, other: "Term | int") -> "Term":
        return _term(other) > self

    def __and__(self, other: "Term") -> "Term":
        return self.select(other, 0)

    def __or__(self, other: "Term") -> "Term":
        return self.select(1, other)

    def __invert__(self) -> "Term":
        return Term(1) - self

    def equals(self, other: "Term | int") -> "Term":
        return (self >= other) & (self <= other)

    def select(self, if_true: "Term | int", if_false: "Term | int") -> "Term":
        return choice(self - 1, if_true, if_false)

    @functools.cached_property
    def variables(self) -> frozenset[str]:
        found = ([atom] if isinstance(atom, str) else atom.variables for atom, _ in self.parts)
        return frozenset().union(*found)


@dataclass(frozen=True, eq=False)
class _Choice:
    test: Term
    if_reached: Term
    if_negative: Term

    @property
    def variables(self) -> frozenset[str]:
        return self.test.variables | self.if_reached.variables | self.if_negative.variables


# Equal choices are one object, which makes terms quick to compare.
_choice = functools.lru_cache(maxsize=4096)(_Choice)


def _term(value: Term | int) -> Term:
    return value if isinstance(value, Term) else Term(value)


def variable(name: str) -> Term:
    return Term(0, frozenset([(name, 1)]))


def choice(test: Term, if_reached: Term | int, if_negative: Term | int) -> Term:
    """The first if `test` is at least 0."""
    first, second = _term(if_reached), _term(if_negative)
    if not test.parts:
        return first if test.constant >= 0 else second
    return Term(0, frozenset([(_choice(test, first, second), 1)]))


def least(a: Term, b: Term | int) -> Term:
    return choice(a - b, b, a)


def greatest(a: Term, b: Term | int) -> Term:
    return choice(a - b, a, b)


def all_of(truths: Iterable[Term]) -> Term:
    return functools.reduce(Term.__and__, truths, Term(1))


def value_at(term: Term, values: Mapping[str, int]) -> int:
    """Variables without a value are 0."""

    @functools.cache
    def of_atom(atom: str | _Choice) -> int:
        if isinstance(atom, str):
            return values.get(atom, 0)
        return of_term(atom.if_reached if of_term(atom.test) >= 0 else atom.if_negative)

    def of_term(each: Term) -> int:
        return each.constant + sum(count * of_atom(atom) for atom, count in each.parts)

    return of_term(term)


def _tightest(facts: Iterable[Term]) -> list[Term]:
    """Each is at least 0. Among integers, a common divisor lets the constant be rounded down."""
    bounds: dict[frozenset[tuple[str | _Choice, int]], int] = {}
    for fact in facts:
        divisor = math.gcd(*(count for _, count in fact.parts)) or 1
        parts = frozenset((name, count // divisor) for name, count in fact.parts)
        bounds[parts] = min(constant := fact.constant // divisor, bounds.get(parts, constant))
    return [Term(constant, parts) for parts, constant in bounds.items()]


def _contradict(facts: Iterable[Term]) -> bool:
    facts = _tightest(facts)
    while not any(not fact.parts and fact.constant < 0 for fact in facts):
        uses = Counter(str(name) for fact in facts for name, _ in fact.parts)
        if not uses or len(facts) > _MOST_INEQUALITIES:
            return False
        name = min(sorted(uses), key=uses.__getitem__)
        counted = [(dict(fact.parts).get(name, 0), fact) for fact in facts]
        sums = [
            a * -down + b * up for up, a in counted if up > 0 for down, b in counted if down < 0
        ]
        facts = _tightest([*(fact for count, fact in counted if not count), *sums])
    return True


class _Undecided(Exception):
    """Its argument is a test on which the cases must split."""


def _linear(term: Term, tests: Mapping[Term, bool], known: dict[_Choice, Term]) -> Term:
    """`term` in the case that the `tests` have these outcomes."""
    total = Term(term.constant, frozenset(each for each in term.parts if isinstance(each[0], str)))
    for atom, count in term.parts:
        if isinstance(atom, _Choice):
            if atom not in known:
                holds = _holds(_linear(atom.test, tests, known), tests)
                known[atom] = _linear(atom.if_reached if holds else atom.if_negative, tests, known)
            total += known[atom] * count
    return total


def _holds(test: Term, tests: Mapping[Term, bool]) -> bool:
    if test.parts and test not in tests:
        raise _Undecided(test)
    return tests[test] if test.parts else test.constant >= 0


@functools.lru_cache(maxsize=1024)
def implies(premise: Term, claim: Term) -> bool:
    """Whether `claim` is proved for all the integers for which `premise` holds."""
    goal = premise.select(claim, 1) - 1
    cases: list[tuple[dict[Term, bool], dict[_Choice, Term]]] = [({}, {})]
    for _ in range(_MOST_CASES):
        tests, known = cases.pop()
        try:
            if not _holds(_linear(goal, tests, known), tests):
                return False
        except _Undecided as undecided:
            for outcome in (False, True):
                case = {**tests, undecided.args[0]: outcome}
                if not _contradict(t if holds else t * -1 - 1 for t, holds in case.items()):
                    cases.append((case, dict(known)))
        if not cases:
            return True
    return False


def lies_within(term: Term, low: int, high: int) -> bool:
    return implies(Term(1), (term >= low) & (term <= high))
