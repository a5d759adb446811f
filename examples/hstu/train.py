"""Trains one model for each choice of operators, in turns, on the same batches."""

import math
import random
import statistics
import time
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from tqdm import tqdm

from hstu import processes
from hstu.errors import InputError
from hstu.memory import peak_growth
from hstu.model import ModelConfig, Recommender
from hstu.operators import load_operators
from hstu.sequences import Batch, Histories, training_batches


def warmup_steps() -> int:
    """The first compiles and creates the optimiser's state; the last measures memory.

    Under torchrun, DDP lays out its buffers anew in the second.
    """
    return 2 if processes.local_rank() is None else 3


@dataclass(frozen=True)
class TrainConfig:
    """Training ends at `steps` or after `seconds`, whichever comes first. None is no limit."""

    model: ModelConfig = field(default_factory=ModelConfig)
    device: str = "cpu"
    steps: int | None = 500
    seconds: float | None = None
    seed: int = 0
    batch: int = 32
    negatives: int = 32
    # Much higher, and training amplifies rounding until two implementations drift apart.
    learning_rate: float = 1e-3
    bfloat16: bool = False
    compile: bool = False
    backend: str = "inductor"


class Trainer:
    """One model, its optimiser and the record of its steps."""

    def __init__(self, name: str, item_count: int, config: TrainConfig) -> None:
        self.name = name
        self.device = torch.device(config.device)
        self.bfloat16 = config.bfloat16
        operators = load_operators(name)
        torch.manual_seed(config.seed)
        self.model = Recommender(item_count, config.model, operators).to(self.device)
        model: Any = self.model
        if config.compile:
            model = torch.compile(model, backend=config.backend)
        self.compute_loss = processes.data_parallel(model, self.device)
        self.optimizer = torch.optim.Adam(
            self.model.parameters(), config.learning_rate, betas=(0.9, 0.98), fused=True
        )
        self.losses: list[float] = []
        self.step_seconds: list[float] = []
        self.peak_bytes: int | None = None

    @property
    def median_step_seconds(self) -> float | None:
        timed = self.step_seconds[warmup_steps() :]
        return statistics.median(timed) if timed else None

    def step(self, batch: Batch, dropout_seed: int) -> None:
        # Reseeded so that a model trains the same whether or not another runs beside it.
        torch.manual_seed(dropout_seed)
        if len(self.losses) == warmup_steps() - 1:
            # Every batch has the same shape, so one step's peak is that of them all.
            growth = peak_growth(partial(self._update, batch), self.device)
            self.peak_bytes = self._resident_bytes() + growth
        else:
            self._update(batch)
        self.losses[-1] = processes.mean(self.losses[-1])
        if not math.isfinite(self.losses[-1]):
            raise InputError(
                f"the {self.name} loss is {self.losses[-1]} at step {len(self.losses)}; "
                "try a lower --learning-rate"
            )

    def _update(self, batch: Batch) -> None:
        start = time.perf_counter()
        with torch.autocast(self.device.type, torch.bfloat16, enabled=self.bfloat16):
            loss = self.compute_loss(*batch)
        loss.backward()
        self.optimizer.step()
        self.optimizer.zero_grad()
        # Reading the loss last waits for the device, so the time covers all of its work.
        self.losses.append(loss.item())
        self.step_seconds.append(time.perf_counter() - start)

    def _resident_bytes(self) -> int:
        state = [tensor for entry in self.optimizer.state.values() for tensor in entry.values()]
        return sum(tensor.nbytes for tensor in (*self.model.parameters(), *state))


def train(histories: Histories, names: Sequence[str], config: TrainConfig) -> list[Trainer]:
    """Taking turns gives every model the same number of steps and the same load on the machine."""
    trainers = [Trainer(name, histories.item_count, config) for name in names]
    # Each process has its own batches and dropout. The first has those of a run without torchrun.
    rank = processes.rank()
    seed = random.Random(f"{config.seed} {rank}").getrandbits(32) if rank else config.seed
    batches = training_batches(
        histories,
        batch=config.batch,
        length=config.model.length,
        negatives=config.negatives,
        seed=seed,
    )
    dropout_seeds = random.Random(seed)
    steps, seconds = config.steps or math.inf, config.seconds or math.inf
    bar_format = "training {percentage:3.0f}%|{bar}| {elapsed}<{remaining}{postfix}"
    progress = tqdm(
        total=1.0, bar_format=bar_format, mininterval=0.5, leave=False, disable=rank > 0
    )
    with progress:
        start = time.monotonic()
        for step, cpu_batch in enumerate(batches, 1):
            batch = cpu_batch.to(torch.device(config.device))
            dropout_seed = dropout_seeds.getrandbits(63)
            # Going first or second decides whose data is in the cache, so they alternate.
            for trainer in trainers if step % 2 else reversed(trainers):
                trainer.step(batch, dropout_seed)
            if step <= warmup_steps():
                start = time.monotonic()  # compiling must not use up the budget
            # By its own clock, one process could stop and leave the others waiting for it.
            elapsed = processes.mean(time.monotonic() - start) if config.seconds else 0
            done = max(step / steps, elapsed / seconds)
            if done >= 1:
                break
            losses = ", ".join(f"{trainer.name} {trainer.losses[-1]:.3f}" for trainer in trainers)
            progress.set_postfix_str(f"step {step}, loss: {losses}", refresh=False)
            progress.update(done - progress.n)
    return trainers
