"""Judges a saved `python -m fusegrad bench --json` run against the project's targets."""

import argparse
import json
from collections.abc import Sequence
from fnmatch import fnmatchcase
from pathlib import Path

from verdicts import Growth, Near, Percent, Speedup, Speedups, Target, judge

from fusegrad.bench._report import Report, Result
from fusegrad.bench._table import table

_NEAR_EAGER = Speedup(1 / 1.05, ("eager",))
_META_FULL = ("meta", "meta-tma")
_META_JAGGED = (*_META_FULL, "meta-sorted")
_LOSS = "131263x256x25600x128 float32"
_HEAD = "8192x128256x2048 bfloat16"


def _backward(ratio: float) -> Speedup:
    return Speedup(ratio, phase="backward")


def _attention(forward: float, backward: float, *of_meta: str) -> Speedups:
    """`attention_beside_meta.py` times Meta's kernel. The one with tables is in `META`."""
    return Speedups(forward, backward, ("compile", *of_meta))


def _head(ratio: float, gigabytes: float) -> Speedup:
    peers = ("compile", "liger", "cce")
    return Speedup(ratio, peers, most_bytes=gigabytes * 1e9, optional=("eager", "chunked"))


def _norms(name: str, *backward: float) -> dict[str, Target]:
    shapes = ("1048576x128", "131072x768", "32768x4096", "8192x16384", "1024x131072")
    targets = map(Percent, (97, 97, 97, 97, 85), backward)
    return {f"{name} {shape} bfloat16": each for shape, each in zip(shapes, targets, strict=True)}


# By a pattern for the operator and its case. The first that fits counts.
DEVICE_TIME: dict[str, Target] = {
    "norm_multiply_dropout 262144x512 bfloat16": Percent(95, 90),
    "norm_multiply_dropout 131072x1024 bfloat16": Percent(95, 90),
    "norm_multiply_dropout 524288x256 bfloat16": Percent(95, 90),
    "norm_multiply_dropout 32768x4096 bfloat16": Percent(95, 85),
    "norm_multiply_dropout 1048576x64 bfloat16": Percent(90, 85),
    "norm_multiply_dropout 1048576x50 bfloat16": Percent(70, 75),
    "norm_multiply_dropout 262144x512 float32": Percent(98, 92),
    "norm_multiply_dropout * sliced-u": Near("262144x512 bfloat16", points=3),
    "norm_multiply_dropout * concat": Percent(88, 88),
    "norm_multiply_dropout 8192x512 bfloat16": Speedup(1.3),
    **_norms("layer_norm", 90, 90, 90, 82, 65),
    **_norms("rms_norm", 92, 92, 92, 85, 70),
    "add_norm 32768x4096 bfloat16 rms": Percent(97, 92),
    "gated *": Percent(95, 95),
    "rope *": Percent(95, 95),
    "var_mean 131072x1024 bfloat16": Percent(forward=85),
    "var_mean 2097152x32 bfloat16": Percent(forward=85),
    "var_mean 64x2097152 bfloat16": Percent(forward=85),
    "embedding 1000000x128x1048576 *": Percent(backward=70),
    "embedding 131072x256x1048576 *": Percent(backward=60),
    "embedding 4000x64x3300000 *": Percent(backward=65),
    "embedding 50257x768x65536 *": Percent(backward=45),
    "embedding 50257x768x2048 *": Percent(backward=50),
    "embedding 129x1x5120000 *": Percent(backward=20),
    **{
        f"embedding_bag 1000000x*x65536x20 float32 {skew}": Speedups(1.5, 6, ("eager", "compile"))
        for skew in ("uniform", "zipf")
    },
    "slice_backward 131072x2048 bfloat16": Percent(forward=92),
    "slices 131072x2048 bfloat16": Percent(backward=90),
    "matmul 256x256 @ 512x256x512 *": _backward(1.5),
    "matmul 64x1x256x128 @ 1x32x128x256 *": _backward(2),
    "matmul 32x16x1024x128 @ 32x1x128x1024 *": _backward(1.15),
    "matmul 262144x1x64 @ 262144x64x32 *": _backward(2),
    "matmul 65536x8x8 @ 65536x8x8 *": _backward(15),
    "matmul 1048576x64 @ 64x64 *": _backward(1.2),
    "matmul *": _backward(1 / 1.03),
    "linear 1048576x64 linear 256x64 *": _backward(1.7),
    "linear 262144x512 linear 2048x512 *": _backward(1.05),
    "product_sweep *": _NEAR_EAGER,
    "hstu_attention 128x200x4x64 bfloat16 full": _attention(1.2, 1.25, *_META_FULL),
    "hstu_attention 128x200x4x64 bfloat16 uniform": _attention(1.1, 1.2, *_META_JAGGED),
    "hstu_attention 512x1024x4x64 bfloat16 uniform": _attention(1.3, 1.6, *_META_JAGGED),
    "hstu_attention 64x4096x4x128 bfloat16 uniform": _attention(1.25, 1.9, *_META_JAGGED),
    "hstu_attention 32x4096x4x128 bfloat16 full": _attention(1.3, 1.6, *_META_FULL),
    "hstu_attention 8x8192x4x256 bfloat16 full": _attention(1.1, 1.3, *_META_FULL),
    "hstu_attention 128x200x4x64 bfloat16 full, tables": _attention(3, 2.2),
    "hstu_attention 128x200x4x64 float32 full, tables": _attention(2.5, 2),
    "hstu_attention 128x200x4x25 bfloat16 full": Growth("128x200x4x32 bfloat16 full", 1.3),
    "hstu_attention 128x200x4x50 bfloat16 full": Growth("128x200x4x64 bfloat16 full", 1.3),
}
GPU_WALL_TIME: dict[str, Target] = {
    "norm_multiply_dropout * wall": Speedup(1 / 1.15, ("eager",)),
    f"sampled_softmax_loss {_LOSS}": Speedup(6, ("compile",), most_bytes=1e9),
    "sampled_softmax_loss 131263x256x256000x128 float32": Growth(_LOSS, factor=10),
    "linear_cross_entropy 25600x26744x64 bfloat16": _head(3, 0.1),
    "linear_cross_entropy 25600x131072x256 bfloat16": _head(1.3, 0.3),
    "linear_cross_entropy 16384x50257x768 bfloat16": _head(1.2, 0.8),
    f"linear_cross_entropy {_HEAD}": _head(1, 2.2),
    # The same memory, and the gradient of the further tokens.
    "linear_cross_entropy 81920x128256x2048 bfloat16": Growth(_HEAD, 10, 2.2e9 + 73_728 * 2048 * 2),
}
CPU_TIME: dict[str, Target] = {
    "norm_multiply_dropout * per layer*": Speedup(1 / 1.25, ("eager",)),
    "layer_norm * per layer*": Speedup(1 / 2.7, ("eager",)),
    "linear * per layer*": Speedup(1 / 2.7, ("eager",)),
    "norm_multiply_dropout 8192x512 *": Speedup(4),
    "layer_norm 8192x512 *": Speedup(1.1),
    "rms_norm 8192x512 *": Speedup(1.1),
    "embedding *": Speedup(1.5),
    "embedding_bag *, forward": Speedup(1),
    "embedding_bag *, backward": Speedup(2),
    "hstu_attention 16x200x4x64 float32 uniform, tables": Speedup(3),
    "sampled_softmax_loss 131263x256x2560x128 float32": Speedup(3),
    **dict.fromkeys(("matmul *", "linear *", "product_sweep *"), _NEAR_EAGER),
}
# Microseconds on an H100 of the Triton kernels of Meta's generative-recommenders, which are not
# packaged. The attention with tables is that of its commit f818d7e.
META = {
    "norm_multiply_dropout 8192x512 bfloat16": {"forward": 22.0, "backward": 34.0},
    "hstu_attention 128x200x4x64 bfloat16 full, tables": {"forward": 201.0, "backward": 364.0},
    "hstu_attention 128x200x4x64 float32 full, tables": {"forward": 256.0, "backward": 472.0},
}


def add_verdicts(result: Result, results: Sequence[Result], on_gpu: bool) -> None:
    name = f"{result['operator']} {result['case']}"
    targets = CPU_TIME if not on_gpu else GPU_WALL_TIME if result["wall_time"] else DEVICE_TIME
    if targets is DEVICE_TIME and name in META:
        result["recorded"], result["time_us"]["meta"] = ["meta"], META[name]
        floors = result["floor_us"]
        result["percent"]["meta"] = {key: 100 * floors[key] / META[name][key] for key in floors}
    if fitting := [target for pattern, target in targets.items() if fnmatchcase(name, pattern)]:
        result["verdicts"] = judge(fitting[0], result, results)


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("device", choices=["cpu", "cuda"], help="where the run was made")
    parser.add_argument("run", type=Path)
    options = parser.parse_args(argv)
    report: Report = json.loads(options.run.read_bytes())
    for result in report["results"]:
        if not result["error"]:
            add_verdicts(result, report["results"], options.device == "cuda")
    print(table(report))


if __name__ == "__main__":
    main()
