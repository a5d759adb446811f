"""Reads who rated what, and when, from a file such as MovieLens's ratings.csv."""

import io
import json
import re
from collections.abc import Generator
from contextlib import closing
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path

import numpy as np
from tqdm import tqdm

from hstu import processes
from hstu.errors import InputError
from hstu.fields import LineError, Numbers

FILE_NAMES = ("ratings.csv", "rating.csv", "ratings.dat", "u.data")
BLOCK_SIZE = 1 << 20


@dataclass(frozen=True)
class Ratings:
    """One entry a rating, in any order. Its stars play no part in predicting the next item."""

    users: Numbers  # codes from 0, in the order of the ids
    items: Numbers  # likewise
    times: Numbers  # seconds
    user_ids: list[str]  # of each code
    item_ids: list[str]

    @classmethod
    def from_numbers(cls, users: Numbers, items: Numbers, times: Numbers) -> "Ratings":
        """Ratings whose ids are these whole numbers."""
        user_ids, users = np.unique(users, return_inverse=True)
        item_ids, items = np.unique(items, return_inverse=True)
        return cls(users, items, times, list(map(str, user_ids)), list(map(str, item_ids)))


def read_ratings(path: Path) -> Ratings:
    """Reads a file, or the one in a folder. `InputError` names the cause if that fails."""
    if not find_spec("pandas"):
        raise InputError("reading ratings needs pandas: pip install '.[example]' installs it")
    from hstu.table import read_table

    try:
        path = _find_file(path.expanduser())
        with closing(_read_blocks(path)) as blocks:
            return Ratings(*read_table(blocks))
    except OSError as error:
        raise InputError(f"{path}: {error.strerror}") from None
    except LineError as error:
        raise InputError(f"{path}, {error}") from None


def _find_file(path: Path) -> Path:
    """`path` itself or, for a folder, the one ratings file in it or in its subfolders."""
    if not path.is_dir():
        return path
    for pattern in ("*", "*/*"):
        found = sorted(p for p in path.glob(pattern) if p.name.lower() in FILE_NAMES)
        if len(found) == 1:
            return found[0]
        if found:
            names = ", ".join(str(p.relative_to(path)) for p in found)
            raise InputError(f"{path}: the folder holds several ratings files ({names}); name one")
    raise InputError(f"{path}: the folder holds none of {', '.join(FILE_NAMES)}")


def _read_blocks(path: Path) -> Generator[str, None, None]:
    """Whole lines of text, with a progress bar on a terminal if reading takes long."""
    hide = processes.rank() > 0 or None  # None: unless there is a terminal
    with (
        path.open("rb") as raw,
        # Bytes of a code page do no harm in a title. In an id, their replacement is refused.
        io.TextIOWrapper(raw, json.detect_encoding(raw.peek(4)), errors="replace") as text,
        tqdm(total=path.stat().st_size, unit_scale=True, delay=1, leave=False, disable=hide) as bar,
    ):
        while block := text.read(BLOCK_SIZE) + text.readline():
            if re.search(r"[\0-\x08]", block[:256]):
                advice = "unpack an archive, and save a workbook or a Parquet file as CSV"
                raise InputError(f"{path}: expected text, found binary data; {advice}")
            bar.update(len(block))
            # pandas would end a cell at a NUL. Files joined end to end repeat a byte-order mark.
            yield block.replace("\0", "\ufffd").replace("\ufeff", "")
