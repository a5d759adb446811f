"""Writes docs/reference.md from the public functions' docstrings."""

import inspect
import re
from pathlib import Path

import fusegrad

PAGE = Path(__file__).parents[1] / "docs" / "reference.md"
INTRODUCTION = """# Reference

`make reference` writes this page from the docstrings. The samples need `import torch, fusegrad`.
"""


def _signature(name: str, subject: object) -> str:
    """Without annotations, whose spelling varies with Python's version."""
    parameters = inspect.signature(subject).parameters.values()  # type: ignore[arg-type]
    return name + str(
        inspect.Signature([each.replace(annotation=each.empty) for each in parameters])
    )


def _section(name: str, subject: object) -> str:
    text = re.sub(
        r"^>>> (.+\n?)+", r"```pycon\n\g<0>\n```", inspect.getdoc(subject) or "", flags=re.M
    )
    return f"## {name}\n\n```text\n{_signature(name, subject)}\n```\n\n{text}\n"


def public() -> dict[str, object]:
    """Every function and class, by its name under `fusegrad`."""
    homes = {"": fusegrad, "jagged.": fusegrad.jagged, "nn.": fusegrad.nn, "optim.": fusegrad.optim}
    found = {at + name: getattr(home, name) for at, home in homes.items() for name in home.__all__}
    return {name: each for name, each in found.items() if callable(each)}


def page() -> str:
    sections = [_section(name, each) for name, each in public().items()]
    return "\n".join([INTRODUCTION, *sections])


if __name__ == "__main__":
    PAGE.write_text(page(), encoding="utf-8")
