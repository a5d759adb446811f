"""Trains an HSTU next-item recommender with plain PyTorch, with fusegrad, or with both."""

import argparse
import contextlib
import io
import json
import sys
from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path

import torch

from hstu import flags, processes
from hstu.errors import InputError
from hstu.evaluate import evaluate_most_popular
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
            arguments = flags.build_parser(__doc__).parse_args(argv)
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
        config = flags.build_config(arguments)
        for name in names:
            load_operators(name)
        if arguments.backend is not None:
            flags.check_backend(arguments.backend)
        if arguments.json and processes.rank() == 0:
            flags.check_writable(arguments.json, arguments.ratings)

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
