"""Saving, killing, resuming and asking the example's runs."""

import errno
import json
import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from hstu import cli
from hstu.errors import InputError
from hstu.saves import read_save

# An epoch is three steps.
SMALL = ["--ratings=ratings.csv", "--batch=4", "--length=8", "--width=8", "--layers=1"]
CONTINUE = ["--resume=run.pt", "--save=run.pt"]
ROWS = [
    f"{user},{100 + (7 * user + 3 * i) % 40},4,{880000000 + 50 * i * i}\n"
    for user in range(1, 11)
    for i in range(4 + user)
]
KILLED_IN_THE_THIRD_SAVE = """
import os, signal, sys, torch
from hstu import cli

def save_or_die(contents, file, save=torch.save):
    save(contents, file)
    if contents["place"]["epochs"] == 3:
        file.truncate(1000)
        os.kill(os.getpid(), signal.SIGKILL)

torch.set_num_threads(1)
torch.save = save_or_die
cli.main(sys.argv[1:])
"""


@pytest.fixture(autouse=True)
def _in_a_folder_with_ratings(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    # On a GPU the program would turn TF32 on for every later test.
    monkeypatch.setattr(torch, "set_float32_matmul_precision", lambda _: None)
    Path("ratings.csv").write_text("".join(ROWS))


@pytest.fixture
def saved(_in_a_folder_with_ratings):
    assert run(*SMALL, "--epochs=1", "--save=run.pt") == 0
    return Path("run.pt")


def run(*flags):
    return cli.main(["--device=cpu", *flags])


def load(path):
    return torch.load(path, weights_only=True)


def assert_same_training(path, other):
    def outcome(save):
        runs = save["runs"].values()
        return save["place"], [(r["model"], r["optimizer"]["state"], r["losses"]) for r in runs]

    torch.testing.assert_close(outcome(load(path)), outcome(load(other)), rtol=0, atol=0)


def assert_refused(capsys, flags, cause):
    before = {path: path.read_bytes() for path in Path().iterdir()}
    assert run(*flags) == 2
    assert cause in capsys.readouterr().err
    assert {path: path.read_bytes() for path in Path().iterdir()} == before


def test_a_save_holds_its_version_and_the_ids(saved):
    contents = load(saved)
    assert (contents["format"], contents["version"]) == ("fusegrad-hstu", 1)
    assert contents["user_ids"] == [str(user) for user in range(1, 11)]
    assert contents["item_ids"] == sorted({row.split(",")[1] for row in ROWS})
    assert len(contents["runs"]["fusegrad"]["model"]["items.weight"]) == len(contents["item_ids"])


@pytest.mark.parametrize(
    ("optimiser", "rate"), [("adam", 1e-3), ("lazy-adamw", 1e-3), ("rowwise-adagrad", 1e-2)]
)
def test_only_adam_moves_the_items_that_a_step_does_not_use(optimiser, rate):
    flags = [*SMALL, "--ops=both", "--batch=1", "--negatives=1", "--dropout=0"]
    assert run(*flags, f"--optimiser={optimiser}", "--steps=5", "--save=run.pt") == 0
    before = load("run.pt")
    assert run(*CONTINUE, "--steps=6") == 0
    assert before["config"]["learning_rate"] == rate
    runs = load("run.pt")["runs"]
    # Adagrad takes a full step on a gradient that is mere rounding, so later losses part.
    plain, fused = (runs[name]["losses"][:3] for name in ("torch", "fusegrad"))
    assert fused == pytest.approx(plain, rel=1e-4)
    for name, after in runs.items():
        moved = after["model"]["items.weight"] != before["runs"][name]["model"]["items.weight"]
        # One user's 8 items, the next, and 8 negatives.
        assert (0 < moved.any(1).sum() <= 17) == (optimiser != "adam")


@pytest.mark.parametrize(
    "first",
    [
        ["--epochs=1"],
        ["--steps=4"],
        ["--steps=1", "--bfloat16"],
        ["--steps=2", "--optimiser=lazy-adamw"],
        ["--steps=2", "--optimiser=rowwise-adagrad"],
    ],
)
def test_a_resumed_run_ends_with_the_bits_of_an_unbroken_one(device, first):
    # Plain PyTorch's sums are not repeatable on a GPU.
    flags = [*SMALL, f"--device={device}", "--ops=both" if device == "cpu" else "--ops=fusegrad"]
    assert run(*flags, *first[1:], "--epochs=3", "--save=whole.pt") == 0
    assert run(*flags, *first, "--save=run.pt") == 0
    assert run(*CONTINUE, f"--device={device}", "--epochs=3") == 0
    assert load("run.pt")["place"] == {"steps": 9, "epochs": 3, "users": 0}
    assert_same_training("run.pt", "whole.pt")


def test_a_run_killed_while_it_saves_loses_one_epoch():
    paths = [str(Path(cli.__file__).parents[1]), *filter(None, [os.environ.get("PYTHONPATH")])]
    command = [sys.executable, "-c", KILLED_IN_THE_THIRD_SAVE, "--device=cpu", *SMALL]
    killed = subprocess.run(
        [*command, "--epochs=4", "--save=run.pt"],
        env=os.environ | {"PYTHONPATH": os.pathsep.join(paths)},
        capture_output=True,
        text=True,
        check=False,
    )
    assert killed.returncode == -signal.SIGKILL, killed.stderr
    assert load("run.pt")["place"]["epochs"] == 2
    assert run(*CONTINUE) == 0
    assert run(*SMALL, "--epochs=4", "--save=whole.pt") == 0
    assert_same_training("run.pt", "whole.pt")
    assert sorted(os.listdir()) == ["ratings.csv", "run.pt", "whole.pt"]


def test_a_full_disk_leaves_the_last_save(saved, monkeypatch, capsys):
    def fail(_):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(os, "fsync", fail)
    assert_refused(capsys, [*CONTINUE, "--epochs=2"], "--save run.pt: No space left on device")


def test_a_finished_run_trains_no_further(saved, capsys):
    assert run("--resume=run.pt", "--epochs=1", "--save=copy.pt") == 0
    assert "Nothing is left to train" in capsys.readouterr().out
    assert_same_training(saved, "copy.pt")


def test_a_new_learning_rate_takes_effect(saved, capsys):
    assert run(*CONTINUE, "--epochs=2", "--learning-rate=0.5") == 0
    assert "--learning-rate was 0.001 in the save, and is now 0.5" in capsys.readouterr().out
    assert load(saved)["runs"]["fusegrad"]["optimizer"]["param_groups"][0]["lr"] == 0.5


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ([*SMALL, "--save=run.pt"], "the file exists; pass --resume run.pt"),
        (["--resume=run.pt", "--json=run.pt"], "would overwrite the save to resume"),
        (["--resume=absent.pt"], "--resume absent.pt: No such file"),
        (["--resume=ratings.csv"], "is not one that --save wrote"),
        ([*CONTINUE, "--width=16"], "saved with --width 8, which cannot change to 16"),
        ([*CONTINUE, "--heads=1"], "saved with --heads 2"),
        ([*CONTINUE, "--ops=both"], "saved with --ops fusegrad"),
        ([*CONTINUE, "--preset=ml-1m"], "saved with --length 8"),
    ],
)
def test_flags_that_do_not_fit_the_save_change_nothing(saved, capsys, flags, cause):
    assert_refused(capsys, flags, cause)


@pytest.mark.parametrize(
    "rows",
    [ROWS[1:], [ROWS[0].replace(",880", ",879"), *ROWS[1:]], ["9" + row for row in ROWS]],
    ids=["one less", "another time", "other ids"],
)
def test_other_ratings_are_refused(saved, capsys, rows):
    Path("ratings.csv").write_text("".join(rows))
    assert_refused(capsys, CONTINUE, "it was trained on other ratings")


def test_the_same_ratings_may_move_and_change_their_layout(saved, capsys):
    Path("ratings.csv").unlink()
    Path("u.data").write_text("".join(reversed(ROWS)).replace(",", "\t"))
    assert_refused(capsys, CONTINUE, "ratings.csv; pass --ratings")
    assert run(*CONTINUE, "--ratings=u.data", "--epochs=2") == 0


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (lambda save: save.update(version=2), "has version 2, and this program reads version 1"),
        (lambda save: save.pop("format"), "expected a file that --save wrote"),
        (lambda save: save.pop("item_ids"), "a part of the save is missing"),
        (lambda save: save["runs"]["fusegrad"]["model"].popitem(), "a part of the save is missing"),
        (lambda save: save.update(code=Path()), "is not one that --save wrote"),
    ],
)
def test_other_contents_are_refused(saved, capsys, change, cause):
    change(contents := load(saved))
    torch.save(contents, saved)
    assert_refused(capsys, CONTINUE, cause)


@pytest.mark.parametrize("share", [0, 0.5, 0.999])
def test_a_save_that_is_cut_off_is_refused(saved, capsys, share):
    os.truncate(saved, int(saved.stat().st_size * share))
    assert_refused(capsys, CONTINUE, "--resume run.pt: the file is damaged")


def test_a_changed_byte_is_refused_or_changes_nothing(saved):
    whole, damaged, refused = saved.read_bytes(), Path("damaged.pt"), 0
    # Bytes from all over, and every one of a tensor's entry in the archive's directory.
    entry = whole.rindex(b"PK\x01\x02", 0, whole.rindex(b"/data/0"))
    for at in (*range(0, len(whole), 499), *range(entry, entry + 46)):
        damaged.write_bytes(whole[:at] + bytes([whole[at] ^ 0x10]) + whole[at + 1 :])
        try:
            read_save(damaged)
        except InputError:
            refused += 1
        else:
            assert_same_training(damaged, saved)
    assert refused > len(whole) / 499 / 2


def test_it_recommends_unrated_items_under_their_own_ids(capsys):
    rows = "".join("Zoë " + row.replace(",", ",film ", 1) for row in ROWS)
    Path("ratings.csv").write_text("userId,movieId,rating,timestamp\n" + rows, encoding="utf-8")
    assert run(*SMALL, "--epochs=1", "--save=run.pt", "--recommend=Zoë 10", "--json=run.json") == 0
    items = capsys.readouterr().out.splitlines()[-10:]
    unrated = {f"film {row.split(',')[1]}" for row in ROWS}
    unrated -= {f"film {row.split(',')[1]}" for row in ROWS if row.startswith("10,")}
    assert len(unrated.intersection(items)) == 10
    assert json.loads(Path("run.json").read_text())["recommendations"] == {"fusegrad": items}

    assert run("--resume=run.pt", "--recommend=Zoë 10") == 0
    printed = capsys.readouterr().out
    assert printed.splitlines()[-10:] == items
    assert "Training" not in printed
