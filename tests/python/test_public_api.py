"""Pins what programs depend on. A change to `public_api.txt` may only add names and defaults."""

import inspect
from pathlib import Path

import torch

import fusegrad


def signature(function):
    """Without annotations, whose spelling varies with Python's version."""
    parameters = inspect.signature(function).parameters.values()
    return str(inspect.Signature([each.replace(annotation=each.empty) for each in parameters]))


def described(name, value):
    if not inspect.isclass(value):
        return [name + (signature(value) if callable(value) else "")]
    own = [method for method in ("__init__", "forward") if method in vars(value)]
    is_module = issubclass(value, torch.nn.Module)
    base = f"nn.{value.__base__.__name__}" if is_module else "optim.Optimizer"
    assert is_module or issubclass(value, torch.optim.Optimizer)
    heading = f"{name}: torch.{base}"
    return [heading, *(f"{name}.{method}{signature(vars(value)[method])}" for method in own)]


def public_api():
    lines = []
    for module in (fusegrad, fusegrad.jagged, fusegrad.nn, fusegrad.optim):
        for name in module.__all__:
            lines += described(f"{module.__name__}.{name}", getattr(module, name))
    for name in torch._C._dispatch_get_all_op_names():
        if name.startswith("fusegrad::") and not name.startswith("fusegrad::_"):
            lines.append(str(getattr(torch.ops.fusegrad, name.partition("::")[2]).default._schema))
    return sorted(lines)


def test_names_signatures_and_schemas():
    assert public_api() == Path(__file__).with_name("public_api.txt").read_text().splitlines()


def test_nothing_else_looks_public():
    found = {name for name in vars(fusegrad) if not name.startswith("_")}
    assert found - {"bench"} == set(fusegrad.__all__) - {"__version__"}
