"""A folder for each operator: its declaration, and perhaps `patterns.py` and `bench.py`."""

import importlib
import importlib.util
import pkgutil
from typing import Any


def gathered(module: str, name: str) -> list[Any]:
    """The entries of the list `name` in each operator's `module`, where it has one."""
    paths = [f"{__name__}.{each.name}.{module}" for each in pkgutil.iter_modules(__path__)]
    found = [importlib.import_module(path) for path in paths if importlib.util.find_spec(path)]
    return [entry for each in found for entry in getattr(each, name)]
