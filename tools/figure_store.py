"""The file of figures: a line for each row of a group, and each run that measured some of it."""

import json
from collections.abc import Iterable
from pathlib import Path
from typing import Any, NamedTuple

Run = dict[str, Any]


class Cell(NamedTuple):
    measures: dict[str, float]
    run: Run


# By group and row, then by contender.
Figures = dict[tuple[str, str], dict[str, Cell]]


def read(paths: Iterable[Path]) -> Figures:
    """A later line replaces the contenders that it names, and leaves the others."""
    figures: Figures = {}
    for path in paths:
        for number, line in enumerate(path.read_bytes().splitlines(), 1):
            if not line.strip():
                continue
            try:
                piece = json.loads(line)
                cells = {name: Cell(each, piece["run"]) for name, each in piece["cells"].items()}
                figures.setdefault((piece["group"], piece["row"]), {}).update(cells)
            except (ValueError, LookupError, TypeError) as error:
                raise ValueError(f"{path}:{number} is not from record.py: {error!r}") from error
    return figures


def distinct_runs(cells: Iterable[Cell]) -> list[Run]:
    runs = [cell.run for cell in cells]
    return [run for index, run in enumerate(runs) if run not in runs[:index]]


def text_of(figures: Figures) -> str:
    lines = []
    for (group, row), cells in sorted(figures.items(), key=lambda each: each[0][0]):
        for run in distinct_runs(cells[name] for name in sorted(cells)):
            own = {name: cell.measures for name, cell in sorted(cells.items()) if cell.run == run}
            lines.append(json.dumps({"group": group, "row": row, "cells": own, "run": run}) + "\n")
    return "".join(lines)
