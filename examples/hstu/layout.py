"""Works out a ratings file's separator and columns from its first lines."""

import csv
import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

from hstu.fields import parse_number, parse_time

if TYPE_CHECKING:
    from _csv import Reader

SEPARATORS = ("::", "\t", ";", ",", "|", " ")
COLUMN_NAMES = {
    "user": ("userid", "user", "uid"),
    "item": ("movieid", "itemid", "filmid", "movie", "item", "iid"),
    "timestamp": ("timestamp", "unixtimestamp", "unixtime", "tstamp", "ts", "datetime", "time"),
}
LARGEST_RATING = 10
# 1973: above every MovieLens id and below every MovieLens time.
EARLIEST_TIME = 10**8


class LineError(Exception):
    """A line of a ratings file that cannot be read."""

    def __init__(self, line: int, cause: str) -> None:
        super().__init__(f"line {line}: {cause}")


@dataclass(frozen=True)
class Layout:
    """Where a file keeps its values."""

    separator: str
    skipped_lines: int
    width: int
    columns: tuple[int, ...]  # of the user, the item and the timestamp
    header: Sequence[str] = ()


def split_rows(lines: Iterable[str], separator: str) -> "Reader":
    """A CSV reader over `lines`, also for the separators that `csv` cannot take."""
    if separator == "::":
        lines, separator = (line.replace("::", "\t") for line in lines), "\t"
    elif separator == " ":
        lines = (line.strip() + "\n" for line in lines)
    return csv.reader(lines, delimiter=separator, skipinitialspace=True)


def is_filler(cells: Sequence[str]) -> bool:
    """Whether a row is blank, a comment or a DOS end-of-file mark."""
    text = "".join(cells).strip().strip("\x1a\ufeff")
    if text.startswith("#"):
        # #N/A or #REF! beside other values is a spreadsheet's error in a row of data.
        return not (re.fullmatch(r"#[^\sa-z\d][^\sa-z]*", cells[0]) and any(cells[1:]))
    return not text


def plain_names(cells: Sequence[str]) -> list[str]:
    """Column names without case, punctuation or a type suffix such as `:token`."""
    return [re.sub(r":.*|[\W_]", "", cell.lower()) for cell in cells]


def detect_layout(lines: Sequence[str]) -> Layout:
    """The layout that a header names or, without one, MovieLens's own column order."""
    rows = [(number, *_split_line(line)) for number, line in enumerate(lines, 1)]
    unknown: tuple[int, list[str]] | None = None
    for number, separator, cells in rows:
        names = plain_names(cells)
        below = [row for _, _, row in rows[number:] if not is_filler(row)]
        if sum(any(name in known for name in names) for known in COLUMN_NAMES.values()) >= 2:
            if separator == " " and below and not any(map(_is_number, below[0])):
                continue  # a title that mentions the columns
            return _named_layout(number, separator, cells, below)
        if is_filler(cells) or _is_placeholder_header(names):
            continue
        if len(cells) >= 3 and _is_number(cells[0]) and _is_number(cells[1]):
            if unknown is None:
                return _positional_layout(number, separator, [cells, *below])
            break
        # Anything shorter, or only spaced, is a title unless it starts like data.
        if (separator != " " and sum(map(bool, cells)) >= 3) or _is_number(cells[0]):
            unknown = unknown or (number, cells)
    number = unknown[0] if unknown else next(n for n, line in enumerate(lines, 1) if line.strip())
    raise LineError(
        number,
        "expected the header userId,movieId,rating,timestamp or a row of those four values, "
        f"found {lines[number - 1].strip()[:80]!r}",
    )


def _split_line(line: str) -> tuple[str, list[str]]:
    """The first separator that gives three cells or more, and those cells."""
    line = line[: csv.field_size_limit() - 1].replace("\0", "?")  # `csv` would raise on either
    for separator in SEPARATORS:
        cells = next(split_rows([line], separator), [])
        if len(cells) >= 3:
            return separator, cells
    return ",", next(split_rows([line], ","), [])


def _is_number(cell: str) -> bool:
    return parse_number(cell) is not None


def _is_placeholder_header(names: list[str]) -> bool:
    """What pandas (0, 1, 2), R (V1, V2, V3) and Excel (Column1) call unnamed columns."""
    numbers = [re.sub(r"^(v|x|c|column)", "", name) for name in names if name]
    counted = [str(number) for number in range(len(numbers) + 1)]
    return len(numbers) >= 3 and numbers in (counted[:-1], counted[1:])


def _named_layout(line: int, separator: str, header: list[str], below: list[list[str]]) -> Layout:
    if separator == " " and header[0] == "#":  # as numpy.savetxt writes it
        header = header[1:]
    names = plain_names(header)
    columns = []
    for role, known in COLUMN_NAMES.items():
        name = next((name for name in known if name in names), None)
        if name is None:
            raise LineError(line, f"expected a column named {known[0]!r}, found {header}")
        if names.count(name) > 1:
            raise LineError(line, f"expected one {role} column, found several in {header}")
        columns.append(names.index(name))
    # R's write.table numbers the rows and gives that column no name.
    shift = int(
        _starts_with_index(below)
        and all(len(row) == len(header) + 1 and row[-1].strip() for row in below)
        and _is_time(below[0][columns[2] + 1])
    )
    width = len(_without_trailing_blanks(header)) + shift
    return Layout(separator, line, width, tuple(column + shift for column in columns), header)


def _positional_layout(line: int, separator: str, rows: list[list[str]]) -> Layout:
    cells = _without_trailing_blanks(rows[0])
    user = int(len(cells) == 5 and _starts_with_index(rows))
    ratings = [parse_number(cell) for cell in cells[user + 2 : -1]]
    if (
        len(cells) - user in (3, 4)
        and all(rating is not None and rating <= LARGEST_RATING for rating in ratings)
        and _is_time(cells[-1])
    ):
        return Layout(separator, line - 1, len(cells), (user, user + 1, len(cells) - 1))
    raise LineError(
        line,
        f"with no header, expected user, item, rating and Unix time in that order, found {cells}; "
        "add a header that names userId, movieId and timestamp",
    )


def _starts_with_index(rows: list[list[str]]) -> bool:
    """Whether the first column numbers the rows: a user's id would repeat or jump."""
    numbers = [parse_number(row[0]) for row in rows]
    return len(rows) > 1 and any(numbers == list(range(n, n + len(rows))) for n in (0, 1))


def _is_time(cell: str) -> bool:
    try:
        return parse_time(cell) >= EARLIEST_TIME
    except ValueError:
        return False


def _without_trailing_blanks(cells: list[str]) -> list[str]:
    return cells[: max((i + 1 for i, cell in enumerate(cells) if cell.strip()), default=0)]
