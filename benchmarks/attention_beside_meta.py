"""Times attention on a GPU beside the Triton kernel in a checkout of generative-recommenders.

It prints a report as `bench --json` does, for `targets.py` to judge.
"""

import argparse
import itertools
import json
import sys
from contextlib import redirect_stdout
from dataclasses import replace
from pathlib import Path

import torch
from torch import Tensor

from fusegrad._core.benchmark import Case, Problem
from fusegrad._ops.attention.bench import BENCHMARKS, lengths_of
from fusegrad.bench._runner import run_cases

(ATTENTION,) = BENCHMARKS


def with_meta(case: Case) -> Problem:
    from generative_recommenders.ops.triton.triton_hstu_attention import triton_hstu_mha

    problem, (_, length, _, size) = ATTENTION.make(case), case.shape
    offsets = torch.tensor([0, *itertools.accumulate(lengths_of(case))])

    def meta(q: Tensor, k: Tensor, v: Tensor, *, enable_tma: bool) -> Tensor:
        return triton_hstu_mha(
            length, size**-0.5, q, k, v, offsets, sort_by_length=True, enable_tma=enable_tma
        )

    # It has no tables, and takes only powers of two.
    if len(problem.inputs) > 3 or size & (size - 1):
        return problem
    peers = {
        "meta": lambda *rows: meta(*rows, enable_tma=False),
        "meta-tma": lambda *rows: meta(*rows, enable_tma=True),
    }
    return replace(problem, peers={**problem.peers, **peers})


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("checkout", type=Path)
    parser.add_argument("--case", default="", help="only the cases whose name contains this")
    options = parser.parse_args()
    sys.path.insert(0, str(options.checkout))
    operator = replace(ATTENTION, make=with_meta)
    cases = [(operator, case) for case in ATTENTION.gpu_cases if options.case in case.name]
    with redirect_stdout(sys.stderr):
        report = run_cases(cases, torch.device("cuda"), ("compile", "cudnn", "meta", "meta-tma"))
    print(json.dumps(report, indent=2))


if __name__ == "__main__":
    main()
