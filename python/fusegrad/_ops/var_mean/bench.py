"""The cases of `var_mean`."""

import torch

from ..._core.benchmark import Benchmark, Case, Problem, Work
from . import var_mean


def _build(case: Case) -> Problem:
    x = case.leaf(*case.shape)
    return Problem(
        inputs={"x": x},
        row_inputs=("x",),
        fusegrad=lambda x: var_mean(x, -1),
        formula=lambda x: torch.var_mean(x, -1),
        forward=Work(x.nbytes),  # x
        backward=Work(2 * x.nbytes),  # x; d_x
    )


_GPU_CASES = tuple(map(Case, [(131_072, 1024), (2_097_152, 32), (64, 2_097_152)]))
BENCHMARKS = [Benchmark("var_mean", _build, _GPU_CASES, (Case((8192, 512)),), is_norm=True)]
