"""Checks, before any slow work, that the files to write can be written and destroy nothing."""

import argparse
import os
from pathlib import Path

from hstu.chart import check_chart
from hstu.errors import InputError

RATINGS_SUFFIXES = (".csv", ".dat", ".data")


def check_outputs(arguments: argparse.Namespace, ratings: Path | None) -> None:
    taken = {"the ratings": ratings}
    if save := arguments.save:
        _check_writable("--save", save, taken)
        _check_replaceable(save, arguments.resume)
    taken |= {"the save": save, "the save to resume": arguments.resume}
    if arguments.json:
        _check_writable("--json", arguments.json, taken)
    if arguments.chart:
        _check_writable("--chart", arguments.chart, taken | {"the JSON": arguments.json})
        check_chart(arguments.chart)


def _is_same(path: Path, other: Path | None) -> bool:
    if other is None:
        return False
    both_exist = os.path.exists(path) and os.path.exists(other)
    return path.samefile(other) if both_exist else path.resolve() == other.resolve()


def _is_table_in(path: Path, folder: Path | None) -> bool:
    """`--ratings` may name a folder."""
    path = path.resolve()
    is_table = os.path.exists(path) and path.suffix.lower() in RATINGS_SUFFIXES
    return is_table and folder is not None and folder.resolve() in path.parents


def _check_writable(flag: str, path: Path, taken: dict[str, Path | None]) -> None:
    if os.path.isdir(path) or not os.path.isdir(path.parent):
        raise InputError(f"{flag} {path}: expected a file in a folder that exists")
    if not os.access(path if os.path.exists(path) else path.parent, os.W_OK):
        raise InputError(f"{flag} {path}: no permission to write there")
    for name, other in taken.items():
        if _is_same(path, other) or _is_table_in(path, other):
            raise InputError(f"{flag} {path}: that would overwrite {name}")


def _check_replaceable(save: Path, resumed: Path | None) -> None:
    """Repeating the command of a killed run must not put its first epoch in place of them all."""
    if not os.access(save.resolve().parent, os.W_OK):
        raise InputError(f"--save {save}: no permission to write in its folder")
    if not os.path.exists(save):
        return
    if not save.is_file():
        raise InputError(f"--save {save}: expected an ordinary file")
    if save.stat().st_size and not _is_same(save, resumed):
        raise InputError(
            f"--save {save}: the file exists; pass --resume {save} to continue it, or remove it"
        )
