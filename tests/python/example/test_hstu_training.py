"""The example learns, and learns the same with plain PyTorch and with fusegrad."""

from dataclasses import replace

import pytest
import torch

from hstu.errors import InputError
from hstu.evaluate import evaluate_model, evaluate_most_popular
from hstu.memory import peak_growth
from hstu.model import ModelConfig
from hstu.operators import OPERATOR_NAMES
from hstu.sequences import split_histories
from hstu.synthetic import generate_ratings
from hstu.train import TrainConfig, train

MODEL = ModelConfig(length=16, width=32)
CONFIG = TrainConfig(MODEL, steps=30, batch=16, negatives=8)
NEEDS_CUDA = pytest.mark.skipif(not torch.cuda.is_available(), reason="no CUDA device")
on_every_device = pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=NEEDS_CUDA)])


@pytest.fixture(scope="module")
def histories():
    return split_histories(generate_ratings(users=300, items=150, longest=24))


@on_every_device
@pytest.mark.parametrize(("bfloat16", "tolerance"), [(False, 1e-4), (True, 2e-2)])
def test_losses_track_step_for_step_without_dropout(histories, device, bfloat16, tolerance):
    config = replace(CONFIG, model=replace(MODEL, dropout=0.0), device=device, bfloat16=bfloat16)
    plain, fused = train(histories, OPERATOR_NAMES, config)
    assert type(fused.model.layers[0].gate).__module__.startswith("fusegrad")
    assert len(plain.losses) == 30
    assert fused.losses == pytest.approx(plain.losses, rel=tolerance)


@on_every_device
def test_it_beats_most_popular_with_dropout(histories, device):
    config = replace(CONFIG, device=device, steps=120, learning_rate=5e-3)
    (trainer,) = train(histories, ["fusegrad"], config)
    learned, baseline = evaluate_model(trainer.model, histories), evaluate_most_popular(histories)
    assert learned.hr_at_10 > 1.5 * baseline.hr_at_10
    assert learned.ndcg_at_10 > 1.5 * baseline.ndcg_at_10


def test_a_model_trains_the_same_alone_and_beside_the_other(histories):
    config = replace(CONFIG, steps=4)
    for together in train(histories, OPERATOR_NAMES, config):
        (alone,) = train(histories, [together.name], config)
        assert alone.losses == together.losses
        assert alone.peak_bytes == together.peak_bytes


@on_every_device
@pytest.mark.parametrize("bfloat16", [False, True])
def test_two_runs_with_one_seed_end_with_the_same_bits(histories, device, bfloat16):
    # Thousands of ids a step in every table, so that an order of summation could show.
    config = replace(CONFIG, device=device, bfloat16=bfloat16, steps=8, batch=300)
    first, second, other = (
        train(histories, ["fusegrad"], replace(config, seed=seed))[0].model.state_dict()
        for seed in (1, 1, 2)
    )
    torch.testing.assert_close(first, second, rtol=0, atol=0)
    assert not torch.equal(first["embedding.weight"], other["embedding.weight"])


def test_a_time_budget_gives_both_the_same_steps(histories):
    plain, fused = train(histories, OPERATOR_NAMES, replace(CONFIG, steps=None, seconds=0.1))
    assert len(plain.losses) == len(fused.losses) >= 2


def test_divergence_is_reported(histories):
    with pytest.raises(InputError, match=r"loss is nan at step \d+; try a lower --learning-rate"):
        train(histories, ["torch"], replace(CONFIG, learning_rate=1e30))


@on_every_device
def test_peak_memory_counts_only_what_is_held_at_once(device):
    tensors = [torch.empty(1 << 16, device=device)]

    def run():
        tensors.extend(torch.empty(1024, device=device) for _ in range(2))
        del tensors[1:]
        torch.empty(1536, device=device)

    assert peak_growth(run, torch.device(device)) == 2 * 1024 * 4
