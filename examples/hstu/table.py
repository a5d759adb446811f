"""Parses a ratings file with pandas, a chunk of rows at a time so that memory stays small."""

from array import array
from collections.abc import Iterator
from itertools import chain
from types import SimpleNamespace
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from hstu.fields import EARLIEST_TIME, NO_TIME, LineError, Numbers, is_rounded, parse_time
from hstu.ids import SPREADSHEET_ERROR, encode
from hstu.layout import Layout, find_layout, named_columns

LINES_FOR_LAYOUT = 100
ROWS_IN_CHUNK = 1 << 16
# The year 5138 in seconds, 1973 in milliseconds.
LATEST_TIME = 10**11
SPREADSHEET_DAYS = range(25_569, 73_051)  # 1970 to 2099
# Cells added to every line, as pandas would pad a short row and cut a long one without a word.
_END = "\x1e"


def read_table(blocks: Iterator[str]) -> tuple[Numbers, Numbers, Numbers, list[str], list[str]]:
    """The fields of `Ratings`, from blocks of whole lines."""
    start = next(blocks, "").split("\n")
    layout = find_layout(start[:LINES_FOR_LAYOUT])
    body = chain(["\n".join(start[layout.lines_above :])], blocks)
    user_cells: dict[str, int] = {}
    item_cells: dict[str, int] = {}
    columns = array("I"), array("I"), array("I"), array("q")
    for chunk in _parse(body, layout):
        lines, users, items, times = _ratings(*chunk, layout)
        parts = lines, _number(users, user_cells), _number(items, item_cells), times
        for column, part in zip(columns, parts, strict=True):
            column.frombytes(part.astype(column.typecode).tobytes())
    lines, users, items, times = map(np.asarray, columns)
    if len(times) == 0:
        raise LineError(layout.lines_above, "expected ratings below this header", "")
    if len(times) > 1 and times[-1] < EARLIEST_TIME <= times[:-1].min():
        raise LineError(lines[-1], "the file seems cut off in a timestamp", str(times[-1]))
    if int(times.min()) in SPREADSHEET_DAYS and int(times.max()) in SPREADSHEET_DAYS:
        cause = "the timestamps seem to be a spreadsheet's days: save them as 2009-12-14 02:52:24"
        raise LineError(lines[0], cause, str(times[0]))
    while np.median(times) > LATEST_TIME:  # milli-, micro- or nanoseconds
        times //= 1000
    users, user_ids = encode("user", users, user_cells, lines)
    items, item_ids = encode("item", items, item_cells, lines)
    return users, items, times, user_ids, item_ids


def _parse(blocks: Iterator[str], layout: Layout) -> Iterator[tuple[Numbers, NDArray[Any]]]:
    """Chunks of rows with one cell to spare, after the line on which each row starts."""
    separator, offset = layout.separator, layout.lines_above + 1
    if separator == "::":  # pandas's fast parser takes one character
        blocks, separator = (block.replace("::", "\t") for block in blocks), "\t"
    end = (separator + _END) * (layout.width + 1) + "\n"
    text = (block.removesuffix("\n").replace("\n", end) + end for block in blocks)
    try:
        for chunk in pd.read_csv(
            SimpleNamespace(read=lambda size: next(text, ""), __iter__=None),
            sep=separator,
            header=None,
            usecols=range(layout.width + 1),
            dtype=object,
            na_filter=False,
            skipinitialspace=True,
            low_memory=False,  # the chunks see to that
            chunksize=ROWS_IN_CHUNK,
        ):
            cells, breaks = chunk.to_numpy(), np.zeros(len(chunk), np.int64)
            for column in cells.T.tolist():
                if "\n" in "".join(column):  # in a quoted cell
                    breaks += [cell.count("\n") for cell in column]
            yield chunk.index.to_numpy() + offset + breaks.cumsum() - breaks, cells
            offset += breaks.sum()
    except pd.errors.ParserError as error:
        row = int(str(error).partition("starting at row")[2] or 0)
        raise LineError(row + offset, "expected every quote to be closed", str(error)) from None


def _ratings(lines: Numbers, cells: NDArray[Any], layout: Layout) -> list[NDArray[Any]]:
    """The line, user, item and time of those rows that hold a rating."""
    user, item, time = cells.T[layout.columns]
    times = np.fromiter(map(parse_time, time.tolist()), np.int64)
    keep = (
        (times > NO_TIME) & (cells[:, -2] != _END) & ((cells[:, -1] == _END) | (cells[:, -1] == ""))
    )
    for n in np.flatnonzero(~keep | (cells[:, 0].astype("U1") == "#")):
        keep[n] = _is_rating(lines[n], [cell for cell in cells[n] if cell != _END], keep[n], layout)
    # R writes the odd round number as 1.2e+09 and loses nothing; a spreadsheet rounds them all.
    rounded = [n for n in np.flatnonzero(keep & (times % 10 == 0)) if is_rounded(time[n])]
    if len(rounded) > max(keep.sum() / 10, 1):
        cause = "the timestamp has lost its last digits: save the column as whole numbers"
        raise LineError(lines[rounded[0]], cause, time[rounded[0]])
    return [lines[keep], user[keep], item[keep], times[keep]]


def _number(cells: NDArray[Any], seen: dict[str, int]) -> Numbers:
    """Each cell's place among the distinct cells of its column, which `seen` collects."""
    rows, distinct = pd.factorize(cells)
    return np.array([seen.setdefault(cell, len(seen)) for cell in distinct], np.int64)[rows]


def _is_rating(line: int, cells: list[str], fits: bool, layout: Layout) -> bool:
    """Judges a row that starts with `#` or does not fit: a rating, a line to skip or an error."""
    text = layout.separator.join(cells).strip()
    if text.startswith("#") and not (SPREADSHEET_ERROR.match(cells[0]) and any(cells[1:])):
        is_prose = text.startswith("# ") and 0 in layout.columns
        return fits and not layout.starts_with_number and not is_prose
    # Files that were joined end to end repeat their header.
    if fits or not "".join(cells).strip().strip("\x1a`") or -1 not in named_columns(cells):
        return fits
    if len(cells) < layout.width or "".join(cells[layout.width :]).strip():
        raise LineError(line, f"expected {layout.width} columns", text)
    if parse_time(cells[layout.columns[2]]) > NO_TIME:  # with only blanks after it
        return True
    cause = "expected the timestamp as a Unix time, or a date written as 2009-12-14 02:52:24"
    raise LineError(line, cause, cells[layout.columns[2]])
