"""Finds a ratings file and decodes it, whichever program saved it."""

import codecs
import io
from collections.abc import Generator
from pathlib import Path

from tqdm import tqdm

from hstu import processes
from hstu.errors import InputError

FILE_NAMES = ("ratings.csv", "rating.csv", "ratings.dat", "u.data")
BLOCK_SIZE = 1 << 20

# UTF-32 comes first because its little-endian mark begins with UTF-16's.
BYTE_ORDER_MARKS = {
    (codecs.BOM_UTF32_LE, codecs.BOM_UTF32_BE): "utf-32",
    (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE): "utf-16",
}
BINARY_FORMATS: dict[bytes | tuple[bytes, ...], str] = {
    b"PK\x03\x04": "a zip archive or a workbook; unpack it, or save the sheet as CSV",
    b"\xd0\xcf\x11\xe0": "an Excel workbook; save the sheet as CSV",
    b"PAR1": "a Parquet file; save it as CSV",
    (b"\x1f\x8b", b"BZh", b"\xfd7zXZ", b"\x28\xb5\x2f\xfd"): "a compressed file; unpack it",
}


def find_ratings_file(path: Path) -> Path:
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


def read_lines(path: Path) -> Generator[str, None, None]:
    """The file's lines, with a progress bar if reading takes long."""
    with path.open("rb") as raw:
        encoding = _detect_encoding(path, raw.peek(256)[:256])
        size = path.stat().st_size
        # Undecodable bytes in a title do no harm, and in a number they fail to parse.
        with (
            io.TextIOWrapper(raw, encoding, errors="replace") as text,
            tqdm(
                desc="reading",
                total=size,
                unit="B",
                unit_scale=True,
                delay=1,
                leave=False,
                disable=processes.rank() > 0,
            ) as progress,
        ):
            while lines := text.readlines(BLOCK_SIZE):
                yield from lines
                if raw.seekable():
                    progress.update(raw.tell() - progress.n)


def _detect_encoding(path: Path, start: bytes) -> str:
    for signature, description in BINARY_FORMATS.items():
        if start.startswith(signature):
            raise InputError(f"{path}: expected text, found {description}")
    for marks, encoding in BYTE_ORDER_MARKS.items():
        if start.startswith(marks):
            return encoding
    if 0 not in start:
        return "utf-8-sig"
    # In UTF-16 without a mark, every other byte of ASCII text is zero.
    if 0 not in start[0::2]:
        return "utf-16-le"
    if 0 not in start[1::2]:
        return "utf-16-be"
    raise InputError(f"{path}: expected text, found binary data")
