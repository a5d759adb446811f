"""Trains an HSTU next-item recommender with plain PyTorch, with fusegrad, or with both."""

import argparse
import contextlib
import io
import json
import math
import os
import sys
from collections.abc import Callable, Sequence
from dataclasses import asdict, fields
from pathlib import Path
from typing import Any

import torch

from hstu import processes
from hstu.errors import InputError
from hstu.evaluate import evaluate_most_popular
from hstu.model import ModelConfig
from hstu.operators import OPERATOR_NAMES, load_operators
from hstu.ratings import read_ratings
from hstu.report import format_table, summarize_run
from hstu.sequences import Histories, split_histories
from hstu.synthetic import generate_ratings
from hstu.train import TrainConfig, Trainer, train


def main(argv: Sequence[str] | None = None) -> int:
    """Returns the exit status."""
    try:
        with processes.group():
            return _run_in_step(argv)
    except RuntimeError as error:
        if "gloo" in str(error) and "by peer" in str(error):
            print("hstu: error: another process has stopped", file=sys.stderr)
            return 1
        # The CPU allocator has no exception type of its own.
        too_large = "CPUAllocator" in str(error) or "size calculation overflowed" in str(error)
        if not isinstance(error, torch.OutOfMemoryError) and not too_large:
            raise
        print("hstu: error: out of memory; lower --batch, --length or --negatives", file=sys.stderr)
        return 2
    except KeyboardInterrupt:
        return 130


def _run_in_step(argv: Sequence[str] | None) -> int:
    """None leaves before the first process has had its say: torchrun would end that at once."""
    errors = io.StringIO() if processes.rank() else sys.stderr
    status = 0
    try:
        with contextlib.redirect_stderr(errors):
            arguments = _build_parser().parse_args(argv)
        _run(arguments)
    except SystemExit:
        processes.wait_for_all()
        raise
    except InputError as error:
        print(f"hstu: error: {error}", file=errors)
        status = 2
    processes.wait_for_all()
    return status


def _run(arguments: argparse.Namespace) -> None:
    names = OPERATOR_NAMES if arguments.ops == "both" else (arguments.ops,)
    # Whatever can fail at once does so before the slow reading and training.
    with processes.failing_together():
        config = _build_config(arguments)
        for name in names:
            load_operators(name)
        if arguments.backend is not None:
            _check_backend(arguments.backend)
        if arguments.json and processes.rank() == 0:
            _check_writable(arguments.json, arguments.ratings)

    with processes.failing_together():
        histories = _load_histories(arguments.ratings)
    data = {
        "ratings": len(histories.items) + histories.user_count,
        "users": histories.user_count,
        "items": histories.item_count,
    }
    print(", ".join(f"{count:,} {name}" for name, count in data.items()))
    if torch.device(config.device).type == "cuda":
        torch.set_float32_matmul_precision("high")  # TF32
        hardware = torch.cuda.get_device_name(config.device)
    else:
        hardware = f"the CPU (threads: {torch.get_num_threads()})"
    if processes.count() > 1:
        hardware += f", in each of {processes.count()} processes"
    print(f"Training with {' and '.join(names)} on {hardware}", flush=True)

    trainers = train(histories, names, config)
    if processes.rank() == 0:
        _report(trainers, histories, data, config, arguments)


def _report(
    trainers: Sequence[Trainer],
    histories: Histories,
    data: dict[str, int],
    config: TrainConfig,
    arguments: argparse.Namespace,
) -> None:
    results = {trainer.name: summarize_run(trainer, histories) for trainer in trainers}
    results["most_popular"] = asdict(evaluate_most_popular(histories))
    print(f"\n{format_table(results)}")
    if len(trainers) == 2 and config.model.dropout == 0:
        pairs = zip(*(trainer.losses for trainer in trainers), strict=True)
        print(f"\nLargest difference in a step's loss: {max(abs(a - b) for a, b in pairs):.1e}")
    if arguments.json:
        data_file = str(arguments.ratings) if arguments.ratings else None
        settings = {**asdict(config), "processes": processes.count()}
        report = {"data": {"file": data_file, **data}, "config": settings, "results": results}
        try:
            arguments.json.write_text(json.dumps(report, indent=2) + "\n")
        except OSError as error:
            raise InputError(f"--json {arguments.json}: {error.strerror}") from None


def _load_histories(path: Path | None) -> Histories:
    if path is None:
        print("No --ratings file given: using generated sequences.")
        return split_histories(generate_ratings())
    print(f"Reading {path}", flush=True)
    ratings = read_ratings(path)
    try:
        histories = split_histories(ratings)
    except InputError as error:
        raise InputError(f"{path}: {error}") from None
    if unused := len(ratings.items) - len(histories.items) - histories.user_count:
        print(f"Ratings left out as repeats, or because their user has too few: {unused:,}")
    return histories


def _check_backend(name: str) -> None:
    if name == "fusegrad":
        load_operators(name)  # It may be asked for beside `--ops torch`.
    if name not in torch.compiler.list_backends(exclude_tags=()):
        known = ", ".join(torch.compiler.list_backends())
        raise InputError(f"--backend {name}: expected a backend of torch.compile, such as {known}")


def _check_writable(path: Path, ratings: Path | None) -> None:
    if path.is_dir() or not path.parent.is_dir():
        raise InputError(f"--json {path}: expected a file in a folder that exists")
    if not os.access(path if path.exists() else path.parent, os.W_OK):
        raise InputError(f"--json {path}: no permission to write there")
    if ratings and path.resolve() == ratings.resolve():
        raise InputError(f"--json {path}: that would overwrite the ratings")


def _build_config(arguments: argparse.Namespace) -> TrainConfig:
    if arguments.width % arguments.heads:
        raise InputError(f"--width {arguments.width} is no multiple of --heads {arguments.heads}")
    values: dict[str, Any] = dict(vars(arguments), device=_choose_device(arguments.device))
    if arguments.steps is None and arguments.seconds is None:
        values["steps"] = TrainConfig.steps
    values["compile"] = arguments.compile or arguments.backend is not None
    values["backend"] = arguments.backend or TrainConfig.backend
    values["model"] = ModelConfig(**{f.name: values[f.name] for f in fields(ModelConfig)})
    return TrainConfig(**{f.name: values[f.name] for f in fields(TrainConfig)})


def _choose_device(name: str | None) -> str:
    gpus = torch.cuda.device_count() if torch.cuda.is_available() else 0
    present = ["cpu", *(["cuda"] if gpus else []), *(f"cuda:{index}" for index in range(gpus))]
    if name is None:
        name = "cuda" if gpus else "cpu"
    if name not in present:
        raise InputError(f"--device {name}: this machine has {', '.join(present)}")
    index = processes.local_rank()
    if index is None or name == "cpu":
        return name
    if name != "cuda":
        raise InputError(f"--device {name}: under torchrun each process takes its own; say cuda")
    if index >= gpus:
        raise InputError(f"more processes than GPUs ({gpus}); start fewer, or pass --device cpu")
    return f"cuda:{index}"


def _number(kind: type, allowed: Callable[[float], bool], expected: str) -> Callable[[str], Any]:
    def parse(text: str) -> Any:
        try:
            if allowed(value := kind(text)):
                return value
        except ValueError:
            pass
        raise argparse.ArgumentTypeError(f"expected {expected}, found {text!r}")

    return parse


def _build_parser() -> argparse.ArgumentParser:
    count = _number(int, lambda n: n > 0, "a whole number above 0")
    positive = _number(float, lambda n: 0 < n < math.inf, "a number above 0")
    ratio = _number(float, lambda n: 0 <= n < 1, "a ratio of at least 0 and below 1")
    seed = _number(int, lambda n: 0 <= n < 2**32, "a whole number from 0 to 2**32 - 1")

    parser = argparse.ArgumentParser(prog="hstu", description=__doc__, allow_abbrev=False)
    add = parser.add_argument
    add(
        "--ratings",
        type=Path,
        metavar="FILE",
        help="MovieLens's ratings.csv, ratings.dat or u.data, or its folder (default: generated)",
    )
    add(
        "--ops",
        choices=(*OPERATOR_NAMES, "both"),
        default="fusegrad",
        help="whose operators to train with (default: %(default)s)",
    )
    add("--device", help="cpu, cuda or cuda:N (default: the GPU if there is one)")
    add(
        "--steps",
        type=count,
        help=f"stop after this many steps (default: {TrainConfig.steps} without --seconds)",
    )
    add("--seconds", type=positive, help="stop after training this long, all models together")
    for flag, kind, default, meaning in (
        ("--seed", seed, TrainConfig.seed, "of the weights, batches, negatives and dropout"),
        ("--batch", count, TrainConfig.batch, "users in a step, in each process"),
        ("--length", count, ModelConfig.length, "items of a user that the model sees"),
        ("--width", count, ModelConfig.width, "size of an item's embedding"),
        ("--layers", count, ModelConfig.layers, "HSTU layers"),
        ("--heads", count, ModelConfig.heads, "attention heads in a layer"),
        ("--negatives", count, TrainConfig.negatives, "items sampled against each next item"),
        ("--dropout", ratio, ModelConfig.dropout, "of the input and of each gate"),
        ("--learning-rate", positive, TrainConfig.learning_rate, "of Adam"),
    ):
        add(flag, type=kind, default=default, metavar="N", help=f"{meaning} (default: {default})")
    add("--bfloat16", action="store_true", help="train under bfloat16 autocast")
    add("--compile", action="store_true", help="train through torch.compile")
    add(
        "--backend",
        metavar="NAME",
        help=f"of torch.compile; implies --compile (default: {TrainConfig.backend})",
    )
    add("--json", type=Path, metavar="FILE", help="also write the metrics and every step's loss")
    return parser
