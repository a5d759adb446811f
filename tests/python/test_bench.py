"""`python -m fusegrad bench`, on tiny shapes. Nothing here asserts a speed."""

import argparse
import json
import sys
from contextlib import nullcontext

import pytest
import torch
from inputs import calls_made

import fusegrad
from fusegrad import bench
from fusegrad._core.benchmark import HOST_CASE, Case, Work
from fusegrad._ops.embedding.bench import skewed_ids
from fusegrad._ops.norm_multiply_dropout import bench as gate_bench
from fusegrad._ops.sampled_softmax import bench as loss_bench
from fusegrad.bench import _check, _layer_time, _measure, _runner, _selection
from fusegrad.bench._table import table

CPU = torch.device("cpu")
COPY_RATE = 1e10
GATE = _selection.OPERATORS["norm_multiply_dropout"]
LOSS = _selection.OPERATORS["sampled_softmax_loss"]
SMALL = ("--op", GATE.name, "--shape", "33x50", "--peers", "eager")


@pytest.fixture
def cli(capsys, monkeypatch):
    """Runs the command on the CPU; returns its status, stdout and stderr."""
    monkeypatch.setattr(_runner, "copy_rate", lambda device: COPY_RATE)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)

    def run(*flags):
        parser = argparse.ArgumentParser()
        bench.add_arguments(parser)
        try:
            status = bench.run(parser.parse_args([str(flag) for flag in flags]))
        except SystemExit as stop:
            status = stop.code
        return status, *capsys.readouterr()

    return run


def test_table_goes_to_stdout_and_progress_to_stderr(cli):
    status, out, err = cli(*SMALL)
    assert status == 0
    assert all(text in out for text in ("copy rate 10 GB/s", "33x50 bfloat16", "eager"))
    assert "0/1" in err


@pytest.mark.parametrize("dtype", ["bfloat16", "float16", "float32", "float64"])
def test_json(cli, dtype):
    status, out, _ = cli(*SMALL, "--shape", "5x1", "--dtype", dtype, "--json")
    report = json.loads(out)
    assert status == 0
    assert report["device"]
    assert report["versions"]["torch"] == torch.__version__
    assert report["copy_bytes_per_second"] == COPY_RATE
    first, second = report["results"]
    assert (first["shape"], second["shape"], first["dtype"]) == ([33, 50], [5, 1], dtype)
    floor = 1e6 * 8 * 33 * 50 * getattr(torch, dtype).itemsize / COPY_RATE
    assert first["floor_us"] == {"both": pytest.approx(floor)}
    assert list(first["time_us"]) == ["fusegrad", "eager"]
    for name, times in first["time_us"].items():
        assert first["percent"][name]["both"] == pytest.approx(100 * floor / times["both"])


def test_floor_counts_only_the_slice_and_takes_the_longer_of_bytes_and_flops():
    problem = GATE.build(Case((8, 16), variant="sliced-u"), CPU)
    assert problem.inputs["u"].is_leaf
    assert problem.inputs["u"].stride() == (64, 1)
    assert (problem.forward, problem.backward) == (Work(3 * 256), Work(5 * 256))
    assert Work(3_000_000, flops=1000).floor_us(3e12) == pytest.approx(1)
    assert Work(3_000_000, flops=1_580_000_000).floor_us(3e12) == pytest.approx(2)


def spoil_last(tensor, value):
    tensor = tensor.clone()
    tensor.view(-1)[-1] += value
    return tensor


def spoil_gradient(tensor):
    tensor = tensor.view_as(tensor)
    if tensor.requires_grad:
        tensor.register_hook(lambda gradient: spoil_last(gradient, 1.0))
    return tensor


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        (lambda f, x, u, w, b, **k: spoil_last(f(x, u, w, b, **k), torch.nan), "output 0"),
        (lambda f, x, u, w, b, **k: 1.1 * f(x, u, w, b, **k), "output 0"),
        (lambda f, x, u, w, b, **k: f(spoil_gradient(x), u, w, b, **k), "gradient of x"),
        (lambda f, x, u, w, b, **k: f(x, u, w, spoil_gradient(b), **k), "gradient of bias"),
        (lambda f, x, u, w, b, **k: 0 * f(x, u, w, b, **k), "dropout zeroed"),
    ],
)
def test_wrong_result_fails_its_case_alone(cli, monkeypatch, fault, message):
    right = fusegrad.norm_multiply_dropout

    def wrong_at_width_50(x, *rest, **options):
        if x.shape[-1] == 50:
            return fault(right, x, *rest, **options)
        return right(x, *rest, **options)

    monkeypatch.setattr(gate_bench, "norm_multiply_dropout", wrong_at_width_50)
    monkeypatch.setattr(_check, "_CHUNK_ELEMENTS", 500)
    status, out, _ = cli(*SMALL, "--shape", "33x64", "--dtype", "float32", "--json")
    wrong, fine = json.loads(out)["results"]
    assert status == 1
    assert message in wrong["error"]
    assert not wrong["time_us"]
    assert fine["error"] is None


def test_failing_peer_is_shown_and_is_not_an_error(cli, monkeypatch):
    def no_compiler(*arguments, **options):
        raise RuntimeError("no C++ compiler")

    monkeypatch.setattr(torch.compiler, "reset", lambda: None)
    monkeypatch.setattr(torch, "compile", no_compiler)
    status, out, _ = cli(*SMALL, "--peers", "compile")
    assert status == 0
    assert "compile on norm_multiply_dropout 33x50 bfloat16: RuntimeError: no C++" in out


def test_default_cpu_run_compiles_once_and_stops_in_time(cli, monkeypatch):
    compiled = []

    def measure_small(operator, case, device, rate, peers, seconds):
        compiled.append("compile" in peers)
        return _measure.measure(operator, Case((4, 8, 6, 2)[: len(operator.sizes)]), device, rate)

    monkeypatch.setattr(_runner, "measure", measure_small)
    monkeypatch.setattr(_runner, "_quick_compiles", nullcontext)
    out = cli()[1]
    assert "--peers eager compile" in out
    assert {"embedding", "sampled_softmax_loss"} <= set(
        out.partition("not run; see --op")[2].split()
    )
    assert compiled == [True] + [False] * (len(compiled) - 1)
    assert len(compiled) > 1
    monkeypatch.setattr(_runner, "_BRIEF_RUN_SECONDS", -1)
    assert "norm_multiply_dropout" in cli()[1].partition("were not run; see --op")[2]


def test_sweep_and_its_chart_from_saved_json(cli, monkeypatch, tmp_path):
    pytest.importorskip("matplotlib")
    monkeypatch.setitem(_selection._SWEEP_ELEMENTS, "cpu", 192)
    monkeypatch.setattr(_selection, "_SWEEP_WIDTHS", [16, 24, 64])
    _, out, _ = cli("--op", GATE.name, "--sweep", "--case", "x16", "x64", "--peers=none", "--json")
    assert [result["shape"] for result in json.loads(out)["results"]] == [[12, 16], [3, 64]]
    (tmp_path / "run.json").write_text(out)
    assert cli("--load", tmp_path / "run.json", "--chart", tmp_path / "sweep.svg")[0] == 0
    assert "width (bfloat16)" in (tmp_path / "sweep.svg").read_text()


def test_bar_chart(cli, tmp_path):
    pytest.importorskip("matplotlib")
    assert cli(*SMALL, "--chart", tmp_path / "bars.png")[0] == 0
    assert (tmp_path / "bars.png").read_bytes().startswith(b"\x89PNG")


def test_missing_matplotlib_is_reported_before_the_run(cli, monkeypatch, tmp_path):
    monkeypatch.delitem(sys.modules, "fusegrad.bench._chart", raising=False)
    monkeypatch.setitem(sys.modules, "matplotlib.axes", None)
    status, out, err = cli(*SMALL, "--chart", tmp_path / "bars.png")
    assert (status, out) == (2, "")
    assert "pip install matplotlib" in err


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--op softmax", "invalid choice"),
        ("--shape 0x8", "positive sizes"),
        ("--shape 8x8x8", "takes --shape ROWSxWIDTH"),
        ("--op embedding --sweep", "embedding takes --shape ROWSxWIDTHxIDS"),
        ("--shape 8x8 --sweep", "not allowed with"),
        ("--dtype float32", "needs --shape or --sweep"),
        ("--device tpu", "expected cpu, cuda"),
        ("--device cuda:99", "no cuda:99"),
        ("--peers none eager", "either none or"),
        ("--case nothing", "8192x512 bfloat16"),
        ("--chart speed.txt", "must end in"),
        ("--chart missing/speed.png", "no directory"),
        ("--load missing.json", "cannot read"),
        ("--load other.json", "not the output of --json"),
        ("--load other.json --peers eager", "does not apply"),
    ],
)
def test_bad_flags(cli, monkeypatch, tmp_path, flags, message):
    if "--chart" in flags:
        pytest.importorskip("matplotlib")
    monkeypatch.chdir(tmp_path)
    (tmp_path / "other.json").write_text('{"results": [1]}')
    status, out, err = cli(*flags.split())
    assert (status, out) == (2, "")
    assert message in err


def test_a_shape_alone_times_the_norms_only():
    cases = _selection.select(CPU, [], [], [(8, 16)], torch.float32)
    names = [name for name in fusegrad.__all__ if "norm" in name or name == "var_mean"]
    assert sorted(operator.name for operator, _ in cases) == names


def test_embedding_on_a_cpu_times_backward_alone_at_each_skew(cli):
    status, out, _ = cli("--op", "embedding", "--shape", "30x8x500", "--peers", "eager", "--json")
    report = json.loads(out)
    assert status == 0
    assert [result["case"].split()[-1] for result in report["results"]] == [
        "uniform",
        "zipf",
        "equal",
    ]
    floor = 1e6 * (500 * 8 + 500 * 8 * 2 + 30 * 8 * 2) / COPY_RATE
    for result in report["results"]:
        assert result["floor_us"] == {"backward": pytest.approx(floor)}
        assert list(result["time_us"]["eager"]) == ["backward"]
    assert "A direction alone" in table(report)


def test_zipf_ids_have_their_exponent():
    counts = skewed_ids("zipf", 1000, 10**6).bincount().sort(descending=True).values
    assert float(counts[0] / counts[9]) == pytest.approx(10**1.05, rel=0.04)


@pytest.mark.parametrize("variant", ["", "table-first"])
def test_the_loss_is_checked_against_what_its_peers_compute(monkeypatch, variant):
    monkeypatch.setitem(loss_bench._GATHERED_ELEMENTS, "cpu", 1)
    problem = LOSS.build(Case((40, 8, 30, 5), dtype=torch.float64, variant=variant), CPU)
    results = []
    for function in (problem.formula, problem.definition):
        loss = function(*problem.inputs.values())
        results.append((loss, torch.autograd.grad(loss, list(problem.leaves.values()))))
    torch.testing.assert_close(*results)


@pytest.mark.parametrize(
    ("name", "shape"), [("embedding", "30x8x500"), ("sampled_softmax_loss", "40x8x30x5")]
)
def test_wrong_gradient_of_a_table_is_caught(cli, monkeypatch, name, shape):
    flags, right = ("--op", name, "--shape", shape, "--peers=none"), getattr(fusegrad, name)
    assert cli(*flags)[0] == 0
    home = sys.modules[_selection.OPERATORS[name].make.__module__]
    monkeypatch.setattr(home, name, lambda a, w, *r, **k: right(a, spoil_gradient(w), *r, **k))
    status, out, _ = cli(*flags)
    assert status == 1
    assert "the gradient of weight has" in out


def test_attention_is_shown_in_teraflops_and_charted_against_length(cli, monkeypatch, tmp_path):
    pytest.importorskip("matplotlib")
    sweep = _selection.OPERATORS["hstu_attention"].sweep
    monkeypatch.setitem(sweep, "cpu", [(4, 8, 2, 8), (2, 16, 2, 8)])
    flags = ("--op", "hstu_attention", "--sweep", "--device", "cpu", "--peers", "eager")
    status, out, _ = cli(*flags, "--json", "--chart", str(tmp_path / "chart.svg"))
    assert status == 0
    full = json.loads(out)["results"][0]
    assert full["flops"] == {"both": 7 * 2 * (4 * 36) * 2 * 8}
    assert set(full["time_us"]) == {"fusegrad", "eager"}
    assert "TFLOP/s" in (tmp_path / "chart.svg").read_text()
    (tmp_path / "run.json").write_text(out)
    assert " TF" in cli("--load", str(tmp_path / "run.json"))[1]


def test_a_saved_report_of_several_operators_loads(cli, tmp_path):
    pytest.importorskip("matplotlib")
    report = json.loads(cli(*SMALL, "--json")[1])
    flags = ("--op", "embedding", "--shape", "30x8x50", "--peers", "none", "--json")
    report["results"] += json.loads(cli(*flags)[1])["results"]
    report["results"][-1]["peak_bytes"] = {"fusegrad": 25 * 10**7}
    (tmp_path / "run.json").write_text(json.dumps(report))
    status, out, _ = cli("--load", tmp_path / "run.json", "--chart", tmp_path / "bars.svg")
    assert status == 0
    assert all(text in out for text in ("33x50 bfloat16", "30x8x50 bfloat16 zipf", "0.25 GB"))
    chart = (tmp_path / "bars.svg").read_text()
    assert all(text in chart for text in ("embedding, backward", "30x8x50 bfloat16 zipf"))


def test_gpu_measures_the_memory_of_the_loss(gpu):
    case = Case(
        (500, 256, 400, 64), dtype=torch.float32, wall_time=True, with_memory=True, tf32=True
    )
    precision = torch.get_float32_matmul_precision()
    result = _measure.measure(LOSS, case, torch.device(gpu), COPY_RATE, ["eager"])
    assert result["error"] is None
    assert 0 < result["peak_bytes"]["fusegrad"] < 400 * 64 * 256 * 4 < result["peak_bytes"]["eager"]
    assert torch.get_float32_matmul_precision() == precision


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
def test_gpu_times_each_way():
    result = _measure.measure(GATE, Case((33, 50)), torch.device("cuda"), COPY_RATE, ["eager"])
    assert result["error"] is None
    assert list(result["time_us"]["eager"]) == ["forward", "backward"]


def test_the_time_of_a_layer_is_what_a_deeper_stack_adds(monkeypatch):
    depths = {}

    def times(calls, *_):
        for name, call in calls.items():
            depths[name] = (
                sum("layer_norm" in each and "fusegrad" in each for each in calls_made(call)) // 2
            )
        return {name: 100 + 7 * int(name.split()[1]) for name in calls}

    monkeypatch.setattr(_layer_time, "wall_times_us", times)
    result = _measure.measure(
        _selection.OPERATORS["layer_norm"], HOST_CASE, CPU, COPY_RATE, ["eager"]
    )
    assert result["time_us"] == {"fusegrad": {"both": 7}, "eager": {"both": 7}}
    assert depths == {"fusegrad 4": 4, "fusegrad 36": 36, "eager 4": 0, "eager 36": 0}
