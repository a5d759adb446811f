"""PyTorch's compile caches serve a graph only to the fusegrad that traced it."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import fusegrad
from fusegrad._core import native

PROGRAM = """
import torch, fusegrad
from torch._dynamo.utils import counters

# A program may set a tag of its own at any time.
torch.compiler.config.cache_key_tag = "mine"
calls = {
    "inductor": lambda x: fusegrad.layer_norm(x, [8]),
    # With the same eps, the two would share a graph.
    "fusegrad": lambda x: torch.nn.functional.layer_norm(x, [8], eps=1.001e-5),
}
for backend, call in calls.items():
    x = torch.eye(8, requires_grad=True)
    (gradient,) = torch.autograd.grad(torch.compile(call, backend=backend)(x), x, x.roll(1, 0))
    print(round(gradient.norm().item(), 2))
print(counters["aot_autograd"]["autograd_cache_hit"])
"""
ANOTHER_BACKWARD = """
from fusegrad._ops.layer_norm import LayerNorm as _kind

_backward = _kind.backward
_kind.backward = staticmethod(lambda ctx, d_out: _backward(ctx, d_out * 2))
"""


@pytest.fixture
def package(tmp_path):
    copy = tmp_path / "fusegrad"
    shutil.copytree(Path(fusegrad.__file__).parent, copy, ignore=shutil.ignore_patterns("*.pyc"))
    shutil.copy(native.LIBRARY_PATH, copy)
    return copy


def run(package, program):
    folder = package.parent
    path = os.pathsep.join([str(folder), os.environ.get("PYTHONPATH", "")])
    variables = {"PYTHONPATH": path, "TORCHINDUCTOR_CACHE_DIR": str(folder / "cache")}
    command = [sys.executable, "-c", program]
    output = subprocess.check_output(
        command, env={**os.environ, **variables}, cwd=folder, text=True
    )
    return output.split()


def test_a_changed_backward_runs_and_an_unchanged_one_is_cached(package):
    first, second, hits = map(float, run(package, PROGRAM))
    assert (first, hits) == (second, 0)
    assert [*map(float, run(package, PROGRAM))] == [first, second, 2]
    with (package / "__init__.py").open("a") as source:
        source.write(ANOTHER_BACKWARD)
    expected = pytest.approx([2 * first, 2 * second, 0], abs=0.02)
    assert [*map(float, run(package, PROGRAM))] == expected


def test_another_library_has_another_tag(package):
    program = (
        "import torch, fusegrad\n"
        "with torch._subclasses.FakeTensorMode(): fusegrad.layer_norm(torch.ones(8), 8)\n"
        "print(torch.compiler.config.cache_key_tag)"
    )
    before = run(package, program)
    with (package / native.LIBRARY_PATH.name).open("ab") as library:
        library.write(b"\0")
    assert before != run(package, program)
