"""Trains an HSTU next-item recommender with plain PyTorch, with fusegrad, or with both."""

import argparse
import contextlib
import io
import json
import sys
from collections.abc import Iterator, Sequence
from dataclasses import asdict
from functools import partial
from pathlib import Path
from typing import Any

import torch

from hstu import flags, processes
from hstu.chart import draw_chart
from hstu.data import Data, load_data
from hstu.errors import InputError
from hstu.operators import LARGEST_FUSED_HEAD
from hstu.outputs import check_outputs
from hstu.recommend import recommend
from hstu.report import format_results, summarize
from hstu.saves import Save, read_save, write_save
from hstu.settings import LIMITS, build_config
from hstu.train import Job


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
    except BrokenPipeError:  # as under `| head`
        return 141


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
    job, data = _prepare(arguments)
    # Asking a saved model is no request to finish its training.
    has_limit = any(getattr(arguments, name) for name in LIMITS)
    only_asks = arguments.resume and data.recommended_user and not has_limit
    save = partial(_save, arguments.save, job, data)
    if not only_asks and job.done < 1:
        _announce(job, saves=arguments.save is not None)
        job.train(save, hit_rates=arguments.chart is not None)
    else:
        if not only_asks:
            print("Nothing is left to train: --epochs, --steps and --seconds count in total.")
        save()
    if processes.rank() == 0:
        evaluates = not only_asks or arguments.json or arguments.chart
        _report(job, data, arguments, bool(evaluates))


def _prepare(arguments: argparse.Namespace) -> tuple[Job, Data]:
    """Whatever can fail at once does so before the slow reading."""
    is_first = processes.rank() == 0
    with processes.failing_together():
        save = read_save(arguments.resume) if arguments.resume and is_first else None
    save = processes.from_first(save)
    with processes.failing_together():
        config = build_config(arguments, save)
        ratings = arguments.ratings or _ratings_of(save)
        if is_first:
            check_outputs(arguments, ratings)
    with processes.failing_together():
        data = load_data(ratings, config.model.length, arguments.recommend)
    if torch.device(config.device).type == "cuda":
        torch.set_float32_matmul_precision("high")  # TF32
    job = Job(data.histories, config)
    if save:
        with processes.failing_together():
            save.restore(job, data)
        so_far = f"{job.epochs:.1f} epochs, {job.place.steps:,} steps and {job.seconds:.0f} seconds"
        print(f"Resuming {save.path}, after {so_far}")
    return job, data


def _ratings_of(save: Save | None) -> Path | None:
    if save and save.ratings and not save.ratings.exists():
        raise InputError(
            f"--resume {save.path}: its ratings are no longer at {save.ratings}; pass --ratings"
        )
    return save.ratings if save else None


def _hardware(device: str) -> str:
    if torch.device(device).type == "cuda":
        return torch.cuda.get_device_name(device)
    return f"the CPU (threads: {torch.get_num_threads()})"


def _announce(job: Job, saves: bool) -> None:
    config, model = job.config, job.config.model
    where = _hardware(config.device)
    if processes.count() > 1:
        where += f", in each of {processes.count()} processes"
    print(f"Training with {' and '.join(config.implementations)} on {where}")
    print(
        f"--batch {config.batch} --length {model.length} --width {model.width} "
        f"--layers {model.layers} --heads {model.heads} --negatives {config.negatives}"
    )
    if "fusegrad" in config.implementations and model.head_size > LARGEST_FUSED_HEAD:
        print(f"fusegrad takes heads of up to {LARGEST_FUSED_HEAD}, so these layers stay plain.")
    if job.place.steps and not saves:
        print("Without --save, this further training is not kept.")
    sys.stdout.flush()


def _save(path: Path | None, job: Job, data: Data) -> None:
    if path:
        with processes.failing_together():
            if processes.rank() == 0:
                write_save(path, job, data)


def _report(job: Job, data: Data, arguments: argparse.Namespace, evaluates: bool) -> None:
    report: dict[str, Any] = {
        "data": {"file": data.file and str(data.file), **data.counts},
        "config": {**asdict(job.config), "processes": processes.count()},
    }
    if evaluates:
        report["results"] = results = summarize(job)
        print(f"\n{format_results(results, same_dropout=job.config.model.dropout == 0)}")
    if data.recommended_user:
        report["recommendations"] = {}
        for trainer in job.trainers:
            ids = [data.item_ids[code] for code in recommend(trainer.model, data.recommended_user)]
            report["recommendations"][trainer.name] = ids
            print(f"\nNew items for user {arguments.recommend}, best first, with {trainer.name}:")
            print("\n".join(ids) or "None: the user has rated every item.")
    if arguments.json:
        with _writing("--json", arguments.json):
            arguments.json.write_text(json.dumps(report, indent=2) + "\n")
    if arguments.chart:
        if job.place.steps not in job.trainers[0].record.hit_rates:
            job.record_hit_rates()
        title = f"HSTU on {data.counts['ratings']:,} ratings, on {_hardware(job.config.device)}"
        with _writing("--chart", arguments.chart):
            draw_chart(arguments.chart, job.trainers, results["most_popular"]["hr_at_10"], title)


@contextlib.contextmanager
def _writing(flag: str, path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise InputError(f"{flag} {path}: {error.strerror}") from None
