"""Times a lookup's backward pass and the optimiser's step, beside PyTorch's and the targets."""

import argparse
import gc
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

import fusegrad
from fusegrad._ops.embedding.bench import skewed_ids
from fusegrad.bench._timing import Call, wall_times_us


class Case(NamedTuple):
    rows: int
    width: int
    ids: int
    # How many times as fast as the best of PyTorch's each of ours should be.
    target: float | None = None


class Contender(NamedTuple):
    look_up: Callable[..., Tensor]
    sparse: bool
    optimizer: Callable[[Any], torch.optim.Optimizer]


CASES = {
    "cuda": [Case(10**7, 128, 2**20, 15), Case(131_263, 256, 25_600, 2)],
    "cpu": [Case(10**6, 128, 2**20 // 10, 3), Case(13_126, 256, 2_560, 3)],
}
PEERS = {
    "fused AdamW": Contender(
        functional.embedding, False, lambda p: torch.optim.AdamW(p, fused=True)
    ),
    "SparseAdam": Contender(functional.embedding, True, torch.optim.SparseAdam),
}
OURS = {
    "LazyAdamW": Contender(fusegrad.embedding, True, fusegrad.optim.LazyAdamW),
    "RowwiseAdagrad": Contender(fusegrad.embedding, True, fusegrad.optim.RowwiseAdagrad),
}
_WARM_UP_CALLS, _PROFILED_CALLS = 2, 5


def step_of(contender: Contender, case: Case, ids: Tensor) -> Call:
    table = torch.randn(case.rows, case.width, device=ids.device, requires_grad=True)
    rows = contender.look_up(ids, table, sparse=contender.sparse)
    incoming, optimizer = torch.randn_like(rows), contender.optimizer([table])

    def step() -> None:
        optimizer.zero_grad()
        rows.backward(incoming, retain_graph=True)
        optimizer.step()

    return step


def kernel_time_us(step: Call) -> float:
    """By the profiler: a step that waits for the GPU cannot be queued behind a stall.

    Kernels that overlap, as one starts while the one before it ends, count that time once.
    """
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        for _ in range(_PROFILED_CALLS):
            step()
        torch.cuda.synchronize()
    kernels = [each for each in profile.events() if each.device_type.name == "CUDA"]
    busy = reached = 0.0
    for start, end in sorted(
        (each.time_range.start, each.time_range.end)
        for each in kernels
        if not each.is_user_annotation
    ):
        busy, reached = busy + max(end - max(start, reached), 0), max(reached, end)
    return busy / _PROFILED_CALLS


def times_of(contender: Contender, case: Case, ids: Tensor) -> dict[str, float]:
    """One contender at a time, since a large table's state fills much of a device."""
    gc.collect()
    step = step_of(contender, case, ids)
    for _ in range(_WARM_UP_CALLS):
        step()
    times = wall_times_us({"wall": step}, ids.device, seconds=1)
    return times | {"device": kernel_time_us(step)} if ids.is_cuda else times


def report(case: Case, device: str) -> list[str]:
    with torch.device(device):
        ids = skewed_ids("zipf", case.rows, case.ids)
    times = {name: times_of(each, case, ids) for name, each in (PEERS | OURS).items()}
    lines = [f"{case.rows} x {case.width}, {case.ids} Zipf ids in {len(ids.unique())} rows"]
    for name, by_clock in times.items():
        cells = []
        for clock, time in by_clock.items():
            cells.append(f"{clock} {time:8.0f}")
            if name in OURS and time > 0:
                ratio = min(times[peer][clock] for peer in PEERS) / time
                cells[-1] += f" ({ratio:.1f}x)"
                # The targets on a GPU are for its own time.
                if case.target and (clock == "device" or device == "cpu"):
                    cells.append(f"{case.target:g}x {'met' if ratio >= case.target else 'missed'}")
        lines.append(f"  {name:15}{'   '.join(cells)}")
    return lines


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    default = "cuda" if torch.cuda.is_available() else "cpu"
    parser.add_argument("--device", choices=CASES, default=default)
    parser.add_argument("--shape", type=int, nargs=3, metavar=("ROWS", "WIDTH", "IDS"))
    arguments = parser.parse_args(argv)
    torch.manual_seed(0)
    print("Microseconds in float32, and the speedup over the best of PyTorch's.")
    for case in [Case(*arguments.shape)] if arguments.shape else CASES[arguments.device]:
        print(*report(case, arguments.device), sep="\n", flush=True)


if __name__ == "__main__":
    main()
