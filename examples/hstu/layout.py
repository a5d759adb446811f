"""Finds the user, the item and the timestamp among the columns of a file's first lines."""

import csv
import re
from collections.abc import Iterable
from statistics import mode
from typing import NamedTuple

from hstu.fields import EARLIEST_TIME, LineError, parse_number, parse_time

SEPARATORS = ("::", "\t", ";", ",", "|", " ")
COLUMN_NAMES = (
    ("userid", "user", "uid"),
    ("movieid", "itemid", "filmid", "movie", "item", "iid"),
    ("timestamp", "unixtimestamp", "unixtime", "tstamp", "ts", "datetime", "time"),
)
MOST_STARS = 10
# What pandas (0, 1, 2), R (V1, V2, V3) and Excel (Column1) call unnamed columns.
_UNNAMED = re.compile(r"(\D*0)?\D*1\D+2(\D+3(\D+4(\D+5)?)?)?\W*")
_EXPECTED = (
    "expected a header that names userId, movieId and timestamp once each, "
    "or a row of user, item, rating and Unix time in that order"
)


class Layout(NamedTuple):
    separator: str
    lines_above: int
    width: int
    columns: list[int]  # of the user, the item and the timestamp
    starts_with_number: bool  # and so a row that starts with # is no rating


def find_layout(lines: list[str]) -> Layout:
    """The columns that a header names or, without one, those of MovieLens's own order."""
    for separator in SEPARATORS:
        rows = {n: _split(line, separator) for n, line in enumerate(lines, 1)}
        wide = {n: row for n, row in rows.items() if len(row) > 2 and row[0][:1] != "#"}
        width = mode([len(row) for row in reversed(wide.values())] or [0])
        if spaced := separator == " ":  # which splits a title too
            last = next((row for row in reversed(wide.values()) if len(row) == width), [])
            wide = {n: row for n, row in wide.items() if not _is_title(row, last)}
        data = [n for n, row in wide.items() if _is_time(row[-1])]
        for line, cells in list(rows.items())[: data[1] if data[1:] else None]:
            # R numbers the rows in a column with no name; NumPy writes "# " before the names.
            cells = cells[1:] if spaced and cells[:1] == ["#"] else cells
            if -1 not in named_columns(cells) and not (spaced and len(cells) > width > 0):
                below = [row for n, row in wide.items() if n > line]
                cells = ["", *cells] if len(cells) < width and _is_index(below) else cells
                return Layout(separator, line, len(cells), named_columns(cells), _is_numeric(below))
        if data:
            # An unknown header is no title: the order may be another.
            full = (n for n in wide if sum(map(bool, wide[n])) > 2)
            line = next((n for n in full if not _UNNAMED.fullmatch(lines[n - 1])), data[0])
            below, width = [rows[n] for n in data], len(rows[line])
            user = int(_is_index(below) and not all(map(_is_in_order, below)))
            usual = line in data and mode(_is_in_order(row[user:]) for row in below)
            if not (_is_in_order(rows[line][user:]) or (usual and width == len(below[-1]))):
                raise LineError(line, _EXPECTED, lines[line - 1])
            # Lines that start with # are judged with the rows, as they may hold an id.
            above = max((n for n in range(1, line) if "#" not in lines[n - 1][:2]), default=0)
            return Layout(separator, above, width, [user, user + 1, width - 1], _is_numeric(below))
    # The line that is most like a header.
    text = min(lines, key=lambda s: (not s.strip(), named_columns(re.split(r"\W", s)).count(-1)))
    raise LineError(lines.index(text) + 1, _EXPECTED, text)


def named_columns(cells: Iterable[str]) -> list[int]:
    """Where a header has each of the three columns, or -1 if it has none or several."""
    names = [re.sub(r":.*|[\W_]", "", cell.lower()) for cell in cells]
    found = [next((name for name in known if name in names), known[0]) for known in COLUMN_NAMES]
    return [names.index(name) if names.count(name) == 1 else -1 for name in found]


def _split(line: str, separator: str) -> list[str]:
    """A line's cells, up to the last that is not blank."""
    if separator == "::":
        line, separator = line.replace("::", "\x1f"), "\x1f"
    cells = next(csv.reader([line[:100_000]], delimiter=separator, skipinitialspace=True))
    return cells[: max((n for n, cell in enumerate(cells, 1) if cell.strip()), default=0)]


def _is_title(words: list[str], row: list[str]) -> bool:
    """Whether these words are neither a header nor a rating like `row`."""
    same_time = _is_time(words[-1]) and _is_numeric([words[-1:]]) == _is_numeric([row[-1:]])
    fits = len(words) == len(row) and (same_time or named_columns(words).count(-1) < 2)
    return not (fits or _is_numeric([words]))


def _is_numeric(rows: list[list[str]]) -> bool:
    return bool(rows) and all(parse_number(cells[0]) is not None for cells in rows)


def _is_in_order(cells: list[str]) -> bool:
    """Whether these are a user, an item, perhaps its stars, and a time."""
    stars = [parse_number(cell) for cell in cells[2:-1]]
    plausible = all(count is not None and count <= MOST_STARS for count in stars)
    return len(cells) in (3, 4) and plausible and _is_time(cells[-1])


def _is_time(cell: str) -> bool:
    return parse_time(cell) >= EARLIEST_TIME


def _is_index(rows: list[list[str]]) -> bool:
    """Whether the first column counts the rows: a user's id would repeat or jump."""
    numbers = [parse_number(cells[0]) for cells in rows]
    return len(rows) > 1 and any(numbers == list(range(n, n + len(rows))) for n in (0, 1))
