"""The groups that record.py measures: `bench`'s operators, and the scripts beside this one.

A cell's `ms` is a wall time, its `_us` are the GPU's own times, and its `gb` is peak memory.
"""

import importlib.util
import json
import statistics
import sys
import tempfile
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import NamedTuple

import attention_beside_meta
import layers_beside_meta
import models
import step_of_meta
import table_steps
import torch

from fusegrad._core.benchmark import Benchmark, Case
from fusegrad._ops.embedding.bench import skewed_ids
from fusegrad.bench._measure import PEERS
from fusegrad.bench._report import Result
from fusegrad.bench._runner import run_cases
from fusegrad.bench._selection import OPERATORS, select, sweep_shapes

sys.path.insert(0, str(Path(__file__).parents[1] / "examples"))
from hstu import cli

# By contender, then measure.
Cells = dict[str, dict[str, float]]
Cases = Mapping[str, tuple[Benchmark, Case]]


class Setting(NamedTuple):
    device: torch.device
    contenders: Sequence[str]
    ratings: Path | None


class Group(NamedTuple):
    rows: Sequence[str]
    contenders: Sequence[str]
    measure: Callable[[str, Setting], Cells]
    # The flag that it cannot do without.
    needs: str = ""
    # Contenders that run only when they are named.
    by_name_only: Sequence[str] = ()


def _results(cases: Sequence[tuple[Benchmark, Case]], setting: Setting) -> list[Result]:
    report = run_cases(cases, setting.device, setting.contenders)
    if len(report["results"]) < len(cases) and "Interrupted." in report["notes"]:
        raise KeyboardInterrupt
    for result in report["results"]:
        if result["error"]:
            raise RuntimeError(result["error"])
        for peer, why in result["failed_peers"].items():
            print(f"{peer} is left out of {result['case']}: {why}", file=sys.stderr)
    return report["results"]


def cells_of(result: Result) -> Cells:
    cells: Cells = {name: {} for name in result["time_us"]}
    for name, times in result["time_us"].items():
        for phase, time in times.items():
            if result["wall_time"]:
                cells[name]["ms"] = time / 1e3
                continue
            cells[name][f"{phase}_us"] = time
            cells[name][f"{phase}_percent"] = result["percent"][name][phase]
            if result["flops"]:
                cells[name][f"{phase}_tflops"] = result["flops"][phase] / time / 1e6
    for name, peak in result["peak_bytes"].items():
        cells[name]["gb"] = peak / 1e9
    # Taken within a run, since a CPU's times swing between runs.
    peers = [cell["ms"] for name, cell in cells.items() if name != "fusegrad" and "ms" in cell]
    if peers:
        cells["fusegrad"]["speed_up"] = min(peers) / cells["fusegrad"]["ms"]
    return cells


def _case(cases: Cases, row: str, setting: Setting) -> Cells:
    (result,) = _results([cases[row]], setting)
    return cells_of(result)


def _attention(cases: Cases, row: str, setting: Setting) -> Cells:
    """Meta's kernel gets the best time of its variants in each direction."""
    operator, case = cases[row]
    variants = attention_beside_meta.PEERS
    if "meta" not in setting.contenders or not importlib.util.find_spec("generative_recommenders"):
        return _case(cases, row, setting)
    with_meta = {row: (replace(operator, make=attention_beside_meta.with_meta), case)}
    cells = _case(with_meta, row, setting._replace(contenders=[*setting.contenders, *variants]))
    if timed := [cells.pop(name) for name in variants if name in cells]:
        times = "forward_us", "backward_us"
        cells["meta"] = {time: min(each[time] for each in timed) for time in times}
    return cells


def _of_cases(cases: Cases) -> Group:
    return Group(list(cases), ("fusegrad", *PEERS), partial(_case, cases))


def _product_sweep(_: str, setting: Setting) -> Cells:
    """The speed-ups over eager, summed up for each dtype and over all."""
    cases = select(setting.device, ["product_sweep"], [], [], torch.bfloat16)
    gains = [
        (result["dtype"], phase, time / result["time_us"]["fusegrad"][phase])
        for result in _results(cases, setting)
        for phase, time in result["time_us"]["eager"].items()
    ]
    cell = {
        word: statistics.geometric_mean(gain for *words, gain in gains if word in words)
        for word in sorted({word for *words, _ in gains for word in words})
    }
    ratios = [gain for *_, gain in gains]
    behind = sum(gain < 1 / 1.05 for gain in ratios)
    return {"fusegrad": cell | {"worst": min(ratios), "behind": behind, "times": len(ratios)}}


def _meta_step(row: str, setting: Setting) -> Cells:
    sizes = step_of_meta.Sizes()
    return {
        name: step_of_meta.measure(row, name, sizes, setting.device) for name in setting.contenders
    }


def _layers(row: str, setting: Setting) -> Cells:
    return layers_beside_meta.measure(row, setting.contenders)


def _model(row: str, setting: Setting) -> Cells:
    (cells,) = models.main([*row.split(), "--contenders", *setting.contenders]).values()
    return cells


def _table_step(row: str, setting: Setting) -> Cells:
    rows, width, count = map(int, row.split("x"))
    with setting.device:
        ids = skewed_ids("zipf", rows, count)
    cells: Cells = {}
    for name in setting.contenders:
        contender = (table_steps.OURS | table_steps.PEERS)[name]
        times = table_steps.times_of(contender, table_steps.Case(rows, width, count), ids)
        cells[name] = {"ms": times["wall"] / 1e3}
        cells[name] |= {"kernels_us": times["device"]} if "device" in times else {}
    return cells


_EXAMPLES = {
    "defaults": "--ratings={ratings}",
    "2 negatives": "--ratings={ratings} --negatives 2",
    "demo": "--ratings={ratings} --preset demo",
    "demo, generated": "--preset demo",
}
_TRAINERS = {
    "torch": "--ops torch",
    "fusegrad": "--ops fusegrad",
    "LazyAdamW": "--optimiser lazy-adamw",
    "RowwiseAdagrad": "--optimiser rowwise-adagrad",
}
_SEEDS, _METRICS = 5, ("hr_at_10", "ndcg_at_10")


def _example_results(flags: str, setting: Setting) -> Cells:
    with tempfile.NamedTemporaryFile(suffix=".json") as file:
        arguments = [each.format(ratings=setting.ratings) for each in flags.split()]
        if cli.main([*arguments, "--json", file.name]):
            raise RuntimeError("the example stopped")
        return json.load(file)["results"]


def _example(row: str, setting: Setting) -> Cells:
    results = _example_results(f"{_EXAMPLES[row]} --ops both", setting)
    gigabytes = {name: results[name]["peak_mib"] * 2**20 / 1e9 for name in setting.contenders}
    return {name: {"ms": results[name]["step_ms"], "gb": gb} for name, gb in gigabytes.items()}


def _quality(row: str, setting: Setting) -> Cells:
    cells: Cells = {}
    for name in setting.contenders:
        flags = f"{_EXAMPLES[row]} {_TRAINERS[name]} --seed"
        runs = [_example_results(f"{flags} {seed}", setting) for seed in range(_SEEDS)]
        cells["popular"] = {metric: runs[0]["most_popular"][metric] for metric in _METRICS}
        cell = cells[name] = {}
        for metric in _METRICS:
            values = [run["torch" if name == "torch" else "fusegrad"][metric] for run in runs]
            cell |= {metric: statistics.mean(values), f"{metric}_sd": statistics.stdev(values)}
    return cells


_SMALL_CALLS: dict[str, list[tuple[int, ...]]] = {
    "layer_norm": [(64, 1024), (32_768, 1024), (65_536, 1024)],
    "norm_multiply_dropout": [(64, 1024), (16_384, 1024), (32_768, 1024)],
    "embedding": [(50_257, 768, 64), (50_257, 768, 8192)],
    "linear": [(1024, 64, 256), (524_288, 64, 256)],
}
_MODELS = [*models.MODELS, *[f"{name} --batch 1" for name in ("gpt2", "bert", "llama")]]


def groups(device: torch.device) -> dict[str, Group]:
    def cases(name: str, shapes: Sequence[tuple[int, ...]] = ()) -> Cases:
        return {each[1].name: each for each in select(device, [name], [], shapes, torch.bfloat16)}

    def sweep(name: str) -> Cases:
        """By the size that varies, in the operator's first variant."""
        shapes = sweep_shapes(device, [name])
        return {str(shape[1]): next(iter(cases(name, [shape]).values())) for shape in shapes}

    small_calls = {
        f"{name} {'x'.join(map(str, shape))}": (operator, replace(case, wall_time=True))
        for name, shapes in _SMALL_CALLS.items()
        for shape in shapes
        for operator, case in [*cases(name, [shape]).values()][:1]
    }
    tables = ["x".join(map(str, case[:3])) for case in table_steps.CASES[device.type]]
    attention = cases("hstu_attention")
    return {name: _of_cases(cases(name)) for name in OPERATORS} | {
        "hstu_attention": Group(
            list(attention), ("fusegrad", *PEERS, "meta"), partial(_attention, attention)
        ),
        "product_sweep": Group(["all"], ["eager"], _product_sweep),
        "widths": _of_cases(sweep("layer_norm")),
        "lengths": _of_cases(sweep("hstu_attention")),
        "small_calls": _of_cases(small_calls),
        "meta_step": Group(["hstu", "sasrec"], step_of_meta.CONTENDERS, _meta_step, "checkout"),
        "layers": Group(
            list(layers_beside_meta.SHAPES), layers_beside_meta.CONTENDERS, _layers, "checkout"
        ),
        "models": Group(_MODELS, list(models.CONTENDERS), _model, by_name_only=["liger"]),
        "table_steps": Group(tables, list(table_steps.OURS | table_steps.PEERS), _table_step),
        "example": Group(list(_EXAMPLES), ["torch", "fusegrad"], _example, "ratings"),
        "quality": Group(["defaults", "2 negatives"], list(_TRAINERS), _quality, "ratings"),
    }
