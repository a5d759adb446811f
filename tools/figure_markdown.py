"""Writes a table of figures, with a caption that says where each was measured."""

import re
import string
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from figure_store import Cell, Figures, Run, distinct_runs

_MARKS = "ᵃᵇᶜᵈᵉᶠᵍʰⁱʲᵏˡᵐⁿᵒᵖ"


class Row(NamedTuple):
    group: str
    key: str
    label: str = ""
    # Endings of each column's contender, of which the quickest is shown.
    variants: Sequence[str] = ("",)
    # In place of the table's.
    formats: Sequence[str] = ()


class Table(NamedTuple):
    corner: str
    # Each contender's heading. A row or a column without figures is left out.
    columns: Mapping[str, str]
    rows: Sequence[Row]
    # A cell takes the first of these for which it has the measures.
    formats: Sequence[str]
    # Goes above the table, and is left out with it.
    introduction: str = ""


def cell_of(figures: Figures, row: Row, contender: str) -> Cell | None:
    cells = figures.get((row.group, row.key), {})
    found = [cells[contender + each] for each in row.variants if contender + each in cells]
    return min(found, key=lambda cell: cell.measures.get("ms", 0), default=None)


def spelled(key: str) -> str:
    """A case's name as the docs write it."""
    spaced = re.sub(r"(?<=\d)x(?=\d)", " × ", key.replace(" bfloat16", ""))
    grouped = re.sub(r"\d{4,}", lambda digits: f"{int(digits[0]):,}", spaced)
    return re.sub(r"(?<=\d) (?=[a-z])", ", ", grouped)


def _written(figures: Figures, table: Table, row: Row, contender: str) -> tuple[str, Cell] | None:
    if not (cell := cell_of(figures, row, contender)):
        return None
    for each in row.formats or table.formats:
        if all(name in cell.measures for _, name, *_ in string.Formatter().parse(each) if name):
            return each.format_map(cell.measures), cell
    return None


def machine(run: Run, with_host: bool = False, with_liger: bool = False) -> list[str]:
    versions = run.get("versions", {})
    found = [
        run["device"].removeprefix("NVIDIA "),
        "threads" in run and f"{run['threads']} threads",
        with_host and "host" in run and f"host {run['host']}",
        "torch" in versions and f"PyTorch {'.'.join(versions['torch'].split('.')[:2])}",
        with_liger and "liger-kernel" in versions and f"Liger {versions['liger-kernel']}",
    ]
    return [each for each in found if each]


def _caption(runs: Sequence[Run], with_host: bool, with_liger: bool) -> str:
    """A later run says how its machine differs from the first's."""
    parts: list[str] = []
    first = machine(runs[0], with_host, with_liger)
    for mark, run in zip(["", *_MARKS], runs, strict=False):
        facts = [
            each for each in machine(run, with_host, with_liger) if not mark or each not in first
        ]
        text = ", ".join(filter(None, [*facts, run["date"], run.get("note")]))
        is_said = any(part.endswith(text) for part in parts)
        parts.append(mark + "another run, " * is_said + text)
    return f"*{'; '.join(parts)}.*"


def markdown(table: Table, figures: Figures) -> str:
    """Nothing, if the table has no figures yet."""
    rows = {
        row.label or spelled(row.key): cells
        for row in table.rows
        if (cells := {c: each for c in table.columns if (each := _written(figures, table, row, c))})
    }
    if not rows:
        return ""
    columns = [name for name in table.columns if any(name in cells for cells in rows.values())]
    shown = [cell for cells in rows.values() for _, cell in cells.values()]
    runs = distinct_runs(shown)
    lines = [[table.corner, *(table.columns[c] for c in columns)], ["---"] * (1 + len(columns))]
    for label, cells in rows.items():
        texts = {c: text + ["", *_MARKS][runs.index(cell.run)] for c, (text, cell) in cells.items()}
        lines.append([label, *(texts.get(name, "") for name in columns)])
    body = "\n".join(f"| {' | '.join(line)} |".replace("  ", " ") for line in lines)
    caption = _caption(runs, any("ms" in cell.measures for cell in shown), "liger" in columns)
    return "".join(f"\n{part}\n" for part in (table.introduction, body, caption) if part) + "\n"
