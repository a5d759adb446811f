"""Parses one cell of a ratings file. A `ValueError` says what was expected."""

import re
from datetime import datetime, timezone
from decimal import Decimal

INT64_LIMIT = 2**63

_NUMBER = re.compile(r"[+-]?\d+([.,]\d*)?([eE][+-]?\d{1,2})?")
# A lone "1,029" or "1.029" could be a fraction, so those two marks need a second group.
_GROUPED = re.compile(r"\d{1,3}(([.,])\d{3}(\2\d{3})+|([\s'’]\d{3})+)")
_YEAR_FIRST_DATE = re.compile(r"\d{4}([-/])\d\d\1\d\d")


def parse_number(cell: str) -> Decimal | None:
    """The exact value of `31`, `31.0`, `31,0`, `3.1e1` or `1,260,759,144`; else None."""
    cell = cell.strip().strip("\"'\ufeff")
    if _NUMBER.fullmatch(cell):
        return Decimal(cell.replace(",", "."))
    if _GROUPED.fullmatch(cell):
        return Decimal(re.sub(r"\D", "", cell))
    return None


def parse_id(cell: str) -> int:
    """A whole number, however it is formatted."""
    if cell.isdecimal() and len(cell) < 19:
        return int(cell)
    number = parse_number(cell)
    if number is None or abs(number) >= INT64_LIMIT:
        raise ValueError("a whole number of up to 18 digits")
    if number != int(number):
        raise ValueError("a whole number with no thousands separator")
    return int(number)


def parse_time(cell: str) -> int:
    """A Unix time, or a year-first date as one. A date that names no zone is in UTC."""
    cell = cell.strip()
    expected = "a Unix time, or a date written as 2009-12-14 02:52:24"
    if _YEAR_FIRST_DATE.match(cell):
        try:
            moment = datetime.fromisoformat(
                cell.replace("/", "-").removesuffix("Z").removesuffix(" UTC")
            )
        except ValueError:
            raise ValueError(expected) from None
        return int((moment if moment.tzinfo else moment.replace(tzinfo=timezone.utc)).timestamp())
    number = parse_number(cell)
    if number is None or not 0 <= number < INT64_LIMIT:
        raise ValueError(expected)
    return int(number)


def is_rounded(cell: str) -> bool:
    """Whether scientific notation leaves out the last digits, as in `1.26E+09`."""
    number = parse_number(cell) if "e" in cell.lower() else None
    return number is not None and int(number.as_tuple().exponent) > 0
