"""The command line's flags. One that is not given is None, so a preset or a save can set it."""

import argparse
import math
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

from hstu.config import ModelConfig, TrainConfig
from hstu.operators import OPERATOR_NAMES
from hstu.optimisers import DEFAULT_RATES
from hstu.presets import PRESET_NAMES


def _number(kind: type, allowed: Callable[[float], bool], expected: str) -> Callable[[str], Any]:
    def parse(text: str) -> Any:
        try:
            if allowed(value := kind(text)):
                return value
        except ValueError:
            pass
        raise argparse.ArgumentTypeError(f"expected {expected}, found {text!r}")

    return parse


def _path(text: str) -> Path:
    """A shell leaves the tilde in `--save=~/run.pt` alone."""
    return Path(os.path.expanduser(text))


def build_parser(description: str) -> argparse.ArgumentParser:
    count = _number(int, lambda n: n > 0, "a whole number above 0")
    positive = _number(float, lambda n: 0 < n < math.inf, "a number above 0")
    ratio = _number(float, lambda n: 0 <= n < 1, "a ratio of at least 0 and below 1")
    seed = _number(int, lambda n: 0 <= n < 2**32, "a whole number from 0 to 2**32 - 1")
    parser = argparse.ArgumentParser(prog="hstu", description=description, allow_abbrev=False)

    add = parser.add_argument_group("what to read and write").add_argument
    for flag, meaning in (
        ("--ratings", "such as MovieLens's ratings.csv, or its folder (default: generated)"),
        ("--save", "write the run here after each epoch, and at the end"),
        ("--resume", "continue a saved run, with its ratings and flags"),
        ("--json", "also write the metrics and every step's loss"),
        ("--chart", "draw loss and HR@10 against time, as .png, .svg or .pdf"),
    ):
        add(flag, type=_path, metavar="FILE", help=meaning)
    add("--recommend", metavar="USER", help="print ten items that this user has not rated")

    limits = f"in total when resuming; with none of these, after {TrainConfig.steps} steps"
    add = parser.add_argument_group("when to stop", limits).add_argument
    add("--epochs", type=count, metavar="N", help="passes over the users")
    add("--steps", type=count, metavar="N", help="steps of the optimiser")
    add("--seconds", type=positive, metavar="N", help="of training, all models together")

    add = parser.add_argument_group("what to train").add_argument
    add("--preset", choices=PRESET_NAMES, help="a set of these flags; those given override it")
    for flag, kind, default, meaning in (
        ("--seed", seed, TrainConfig.seed, "of the weights, batches, negatives and dropout"),
        ("--batch", count, TrainConfig.batch, "users in a step, in each process"),
        ("--length", count, ModelConfig.length, "items of a user that the model sees"),
        ("--width", count, ModelConfig.width, "size of an item's embedding"),
        ("--layers", count, ModelConfig.layers, "HSTU layers"),
        ("--heads", count, ModelConfig.heads, "attention heads in a layer"),
        ("--negatives", count, TrainConfig.negatives, "items sampled against each next item"),
        ("--dropout", ratio, ModelConfig.dropout, "of the input and of each gate"),
        ("--learning-rate", positive, "0.001, or 0.01 for rowwise-adagrad", "of the optimiser"),
    ):
        add(flag, type=kind, metavar="N", help=f"{meaning} (default: {default})")
    add(
        "--optimiser",
        choices=DEFAULT_RATES,
        help=f"all but adam change only the items in a step (default: {TrainConfig.optimiser})",
    )
    add(
        "--history",
        choices=("whole", "latest"),
        help="latest, as in the paper, forgets all but a user's last --length items "
        f"(default: {TrainConfig.history})",
    )

    add = parser.add_argument_group("how to compute it").add_argument
    add(
        "--ops",
        choices=(*OPERATOR_NAMES, "both"),
        help=f"whose operators to train with (default: {TrainConfig.ops})",
    )
    add("--device", help="cpu, cuda or cuda:N (default: the GPU if there is one)")
    add("--bfloat16", action=argparse.BooleanOptionalAction, help="train under bfloat16 autocast")
    add("--compile", action="store_true", help="train through torch.compile")
    add(
        "--backend",
        metavar="NAME",
        help=f"of torch.compile; implies --compile (default: {TrainConfig.backend})",
    )
    return parser
