"""`launch.py COUNT FOLDER ARGUMENTS` runs pytest in that many ranks, which log to the folder.

They are forked, because importing PyTorch in each would take longer than many cases.
"""

import importlib
import multiprocessing
import os
import sys
import time
from pathlib import Path

import pytest
import torch

TIMEOUT = 600


def run(rank, log, arguments):
    os.environ["RANK"] = str(rank)
    with log.open("w") as output:
        for stream in (sys.stdout, sys.stderr):
            os.dup2(output.fileno(), stream.fileno())
    torch.set_num_threads(1)
    if rank == 0:
        importlib.import_module("fusegrad").layer_norm(torch.ones(2, 4), 4)
        assert "torch.distributed.tensor" not in sys.modules
    sys.exit(pytest.main(arguments))


def main(count, folder, *arguments):
    os.environ["WORLD_SIZE"], ranks = count, []
    for rank in range(int(count)):
        # The first rank imports and calls fusegrad before DTensor exists, and the others after.
        if rank == 1:
            importlib.import_module("torch.distributed.tensor.debug")
        given = rank, Path(folder, f"rank{rank}.log"), list(arguments)
        ranks.append(multiprocessing.get_context("fork").Process(target=run, args=given))
        ranks[-1].start()
    deadline = time.monotonic() + TIMEOUT
    for each in ranks:
        each.join(max(deadline - time.monotonic(), 0))
        each.kill()
    return any(each.exitcode != 0 for each in ranks)


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
