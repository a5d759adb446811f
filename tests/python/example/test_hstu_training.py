"""The example learns, and learns the same with plain PyTorch and with fusegrad."""

from dataclasses import replace

import pytest
import torch

from hstu.config import ModelConfig, TrainConfig
from hstu.errors import InputError
from hstu.evaluate import evaluate, model_scorer, popularity_scorer
from hstu.memory import peak_growth
from hstu.sequences import split_histories
from hstu.synthetic import generate_ratings
from hstu.train import Job

MODEL = ModelConfig(length=16, width=32)
CONFIG = TrainConfig(MODEL, steps=30, batch=16, negatives=8)


def train(histories, ops, config):
    job = Job(histories, replace(config, ops=ops))
    job.train()
    return job.trainers


@pytest.fixture(scope="module")
def histories():
    return split_histories(generate_ratings(users=300, items=150, longest=24))


@pytest.mark.parametrize(("bfloat16", "tolerance"), [(False, 1e-4), (True, 2e-2)])
def test_losses_track_step_for_step_without_dropout(histories, device, bfloat16, tolerance):
    config = replace(CONFIG, model=replace(MODEL, dropout=0.0), device=device, bfloat16=bfloat16)
    plain, fused = train(histories, "both", config)
    assert type(fused.model.layers[0]).__module__.startswith("fusegrad")
    assert len(plain.record.losses) == 30
    assert fused.record.losses == pytest.approx(plain.record.losses, rel=tolerance)


def test_it_beats_most_popular_with_dropout(histories, device):
    config = replace(CONFIG, device=device, steps=120, learning_rate=5e-3)
    (trainer,) = train(histories, "fusegrad", config)
    learned = evaluate(model_scorer(trainer.model, histories), histories, config)
    baseline = evaluate(popularity_scorer(histories), histories, config)
    for metric in ("hr_at_10", "ndcg_at_10"):
        assert learned[metric] > 1.5 * baseline[metric]


def test_a_model_trains_the_same_alone_and_beside_the_other(histories):
    config = replace(CONFIG, steps=4)
    for together in train(histories, "both", config):
        (alone,) = train(histories, together.name, config)
        assert alone.record.losses == together.record.losses
        assert alone.peak_bytes == together.peak_bytes


@pytest.mark.parametrize("bfloat16", [False, True])
def test_two_runs_with_one_seed_end_with_the_same_bits(histories, device, bfloat16):
    # Thousands of ids a step in every table, so that an order of summation could show.
    config = replace(CONFIG, device=device, bfloat16=bfloat16, steps=8, batch=300)
    first, second, other = (
        train(histories, "fusegrad", replace(config, seed=seed))[0].model.state_dict()
        for seed in (1, 1, 2)
    )
    torch.testing.assert_close(first, second, rtol=0, atol=0)
    assert not torch.equal(first["items.weight"], other["items.weight"])


def test_a_time_budget_gives_both_the_same_steps(histories):
    plain, fused = train(histories, "both", replace(CONFIG, steps=None, seconds=0.1))
    assert len(plain.record.losses) == len(fused.record.losses) >= 2


@pytest.mark.parametrize(
    ("limits", "saved_at"),
    [({"steps": None, "epochs": 2}, [3, 6]), ({"steps": 7, "epochs": 5}, [3, 6, 7])],
)
def test_it_saves_after_each_epoch_and_at_the_nearest_limit(histories, limits, saved_at):
    job, steps = Job(histories, replace(CONFIG, batch=128, **limits)), []
    job.train(save=lambda: steps.append(job.place.steps))
    assert steps == saved_at


@pytest.mark.parametrize("ops", ["torch", "fusegrad"])
def test_batches_of_changing_size_compile_once(histories, ops):
    model = replace(MODEL, layers=1, dropout=0.0)
    config = replace(CONFIG, model=model, steps=4, backend="aot_eager")
    torch.compiler.reset()
    with torch._dynamo.config.patch(error_on_recompile=True):
        (compiled,) = train(histories, ops, replace(config, compile=True))
    (eager,) = train(histories, ops, config)
    assert compiled.record.losses == pytest.approx(eager.record.losses, rel=1e-5)


def test_divergence_is_reported(histories):
    with pytest.raises(InputError, match=r"loss is nan at step \d+; try a lower --learning-rate"):
        train(histories, "torch", replace(CONFIG, learning_rate=1e30))


def test_peak_memory_counts_only_what_is_held_at_once(device):
    tensors = [torch.empty(1 << 16, device=device)]

    def run():
        tensors.extend(torch.empty(1024, device=device) for _ in range(2))
        del tensors[1:]
        torch.empty(1536, device=device)

    assert peak_growth(run, torch.device(device)) == 2 * 1024 * 4
