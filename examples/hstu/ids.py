"""Users' and items' ids, which may be any text, and the codes from 0 that stand for them."""

import re
from collections.abc import Iterable, Sequence

import numpy as np

from hstu.fields import LineError, Numbers, parse_number

SPREADSHEET_ERROR = re.compile(r"^#([A-Z/0]+[!?]|N/A|NV)$")
# Cells that could each stand for several ids.
_DAMAGE = {
    rf"\A\Z|{SPREADSHEET_ERROR.pattern}": "is missing",
    r"\n": "spans lines, as if a quote were left open",
    "\ufffd": "is not Unicode text: save the file as UTF-8",
    r"^\d([.,]\d{1,5})?E\+[1-9]\d$": "has lost its last digits: save the column as text",
}
# These are ids like any other, except in a column of whole numbers.
_AMONG_NUMBERS = {
    r"^(?i:n/?a|<na>|nan|null|none|\\N)$": "is missing",
    r"^\d{1,3}[.,](?!000)\d{3}$": "may have a thousands separator: save the column without",
}


def find_code(ids: Sequence[str], typed: str) -> int | None:
    """Where `ids`, a `user_ids` or `item_ids`, holds the id that someone typed; else None."""
    *keys, key = _keys([*ids, typed.strip()])
    return keys.index(key) if key in keys else None


def encode(
    role: str, rows: Numbers, cells: Iterable[str], lines: Numbers
) -> tuple[Numbers, list[str]]:
    """Each row's code and each code's id, given each row's index into a column's distinct cells."""
    names = [cell.strip() for cell in cells]
    numbers = all(_is_whole(name) or re.search("|".join(_AMONG_NUMBERS), name) for name in names)
    for pattern, cause in (_DAMAGE | _AMONG_NUMBERS if numbers else _DAMAGE).items():
        for name in filter(re.compile(pattern).search, names):
            raise LineError(lines[rows == names.index(name)][0], f"the {role} {cause}", name)
    keys = _keys(names)
    ids = {k: name if name.isdecimal() else str(k) for k, name in zip(keys, names, strict=True)}
    codes = {key: code for code, key in enumerate(sorted(ids))}
    return np.array([codes[key] for key in keys])[rows], [ids[key] for key in codes]


def _keys(names: list[str]) -> Sequence[int | str]:
    """What ids are compared by: their values if all are whole numbers, else their text."""
    return [int(parse_number(name) or 0) for name in names] if all(map(_is_whole, names)) else names


def _is_whole(name: str) -> bool:
    return (number := parse_number(name)) is not None and number == int(number)
