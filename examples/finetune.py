"""Fine-tunes a pretrained language model for a few steps: as it is, patched, and compiled."""

import argparse
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from transformers import AutoModelForCausalLM, AutoTokenizer

import fusegrad

BATCH, LENGTH, LEARNING_RATE = 3, 128, 5e-5
WAYS: dict[str, Callable[[Any], Any]] = {
    "stock": lambda model: model,
    "patched": fusegrad.patch,
    "compiled": lambda model: torch.compile(model, backend="fusegrad"),
}


def train(model: Any, batches: Tensor) -> Iterator[tuple[float, float]]:
    """The loss and the seconds of each step."""
    optimizer = torch.optim.AdamW(model.parameters(), LEARNING_RATE, fused=True)
    for tokens in batches:
        start = time.perf_counter()
        loss = model(input_ids=tokens, labels=tokens, use_cache=False).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        yield loss.item(), time.perf_counter() - start


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("text", type=Path, help="a UTF-8 file to train on")
    parser.add_argument("--model", default="distilbert/distilgpt2", help="a name or a folder")
    parser.add_argument("--steps", type=int, default=5)
    parser.add_argument("--ways", nargs="+", choices=WAYS, default=list(WAYS))
    options = parser.parse_args()
    if options.steps < 1 or not options.text.is_file():
        parser.error("expected a file that exists, and one step or more")

    device = "cuda" if torch.cuda.is_available() else "cpu"
    text = options.text.read_text(encoding="utf-8", errors="replace")
    tokens = AutoTokenizer.from_pretrained(options.model)(text, verbose=False).input_ids
    if len(tokens) < (needed := options.steps * BATCH * LENGTH):
        parser.error(f"{options.steps} steps need {needed} tokens, but the text has {len(tokens)}")
    batches = torch.tensor(tokens[:needed], device=device).view(-1, BATCH, LENGTH)
    first: tuple[float, ...] = ()
    for name in options.ways:
        model = AutoModelForCausalLM.from_pretrained(options.model, dtype=torch.float32)
        # Dropout stays off, so that the ways can be compared step for step.
        losses, seconds = zip(*train(WAYS[name](model.to(device).eval()), batches), strict=True)
        line = f"{name:9} {' '.join(f'{loss:.5f}' for loss in losses)}  {min(seconds):.2f} s a step"
        if first:
            gap = max(abs(ours - theirs) for ours, theirs in zip(losses, first, strict=True))
            line += f", within {gap:.0e} of {options.ways[0]}"
        first = first or losses
        print(line)


if __name__ == "__main__":
    main()
