"""What the backend did with a model's graphs."""

from collections import Counter
from dataclasses import dataclass, field
from typing import NamedTuple


class Finding(NamedTuple):
    """A place where an operator fits. `reason` says why it was left alone, or is None."""

    operator: str
    source: str
    reason: str | None


class GraphBreak(NamedTuple):
    """A place where Dynamo ended a graph. No pattern is found across it."""

    source: str
    reason: str


@dataclass(frozen=True)
class Report:
    """The result of `fusegrad.explain`, which prints as a table."""

    findings: list[Finding]
    # None in a report that is not about compiled code.
    graphs: int | None
    breaks: list[GraphBreak] = field(default_factory=list)

    @property
    def replaced(self) -> list[str]:
        """The name of the operator at each place that was rewritten."""
        return [each.operator for each in self.findings if each.reason is None]

    @property
    def left_alone(self) -> list[Finding]:
        return [each for each in self.findings if each.reason is not None]

    def __repr__(self) -> str:
        lines = [f"{len(self.replaced)} replaced, {len(self.left_alone)} left alone"]
        if self.graphs is not None:
            lines[0] += ", in 1 graph" if self.graphs == 1 else f", in {self.graphs} graphs"
        width = max((len(each.operator) for each in self.findings), default=0)
        rewritten = [each for each in self.findings if each.reason is None]
        for title, findings in (("Replaced", rewritten), ("Left alone", self.left_alone)):
            lines += ["", title] if findings else []
            for (operator, source, reason), count in Counter(findings).items():
                times = f", {count} times" if count > 1 else ""
                lines.append(f"  {operator:{width}}  {source}{times}")
                lines += [f"  {'':{width}}    {reason}"] if reason else []
        lines += ["", "Graph breaks"] if self.breaks else []
        for source, why in self.breaks:
            lines += [f"  {source}", f"    {why}"]
        return "\n".join(lines)
