"""Shows how far training has come: a bar on a terminal, and a few lines anywhere else."""

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from tqdm import tqdm

from hstu import processes

LINES = 5
_BAR = "training {percentage:3.0f}%|{bar}| {elapsed}<{remaining}{postfix}"


@contextmanager
def training_progress(start: float) -> Iterator[Callable[[float, str], None]]:
    """Gives a function to call with the share of the work that is done, and a remark."""
    if processes.rank() == 0 and sys.stderr.isatty():
        with tqdm(total=1.0, initial=start, bar_format=_BAR, mininterval=0.5, leave=False) as bar:

            def move_bar(done: float, remark: str) -> None:
                bar.set_postfix_str(remark, refresh=False)
                bar.update(done - bar.n)

            yield move_bar
        return

    def print_line(done: float, remark: str) -> None:
        nonlocal start
        if processes.rank() == 0 and int(done * LINES) > int(start * LINES):
            print(f"training {done:4.0%}, {remark}", file=sys.stderr, flush=True)
        start = done

    yield print_line
