"""The products and the memory that the loss takes."""

import math

import pytest
import torch
from tables import taking
from test_linear_cross_entropy import (
    assert_definition,
    assert_near,
    exactly,
    loss_of,
    problem,
    results,
)

from hstu.memory import peak_growth

ROWS, CLASSES, WIDTH = 64, 300, 24


def multiplications(call):
    """Those that reach PyTorch's GEMM, as on the CPU all do."""
    with torch.profiler.profile(record_shapes=True) as profile:
        call()
    first = {"aten::mm": 0, "aten::addmm": 1}
    factors = [e.input_shapes[first[e.name] :] for e in profile.events() if e.name in first]
    return sum(math.prod(a) * b[1] for a, b, *_ in factors)


@pytest.mark.parametrize(
    ("reduction", "trained", "products"),
    [
        ("mean", "x head", 3),
        ("sum", "x head", 3),
        ("mean", "x", 2),
        ("mean", "head", 2),
        ("mean", "", 1),
        ("none", "x head", 4),
        ("none", "x", 2),
    ],
)
def test_only_needed_products_are_taken_and_only_for_rows_that_count(reduction, trained, products):
    x, head, target = problem("cpu", 4 * ROWS, CLASSES, WIDTH)
    target[torch.arange(len(target)) % 4 > 0] = -100
    x.requires_grad_("x" in trained), head.requires_grad_("head" in trained)
    one = ROWS * CLASSES * WIDTH
    taken = multiplications(lambda: results(loss_of, x, head, target, reduction=reduction))
    assert taken == products * one
    with torch.no_grad():
        assert multiplications(lambda: loss_of(x, head, target, reduction=reduction)) == one


def peak(*arguments, **options):
    return peak_growth(lambda: results(loss_of, *arguments, **options), arguments[0].device)


@pytest.mark.parametrize("reduction", ["mean", "none"])
@pytest.mark.parametrize("frozen", ["x", "head"])
def test_nothing_is_allocated_for_a_frozen_operand(device, reduction, frozen):
    sizes = (8192, 8) if frozen == "x" else (8, 8192)
    x, head, target = problem(device, *sizes, 512)
    large = x if frozen == "x" else head
    # A chunk's copy of its rows is no gradient.
    with taking("chunk=256"):
        assert peak(x, head, target, reduction=reduction) >= large.nbytes
        large.requires_grad_(False)
        assert peak(x, head, target, reduction=reduction) < large.nbytes / 4


@pytest.mark.parametrize("reduction", ["mean", "none"])
def test_memory_grows_with_the_rows_only_by_their_gradient(device, reduction):
    rows, classes = (8192, 32_768) if device == "cuda" else (1024, 4096)
    few, many = (problem(device, count, classes, 8) for count in (rows, 3 * rows))
    growth = peak(*many, reduction=reduction) - peak(*few, reduction=reduction)
    assert growth <= 2 * rows * 256


@pytest.mark.parametrize(("classes", "width"), [(50_257, 768), (128_256, 264), (262_147, 64)])
@pytest.mark.parametrize("options", [{}, {"softcap": 3.0, "label_smoothing": 0.1}], ids=str)
def test_rows_as_long_as_a_language_models(gpu, classes, width, options):
    x, head, target = problem(gpu, 300, classes, width, torch.bfloat16)
    target[::3] = -100
    with taking("chunk=128"):
        assert_definition(x, head, target, **options)


def test_more_logits_than_32_bits_count(gpu):
    x, head, target = problem(gpu, 1, 2**17, 8, torch.bfloat16)
    rows = 2**15 + 1
    with taking(f"strategy=chunks chunk={rows}"):
        loss, d_x, d_head = results(loss_of, x.expand(rows, -1), head, target.expand(rows))
    assert_near([loss, d_x[-1:].float() * rows, d_head], exactly(x, head, target), x)
