"""Runs small random cases of every kernel under compute-sanitizer, and names what they missed.

Two kernels read 16 bytes at a time and discard what lies beyond a row, which the tools report.
Hopper's attention does so for unaligned heads: memcheck counts its partial `cp.async` as whole, and
initcheck sees the neighbours. The cross-entropy's softmax does so for its logits' padding.
"""

import argparse
import collections
import functools
import json
import multiprocessing
import os
import subprocess
import sys
import time
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from pathlib import Path

import torch

from . import kernels

TOOLS = ["memcheck", "racecheck", "synccheck", "initcheck"]
# On an H100, cuBLAS faults under racecheck, with or without this library. And it writes by TMA,
# which initcheck misses.
_WITHOUT_HOPPER_BLAS = {"racecheck", "initcheck"}


def _surveyed(flags):
    if flags.survey and flags.survey.exists():
        return [kernels.Launches(*each) for each in json.loads(flags.survey.read_text())]
    run = functools.partial(kernels.survey, seconds=flags.survey_seconds)
    with ProcessPoolExecutor(flags.jobs, multiprocessing.get_context("spawn")) as pool:
        cases = [case for shard in pool.map(run, range(flags.jobs)) for case in shard]
    if flags.survey:
        flags.survey.write_text(json.dumps(cases))
    return cases


def _watch(tool, deadline, names):
    """Returns the cases that finished, and whether the tool found nothing."""
    command = ["compute-sanitizer", "--tool", tool, "--error-exitcode", "1"]
    command += ["--launch-timeout", "300", "--print-limit", "20", "--show-backtrace", "device"]
    # initcheck must see PyTorch's writes too.
    command += [] if tool == "initcheck" else ["--kernel-name", "kns=fusegrad"]
    command += [sys.executable, "-m", "stress.launch", str(deadline), *names]
    # Inside one of the caching allocator's large blocks, a stray access would pass for valid.
    environment = os.environ | {"PYTORCH_NO_CUDA_MEMORY_CACHING": "1"}
    finished, place = [], tool
    with subprocess.Popen(
        command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, env=environment, text=True
    ) as process:
        for line in process.stdout:
            word, _, name = line.strip().partition(" ")
            if word == "starting":
                place = f"{tool} {name}"
            elif word == "finished":
                finished.append(name)
                place = tool
            else:
                print(f"{place}: {line}", end="", flush=True)
    if place != tool:
        print(f"{place}: the process died, with status {process.returncode}", flush=True)
        rest = names[len(finished) + 1 :]
        if rest and time.time() < deadline:
            finished += _watch(tool, deadline, rest)[0]
    return finished, process.returncode == 0 and place == tool


def _describe(cases, library):
    launched = {kernel for case in cases for kernel in case.kernels}
    have, missed = (
        collections.Counter(map(kernels.template_of, each))
        for each in (library, library - launched)
    )
    never = sorted(name for name in missed if missed[name] == have[name])
    partly = [f"{name} {missed[name]} of {have[name]}" for name in sorted(missed.keys() - never)]
    return (
        f"{len(cases)} cases launched {len(have) - len(never)} of {len(have)} kernel templates, "
        f"and {len(library & launched)} of their {len(library)} instances\n"
        f"  templates never launched: {', '.join(never) or 'none'}\n"
        f"  other instances never launched: {', '.join(partly) or 'none'}"
    )


def _sanitize(tool, cases, library, flags):
    if tool in _WITHOUT_HOPPER_BLAS:
        cases = [case for case in cases if not case.has_hopper_blas]
    chosen = {case.name: case for case in kernels.covering(cases)}
    shares = [list(chosen)[job :: flags.jobs] for job in range(flags.jobs)]
    with ThreadPoolExecutor(flags.jobs) as pool:
        runs = list(pool.map(functools.partial(_watch, tool, time.time() + flags.seconds), shares))
    finished = [chosen[name] for names, _ in runs for name in names]
    is_clean = bool(finished) and all(clean for _, clean in runs)
    verdict = "found nothing" if is_clean else "FAILED"
    print(f"{tool} {verdict}. Of {len(chosen)} chosen, {_describe(finished, library)}", flush=True)
    return is_clean


def main():
    parser = argparse.ArgumentParser("tools/sanitize-gpu", description=__doc__)
    parser.add_argument("tools", nargs="*", default=TOOLS, help=f"of {', '.join(TOOLS)}")
    parser.add_argument("--jobs", type=int, default=3, help="processes for each tool")
    parser.add_argument("--seconds", type=float, default=120, help="for each tool")
    parser.add_argument("--at-once", action="store_true", help="run the tools side by side")
    parser.add_argument("--survey-seconds", type=float, default=30, help="to look for cases")
    parser.add_argument("--survey", type=Path, help="keeps the cases found, for the same build")
    parser.add_argument("--survey-only", action="store_true", help="run no tool")
    flags = parser.parse_args()
    if not torch.cuda.is_available():
        sys.exit("PyTorch sees no GPU")
    cases, library = _surveyed(flags), kernels.in_library()
    print(f"Without a sanitizer, {_describe(cases, library)}", flush=True)
    if flags.survey_only:
        return 0
    run = functools.partial(_sanitize, cases=cases, library=library, flags=flags)
    with ThreadPoolExecutor(len(flags.tools) if flags.at_once else 1) as pool:
        verdicts = list(pool.map(run, flags.tools))
    return int(not all(verdicts))


if __name__ == "__main__":
    sys.exit(main())
