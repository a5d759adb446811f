"""Declares the command line's flags, checks them, and turns them into a configuration."""

import argparse
import math
import os
from collections.abc import Callable
from dataclasses import fields
from pathlib import Path
from typing import Any

import torch

from hstu import processes
from hstu.errors import InputError
from hstu.model import ModelConfig
from hstu.operators import OPERATOR_NAMES, load_operators
from hstu.train import TrainConfig


def check_backend(name: str) -> None:
    if name == "fusegrad":
        load_operators(name)  # It may be asked for beside `--ops torch`.
    if name not in torch.compiler.list_backends(exclude_tags=()):
        known = ", ".join(torch.compiler.list_backends())
        raise InputError(f"--backend {name}: expected a backend of torch.compile, such as {known}")


def check_writable(path: Path, ratings: Path | None) -> None:
    if path.is_dir() or not path.parent.is_dir():
        raise InputError(f"--json {path}: expected a file in a folder that exists")
    if not os.access(path if path.exists() else path.parent, os.W_OK):
        raise InputError(f"--json {path}: no permission to write there")
    if ratings and path.resolve() == ratings.resolve():
        raise InputError(f"--json {path}: that would overwrite the ratings")


def build_config(arguments: argparse.Namespace) -> TrainConfig:
    if arguments.width % arguments.heads:
        raise InputError(f"--width {arguments.width} is no multiple of --heads {arguments.heads}")
    values: dict[str, Any] = dict(vars(arguments), device=choose_device(arguments.device))
    if arguments.steps is None and arguments.seconds is None:
        values["steps"] = TrainConfig.steps
    values["compile"] = arguments.compile or arguments.backend is not None
    values["backend"] = arguments.backend or TrainConfig.backend
    values["model"] = ModelConfig(**{f.name: values[f.name] for f in fields(ModelConfig)})
    return TrainConfig(**{f.name: values[f.name] for f in fields(TrainConfig)})


def choose_device(name: str | None) -> str:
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


def build_parser(description: str) -> argparse.ArgumentParser:
    count = _number(int, lambda n: n > 0, "a whole number above 0")
    positive = _number(float, lambda n: 0 < n < math.inf, "a number above 0")
    ratio = _number(float, lambda n: 0 <= n < 1, "a ratio of at least 0 and below 1")
    seed = _number(int, lambda n: 0 <= n < 2**32, "a whole number from 0 to 2**32 - 1")

    parser = argparse.ArgumentParser(prog="hstu", description=description, allow_abbrev=False)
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
