"""Runs the selected cases in turn, with progress on stderr."""

import gc
import sys
import time
from collections.abc import Collection, Sequence
from contextlib import AbstractContextManager, nullcontext

import torch
from tqdm import tqdm

from .._core.benchmark import Benchmark, Case
from ._measure import PEERS, measure
from ._report import Report, new_report
from ._table import progress_line
from ._timing import copy_rate

# A brief run must end within 45 seconds on two cores, however many operators there are. A cold
# torch.compile takes half of that, so only the first case gets one, and none starts after this.
_BRIEF_RUN_SECONDS = 30.0
_BRIEF_TIMING_SECONDS = 1.0
_TIMING_SECONDS = 10.0


def run_cases(
    cases: Sequence[tuple[Benchmark, Case]],
    device: torch.device,
    peers: Collection[str] = PEERS,
    *,
    sweep: bool = False,
    brief: bool = False,
) -> Report:
    """After Ctrl-C, returns the results so far."""
    deadline = time.monotonic() + _BRIEF_RUN_SECONDS
    seconds = _BRIEF_TIMING_SECONDS if brief else _TIMING_SECONDS
    report = new_report(device, copy_rate(device), sweep)
    results, notes = report["results"], report["notes"]
    chosen = [(operator, case) for operator, case in cases if not (brief and case.slow)]
    try:
        with (
            tqdm(chosen, unit="case", leave=False, file=sys.stderr) as progress,
            _quick_compiles() if brief else nullcontext(),
        ):
            for operator, case in progress:
                if brief and results and time.monotonic() > deadline:
                    break
                progress.set_description(f"{operator.name} {case.name}")
                result = measure(
                    operator, case, device, report["copy_bytes_per_second"], peers, seconds
                )
                results.append(result)
                progress.write(progress_line(result), file=sys.stderr)
                if brief:
                    peers = [peer for peer in peers if peer != "compile"]
                if device.type == "cuda" and (fault := _release_gpu_memory()):
                    notes.append(f"The GPU faulted: {fault}")
                    result["error"] = result["error"] or "the GPU faulted during this case"
                    break
    except KeyboardInterrupt:
        notes.append("Interrupted.")
    if brief:
        notes.append("To be brief, this run compiled one case; --peers eager compile does all.")
    if left_out := [each for each in cases if each not in chosen[: len(results)]]:
        names = " ".join(dict.fromkeys(operator.name for operator, _ in left_out))
        notes.append(f"{len(left_out)} of {len(cases)} cases were not run; see --op {names}")
    return report


def _quick_compiles() -> AbstractContextManager[object]:
    """Skips the compiler probes and the precompiled header: the same kernels, 12 seconds sooner."""
    from torch._inductor import config

    return config.patch({"cpp.vec_isa_ok": True, "cpp_cache_precompile_headers": False})


def _release_gpu_memory() -> str | None:
    """Returns the error if a kernel has faulted, after which nothing can run in this process."""
    gc.collect()
    try:
        torch.cuda.synchronize()
        torch.cuda.empty_cache()
    except RuntimeError as error:
        return str(error).partition("\n")[0]
    return None
