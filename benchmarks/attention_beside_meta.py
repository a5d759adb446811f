"""Times attention on a GPU beside the Triton kernel in a checkout of generative-recommenders.

It prints a report as `bench --json` does, for `targets.py` to judge.
"""

import argparse
import importlib
import itertools
import json
import sys
from collections import defaultdict
from contextlib import redirect_stdout
from dataclasses import replace
from functools import cache, partial
from pathlib import Path
from types import ModuleType
from typing import Any

import torch
from torch import Tensor

from fusegrad._core.benchmark import Case, Problem
from fusegrad._ops.attention.bench import BENCHMARKS, lengths_of
from fusegrad.bench._runner import run_cases

(ATTENTION,) = BENCHMARKS


# Of the 49 configurations that Meta's autotuner tries, those with the larger tiles. Each is
# (BLOCK_M, BLOCK_N, stages, warps).
LIKELIEST = {
    "_hstu_attn_fwd": {
        *[(64, 32, 4, 4), (64, 64, 2, 4), (64, 64, 4, 4), (128, 32, 4, 8)],
        *[(128, 64, 2, 4), (128, 64, 2, 8), (128, 64, 4, 8), (128, 128, 2, 8)],
    },
    "_hstu_attn_bwd": {
        *[(32, 32, 1, 4), (32, 64, 2, 4), (64, 64, 1, 4)],
        *[(64, 64, 2, 4), (32, 128, 2, 8), (32, 128, 3, 8)],
    },
}
# Triton 3.6 compiles this head size, backward tile and unrolling into reads past shared memory.
FAULTING = (128, 32, 128, 2, 8, 4)
PEERS = {
    "meta": {},
    "meta-tma": {"enable_tma": True},
    "meta-sorted": {"sort_by_length": True},
}


def meta_kernels() -> ModuleType:
    return importlib.import_module("generative_recommenders.ops.triton.triton_hstu_attention")


@cache
def _offered(name: str) -> list[Any]:
    return getattr(meta_kernels(), name).configs


def cut_autotuners(head_size: int) -> None:
    for name, kept in LIKELIEST.items():
        tiles = [
            (each.kwargs["BLOCK_M"], each.kwargs["BLOCK_N"], each.num_stages, each.num_warps)
            for each in _offered(name)
        ]
        getattr(meta_kernels(), name).configs = [
            each
            for each, tile in zip(_offered(name), tiles, strict=True)
            if tile in kept and (head_size, *tile, each.kwargs.get("UNROLL")) != FAULTING
        ]


def with_meta(case: Case, cuts: bool = True) -> Problem:
    problem, (_, length, _, size) = ATTENTION.make(case), case.shape
    if cuts:
        cut_autotuners(size)
    offsets = torch.tensor([0, *itertools.accumulate(lengths_of(case))])
    tuned: dict[str, dict[object, object]] = defaultdict(dict)

    def meta(peer: str, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        # The autotuners' keys tell neither the lengths nor the peers apart.
        for name in LIKELIEST:
            getattr(meta_kernels(), name).cache = tuned[peer + name]
        attend = meta_kernels().triton_hstu_mha
        out: Tensor = attend(length, size**-0.5, q, k, v, offsets, **PEERS[peer])
        return out

    # It has no tables, and no target asks for it at the narrower sizes.
    if len(problem.inputs) > 3 or size < 64:
        return problem
    names = [peer for peer in PEERS if peer != "meta-sorted" or case.variant == "uniform"]
    return replace(
        problem, peers={**problem.peers, **{peer: partial(meta, peer) for peer in names}}
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("checkout", type=Path)
    parser.add_argument("--case", default="", help="only the cases whose name contains this")
    parser.add_argument("--all-configurations", action="store_true", help="of Meta's autotuner")
    options = parser.parse_args()
    sys.path.insert(0, str(options.checkout))
    operator = replace(ATTENTION, make=partial(with_meta, cuts=not options.all_configurations))
    cases = [(operator, case) for case in ATTENTION.gpu_cases if options.case in case.name]
    with redirect_stdout(sys.stderr):
        report = run_cases(cases, torch.device("cuda"), ("compile", "cudnn", *PEERS))
    print(json.dumps(report, indent=2))


if __name__ == "__main__":
    main()
