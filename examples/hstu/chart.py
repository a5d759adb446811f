"""Draws each implementation's loss and HR@10 against the time that its own steps took."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np

from hstu.errors import InputError
from hstu.trainer import Trainer

FORMATS = (".png", ".svg", ".pdf")
COLOURS = {"torch": "tab:gray", "fusegrad": "tab:blue"}
LOSS_POINTS = 100


def check_chart(path: Path) -> None:
    if path.suffix.lower() not in FORMATS:
        raise InputError(f"--chart {path}: expected a name that ends in {', '.join(FORMATS)}")
    try:
        import matplotlib.figure  # noqa: F401
    except ImportError:
        raise InputError("--chart needs matplotlib; run `pip install matplotlib`") from None


def draw_chart(path: Path, trainers: Sequence[Trainer], baseline: float, title: str) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(10, 4), layout="constrained")
    losses, hits = figure.subplots(1, 2, sharex=True)
    for trainer in trainers:
        record, colour = trainer.record, COLOURS[trainer.name]
        clock = np.cumsum(record.step_seconds)
        spans = np.array_split(np.arange(len(clock)), min(LOSS_POINTS, len(clock)))
        means = [np.mean(record.losses[span[0] : span[-1] + 1]) for span in spans]
        losses.plot([clock[span[-1]] for span in spans], means, color=colour, label=trainer.name)
        seconds = [clock[steps - 1] for steps in record.hit_rates]
        hits.plot(seconds, list(record.hit_rates.values()), ".-", color=colour, label=trainer.name)
    hits.axhline(baseline, color="black", linestyle=":", label="most popular")
    hits.set_ylim(bottom=0)
    for axes, name in ((losses, "training loss"), (hits, "HR@10")):
        axes.set(xlabel="seconds of training", ylabel=name)
        axes.set_xlim(left=0)
        axes.grid(alpha=0.3)
        axes.legend()
    figure.suptitle(title, parse_math=False)
    figure.savefig(path, dpi=120)
