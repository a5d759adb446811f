"""How a loss reduces its rows' losses."""

from .checks import Check

# Numbered as in ATen.
REDUCTIONS = {"none": 0, "mean": 1, "sum": 2}
NONE, MEAN, SUM = REDUCTIONS.values()


def reduction_number(check: Check, reduction: object) -> int:
    if not isinstance(reduction, str) or reduction not in REDUCTIONS:
        raise check.error(f"reduction must be 'mean', 'sum' or 'none', but is {reduction!r}")
    return REDUCTIONS[reduction]
