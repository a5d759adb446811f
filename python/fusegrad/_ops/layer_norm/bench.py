"""The cases of `layer_norm` and `rms_norm`."""

from functools import partial

import torch
from torch import Tensor
from torch.nn import functional

from ..._core.benchmark import (
    HOST_CASE,
    Benchmark,
    Case,
    Function,
    Problem,
    Work,
    cancellation_in_rows,
)
from . import layer_norm, rms_norm

EPS = 1e-5


def _liger_layer_norm(x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    from liger_kernel.ops.layer_norm import LigerLayerNormFunction

    return LigerLayerNormFunction.apply(x, weight, bias, EPS)


# After eps: no weight offset, the default casting, and a backward that leaves d_y intact, since
# every repeat reads it.
LIGER_RMS_OPTIONS = (EPS, 0.0, "llama", False)


def _liger_rms_norm(x: Tensor, weight: Tensor) -> Tensor:
    from liger_kernel.ops.rms_norm import LigerRMSNormFunction

    return LigerRMSNormFunction.apply(x, weight, *LIGER_RMS_OPTIONS)


def _build(ours: Function, theirs: Function, liger: Function, names: str, case: Case) -> Problem:
    x, row = case.leaf(*case.shape), case.shape[-1:]
    return Problem(
        inputs={"x": x} | {name: case.leaf(*row) for name in names.split()},
        row_inputs=("x",),
        fusegrad=lambda x, *parameters: ours(x, row, *parameters, EPS),
        formula=lambda x, *parameters: theirs(x, row, *parameters, EPS),
        peers={"liger": liger},
        forward=Work(2 * x.nbytes),  # x; y
        backward=Work(3 * x.nbytes),  # d_y, x; d_x
        absolute_tolerance=cancellation_in_rows(row[0]),
    )


_layer_norm = partial(_build, layer_norm, functional.layer_norm, _liger_layer_norm, "weight bias")
_rms_norm = partial(_build, rms_norm, functional.rms_norm, _liger_rms_norm, "weight")
_SHAPES = ((1_048_576, 128), (131_072, 768), (32_768, 4096), (8192, 16_384), (1024, 131_072))
_GPU_CASES = tuple(map(Case, _SHAPES))
_CPU_CASES = (Case((8192, 512)), Case((8192, 512), torch.float32), HOST_CASE)

BENCHMARKS = [
    Benchmark("layer_norm", _layer_norm, _GPU_CASES, _CPU_CASES, is_norm=True),
    Benchmark("rms_norm", _rms_norm, _GPU_CASES, _CPU_CASES, is_norm=True),
]
