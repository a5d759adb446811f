"""The docs' measured figures, and the tools that record and write them."""

import json

import figures
import groups
import pytest
import record
import torch
from figure_charts import charts
from figure_markdown import Row, Table, markdown
from figure_store import read, text_of
from figure_tables import TABLES

PUBLISHED = read([figures.ROOT / figures.FILE])
RUN = {"device": "NVIDIA H100", "versions": {"torch": "2.11.0+cu130"}, "date": "2026-01-02"}
PAGE = "Before.\n\n<!-- figures: headline -->\n<!-- /figures -->\n\nAfter.\n"


def write(path, *pieces):
    lines = [dict(zip(("group", "row", "cells", "run"), each, strict=True)) for each in pieces]
    path.write_text("".join(json.dumps(line) + "\n" for line in lines))
    return path


@pytest.fixture
def root(tmp_path):
    for folder in ("benchmarks", "docs"):
        (tmp_path / folder).mkdir()
    (tmp_path / "README.md").write_text(PAGE)
    cells = {"eager": {"ms": 50, "gb": 12}, "patched": {"ms": 7, "gb": 1}}
    write(tmp_path / figures.FILE, ("cuda/meta_step", "hstu", cells, RUN))
    return tmp_path


def test_the_docs_are_current():
    for page in figures.pages(figures.ROOT):
        text = page.read_text("utf-8")
        assert text == figures.rewritten(text, PUBLISHED), "run `make figures`"
    for name, chart in charts(PUBLISHED).items():
        assert chart.is_at(figures.ROOT / "docs" / name), "run `make figures`"


def test_every_table_has_its_region():
    text = "".join(page.read_text("utf-8") for page in figures.pages(figures.ROOT))
    assert sorted(figures.REGION.findall(text)) == sorted(TABLES)


def test_every_row_that_is_shown_can_be_recorded():
    machines = {"cuda": "cuda", "cpu": "cpu", "h200": "cuda", "slower-cpu": "cuda"}
    offered = {
        (f"{machine}/{name}", row)
        for machine, device in machines.items()
        for name, group in groups.groups(torch.device(device)).items()
        for row in group.rows
    }
    shown = {(row.group, row.key) for table in TABLES.values() for row in table.rows}
    by_hand = {each for each in PUBLISHED if "checks" in each[0]}
    assert shown - offered - by_hand == set()


def test_a_piece_replaces_only_its_own_cells(root):
    other = RUN | {"device": "NVIDIA H200"}
    piece = write(root / "new", ("cuda/meta_step", "hstu", {"patched": {"ms": 5.04}}, other))
    figures.update(root, [piece])
    page = (root / "README.md").read_text("utf-8")
    assert page.startswith("Before.\n\n")
    assert page.endswith("\n\nAfter.\n")
    assert "| Meta's HSTU | 50.0 (12.0) | 5.0ᵃ |" in page
    assert "*H100, PyTorch 2.11, 2026-01-02; ᵃH200, 2026-01-02.*" in page

    merged = read([root / figures.FILE])
    assert text_of(merged) == (root / figures.FILE).read_text()
    assert merged["cuda/meta_step", "hstu"]["patched"] == ({"ms": 5.04}, other)
    assert charts(merged)["steps.png"].is_at(root / "docs/steps.png")
    merged["cuda/meta_step", "hstu"]["eager"].measures["ms"] = 49
    assert not charts(merged)["steps.png"].is_at(root / "docs/steps.png")


def test_a_damaged_piece_changes_nothing(root):
    piece = write(root / "new", ("cuda/meta_step", "hstu", {"patched": {"ms": 5}}, RUN))
    piece.write_text(piece.read_text() + '{"group": "cuda/mod')
    before = (root / figures.FILE).read_text()
    with pytest.raises(ValueError, match=r"new:2 is not from record\.py"):
        figures.update(root, [piece])
    assert (root / figures.FILE).read_text() == before
    assert (root / "README.md").read_text() == PAGE


def test_two_machines_of_one_kind_are_told_apart(tmp_path):
    pieces = [("g", row, {"a": {"ms": 1}}, RUN | {"boot": row}) for row in "xy"]
    table = Table("", {"a": "A"}, [Row("g", "x"), Row("g", "y")], ["{ms}"])
    text = markdown(table, read([write(tmp_path / "file", *pieces)]))
    assert "| y | 1ᵃ |" in text
    assert "ᵃanother run" in text


def test_a_row_shows_its_quickest_variant_and_nothing_unmeasured(tmp_path):
    piece = "g", "x", {"a": {"ms": 3}, "a+": {"ms": 2}}, RUN
    found = read([write(tmp_path / "file", piece)])
    rows = [Row("g", "x", variants=["", "+"]), Row("g", "y")]
    table = Table("row", {"a": "A", "b": "B"}, rows, ["{ms}"], "Introduction.")
    assert "| row | A |\n| --- | --- |\n| x | 2 |\n\n" in markdown(table, found)
    assert markdown(table, {}) == ""


def test_a_recorded_row_reaches_its_table(tmp_path, monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr("fusegrad.bench._runner.copy_rate", lambda device: 1e10)
    file, row = tmp_path / "new", "8192x512 float32"
    assert record.main(["layer_norm", str(file), "--rows", row, "--contenders", "eager"]) == 0
    cells = read([file])["cpu/layer_norm", row]
    ours, eager = cells["fusegrad"].measures, cells["eager"].measures
    assert ours["speed_up"] == pytest.approx(eager["ms"] / ours["ms"], rel=1e-3)
    assert f"float32 | {ours['ms']:.1f}, " in markdown(TABLES["cpu"], read([file]))
    flags = ["--rows", row, "--contenders", "fusegrad", "--machine", "laptop"]
    assert record.main(["layer_norm", str(file), *flags]) == 0
    assert read([file])["cpu/layer_norm", row] == cells
    assert "fusegrad" in read([file])["laptop/layer_norm", row]


def test_a_gpus_result_keeps_both_directions():
    result = {
        "wall_time": False,
        "time_us": {"fusegrad": {"forward": 10, "backward": 50}},
        "percent": {"fusegrad": {"forward": 90, "backward": 80}},
        "flops": {"forward": 2e9, "backward": 5e9},
        "peak_bytes": {},
    }
    forward = {"forward_us": 10, "forward_percent": 90, "forward_tflops": 200}
    backward = {"backward_us": 50, "backward_percent": 80, "backward_tflops": 100}
    assert groups.cells_of(result) == {"fusegrad": forward | backward}


@pytest.mark.parametrize(("name", "measure"), [("widths", "percent"), ("lengths", "tflops")])
def test_a_recorded_sweep_is_drawn(root, name, measure):
    cells = {"fusegrad": {f"forward_{measure}": 90, f"backward_{measure}": 80}}
    pieces = [(f"cuda/{name}", size, cells, RUN) for size in ("128", "64")]
    figures.update(root, [write(root / "new", *pieces)])
    chart = charts(read([root / figures.FILE]))[f"{name}.png"]
    assert chart.is_at(root / "docs" / f"{name}.png")
    backward = chart.draw(chart.points).axes[1]
    assert backward.lines[0].get_xydata().tolist() == [[64, 80], [128, 80]]
