"""Settles a run's configuration. Flags override a preset, that a save, and that the defaults."""

import argparse
from dataclasses import fields
from typing import Any

import torch

from hstu import processes
from hstu.config import ModelConfig, TrainConfig
from hstu.errors import InputError
from hstu.operators import load_operators
from hstu.optimisers import DEFAULT_RATES
from hstu.presets import preset_flags
from hstu.saves import Save

LIMITS = ("steps", "epochs", "seconds")
# A save's weights and optimiser state fit no other value of these.
FIXED = ("ops", "optimiser", "length", "width", "layers", "heads")
# These belong to a machine, so a save does not pass them on.
LOCAL = ("device", "compile", "backend")


def build_config(arguments: argparse.Namespace, save: Save | None) -> TrainConfig:
    device = choose_device(arguments.device)
    saved = _flags_of(save.config) if save else {}
    preset = preset_flags(arguments.preset, device) if arguments.preset else {}
    values: dict[str, Any] = _flags_of(TrainConfig()) | {"learning_rate": None}
    for source in (saved, preset, vars(arguments)):
        given = {name: source[name] for name in values if source.get(name) is not None}
        if given.keys() & LIMITS:
            values |= dict.fromkeys(LIMITS)
        values |= given
    values["learning_rate"] = values["learning_rate"] or DEFAULT_RATES[values["optimiser"]]
    if save:
        _compare_with_save(values, save)

    model = ModelConfig(**{field.name: values.pop(field.name) for field in fields(ModelConfig)})
    if model.width % model.heads:
        raise InputError(f"--width {model.width} is no multiple of --heads {model.heads}")
    if arguments.backend is not None:
        _check_backend(arguments.backend)
    compiles = arguments.compile or arguments.backend is not None
    backend = arguments.backend or TrainConfig.backend
    config = TrainConfig(model, device=device, compile=compiles, backend=backend, **values)
    for name in config.implementations:
        load_operators(name)
    if config.sparse:
        load_operators("fusegrad")  # Its optimisers also serve `--ops torch`.
    return config


def _flags_of(config: TrainConfig) -> dict[str, Any]:
    values = vars(config) | vars(config.model)
    return {name: value for name, value in values.items() if name not in ("model", *LOCAL)}


def _compare_with_save(values: dict[str, Any], save: Save) -> None:
    saved = _flags_of(save.config)
    for name in FIXED:
        if values[name] != saved[name]:
            raise InputError(
                f"--resume {save.path}: it was saved with --{name} {saved[name]}, "
                f"which cannot change to {values[name]}"
            )
    for name, before in saved.items():
        if name not in LIMITS and values[name] != before:
            print(f"--{name.replace('_', '-')} was {before} in the save, and is now {values[name]}")


def _check_backend(name: str) -> None:
    if name == "fusegrad":
        load_operators(name)  # It may be asked for beside `--ops torch`.
    if name not in torch.compiler.list_backends(exclude_tags=()):
        known = ", ".join(torch.compiler.list_backends())
        raise InputError(f"--backend {name}: expected a backend of torch.compile, such as {known}")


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
