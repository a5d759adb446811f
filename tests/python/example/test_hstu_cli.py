"""The example's command line."""

import json
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

from hstu import cli
from hstu.config import ModelConfig, TrainConfig
from hstu.flags import build_parser
from hstu.settings import build_config

SMALL = ["--device=cpu", "--steps=3", "--batch=4", "--length=8", "--width=8", "--negatives=4"]


def test_the_folder_runs_as_a_program_whatever_the_terminal_can_show(tmp_path, monkeypatch):
    monkeypatch.setenv("PYTHONIOENCODING", "ascii")
    command = [sys.executable, str(Path(cli.__file__).parent), "--ops=torch", "--ratings=Zoë"]
    result = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, check=False)
    assert result.returncode == 2
    assert result.stdout == "Reading Zo\\xeb\n"
    assert result.stderr.endswith("hstu: error: Zo\\xeb: No such file or directory\n")
    assert "Traceback" not in result.stderr


def test_without_a_file_it_generates_sequences_and_says_so(capsys):
    assert cli.main(SMALL) == 0
    printed, progress = capsys.readouterr()
    for text in ("generated sequences", "HR@10", "NDCG@200", "MRR", "most popular", " ms", " MiB"):
        assert text in printed
    assert "training" in progress


def test_without_a_terminal_progress_is_a_few_lines(capsys):
    assert cli.main([*SMALL, "--steps=50"]) == 0
    lines = capsys.readouterr().err.splitlines()
    assert [line.split(",")[0] for line in lines] == [
        f"training {n:3}%" for n in range(20, 101, 20)
    ]


def test_the_chart_shows_both_implementations(tmp_path):
    chart = tmp_path / "run.SVG"
    assert cli.main([*SMALL, "--ops=both", f"--chart={chart}"]) == 0
    drawn = chart.read_text()
    for label, count in [("torch", 2), ("fusegrad", 2), ("HR@10", 1), ("training loss", 1)]:
        assert drawn.count(f"<!-- {label} -->") == count


def config_of(*flags):
    return build_config(build_parser("").parse_args(flags), None)


@pytest.mark.parametrize(
    ("preset", "shape"),
    [
        ("ml-1m", (50, 2, 1)),
        ("ml-1m-large", (50, 8, 2)),
        ("ml-20m", (256, 4, 4)),
        ("ml-20m-large", (256, 16, 8)),
    ],
)
def test_a_preset_is_the_papers_configuration(preset, shape):
    assert config_of("--device=cpu", f"--preset={preset}") == TrainConfig(
        ModelConfig(200, *shape), steps=None, epochs=101, batch=128, history="latest", negatives=128
    )


def test_flags_override_a_preset_and_any_limit_replaces_its_own():
    config = config_of("--batch=8", "--seconds=5", "--preset=ml-1m")
    assert (config.batch, config.seconds, config.epochs, config.negatives) == (8, 5, None, 128)


@pytest.mark.parametrize(("gigabytes", "batch"), [(80, 128), (24, 128), (16, 64), (8, 32), (4, 16)])
def test_the_demo_takes_large_sizes_that_fit_the_gpu(monkeypatch, gigabytes, batch):
    card = SimpleNamespace(total_memory=gigabytes * 10**9)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda _: card)
    config = config_of("--preset=demo")
    assert (config.ops, config.batch, config.model) == ("both", batch, ModelConfig(200, 256, 4, 4))
    assert config_of("--preset=demo", "--device=cpu").model == ModelConfig()


def test_both_on_a_file_with_a_json_report(tmp_path, capsys):
    ratings, output = tmp_path / "u.data", tmp_path / "run.json"
    rows = [f"{u}\t{u + i}\t4\t{880000000 + i}\n" for u in range(10, 15) for i in range(6)]
    ratings.write_text("".join(rows) + rows[0])
    flags = ["--ops=both", "--dropout=0", f"--ratings={ratings}", f"--json={output}"]
    assert cli.main([*SMALL, *flags]) == 0

    printed, report = capsys.readouterr().out, json.loads(output.read_text())
    assert "generated" not in printed
    assert "too few: 1\n" in printed
    assert "Largest difference" in printed
    assert report["data"] == {"file": str(ratings), "ratings": 30, "users": 5, "items": 10}
    assert report["config"]["model"]["width"] == 8
    assert list(report["results"]) == ["torch", "fusegrad", "most_popular"]
    plain, fused, _ = report["results"].values()
    assert len(plain["losses"]) == plain["steps"] == 3
    assert fused["losses"] == pytest.approx(plain["losses"], rel=1e-4)
    assert f"{fused['ndcg_at_10']:.4f}" in printed


@pytest.mark.parametrize(
    ("flags", "backends"),
    [([], []), (["--compile"], ["inductor"]), (["--backend=aot_eager"], ["aot_eager"])],
)
def test_the_backend_reaches_torch_compile(monkeypatch, flags, backends):
    asked = []
    monkeypatch.setattr(torch, "compile", lambda model, backend: asked.append(backend) or model)
    assert cli.main([*SMALL, "--steps=1", *flags]) == 0
    assert asked == backends


def test_one_step_is_too_few_to_measure(tmp_path):
    output = tmp_path / "run.json"
    assert cli.main([*SMALL, "--ops=torch", "--steps=1", f"--json={output}"]) == 0
    result = json.loads(output.read_text())["results"]["torch"]
    assert (result["steps"], result["step_ms"], result["peak_mib"]) == (1, None, None)


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        (["--ratings=absent.csv"], "absent.csv: No such file"),
        (["--ratings=few.csv"], "few.csv: expected a user who rated 3"),
        (["--heads=3"], "--width 8 is no multiple of --heads 3"),
        ([f"--negatives={10**15}"], "out of memory; lower --batch"),
        (["--device=cuda:99"], "--device cuda:99: this machine has cpu"),
        (["--backend=absent"], "--backend absent: expected a backend of torch.compile"),
        (["--json=absent/run.json"], "a folder that exists"),
        (["--ratings=few.csv", "--json=few.csv"], "would overwrite the ratings"),
        (["--ratings=.", "--json=few.csv"], "would overwrite the ratings"),
        (["--ratings=few.csv", "--save=few.csv"], "would overwrite the ratings"),
        (["--save=run.pt", "--json=run.pt"], "would overwrite the save"),
        (["--save=."], "a folder that exists"),
        (["--chart=run.txt"], "expected a name that ends in .png"),
        (["--recommend=nobody"], "no such user; the ratings have ids such as 0, 1, 2"),
    ],
)
def test_a_bad_setting_gets_a_message(tmp_path, monkeypatch, capsys, flags, cause):
    monkeypatch.chdir(tmp_path)
    Path("few.csv").write_text("1,2,3,880000000\n")
    assert cli.main([*SMALL, "--ops=torch", *flags]) == 2
    assert cause in capsys.readouterr().err


@pytest.mark.parametrize("flag", ["--steps=0", "--seconds=nan", "--dropout=1", "--batch=many"])
def test_a_number_out_of_range_is_refused(capsys, flag):
    with pytest.raises(SystemExit, match="2"):
        cli.main([flag])
    assert f"{flag.partition('=')[0]}: expected" in capsys.readouterr().err


def test_without_fusegrad_it_says_what_to_do(monkeypatch, capsys):
    monkeypatch.setitem(sys.modules, "fusegrad.nn", None)
    assert cli.main([*SMALL, "--ops=both"]) == 2
    assert "pass --ops torch" in capsys.readouterr().err


def test_a_reader_that_has_left_ends_the_run_quietly(monkeypatch, capsys):
    def write(_):
        raise BrokenPipeError

    monkeypatch.setattr(sys.stdout, "write", write)
    assert cli.main(SMALL) == 141
    assert capsys.readouterr().err == ""
