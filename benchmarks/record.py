"""Measures one group of the published figures, and appends a line for each row to a file.

`make figures PIECES=FILE` merges that file into figures.jsonl, and rewrites the docs.
"""

import argparse
import datetime
import importlib.metadata
import json
import statistics
import sys
import traceback
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from groups import Cells, Setting, groups

from fusegrad.bench._report import new_report


def this_run(device: torch.device, repeats: int) -> dict[str, Any]:
    on_cpu = new_report(torch.device("cpu"), 0, False)
    run: dict[str, Any] = {"device": new_report(device, 0, False)["device"]}
    run |= {"host": on_cpu["device"]} if device.type == "cuda" else {"threads": on_cpu["threads"]}
    installed = importlib.metadata.distributions(name="transformers")
    run["versions"] = on_cpu["versions"] | {each.name: each.version for each in installed}
    run["date"] = datetime.date.today().isoformat()
    # Tells two machines of one kind apart.
    run["boot"] = Path("/proc/sys/kernel/random/boot_id").read_text()[:8]
    return run | {"note": f"median of {repeats} runs"} if repeats > 1 else run


def medians(runs: Sequence[Cells]) -> Cells:
    """Of the contenders that every run timed, to five digits."""
    return {
        name: {
            measure: float(f"{statistics.median(run[name][measure] for run in runs):.5g}")
            for measure in cell
        }
        for name, cell in runs[0].items()
        if all(name in run for run in runs)
    }


def main(argv: Sequence[str] | None = None) -> int:
    """Returns 1 if a row failed. The other rows are recorded all the same."""
    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    offered = groups(device)
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("group", choices=offered)
    add("file", type=Path, nargs="?", help="without one, lists the group's rows and contenders")
    add("--rows", nargs="+", help="default: all")
    add("--contenders", nargs="+", help="default: all; an operator is always timed itself")
    add("--repeats", type=int, choices=range(1, 10), default=1, help="runs to take the median of")
    add("--checkout", type=Path, help="of generative-recommenders, for Meta's models and kernel")
    add("--ratings", type=Path, help="of ml-latest-small, for the example")
    add("--machine", help="a name, such as h200, that keeps these rows apart from the usual ones")
    options = parser.parse_args(argv)
    group = offered[options.group]
    if not options.file:
        print("rows:", *group.rows, sep="\n  ")
        print("contenders:", *group.contenders, sep="\n  ")
        return 0
    for flag, known in (("rows", group.rows), ("contenders", group.contenders)):
        if unknown := set(getattr(options, flag) or ()) - set(known):
            parser.error(f"{options.group} has no {flag} {sorted(unknown)}, only {list(known)}")
    if group.needs and not getattr(options, group.needs):
        parser.error(f"{options.group} needs --{group.needs}")
    if options.checkout:
        sys.path.insert(0, str(options.checkout))

    usual = [name for name in group.contenders if name not in group.by_name_only]
    setting = Setting(device, options.contenders or usual, options.ratings)
    run, status = this_run(device, options.repeats), 0
    name = f"{options.machine or device.type}/{options.group}"
    with options.file.open("a") as file:
        for row in options.rows or group.rows:
            try:
                cells = medians([group.measure(row, setting) for _ in range(options.repeats)])
            except Exception:
                print(f"{options.group} {row} failed:\n{traceback.format_exc()}", file=sys.stderr)
                status = 1
                continue
            piece = {"group": name, "row": row, "cells": cells}
            # One write, so that several processes can share the file.
            file.write(json.dumps(piece | {"run": run}) + "\n")
            file.flush()
    return status


if __name__ == "__main__":
    sys.exit(main())
