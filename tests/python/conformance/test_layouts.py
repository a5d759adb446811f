"""Any size, any strides, any operand frozen or absent; and no input is modified."""

import itertools
import random

import inputs
import oracle
import pytest
import torch
from samples import Step, assert_same_bits

from fusegrad._core.native import prefer_plan
from ops import FUNCTIONS, each_function, each_of, each_sample


@each_function
@pytest.mark.parametrize("rows", [1, 65535, 65536, 65537])
def test_row_counts_around_a_grid_limit(device, sample, rows):
    # BLAS sums in one run, whose error float32 would show.
    dtype = torch.float64 if sample.home in ("matmul", "linear") else torch.float32
    step = Step(sample, device, dtype, r=rows, d=8)
    if all(each.isfinite().all() for each in step.formula(*map(oracle.exact, step.tensors))):
        step.assert_matches(scale=max(rows / 16, 1) if dtype == torch.float64 else 1)
    else:
        assert not all(each.isfinite().all() for each in step.ours(*step.tensors))


@each_of([sample for sample in FUNCTIONS if any(each.has_rows for each in sample.operands)])
def test_no_rows_give_zero_gradients(device, sample):
    step = Step(sample, device, r=0)
    for leaf, gradient in zip(step.leaves, step()[-len(step.leaves) :], strict=True):
        assert gradient.shape == leaf.shape
        assert not gradient.any()


@each_function
def test_each_operand_trained_frozen_or_absent(device, sample):
    states = {"trained": ["trained", "frozen"], "optional": ["trained", "frozen", "absent"]}
    every = list(itertools.product(*[states.get(each.kind, [""]) for each in sample.operands]))
    for chosen in random.Random(0).sample(every, min(len(every), 150)):
        step = Step(sample, device, d=24)
        step.tensors = [
            None if state == "absent" else tensor.requires_grad_(state == "trained")
            for tensor, state in zip(step.tensors, chosen, strict=True)
        ]
        step.assert_matches()


@each_function
@pytest.mark.parametrize("layout", ["offset", "column slice", "reversed dims"])
@pytest.mark.parametrize("width", [50, 64])
def test_each_operand_misplaced_in_turn(device, sample, layout, width):
    misplace = inputs.LAYOUTS[layout]
    for index in range(len(sample.operands)):
        step = Step(sample, device, d=width)
        if (given := step.tensors[index]).requires_grad:
            step.tensors[index] = misplace(given.detach()).requires_grad_()
            step.assert_matches()
    Step(sample, device, d=width).assert_matches(lay_out=lambda t: misplace(t) if t.dim() else t)


@each_sample
def test_kernels_take_tensors_at_odd_addresses(sample):
    assert_same_bits(Step(sample, "cpu", place=inputs.at_odd_address)(), Step(sample, "cpu")())


@each_function
def test_gradient_of_a_sum(device, sample):
    Step(sample, device, d=24).assert_matches(lay_out=lambda t: t.new_ones(()).expand(t.shape))


@each_function
def test_two_calls_share_one_incoming_gradient(device, sample):
    def summed(function):
        return lambda a, b, *rest: tuple(map(torch.add, function(a, *rest), function(b, *rest)))

    step = Step(sample, device, d=40)
    first = step.tensors[0]
    other = first.detach().flip(0).requires_grad_(first.requires_grad)
    functions = summed(step.ours), summed(step.formula)
    oracle.assert_matches(*functions, [other, *step.tensors], roundings=sample.roundings)


@each_function
@pytest.mark.parametrize(("rows", "width"), [(5, 50), (5, 512), (900, 8), (5, 70000)])
def test_stale_memory_never_shows(device, sample, rows, width):
    is_norm = sample.plans is inputs.PLANS
    # The others' definitions would overflow on the widest rows.
    width = width if is_norm else min(width, 600)
    step = Step(sample, device, torch.float32 if is_norm else torch.float64, r=rows, d=width)
    plans = ["sums=private", "sums=sorted clear=absent chunk=4", "sums=sorted clear=table"]
    for plan in ["", "storage=split tiles=3"] if is_norm else plans:
        for size in (8, 128, 512, 960, 4500, 9000, width, 5 * width, 40 * width, 72000, 500_000):
            stale = [torch.full((size,), float("nan"), device=device) for _ in range(8)]
            del stale
        with prefer_plan(plan):
            step.assert_matches(scale=1 if is_norm else 1000)
