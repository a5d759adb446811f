"""Random programs at and around the backend's patterns compute what they do without it."""

import os
from collections import Counter

import torch
from compiling import Rewritten, results
from programs import random_program

FIRST_SEED = 1_000_000 * int(os.environ.get("FUSEGRAD_TEST_SEED", "0"))
EXAMPLES = int(os.environ.get("FUSEGRAD_TEST_EXAMPLES", "150"))
TOLERANCES = {torch.float16: 2e-2, torch.float32: 1e-5, torch.float64: 1e-10}
CAPTURES = {"capture_dynamic_output_shape_ops": True, "capture_scalar_outputs": True}


def finite_results(function, program):
    """None if it raises or gives a NaN, which a fused operator need not repeat."""
    try:
        values = results(function, program.arguments)
    except Exception:
        return None
    return None if any(each.isnan().any() for each in values) else values


def assert_close(actual, expected, program):
    """Shapes and dtypes too. A sum's error follows its terms, hence the largest of all values."""
    dtypes = {program.dtype, *(each.dtype for each in expected)}
    tolerance = max(TOLERANCES.get(dtype, 0) for dtype in dtypes)
    floats = (each.detach() for each in expected if each.is_floating_point() and each.numel())
    largest = max(1, *(float(each.nan_to_num(posinf=0, neginf=0).abs().max()) for each in floats))
    torch.testing.assert_close(actual, expected, rtol=0, atol=tolerance * largest)


def check(program, then):
    """The operators that went in, or None if PyTorch alone does not get the program right."""
    if (expected := finite_results(program.function(), program)) is None:
        return None
    rewritten = Rewritten(program.function(), then, dynamic=program.dynamic)
    try:
        assert_close(results(rewritten, program.arguments), expected, program)
    except Exception as error:
        torch.compiler.reset()
        settings = {"backend": then, "dynamic": program.dynamic, "fullgraph": True}
        stock = finite_results(torch.compile(program.function(), **settings), program)
        try:
            assert_close(stock, expected, program)
        except (AssertionError, TypeError):
            return None
        raise AssertionError(f"{then}, dynamic={program.dynamic}:\n{program.source}") from error
    return rewritten.report.replaced


@torch._dynamo.config.patch(CAPTURES)
def test_random_programs(device):
    seed, checked = FIRST_SEED, []
    while len(checked) < EXAMPLES:
        seed += 1
        replaced = check(random_program(seed, device), "eager" if seed % 3 else "aot_eager")
        checked += [] if replaced is None else [replaced]
    counts = Counter(name for replaced in checked for name in replaced)
    assert sum(map(bool, checked)) > 0.6 * EXAMPLES
    assert len(counts) >= min(9, EXAMPLES // 15), counts
