"""Times four production HSTU layers on a GPU, forward plus backward, in bfloat16.

The peer is `STUStack` on its Triton kernels, from a checkout of generative-recommenders. Every
contender has dropout of 0.2, and recomputes in backward.
"""

import argparse
import importlib
import importlib.util
import itertools
import sys
from collections.abc import Callable, Sequence
from pathlib import Path
from types import ModuleType
from typing import Any

import torch
from attention_beside_meta import cut_autotuners
from fbgemm_stand_ins import provide_fbgemm
from torch import Tensor, nn

import fusegrad
from fusegrad._core.benchmark import Case
from fusegrad._ops.attention.bench import lengths_of
from fusegrad.bench._timing import wall_times_us

# Batch, length, heads and head size. Lengths are uniform from 1.
SHAPES = {"200": (128, 200, 4, 64), "1024": (512, 1024, 4, 64), "4096": (64, 4096, 4, 128)}
CONTENDERS = ("meta", "patched", "module")
LAYERS, DROPOUT, WARM_UP_STEPS = 4, 0.2, 3


def meta_stack(heads: int, size: int) -> Any:
    stu = importlib.import_module("generative_recommenders.modules.stu")
    cut_autotuners(size)
    config = stu.STULayerConfig(heads * size, heads, size, size, DROPOUT, target_aware=False)
    return stu.STUStack([stu.STULayer(config) for _ in range(LAYERS)])


def make_step(name: str, shape: tuple[int, ...]) -> Callable[[], None]:
    _, length, heads, size = shape
    lengths = lengths_of(Case(shape, variant="uniform"))
    offsets = torch.tensor([0, *itertools.accumulate(lengths)], device="cuda")
    x = torch.randn(sum(lengths), heads * size, device="cuda", dtype=torch.bfloat16)
    d_out, counts = torch.randn_like(x.requires_grad_()), offsets.diff()
    options: Any = {"style": "production", "dropout_ratio": DROPOUT, "recompute": True}
    if name == "module":
        model: Any = nn.ModuleList(
            fusegrad.nn.HSTULayer(heads * size, heads, size, length, **options)
            for _ in range(LAYERS)
        )
    else:
        model = meta_stack(heads, size)
    model.to("cuda", torch.bfloat16)
    if name == "patched":
        # On Hopper the Triton route reads the wrong rows, so `patch` would leave it alone.
        kernels = importlib.import_module("generative_recommenders.common").HammerKernel
        model.set_hammer_kernel(kernels.PYTORCH)
        fusegrad.patch(model)

    def forward(rows: Tensor) -> Tensor:
        if name != "module":
            return model(rows, counts, offsets, length, None)
        for layer in model:
            rows = layer(rows, offsets)
        return rows

    def step() -> None:
        forward(x).backward(d_out)
        model.zero_grad()
        x.grad = None

    return step


def warmed_up(name: str, shape: tuple[int, ...]) -> tuple[Callable[[], None], int]:
    """The step, and its peak memory with the weights and inputs."""
    others = torch.cuda.memory_allocated()
    step = make_step(name, shape)
    for _ in range(WARM_UP_STEPS):
        torch.cuda.reset_peak_memory_stats()
        step()
    return step, torch.cuda.max_memory_allocated() - others


def measure(length: str, contenders: Sequence[str]) -> dict[str, dict[str, float]]:
    """Each contender's wall milliseconds and peak gigabytes."""
    provide_fbgemm()
    unused = "torchrec.modules.sorted_index_select"
    if not importlib.util.find_spec("torchrec"):
        # The checkout imports one function from it, which these layers never call.
        sys.modules[unused] = ModuleType(unused)
        vars(sys.modules[unused])["maybe_sorted_index_select"] = None
    found = {name: warmed_up(name, SHAPES[length]) for name in contenders}
    times = wall_times_us({name: step for name, (step, _) in found.items()}, torch.device("cuda"))
    return {name: {"ms": times[name] / 1e3, "gb": peak / 1e9} for name, (_, peak) in found.items()}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("checkout", type=Path)
    parser.add_argument("--lengths", nargs="+", choices=SHAPES, default=list(SHAPES))
    parser.add_argument("--contenders", nargs="+", choices=CONTENDERS, default=CONTENDERS)
    options = parser.parse_args()
    sys.path.insert(0, str(options.checkout))
    for length in options.lengths:
        for name, found in measure(length, options.contenders).items():
            figures = f"{found['ms']:8.2f} ms{found['gb']:7.2f} GB"
            print(f"{SHAPES[length]!s:22}{name:9}{figures}", flush=True)


if __name__ == "__main__":
    main()
