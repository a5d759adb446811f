"""The HSTU example in several processes."""

import itertools
import json
import os
import types
from dataclasses import replace

import pytest
import torch
import torch.distributed as dist

from hstu import cli, train
from hstu.config import ModelConfig, TrainConfig
from hstu.errors import InputError
from hstu.sequences import split_histories
from hstu.settings import choose_device
from hstu.synthetic import generate_ratings
from hstu.trainer import Trainer

CONFIG = TrainConfig(ModelConfig(length=8, width=8, layers=1), steps=3, batch=4, negatives=4)


@pytest.fixture(scope="module")
def histories(mesh):
    return split_histories(generate_ratings(users=40, items=30, longest=12))


def trained(histories, config):
    job = train.Job(histories, config)
    job.train()
    return job.trainers[0]


def of_every_rank(value):
    values = [None] * dist.get_world_size()
    dist.all_gather_object(values, value)
    return values


def test_the_processes_connect_and_only_the_first_reports(tmp_path, capsys):
    """The first case of all, since it makes its own process group."""
    assert not dist.is_initialized()
    ratings, report = tmp_path / "u.data", tmp_path / "run.json"
    ratings.write_text("".join(f"{i % 5}\t{i}\t4\t{880000000 + i}\n" for i in range(30)))
    flags = ["--device=cpu", "--steps=2", "--length=4", f"--ratings={ratings}", f"--json={report}"]
    assert cli.main(flags) == 0
    assert not dist.is_initialized()
    printed, progress = capsys.readouterr()
    if os.environ["RANK"] == "0":
        count = int(os.environ["WORLD_SIZE"])
        assert f"in each of {count} processes" in printed
        assert json.loads(report.read_text())["config"]["processes"] == count
    else:
        assert (printed, progress, report.exists()) == ("", "", False)


def test_ranks_have_their_own_batches_and_dropout_but_one_model(histories, monkeypatch):
    step, seen = Trainer.step, []

    def recorded_step(self, batch):
        seen.extend([str(batch.sequences.items.tolist()), batch.dropout_seed])
        step(self, batch)

    monkeypatch.setattr(Trainer, "step", recorded_step)
    trainer = trained(histories, CONFIG)
    assert len(set(itertools.chain(*of_every_rank(seen)))) == 6 * dist.get_world_size()
    state = trainer.model.state_dict(), trainer.record.losses
    for other in of_every_rank(state):
        torch.testing.assert_close(other, state, rtol=0, atol=0)


def test_a_resumed_run_ends_with_the_bits_of_an_unbroken_one(mesh, tmp_path):
    """Only the first process has the files."""
    flags = ["--device=cpu", "--length=8", "--width=8", "--batch=4"]
    whole, broken = tmp_path / "whole.pt", tmp_path / "broken.pt"
    assert cli.main([*flags, "--steps=5", f"--save={whole}"]) == 0
    assert cli.main([*flags, "--steps=2", f"--save={broken}"]) == 0
    assert cli.main(["--device=cpu", "--steps=5", f"--save={broken}", f"--resume={broken}"]) == 0
    assert whole.exists() == (dist.get_rank() == 0)
    if whole.exists():
        models = (torch.load(path)["runs"]["fusegrad"]["model"] for path in (whole, broken))
        torch.testing.assert_close(*models, rtol=0, atol=0)


def test_clocks_that_disagree_stop_at_one_step(histories, monkeypatch):
    clock = itertools.count(step=1 + 4 * dist.get_rank())
    fake = types.SimpleNamespace(monotonic=clock.__next__)
    monkeypatch.setattr(train, "time", fake)
    trainer = trained(histories, replace(CONFIG, steps=None, seconds=12))
    (steps,) = set(of_every_rank(len(trainer.record.losses)))
    assert 3 < steps < 12


def test_divergence_stops_every_rank(histories):
    with pytest.raises(InputError, match="loss is nan"):
        trained(histories, replace(CONFIG, steps=30, learning_rate=1e30))


@pytest.mark.parametrize("failing", [0, 1])
def test_one_rank_s_error_stops_all_and_is_printed_once(mesh, capsys, failing):
    flags = ["--heads=3"] if dist.get_rank() == failing else []
    assert cli.main(["--device=cpu", *flags]) == 2
    message = "hstu: error: --width 64 is no multiple of --heads 3\n"
    assert capsys.readouterr() == ("", message if dist.get_rank() == 0 else "")


@pytest.mark.parametrize(("gpus", "outcome"), [(8, "cuda:{}"), (0, "cpu")])
def test_each_rank_takes_its_own_gpu(mesh, monkeypatch, gpus, outcome):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: gpus)
    monkeypatch.setenv("LOCAL_RANK", str(7 - dist.get_rank()))
    assert choose_device(None) == outcome.format(7 - dist.get_rank())
