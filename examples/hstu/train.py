"""Trains one model for each choice of operators, in turns, on the same batches."""

import math
import time
from collections.abc import Callable
from typing import Any

from hstu import processes
from hstu.batches import Place, make_batch
from hstu.config import TrainConfig
from hstu.evaluate import evaluate, model_scorer
from hstu.progress import training_progress
from hstu.sequences import Histories
from hstu.trainer import Trainer, warmup_steps

HIT_RATE_POINTS = 16
HIT_RATE_USERS = 4096


class Job:
    """Taking turns gives every model the same number of steps and the same load on the machine."""

    def __init__(self, histories: Histories, config: TrainConfig) -> None:
        self.histories, self.config = histories, config
        self.trainers = [
            Trainer(name, histories.item_count, config) for name in config.implementations
        ]
        self.place = Place()
        self.seconds = 0.0

    @property
    def epochs(self) -> float:
        return self.place.epochs + self.place.users / self.histories.user_count

    @property
    def done(self) -> float:
        """The share of the nearest limit that is used up."""
        steps = self.place.steps / (self.config.steps or math.inf)
        epochs = self.epochs / (self.config.epochs or math.inf)
        seconds = self.seconds / (self.config.seconds or math.inf)
        return min(1.0, max(steps, epochs, seconds))

    def state_dict(self) -> dict[str, Any]:
        trainers = {trainer.name: trainer.state_dict() for trainer in self.trainers}
        return {"place": vars(self.place), "seconds": self.seconds, "runs": trainers}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.place, self.seconds = Place(**state["place"]), state["seconds"]
        for trainer in self.trainers:
            trainer.load_state_dict(state["runs"][trainer.name])

    def train(self, save: Callable[[], None] = lambda: None, hit_rates: bool = False) -> None:
        """Calls `save` after each epoch and at the end. `hit_rates` records some on the way."""
        with training_progress(self.done) as show:
            start = time.monotonic()
            while (before := self.done) < 1:
                self._step()
                if self.trainers[0].new_steps > warmup_steps():  # compiling is not counted
                    # By its own clock, one process could stop and leave the others waiting for it.
                    self.seconds += processes.mean(time.monotonic() - start)
                if hit_rates and int(self.done * HIT_RATE_POINTS) > int(before * HIT_RATE_POINTS):
                    self.record_hit_rates()
                start = time.monotonic()
                if self.place.users == 0 or self.done == 1:
                    save()
                losses = (f"{each.name} {each.record.losses[-1]:.3f}" for each in self.trainers)
                show(self.done, f"step {self.place.steps}, loss: {', '.join(losses)}")

    def record_hit_rates(self) -> None:
        for trainer in self.trainers if processes.rank() == 0 else ():
            score = model_scorer(trainer.model, self.histories)
            metrics = evaluate(score, self.histories, self.config, HIT_RATE_USERS)
            trainer.record.hit_rates[self.place.steps] = metrics["hr_at_10"]

    def _step(self) -> None:
        batch = make_batch(self.histories, self.config, self.place)
        # Going first or second decides whose data is in the cache, so they alternate.
        for trainer in reversed(self.trainers) if self.place.steps % 2 else self.trainers:
            trainer.step(batch)
        taken = self.config.batch * processes.count()
        self.place = self.place.after_step(taken, self.histories.user_count)
