"""Merges recorded pieces into benchmarks/figures.jsonl, and rewrites the docs' figures from it."""

import argparse
import re
from collections.abc import Sequence
from pathlib import Path

from figure_charts import charts
from figure_markdown import markdown
from figure_store import Figures, read, text_of
from figure_tables import TABLES

ROOT = Path(__file__).parents[1]
FILE = Path("benchmarks/figures.jsonl")
REGION = re.compile(r"^<!-- figures: (\w+) -->\n.*?^<!-- /figures -->$", re.M | re.S)


def pages(root: Path) -> list[Path]:
    return [root / "README.md", *sorted(root.glob("docs/*.md"))]


def rewritten(page: str, figures: Figures) -> str:
    def region(match: re.Match[str]) -> str:
        if match[1] not in TABLES or match[0].count("<!-- figures:") > 1:
            raise ValueError(f"the region {match[1]} is unknown or has no end")
        text = markdown(TABLES[match[1]], figures)
        return f"<!-- figures: {match[1]} -->\n{text}<!-- /figures -->"

    return REGION.sub(region, page)


def update(root: Path, pieces: Sequence[Path] = ()) -> None:
    figures = read([root / FILE, *pieces])
    # Whatever is wrong with a piece shows before anything is written.
    texts = {page: rewritten(page.read_text("utf-8"), figures) for page in pages(root)}
    for path, text in {root / FILE: text_of(figures), **texts}.items():
        path.write_text(text, "utf-8")
    for name, chart in charts(figures).items():
        if not chart.is_at(root / "docs" / name):
            chart.save(root / "docs" / name)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("pieces", nargs="*", type=Path, help="files that record.py wrote")
    try:
        update(ROOT, parser.parse_args().pieces)
    except (OSError, ValueError) as error:
        parser.error(str(error))
