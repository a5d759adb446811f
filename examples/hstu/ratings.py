"""Reads who rated what, and when, from MovieLens's ratings.csv, ratings.dat or u.data."""

import csv
from array import array
from collections.abc import Iterable
from contextlib import closing
from dataclasses import dataclass
from itertools import chain, islice
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from hstu.errors import InputError
from hstu.fields import is_rounded, parse_id, parse_time
from hstu.layout import (
    COLUMN_NAMES,
    EARLIEST_TIME,
    Layout,
    LineError,
    detect_layout,
    is_filler,
    plain_names,
    split_rows,
)
from hstu.textfile import find_ratings_file, read_lines

LINES_TO_DETECT_LAYOUT = 100
# The year 5138 in seconds, 1973 in milliseconds.
LATEST_TIME = 10**11


@dataclass(frozen=True)
class Ratings:
    """One entry a rating, in any order. Its stars play no part in predicting the next item."""

    users: NDArray[np.int64]  # codes from 0, in the order of the ids
    items: NDArray[np.int64]  # likewise
    times: NDArray[np.int64]  # seconds
    user_ids: list[str]  # of each code
    item_ids: list[str]

    @classmethod
    def from_numbers(
        cls, users: NDArray[np.int64], items: NDArray[np.int64], times: NDArray[np.int64]
    ) -> "Ratings":
        """Ratings whose ids are these whole numbers."""
        user_ids, users = np.unique(users, return_inverse=True)
        item_ids, items = np.unique(items, return_inverse=True)
        return cls(users, items, times, list(map(str, user_ids)), list(map(str, item_ids)))


def read_ratings(path: Path) -> Ratings:
    """Reads a file, or the one in a folder. `InputError` names the cause if that fails."""
    try:
        path = find_ratings_file(path.expanduser())
        with closing(read_lines(path)) as lines:
            start = list(islice(lines, LINES_TO_DETECT_LAYOUT))
            if not "".join(start).strip():
                raise InputError(f"{path}: the file is empty")
            layout = detect_layout(start)
            table = _read_table(chain(start[layout.skipped_lines :], lines), layout)
    except OSError as error:
        raise InputError(f"{path}: {error.strerror}") from None
    except LineError as error:
        raise InputError(f"{path}, {error}") from None
    users, items, times = table.T
    while np.median(times) > LATEST_TIME:  # milli-, micro- or nanoseconds
        times //= 1000
    return Ratings.from_numbers(users, items, times)


def _read_table(lines: Iterable[str], layout: Layout) -> NDArray[np.int64]:
    """A row of user, item and time for each rating, at 24 bytes a row."""
    values = array("q")
    rows = split_rows(lines, layout.separator)
    width, (user, item, time) = layout.width, layout.columns
    line = last_rating_line = layout.skipped_lines
    rounded_count, first_rounded = 0, None
    try:
        for cells in rows:
            # A quoted cell can span lines: report the one on which its row starts.
            first_line, line = line + 1, layout.skipped_lines + rows.line_num
            # Nearly every row is plain digits that fit an int64, and skips the careful parser.
            if (
                len(cells) == width
                and (cells[user] + cells[item] + cells[time]).isdecimal()
                and 0 < len(cells[user]) < 19
                and 0 < len(cells[item]) < 19
                and 0 < len(cells[time]) < 19
            ):
                values.extend((int(cells[user]), int(cells[item]), int(cells[time])))
            elif rating := _parse_row(first_line, cells, layout):
                values.extend(rating)
                if is_rounded(cells[time]):
                    rounded_count += 1
                    first_rounded = first_rounded or (first_line, cells[time])
            else:
                continue
            last_rating_line = first_line
    except csv.Error as error:
        raise LineError(line + 1, f"{error}; is a quote left open, or the file damaged?") from None

    table = np.frombuffer(values, np.int64).reshape(-1, 3)
    if len(table) == 0:
        raise LineError(layout.skipped_lines, "expected ratings below this header, found none")
    # R writes the odd round number as 1.2e+09 and loses nothing; a spreadsheet rounds them all.
    if first_rounded and rounded_count > len(table) / 10:
        raise LineError(
            first_rounded[0],
            f"the timestamp {first_rounded[1]!r} has lost its last digits, and the ratings their "
            "order; save the column as whole numbers",
        )
    if len(table) > 1 and table[-1, 2] < EARLIEST_TIME <= table[:-1, 2].min():
        raise LineError(
            last_rating_line, f"the timestamp {table[-1, 2]} is too short; is the file cut off?"
        )
    return table


def _parse_row(line: int, cells: list[str], layout: Layout) -> list[int] | None:
    """User, item and time from a row that is not plain digits; None if it holds no rating."""
    try:
        return _parse_cells(cells, layout)
    except ValueError as cause:
        # Files that were joined end to end repeat their header.
        if is_filler(cells) or plain_names(cells) == plain_names(layout.header):
            return None
        raise LineError(line, str(cause)) from None


def _parse_cells(cells: list[str], layout: Layout) -> list[int]:
    if len(cells) < layout.width or "".join(cells[layout.width :]).strip():
        found = layout.separator.join(cells)[:80]
        raise ValueError(f"expected {layout.width} columns, found {len(cells)}: {found!r}")
    rating = []
    for role, column in zip(COLUMN_NAMES, layout.columns, strict=True):
        cell = cells[column]
        try:
            rating.append(parse_time(cell) if role == "timestamp" else parse_id(cell))
        except ValueError as expected:
            raise ValueError(f"expected the {role} as {expected}, found {cell[:80]!r}") from None
    return rating
