"""A file for each operator, whose samples the tests in `conformance` hold to every promise.

Each has `SAMPLES`, `BAD_CALLS`, the `PLANS` that can be forced on each device, and under each
public function's name its definition in float64.
"""

import importlib
import pkgutil

import pytest

FILES = {
    each.name: importlib.import_module(f"ops.{each.name}")
    for each in pkgutil.iter_modules(__path__)
}
SAMPLES = [
    sample._replace(home=name, plans=file.PLANS)
    for name, file in FILES.items()
    for sample in file.SAMPLES
]
BAD_CALLS = [call for file in FILES.values() for call in file.BAD_CALLS]
FUNCTIONS = [sample for sample in SAMPLES if not sample.function.startswith("nn.")]
DEFINITIONS = {each.name: getattr(FILES[each.home], each.name) for each in FUNCTIONS}


def _gathered(name):
    return {key: each for file in FILES.values() for key, each in getattr(file, name, {}).items()}


# A file may have these too. Each takes the module that has the function, x, a weight and eps.
NORMS = _gathered("NORMS")
# Each takes x and u. Its result, like its gradient to u, is zero where the mask drops an element.
DROPOUTS = _gathered("DROPOUTS")


def each_of(samples):
    return pytest.mark.parametrize("sample", samples, ids=str)


each_sample, each_function = each_of(SAMPLES), each_of(FUNCTIONS)
