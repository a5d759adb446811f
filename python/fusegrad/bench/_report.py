"""The results of a run, in the shape that `--json` prints.

A phase is "forward", "backward" or "both", the two together. A result's times are the device's,
or wall times if it says so; those of "both" always are. A run leaves `verdicts` and `recorded`
empty, and the repository's `benchmarks/targets.py` fills them in.
"""

import importlib.metadata
import platform
from pathlib import Path
from typing import TypedDict

import torch
from typing_extensions import NotRequired


class Verdict(TypedDict):
    target: str
    measured: str
    met: bool | None  # None when that depends on something that was not timed


class Result(TypedDict):
    operator: str
    case: str
    shape: list[int]
    dtype: str
    error: str | None  # fusegrad failed or gave a wrong result
    floor_us: dict[str, float]  # by phase
    time_us: dict[str, dict[str, float]]  # by contender, then phase
    percent: dict[str, dict[str, float]]  # floor / time, likewise
    recorded: list[str]  # contenders whose times come from an H100, not from this run
    failed_peers: dict[str, str]  # the reason, by peer
    missing_peers: NotRequired[list[str]]  # those that would be timed if they were installed
    verdicts: dict[str, Verdict]  # by phase, or "memory"
    wall_time: bool
    peak_bytes: dict[str, int]  # by contender: the most GPU memory held, as the case counts it
    flops: NotRequired[dict[str, int]]  # by phase, where a rate of arithmetic is to be shown


class Report(TypedDict):
    device: str
    threads: int
    versions: dict[str, str]
    copy_bytes_per_second: float
    sweep: bool
    results: list[Result]
    notes: list[str]


def new_report(device: torch.device, copy_rate: float, sweep: bool) -> Report:
    return Report(
        device=torch.cuda.get_device_name(device) if device.type == "cuda" else _cpu_name(),
        threads=torch.get_num_threads(),
        versions=_versions(),
        copy_bytes_per_second=copy_rate,
        sweep=sweep,
        results=[],
        notes=[],
    )


def contenders(results: list[Result]) -> list[str]:
    """Everything that was timed or tried, fusegrad first."""
    names = [name for result in results for name in (*result["time_us"], *result["failed_peers"])]
    return list(dict.fromkeys(["fusegrad", *names]))


def headline(report: Report) -> str:
    rate = report["copy_bytes_per_second"] / 1e9
    return f"{report['device']}, PyTorch {report['versions']['torch']}, copy rate {rate:,.0f} GB/s"


def _cpu_name() -> str:
    description = Path("/proc/cpuinfo")
    for line in description.read_text().splitlines() if description.exists() else ():
        if line.startswith("model name"):
            return line.partition(":")[2].strip()
    return f"{platform.machine()} CPU"


def _versions() -> dict[str, str]:
    versions = {"python": platform.python_version(), "torch": str(torch.__version__)}
    if torch.version.cuda:
        versions["cuda"] = torch.version.cuda
    for package in ("fusegrad", "triton", "liger-kernel", "cut-cross-entropy"):
        for found in importlib.metadata.distributions(name=package):
            versions.setdefault(package, found.version)
    return versions
