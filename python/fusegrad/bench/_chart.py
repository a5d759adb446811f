"""Draws a report: lines against width or length for a sweep, bars for anything else.

Importing this module needs matplotlib, which is optional.
"""

import math
from pathlib import Path

from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.backend_bases import FigureCanvasBase
from matplotlib.figure import Figure

from ._report import Report, Result, contenders, headline

FORMATS = sorted(FigureCanvasBase.get_supported_filetypes())

_COLOURS = {
    "fusegrad": "#d55e00",
    "eager": "#999999",
    "compile": "#0072b2",
    "liger": "#009e73",
    "einsum": "#e69f00",
}
_OTHER_COLOUR = "#cc79a7"
_PERCENT_LABEL = "% of copy rate"


def draw(report: Report, path: Path) -> None:
    """One row of panels an operator, one column a phase."""
    results = [result for result in report["results"] if not result["error"]]
    # Beside device times, a wall time is mostly host overhead and its percentage says nothing.
    results = [result for result in results if not result["wall_time"]] or results
    timed = {phase for result in results for phase in result["floor_us"]}
    phases = [phase for phase in ("both", "forward", "backward") if phase in timed]
    groups: dict[str, list[Result]] = {}
    for result in results:
        variant = result["case"].partition(result["dtype"])[2] if report["sweep"] else ""
        groups.setdefault(result["operator"] + variant, []).append(result)

    heights = [4.0 if report["sweep"] else 1.5 + 0.55 * len(group) for group in groups.values()]
    figure = Figure(figsize=(4 + 4.5 * len(phases), 0.7 + sum(heights)), layout="constrained")
    panels = figure.subplots(
        len(groups), len(phases), squeeze=False, sharey="row", height_ratios=heights
    )
    legend: dict[str, Artist] = {}
    for row, (operator, group) in zip(panels, groups.items(), strict=True):
        for column, (axes, phase) in enumerate(zip(row, phases, strict=True)):
            if not any(phase in result["floor_us"] for result in group):
                axes.set_visible(False)
                continue
            axes.tick_params(labelleft=not any(left.get_visible() for left in row[:column]))
            (_lines if report["sweep"] else _bars)(axes, group, phase)
            axes.set_title(f"{operator}, {'forward + backward' if phase == 'both' else phase}")
            axes.spines[["top", "right"]].set_visible(False)
            handles, labels = axes.get_legend_handles_labels()
            legend.update(zip(labels, handles, strict=True))
    figure.legend(
        legend.values(), legend.keys(), loc="outside lower center", ncols=len(legend), frameon=False
    )
    figure.suptitle(headline(report), fontsize="medium")
    figure.savefig(path, dpi=150)


def _percents(results: list[Result], name: str, phase: str) -> list[float]:
    return [result["percent"].get(name, {}).get(phase, math.nan) for result in results]


def _teraflops(results: list[Result], name: str, phase: str) -> list[float]:
    times = [result["time_us"].get(name, {}).get(phase, math.nan) for result in results]
    return [each["flops"][phase] / time / 1e6 for each, time in zip(results, times, strict=True)]


def _lines(axes: Axes, results: list[Result], phase: str) -> None:
    sizes, shows_rate = [result["shape"][1] for result in results], bool(results[0].get("flops"))
    for name in contenders(results):
        values = (_teraflops if shows_rate else _percents)(results, name, phase)
        axes.plot(sizes, values, ".-", color=_COLOURS.get(name, _OTHER_COLOUR), label=name)
    if not shows_rate:
        axes.axhline(100, color="black", linestyle=":", linewidth=1)
    axes.axhline(0, color="black", linewidth=0.5)
    axes.set_xscale("log", base=2)
    axes.xaxis.set_major_formatter("{x:,.0f}")
    along, up = ("length", "TFLOP/s") if shows_rate else ("width", _PERCENT_LABEL)
    axes.set(xlabel=f"{along} ({results[0]['dtype']})", ylabel=up)


def _bars(axes: Axes, results: list[Result], phase: str) -> None:
    names = contenders(results)
    height = 0.8 / len(names)
    for index, name in enumerate(names):
        places = [row - 0.4 + (index + 0.5) * height for row in range(len(results))]
        colour = _COLOURS.get(name, _OTHER_COLOUR)
        bars = axes.barh(places, _percents(results, name, phase), height, color=colour, label=name)
        axes.bar_label(bars, fmt="%.0f", padding=2, fontsize="x-small")
    axes.axvline(100, color="black", linestyle=":", linewidth=1)
    axes.set_yticks(range(len(results)), [result["case"] for result in results])
    axes.set(xlabel=_PERCENT_LABEL, ylim=(len(results) - 0.5, -0.5))
