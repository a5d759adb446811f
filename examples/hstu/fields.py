"""What the text of one cell means as a number or a time."""

import re
from datetime import datetime, timedelta
from decimal import Decimal

import numpy as np
from numpy.typing import NDArray

Numbers = NDArray[np.int64]

NO_TIME = -(2**63)
# 1973: above every MovieLens id and below every MovieLens time.
EARLIEST_TIME = 10**8

_NUMBER = re.compile(r"[+-]?\d{1,99}([.,]\d*)?([eE][+-]?\d{1,2})?")
# A lone "1,029" or "1.029" could be a fraction, so those two marks need a second group.
_GROUPED = re.compile(r"\d{1,3}(([.,])\d{3}(\2\d{3})+|([\s'’]\d{3}){1,9})")
_YEAR_FIRST_DATE = re.compile(r"\d{4}([-/])\d\d\1\d\d")
_EPOCH, _SECOND = datetime(1970, 1, 1), timedelta(seconds=1)


class LineError(Exception):
    def __init__(self, line: int, cause: str, found: str) -> None:
        shown = repr(found.strip().splitlines()[0][:80]) if found.strip() else "nothing"
        super().__init__(f"line {line}: {cause}; found {shown}")


def parse_number(cell: str) -> Decimal | None:
    """The exact value of `31`, `31.0`, `31,0`, `3.1e1` or `1,260,759,144`; else None."""
    cell = cell.strip().strip("\"'")
    if _NUMBER.fullmatch(cell):
        return Decimal(cell.replace(",", "."))
    return Decimal(re.sub(r"\D", "", cell)) if _GROUPED.fullmatch(cell) else None


def parse_time(cell: str) -> int:
    """A Unix time, or a year-first date as one; else `NO_TIME`. A date with no zone is in UTC."""
    if cell.isdecimal() and len(cell) < 20:
        return time if (time := int(cell)) < 2**63 else NO_TIME
    if not _YEAR_FIRST_DATE.match(cell := cell.strip()):
        number = parse_number(cell)
        return int(number) if number is not None and 0 <= number < 2**63 else NO_TIME
    try:
        date = datetime.fromisoformat(cell.replace("/", "-").removesuffix("Z").removesuffix(" UTC"))
    except ValueError:
        return NO_TIME
    return int(date.timestamp()) if date.tzinfo else (date - _EPOCH) // _SECOND


def is_rounded(cell: str) -> bool:
    """Whether scientific notation leaves out the last digits, as in `1.26E+09`."""
    number = parse_number(cell) if "e" in cell.lower() else None
    return number is not None and int(number.as_tuple().exponent) > 0
