"""The outcome of running a model's code on symbols, kept while its assumptions hold."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Generic, TypeVar

from .assumptions import Assumptions
from .refusal import Refusal

_Found = TypeVar("_Found")
# Instances of one class may differ in a setting. One that changes every step must not fill memory.
_READINGS_KEPT = 8


@dataclass(frozen=True)
class Reading(Generic[_Found]):
    """Either `found` is what the code computes, or `reason` says why it is left alone."""

    found: _Found | None
    reason: str | None
    assumptions: Assumptions


def reading_by(read: Callable[[Assumptions], _Found]) -> Reading[_Found]:
    """Calls `read` with fresh assumptions, and turns any error of its into the reason."""
    assumptions = Assumptions()
    try:
        return Reading(read(assumptions), None, assumptions)
    except Refusal as refusal:
        return Reading(None, str(refusal), assumptions)
    except Exception as error:  # Foreign code may fail on a symbol in any way.
        return Reading(None, f"it takes a step that patch does not know ({error})", assumptions)


def recall_or_read(
    known: list[Reading[_Found]], module: Any, read: Callable[[], Reading[_Found]]
) -> _Found | None:
    """Answers from a `known` reading that holds for `module`, or else adds a new one to them."""
    for reading in known:
        if reading.assumptions.hold_for(module):
            return reading.found
    known[:] = [reading := read(), *known][:_READINGS_KEPT]
    return reading.found
