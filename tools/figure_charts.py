"""Draws the docs' charts. Each keeps a digest of its figures, so a stale one shows undrawn."""

import hashlib
import json
import math
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

from figure_markdown import cell_of, machine
from figure_store import Cell, Figures, distinct_runs
from figure_tables import DLRM, LLAMA, META_HSTU, PADDED_HSTU, SMALL_LLAMA
from matplotlib.figure import Figure

_STYLES = {
    "eager": ("eager", "#999999"),
    "inductor": ("torch.compile", "#0072b2"),
    "compile": ("torch.compile", "#0072b2"),
    "liger": ("Liger", "#009e73"),
    "cudnn": ("cuDNN's softmax attention", "#cc79a7"),
    "patched": ("fusegrad.patch", "#d55e00"),
    "fusegrad": ("fusegrad", "#d55e00"),
}
# By panel or by size, then by contender.
Points = dict[str, dict[str, Cell]]


class Chart(NamedTuple):
    subject: str
    points: Points
    draw: Callable[[Points], Figure]

    @property
    def digest(self) -> str:
        return hashlib.sha256(json.dumps(self.points, sort_keys=True).encode()).hexdigest()

    def is_at(self, path: Path) -> bool:
        return path.exists() and self.digest.encode() in path.read_bytes()

    def save(self, path: Path) -> None:
        figure = self.draw(self.points)
        runs = distinct_runs(cell for cells in self.points.values() for cell in cells.values())
        said = ", ".join(dict.fromkeys(fact for run in runs for fact in machine(run)))
        mixed = f"; from {len(runs)} runs" if len(runs) > 1 else ""
        figure.suptitle(f"{self.subject}: {said}{mixed}", fontsize="medium")
        figure.savefig(path, dpi=130, metadata={"Source": self.digest})


def _bars(points: Points) -> Figure:
    figure = Figure(figsize=(10, 4.6), layout="constrained")
    for index, (title, cells) in enumerate(points.items(), 1):
        axes = figure.add_subplot(2, 2, index)
        names = [_STYLES[name][0] + " backend" * (name == "fusegrad") for name in cells]
        times = [cell.measures["ms"] for cell in cells.values()]
        bars = axes.barh(names, times, color=[_STYLES[name][1] for name in cells])
        labels = [
            f"{measures['ms']:.1f} ms" + (f", {measures['gb']:.1f} GB" if "gb" in measures else "")
            for measures, _ in cells.values()
        ]
        axes.bar_label(bars, labels, padding=4)
        axes.set(xlim=(0, 1.6 * max(times)), xticks=[])
        axes.set_title(title, loc="left", fontweight="bold", fontsize=11)
        axes.invert_yaxis()
        axes.tick_params(left=False)
        axes.spines[["top", "right", "bottom"]].set_visible(False)
    return figure


def _lines(along: str, measure: str, up: str) -> Callable[[Points], Figure]:
    def draw(points: Points) -> Figure:
        figure = Figure(figsize=(12, 4.2), layout="constrained")
        sizes = sorted(points, key=int)
        panels: Any = figure.subplots(1, 2, sharey=True)
        for axes, phase in zip(panels, ("forward", "backward"), strict=True):
            for name, (label, colour) in _STYLES.items():
                cells = [points[size].get(name) for size in sizes]
                values = [c.measures[f"{phase}_{measure}"] if c else math.nan for c in cells]
                if any(cells):
                    axes.plot([*map(int, sizes)], values, ".-", color=colour, label=label)
            axes.set_xscale("log", base=2)
            axes.xaxis.set_major_formatter("{x:,.0f}")
            axes.set(title=phase, xlabel=along, ylabel=up)
            axes.spines[["top", "right"]].set_visible(False)
        panels[0].set_ylim(bottom=0)
        handles, labels = panels[0].get_legend_handles_labels()
        figure.legend(handles, labels, loc="outside lower center", ncols=4, frameon=False)
        return figure

    return draw


def charts(figures: Figures) -> dict[str, Chart]:
    """By file name, those that have figures."""
    llama = LLAMA if (LLAMA.group, LLAMA.key) in figures else SMALL_LLAMA
    steps = {
        row.label: {name: cell for name in _STYLES if (cell := cell_of(figures, row, name))}
        for row in (META_HSTU, PADDED_HSTU, DLRM, llama)
    }

    def sweep(name: str) -> Points:
        return {row: cells for (group, row), cells in figures.items() if group == f"cuda/{name}"}

    steps = {title: cells for title, cells in steps.items() if cells}
    found = {
        "steps.png": Chart("A training step", steps, _bars),
        "widths.png": Chart(
            "layer_norm", sweep("widths"), _lines("width", "percent", "% of copy rate")
        ),
        "lengths.png": Chart("Attention", sweep("lengths"), _lines("length", "tflops", "TFLOP/s")),
    }
    return {name: chart for name, chart in found.items() if chart.points}
