"""One implementation's model, its optimiser and the record of its steps."""

import math
import statistics
import time
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import Tensor

from hstu import processes
from hstu.batches import Batch
from hstu.config import TrainConfig
from hstu.errors import InputError
from hstu.memory import peak_growth
from hstu.model import Recommender
from hstu.operators import load_operators
from hstu.optimisers import new_optimiser


def warmup_steps() -> int:
    """The first compiles and creates the optimiser's state; the last measures memory.

    Under torchrun, DDP lays out its buffers anew in the second.
    """
    return 2 if processes.local_rank() is None else 3


@dataclass
class Record:
    """Of the whole run, across resumptions."""

    losses: list[float] = field(default_factory=list)
    step_seconds: list[float] = field(default_factory=list)  # 0 for a step of warm-up
    hit_rates: dict[int, float] = field(default_factory=dict)  # HR@10 after so many steps


class Trainer:
    def __init__(self, name: str, item_count: int, config: TrainConfig) -> None:
        self.name, self.config = name, config
        self.device = torch.device(config.device)
        operators = load_operators(name)
        torch.manual_seed(config.seed)
        self.model = Recommender(item_count, config.model, operators, config.sparse).to(self.device)
        model: Any = self.model
        if config.compile:
            model = torch.compile(model, backend=config.backend)
        self._compute_loss = processes.data_parallel(model, self.device, config.sparse)
        self.optimizer = new_optimiser(self.model.parameters(), config)
        self.record = Record()
        self.peak_bytes: int | None = None
        self._kept_while_measuring: list[Tensor] = []
        self._restored_steps = 0

    @property
    def new_steps(self) -> int:
        """Those of this process, as opposed to those that a save brought."""
        return len(self.record.losses) - self._restored_steps

    @property
    def median_step_seconds(self) -> float | None:
        timed = self.record.step_seconds[self._restored_steps + warmup_steps() :]
        return statistics.median(timed) if timed else None

    def state_dict(self) -> dict[str, Any]:
        model, optimizer = self.model.state_dict(), self.optimizer.state_dict()
        return {"model": model, "optimizer": optimizer, **vars(self.record)}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.model.load_state_dict(state["model"])
        self.optimizer.load_state_dict(state["optimizer"])
        self.optimizer.param_groups[0]["lr"] = self.config.learning_rate  # the flag may be new
        self.record = Record(**{name: state[name] for name in vars(self.record)})
        self._restored_steps = len(self.record.losses)

    def step(self, batch: Batch) -> None:
        if self._restored_steps and not self.new_steps and processes.count() > 1:
            # DDP sums in another order in its first backward, which an unbroken run is past.
            self._backward(batch)
            self.model.zero_grad()
        if self.new_steps == warmup_steps() - 1:
            growth = peak_growth(partial(self._update, batch), self.device)
            self.peak_bytes = self._resident_bytes() + growth
            self._kept_while_measuring = []
        else:
            self._update(batch)
        losses = self.record.losses
        losses[-1] = processes.mean(losses[-1])
        if not math.isfinite(losses[-1]):
            raise InputError(
                f"the {self.name} loss is {losses[-1]} at step {len(losses)}; "
                "try a lower --learning-rate"
            )

    def _update(self, batch: Batch) -> None:
        is_timed, start = self.new_steps >= warmup_steps(), time.perf_counter()
        loss = self._backward(batch)
        self.optimizer.step()
        if self.new_steps == warmup_steps() - 2 and processes.local_rank() is not None:
            # DDP would free these in the next step, and the profiler warn that it never saw them.
            grads = (each.grad for each in self.model.parameters())
            self._kept_while_measuring = [g for g in grads if g is not None and g.is_sparse]
        self.optimizer.zero_grad()
        # The step's one wait for the device. It comes last, so the time covers all of the work.
        self.record.losses.append(loss.item())
        self.record.step_seconds.append(time.perf_counter() - start if is_timed else 0.0)

    def _backward(self, batch: Batch) -> Tensor:
        if not self.model.training:
            self.model.train()
        # Reseeded so that a model trains the same beside another, and after a resumption.
        _default_generator(self.model.items.weight.device).manual_seed(batch.dropout_seed)
        if self.config.compile:
            # Otherwise the second number of rows would compile everything again.
            for rows in (*batch.sequences[:-1], batch.negatives):
                torch._dynamo.maybe_mark_dynamic(rows, 0)
        with torch.autocast(self.device.type, torch.bfloat16, enabled=self.config.bfloat16):
            loss = self._compute_loss(batch.sequences, batch.negatives)
        loss.backward()
        return loss

    def _resident_bytes(self) -> int:
        state = [tensor for entry in self.optimizer.state.values() for tensor in entry.values()]
        return sum(tensor.nbytes for tensor in (*self.model.parameters(), *state))


def _default_generator(device: torch.device) -> torch.Generator:
    """`torch.manual_seed` would visit every kind of device, which is slow beside a GPU's step."""
    if device.type == "cuda":
        return torch.cuda.default_generators[device.index]
    return torch.default_generator
