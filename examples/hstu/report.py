"""What a run found, as plain data and as text."""

import statistics
from collections.abc import Mapping
from typing import Any

from hstu.evaluate import CUTOFFS, evaluate, model_scorer, popularity_scorer
from hstu.train import Job
from hstu.trainer import Trainer

LOSSES_AVERAGED = 20
QUALITY = {
    f"{metric}_at_{cutoff}": (f"{metric.upper()}@{cutoff}", "{:.4f}")
    for cutoff in CUTOFFS
    for metric in ("hr", "ndcg")
} | {"mrr": ("MRR", "{:.4f}")}
TRAINING = {
    "final_loss": ("loss", "{:.4f}"),
    "epochs": ("epochs", "{:.1f}"),
    "steps": ("steps", "{}"),
    "step_ms": ("step time", "{:.2f} ms"),
    "peak_mib": ("peak memory", "{:.1f} MiB"),
}

Results = Mapping[str, Mapping[str, Any]]


def summarize(job: Job) -> Results:
    """Evaluates the trained models, and the baseline."""
    results = {trainer.name: _summarize_run(trainer, job) for trainer in job.trainers}
    baseline = evaluate(popularity_scorer(job.histories), job.histories, job.config)
    return results | {"most_popular": baseline}


def _summarize_run(trainer: Trainer, job: Job) -> dict[str, Any]:
    """A run too short to be measured has None for those figures."""
    seconds, peak_bytes = trainer.median_step_seconds, trainer.peak_bytes
    losses = trainer.record.losses
    return {
        **evaluate(model_scorer(trainer.model, job.histories), job.histories, job.config),
        "final_loss": statistics.fmean(losses[-LOSSES_AVERAGED:]),
        "epochs": job.epochs,
        "steps": len(losses),
        "step_ms": None if seconds is None else seconds * 1e3,
        "peak_mib": None if peak_bytes is None else peak_bytes / 2**20,
        "losses": losses,
    }


def format_results(results: Results, same_dropout: bool) -> str:
    """With `same_dropout`, nothing but rounding sets the implementations' losses apart."""
    runs = {name: result for name, result in results.items() if "losses" in result}
    parts = [_format_table(results, QUALITY), _format_table(runs, TRAINING)]
    if len(runs) == 2:
        plain, fused = runs.values()
        if plain["step_ms"]:
            speed, share = (
                plain["step_ms"] / fused["step_ms"],
                fused["peak_mib"] / plain["peak_mib"],
            )
            parts.append(
                f"With fusegrad a step is {speed:.1f}x as fast, in {share:.0%} of the memory."
            )
        if same_dropout:
            gap = max(abs(a - b) for a, b in zip(plain["losses"], fused["losses"], strict=True))
            parts.append(f"Largest difference in a step's loss: {gap:.1e}")
    return "\n\n".join(parts)


def _format_table(results: Results, columns: Mapping[str, tuple[str, str]]) -> str:
    """One row for each of `results`."""
    rows = [["", *(title for title, _ in columns.values())]]
    for name, result in results.items():
        cells = [
            "-" if result[key] is None else template.format(result[key])
            for key, (_, template) in columns.items()
        ]
        rows.append([name.replace("_", " "), *cells])
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return "\n".join(
        "  ".join([name.ljust(widths[0]), *map(str.rjust, cells, widths[1:])])
        for name, *cells in rows
    )
