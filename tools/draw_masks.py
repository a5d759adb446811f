"""Draws docs/masks.png from what `hstu_attention` computes."""

from pathlib import Path
from typing import Any

import torch
from matplotlib.colors import ListedColormap
from matplotlib.figure import Figure

import fusegrad

PICTURE = Path(__file__).parents[1] / "docs" / "masks.png"
LENGTH = 10
PANELS: dict[str, dict[str, Any]] = {
    "the default": {},
    "window=2": {"window": 2},
    "targets=[3]": {"targets": torch.tensor([3])},
    "context=2, targets=[3]": {"context": 2, "targets": torch.tensor([3])},
    "causal=False, window=2": {"causal": False, "window": 2},
}


def seen(options: dict[str, Any]) -> torch.Tensor:
    ones, values = torch.ones(1, LENGTH, 1, 1), torch.eye(LENGTH)[None, :, None]
    return fusegrad.hstu_attention(ones, ones, values, **options)[0, :, 0] != 0


def main() -> None:
    figure = Figure(figsize=(2.1 * len(PANELS), 2.4), layout="constrained")
    colours = ListedColormap(["#eeeeee", "#d55e00"])
    for axes, (title, options) in zip(figure.subplots(1, len(PANELS)), PANELS.items(), strict=True):
        axes.pcolormesh(seen(options), cmap=colours, edgecolors="white", linewidth=1)
        axes.set(xticks=[], yticks=[], xlabel="key j", ylabel="query i", aspect=1, frame_on=False)
        axes.set_title(title, fontsize="medium")
        axes.invert_yaxis()
    figure.savefig(PICTURE, dpi=110)


if __name__ == "__main__":
    main()
