"""What users stored with an earlier release opens, whole."""

import json
import subprocess
import sys
from pathlib import Path

import pytest
import stored_layers
import torch
from inputs import kernels_run
from torch import nn

import fusegrad

STORED = Path(__file__).with_name("stored")


@pytest.fixture
def stored():
    return torch.load(STORED / "models-0.1.0.pt", weights_only=False)


def assert_stored_results(modules, stored):
    hidden = modules["constructed"](stored["ids"])
    results = {
        "patched": modules["patched"](stored["ids"]),
        "constructed": hidden,
        "gate": modules["gate"](hidden, hidden),
    }
    torch.testing.assert_close(results, stored["results"])


def test_pickled_models_run_on_the_kernels(stored):
    assert_stored_results(stored["modules"], stored)
    *layers, _, head = stored["modules"]["patched"]
    x = stored["ids"]
    for layer in (*layers, head):
        assert kernels_run(lambda layer=layer, x=x: layer(x))
        x = layer(x)


def test_a_norm_that_patch_now_refuses_runs_its_own_code(stored, monkeypatch):
    monkeypatch.setattr(stored_layers, "CALLS", [])
    model = stored["modules"]["patched"]
    assert not kernels_run(lambda: model[5](torch.ones(6)))
    assert [each.source for each in fusegrad.explain_patch(model).left_alone] == ["5"]
    assert [torch.float32] == stored_layers.CALLS


def test_pickled_models_can_be_unpatched(stored):
    modules = fusegrad.unpatch(nn.ModuleDict(stored["modules"]))
    assert list(map(type, modules["patched"])) == list(map(type, stored_layers.plain_model()))
    assert not [name for each in modules["patched"] for name in vars(each) if "fusegrad" in name]
    constructed = stored_layers.layers(fusegrad.nn)
    assert list(map(type, modules["constructed"])) == list(map(type, constructed))
    assert_stored_results(modules, stored)


def test_state_dicts_load(stored):
    modules = {
        "patched": fusegrad.patch(stored_layers.plain_model()),
        "constructed": nn.Sequential(*stored_layers.layers(fusegrad.nn)),
        "gate": fusegrad.nn.NormMultiplyDropout(6, u_activation="silu", concat_u=True),
    }
    for name, state in torch.load(STORED / "weights-0.1.0.pt").items():
        modules[name].load_state_dict(state)
    assert_stored_results(modules, stored)


def test_a_benchmark_run_loads():
    file = STORED / "bench-0.1.0.json"
    command = [sys.executable, "-m", "fusegrad", "bench", "--load", file]
    table = subprocess.check_output(command, text=True)
    assert "128x32 float32 both 177.4 4% 232.9 3%" in " ".join(table.split())
    again = json.loads(subprocess.check_output([*command, "--json"]))
    assert again == json.loads(file.read_text())
