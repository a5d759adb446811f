"""Where in the model's code a node came from."""

import re
from collections.abc import Sequence
from pathlib import Path

import torch
from torch.fx import Node

from .spellings import spelled_name

_FRAME = re.compile(r'File "(.+)", line (\d+)')
_LIBRARIES = Path(torch.__file__).parent, Path(__file__).parents[1]


def innermost_line(frames: Sequence[tuple[str, str]]) -> str:
    """`file:line` of the innermost frame outside PyTorch and fusegrad."""
    own = [frame for frame in frames if not any(map(Path(frame[0]).is_relative_to, _LIBRARIES))]
    return ":".join((own or frames)[-1]) if frames else "an unknown line"


def source_line(node: Node) -> str:
    return innermost_line(_FRAME.findall(node.meta.get("stack_trace") or ""))


def mention(node: Node) -> str:
    name = spelled_name(node) or getattr(node.target, "__name__", node.name).partition(".")[0]
    return f"`{name.removeprefix('functional_')}` at {Path(source_line(node)).name}"
