"""The clocks. Times are medians in microseconds, and the GPU is the current one."""

import functools
import statistics
import time
from collections.abc import Callable, Mapping

import torch

Call = Callable[[], object]

_WARM_UP_CALLS = 2
_FLUSH_BYTES = 2**28  # several times any L2
_FIRST_STALL_CYCLES = 2**21  # about a millisecond
_LONGEST_STALL_CYCLES = 2**25
_FEWEST_ROUNDS = 5


def device_time_us(call: Call, repeats: int = 20) -> float:
    """The GPU time of everything that `call` launches, from a cold L2 and without host time."""
    # Flushing by a read leaves no dirty lines for the timed kernels to write back.
    flush = torch.rand(_FLUSH_BYTES // 4, dtype=torch.float32, device="cuda")
    start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
    for _ in range(_WARM_UP_CALLS):
        call()
    stall_cycles = _FIRST_STALL_CYCLES
    samples: list[float] = []
    while len(samples) < repeats:
        torch.cuda._sleep(stall_cycles)
        flush.sum()
        start.record()
        call()
        end.record()
        queued_in_time = not start.query()
        end.synchronize()
        # No stall is long enough for a call that waits for the device.
        if queued_in_time or stall_cycles >= _LONGEST_STALL_CYCLES:
            samples.append(1e3 * start.elapsed_time(end))
        else:
            stall_cycles *= 2
    return statistics.median(samples)


def wall_times_us(
    calls: Mapping[str, Call], device: torch.device, repeats: int = 20, seconds: float = 10.0
) -> dict[str, float]:
    """Host times of warmed-up calls, with fewer repeats if they take longer than `seconds`.

    The calls take turns, in an order that rotates, because page faults of fresh allocations
    depend on what ran just before and swing the times severalfold.
    """
    on_gpu = device.type == "cuda"
    if on_gpu:
        torch.cuda.synchronize()
    names = list(calls)
    samples: dict[str, list[float]] = {name: [] for name in names}
    deadline = time.perf_counter() + seconds
    for round_index in range(repeats):
        if round_index >= _FEWEST_ROUNDS and time.perf_counter() > deadline:
            break
        first = round_index % len(names)
        for name in names[first:] + names[:first]:
            start = time.perf_counter()
            calls[name]()
            if on_gpu:
                torch.cuda.synchronize()
            samples[name].append(1e6 * (time.perf_counter() - start))
    return {name: statistics.median(times) for name, times in samples.items()}


def copy_rate(device: torch.device) -> float:
    """Bytes read plus bytes written a second by a copy that no cache can hold."""
    size = 2**30 if device.type == "cuda" else 2**28
    source = torch.rand(2**16, dtype=torch.float32, device=device).repeat(size // 2**18)
    copy = functools.partial(source.clone().copy_, source)
    if device.type == "cuda":
        microseconds = device_time_us(copy)
    else:
        microseconds = wall_times_us({"copy": copy}, device, seconds=0.2)["copy"]
    return 2 * source.nbytes / (1e-6 * microseconds)
