"""Writes docs/reference.md from the public functions' docstrings."""

import inspect
import re
import textwrap
from pathlib import Path

import torch

import fusegrad

PAGE = Path(__file__).parents[1] / "docs" / "reference.md"
INTRODUCTION = """# Reference

`make reference` writes this page from the docstrings. The samples need `import torch, fusegrad`.
What the operators share, such as dtypes, layouts and errors, is in [their rules](operators.md).
"""
DISPATCHER = """## Dispatcher operators

These are in `torch.ops.fusegrad`. [The rules](operators.md#dispatcher-operators) explain their
arguments and results.
"""


def _wrapped(signature: str) -> str:
    return textwrap.fill(signature, 100, subsequent_indent="    ", break_on_hyphens=False)


def _signature(name: str, subject: object) -> str:
    """Without annotations, whose spelling varies with Python's version."""
    parameters = inspect.signature(subject).parameters.values()  # type: ignore[arg-type]
    return _wrapped(
        name + str(inspect.Signature([each.replace(annotation=each.empty) for each in parameters]))
    )


def _schema(name: str) -> str:
    schema = getattr(torch.ops.fusegrad, name).default._schema
    arguments = ", ".join(
        each.name + (f"={each.default_value}" if each.has_default_value() else "")
        for each in schema.arguments
    )
    results = ", ".join(each.name or str(each.type) for each in schema.returns)
    return _wrapped(
        f"{name}({arguments}) -> " + (results if len(schema.returns) == 1 else f"({results})")
    )


def _dispatcher_section() -> str:
    registered = (each.partition("::") for each in torch._C._dispatch_get_all_op_names())
    names = sorted(name for home, _, name in registered if home == "fusegrad" and name[0] != "_")
    schemas = "\n".join(map(_schema, names))
    return f"{DISPATCHER}\n```text\n{schemas}\n```\n"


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
    index = "".join(f"[`{name}`](#{name.lower().replace('.', '')}) ·\n" for name in public())
    index += "[dispatcher operators](#dispatcher-operators)\n"
    return "\n".join([INTRODUCTION, index, *sections, _dispatcher_section()])


if __name__ == "__main__":
    PAGE.write_text(page(), encoding="utf-8")
