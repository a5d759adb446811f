"""Measures the tensor memory that a piece of code needs."""

import os
from collections.abc import Callable
from itertools import accumulate

import torch


def peak_growth(run: Callable[[], object], device: torch.device) -> int:
    """Calls `run` and returns the most bytes it held at once in PyTorch's allocator.

    What was allocated before does not count, so two models in one process are measured apart.
    The size of the process could not do that: it keeps the larger model's peak.
    """
    if device.type == "cuda":
        torch.cuda.reset_peak_memory_stats(device)
        before = torch.cuda.memory_allocated(device)
        run()
        return torch.cuda.max_memory_allocated(device) - before

    # Above every level: the profiler would log its start and stop across the progress bar.
    os.environ.setdefault("KINETO_LOG_LEVEL", "6")
    # The CPU allocator keeps no statistics, but reports each allocation and release here.
    with torch.autograd.profiler.profile(profile_memory=True) as profile:
        run()
    events = [event for event in profile.kineto_results.events() if event.name() == "[memory]"]
    events.sort(key=lambda event: event.start_ns())
    return max(accumulate((event.nbytes() for event in events), initial=0))
