"""The command line."""

import argparse
import json
import re
import sys
from contextlib import redirect_stdout
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from ._measure import PEERS
from ._report import Report
from ._runner import run_cases
from ._selection import OPERATORS, ShapeError, select, sweep_shapes
from ._table import table

_DTYPES = ("bfloat16", "float16", "float32", "float64")
_HELP = {
    "op": "operators to time: %(choices)s (default: all but product_sweep)",
    "case": "only the cases whose name contains one of these, such as 8192x512 or float32",
    "shape": "time these in place of the usual cases, for the norms unless --op says otherwise: ",
    "sweep": "time a norm's widths, or attention's lengths, at a constant number of elements",
    "load": "show or chart a saved --json run; times nothing",
    "peers": "%(choices)s (default: all, but a CPU run that selects nothing compiles one case)",
}


class _UsageError(Exception):
    """Arguments that parse but cannot be used."""


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Declares the flags that `run` reads."""
    source = parser.add_mutually_exclusive_group()
    add, several = parser.add_argument, dict[str, Any](nargs="+", action="extend")
    sizes = "; ".join(f"{each.name} {'x'.join(each.sizes)}" for each in OPERATORS.values())
    add("--op", choices=list(OPERATORS), metavar="NAME", help=_HELP["op"], **several)
    add("--case", metavar="TEXT", help=_HELP["case"], **several)
    source.add_argument("--shape", type=_shape, help=_HELP["shape"] + sizes, **several)
    source.add_argument("--sweep", action="store_true", help=_HELP["sweep"])
    source.add_argument("--load", type=Path, metavar="FILE", help=_HELP["load"])
    add("--dtype", choices=_DTYPES, help="of --shape or --sweep (default bfloat16)")
    add("--wall", action="store_true", help="take the wall time of both passes on a GPU too")
    add("--device", type=_device, help="cpu, cuda or cuda:N (default: the GPU if there is one)")
    add("--peers", choices=[*PEERS, "none"], metavar="PEER", help=_HELP["peers"], **several)
    add("--json", action="store_true", help="print JSON instead of the table")
    add("--chart", type=Path, metavar="FILE", help="also draw a chart, such as speed.png or .svg")


def run(arguments: argparse.Namespace) -> int:
    """Returns the exit status: 1 if fusegrad failed or was wrong, 2 for unusable arguments."""
    try:
        if arguments.chart:
            _require_chart(arguments.chart)
        report = _load(arguments) if arguments.load else _benchmark(arguments)
        print(json.dumps(report, indent=2) if arguments.json else table(report), flush=True)
        if arguments.chart:
            _draw(report, arguments.chart)
    except (_UsageError, ShapeError) as error:
        print(f"fusegrad bench: {error}", file=sys.stderr)
        return 2
    return int(any(result["error"] for result in report["results"]))


def _shape(text: str) -> tuple[int, ...]:
    if not re.fullmatch(r"[1-9][0-9]*(x[1-9][0-9]*)+", text):
        raise argparse.ArgumentTypeError(f"expected positive sizes such as 8192x512, got {text!r}")
    return tuple(map(int, text.split("x")))


def _device(text: str) -> torch.device:
    if not (match := re.fullmatch(r"cpu|cuda(?::(0|[1-9][0-9]*))?", text)):
        raise argparse.ArgumentTypeError(f"expected cpu, cuda or cuda:N, got {text!r}")
    if text != "cpu" and int(match[1] or 0) >= (count := torch.cuda.device_count()):
        raise argparse.ArgumentTypeError(f"no {text} here: PyTorch sees {count} GPUs")
    return torch.device(text)


def _benchmark(arguments: argparse.Namespace) -> Report:
    device = arguments.device or torch.device("cuda" if torch.cuda.is_available() else "cpu")
    operators, dtype = arguments.op or [], getattr(torch, arguments.dtype or "bfloat16")
    shapes = sweep_shapes(device, operators) if arguments.sweep else arguments.shape or []
    if arguments.dtype and not shapes:
        raise _UsageError("--dtype needs --shape or --sweep; --case picks a usual case by dtype")
    peers = arguments.peers or PEERS
    if "none" in peers and set(peers) != {"none"}:
        raise _UsageError("--peers takes either none or a list of peers")
    cases = select(device, operators, arguments.case or [], shapes, dtype)
    if not cases:
        names = dict.fromkeys(case.name for _, case in select(device, operators, [], shapes, dtype))
        raise _UsageError(f"--case matches none of: {', '.join(names)}")

    if arguments.wall:
        cases = [(operator, replace(case, wall_time=True)) for operator, case in cases]

    brief = device.type == "cpu" and not (operators or shapes or arguments.case or arguments.peers)
    if device.index is not None:
        torch.cuda.set_device(device)
    # Whatever a peer prints must not end up in the JSON.
    with redirect_stdout(sys.stderr):
        return run_cases(cases, device, peers, sweep=arguments.sweep, brief=brief)


def _load(arguments: argparse.Namespace) -> Report:
    for flag in ("op", "case", "dtype", "wall", "device", "peers"):
        if getattr(arguments, flag):
            raise _UsageError(f"--{flag} does not apply to --load, which shows the whole run")
    try:
        report: Report = json.loads(arguments.load.read_bytes())
        table(report)  # reads nearly every field, so it finds a file of another kind
    except OSError as error:
        raise _UsageError(f"cannot read {arguments.load}: {error.strerror}") from error
    except (ValueError, LookupError, TypeError, AttributeError) as error:
        raise _UsageError(f"{arguments.load} is not the output of --json: {error!r}") from error
    return report


def _require_chart(path: Path) -> None:
    """Fails before the run, not after it."""
    try:
        from ._chart import FORMATS
    except ImportError as error:
        raise _UsageError(f"--chart needs matplotlib: pip install matplotlib ({error})") from error
    if path.suffix[1:].lower() not in FORMATS:
        raise _UsageError(f"--chart {path} must end in one of: {', '.join(FORMATS)}")
    if not path.parent.is_dir():
        raise _UsageError(f"--chart {path}: there is no directory {path.parent}")


def _draw(report: Report, path: Path) -> None:
    from ._chart import draw

    if all(result["error"] for result in report["results"]):
        print("fusegrad bench: no chart, since no case has figures", file=sys.stderr)
        return
    try:
        draw(report, path)
    except OSError as error:
        raise _UsageError(f"cannot write {path}: {error.strerror}") from error
