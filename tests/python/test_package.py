"""What the package reports of itself, and what it does without a usable GPU build."""

import os
import subprocess
import sys

import pytest
import torch

import fusegrad
from fusegrad._core import native, routing


def run_python(*arguments, **variables):
    environment = {**os.environ, **variables}
    return subprocess.run(
        [sys.executable, *arguments], env=environment, capture_output=True, text=True
    )


def test_info_names_the_kernels_in_use():
    result = run_python("-m", "fusegrad", "info", FUSEGRAD_CPU_ISA="baseline")
    assert result.returncode == 0
    assert fusegrad.__version__ in result.stdout
    assert "runs the baseline kernels" in result.stdout


def test_debug_switch_prints_the_plan_and_its_copies():
    program = "import torch, fusegrad; x = torch.ones(8, 8); fusegrad.norm_multiply_dropout(x, x.T)"
    stderr = run_python("-c", program, FUSEGRAD_DEBUG_PLAN="1").stderr
    assert "norm_multiply_dropout forward float32 [8, 1, 8]: streamed on" in stderr
    assert "u is copied for its layout" in stderr


@pytest.fixture
def _no_cuda_kernels(monkeypatch):
    monkeypatch.setattr(native, "cuda_obstacle", lambda index: "no kernels in this test")
    routing._gpu_has_kernels.cache_clear()
    yield
    routing._gpu_has_kernels.cache_clear()


@pytest.mark.usefixtures("_no_cuda_kernels")
def test_a_gpu_without_kernels_warns_once_and_works(gpu):
    x = torch.randn(4, 8, device=gpu)
    with pytest.warns(UserWarning, match="portable path.*no kernels in this test") as caught:
        results = [fusegrad.norm_multiply_dropout(x, x) for _ in range(2)]
    assert len(caught) == 1
    torch.testing.assert_close(results[1], torch.nn.functional.layer_norm(x, (8,)) * x)
