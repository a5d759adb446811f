"""What a run found, as plain data and as a table."""

import statistics
from collections.abc import Mapping
from dataclasses import asdict
from typing import Any

from hstu.evaluate import evaluate_model
from hstu.sequences import Histories
from hstu.train import Trainer

LOSSES_AVERAGED = 20
COLUMNS = {
    "hr_at_10": ("HR@10", "{:.4f}"),
    "ndcg_at_10": ("NDCG@10", "{:.4f}"),
    "final_loss": ("loss", "{:.4f}"),
    "steps": ("steps", "{}"),
    "step_ms": ("step time", "{:.2f} ms"),
    "peak_mib": ("peak memory", "{:.1f} MiB"),
}


def summarize_run(trainer: Trainer, histories: Histories) -> dict[str, Any]:
    """Evaluates a trained model. A run too short to be measured has None for those figures."""
    seconds, peak_bytes = trainer.median_step_seconds, trainer.peak_bytes
    return {
        **asdict(evaluate_model(trainer.model, histories)),
        "final_loss": statistics.fmean(trainer.losses[-LOSSES_AVERAGED:]),
        "steps": len(trainer.losses),
        "step_ms": None if seconds is None else seconds * 1e3,
        "peak_mib": None if peak_bytes is None else peak_bytes / 2**20,
        "losses": trainer.losses,
    }


def format_table(results: Mapping[str, Mapping[str, Any]]) -> str:
    """One row for each of `results`."""
    rows = [["", *(title for title, _ in COLUMNS.values())]]
    for name, result in results.items():
        cells = [
            "-" if result.get(key) is None else template.format(result[key])
            for key, (_, template) in COLUMNS.items()
        ]
        rows.append([name.replace("_", " "), *cells])
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return "\n".join(
        "  ".join([name.ljust(widths[0]), *map(str.rjust, cells, widths[1:])])
        for name, *cells in rows
    )
