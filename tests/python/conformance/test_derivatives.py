"""Derivatives of any order, in both modes, and under `torch.func`."""

import contextlib
import itertools

import pytest
import torch
from inputs import on_path
from samples import Step, orders
from torch.autograd import gradcheck, gradgradcheck
from torch.utils._pytree import tree_map_only

from ops import FUNCTIONS, each_function, each_of

paths = pytest.mark.parametrize("path", ["kernels", "portable"])
each_true = each_of([sample for sample in FUNCTIONS if sample.has_true_derivatives])


def small(sample, device):
    return Step(sample, device, torch.float64, r=3, d=6)


def of_leaves(function, step):
    """`function`, with the operands that have no gradient filled in."""

    def call(*leaves):
        given = iter(leaves)
        return function(
            *[next(given) if t is not None and t.requires_grad else t for t in step.tensors]
        )

    return call


def summed(function):
    return lambda *tensors: sum(each.sin().sum() for each in function(*tensors))


@each_true
def test_first_and_second_order_in_both_modes(device, sample):
    optional = [index for index, each in enumerate(sample.operands) if each.kind == "optional"]
    for absent in [None, *optional]:
        step = small(sample, device)
        step.tensors = [None if i == absent else each for i, each in enumerate(step.tensors)]
        call, options = of_leaves(step.ours, step), {"check_batched_grad": True, "fast_mode": True}
        assert gradcheck(call, step.leaves, check_forward_ad=True, **options)
        assert gradgradcheck(call, step.leaves, check_fwd_over_rev=True, **options)


@each_function
@paths
def test_four_orders_match_the_formula(device, sample, path):
    step = small(sample, device)
    with on_path(path):
        actual = list(orders(step.ours, step.tensors, 4))
    expected = list(orders(step.formula, step.tensors, 4))
    slack = 1e-12 if sample.home == "slices" else 1e-9
    torch.testing.assert_close(actual, expected, rtol=1e-9, atol=slack)


@each_function
def test_three_orders_of_each_operand_beside_frozen_ones(device, sample):
    for index in range(len(small(sample, device).leaves)):
        step = small(sample, device)
        for other, leaf in enumerate(step.leaves):
            leaf.requires_grad_(other == index)
        actual, expected = (list(orders(f, step.tensors, 3)) for f in (step.ours, step.formula))
        torch.testing.assert_close(actual, expected, rtol=1e-9, atol=1e-9)


@each_true
@pytest.mark.parametrize("transform", ["jacfwd", "hessian", "jacfwd twice"])
def test_function_transforms(device, sample, transform):
    step = small(sample, device)
    leaves, every = [each.detach() for each in step.leaves], tuple(range(len(step.leaves)))

    def apply(function):
        function = summed(of_leaves(function, step))
        if transform == "jacfwd twice":
            return torch.func.jacfwd(torch.func.jacfwd(function))(*leaves)
        return getattr(torch.func, transform)(function, every)(*leaves)

    torch.testing.assert_close(apply(step.ours), apply(step.formula))


@each_function
@pytest.mark.parametrize("batched", ["rows", "parameters", "all"])
def test_vmap_matches_a_loop(device, sample, batched):
    """For gradients taken inside it, as per-sample ones are, and for two orders around it."""
    step = small(sample, device)
    is_batched = [
        each.kind != "seed" and batched in ("all", "rows" if each.has_rows else "parameters")
        for each in sample.operands
    ]
    if not any(is_batched):
        pytest.skip(f"it has no {batched}")
    dims = tuple(0 if each else None for each in is_batched)
    tensors = [
        torch.stack([t, t.flip(0), t.flip(-1)]).detach().requires_grad_(t.requires_grad)
        if stacks
        else t
        for t, stacks in zip(step.tensors, is_batched, strict=True)
    ]

    def loop(function):
        def call(*given):
            parts = [
                [t[i] if stacks else t for t, stacks in zip(given, is_batched, strict=True)]
                for i in range(3)
            ]
            return tuple(map(torch.stack, zip(*[function(*each) for each in parts], strict=True)))

        return call

    def gradient(function):
        return torch.func.grad(
            summed(function), tuple(i for i, t in enumerate(tensors) if t.requires_grad)
        )

    torch.testing.assert_close(
        torch.func.vmap(gradient(step.ours), dims)(*tensors), loop(gradient(step.formula))(*tensors)
    )
    actual, expected = (
        list(orders(f, tensors, 2)) for f in (torch.func.vmap(step.ours, dims), loop(step.formula))
    )
    torch.testing.assert_close(actual, expected)


@each_function
def test_vmap_over_the_backward_pass_of_a_kernel(device, sample):
    step = small(sample, device)
    incoming = [torch.randn(3, *each.shape).to(each) for each in step.ours(*step.tensors)]

    def gradients(function):
        outputs = function(*step.tensors)
        return lambda *given: torch.autograd.grad(outputs, step.leaves, given, retain_graph=True)

    expected = [gradients(step.formula)(*each) for each in zip(*incoming, strict=True)]
    actual = torch.func.vmap(gradients(step.ours))(*incoming)
    torch.testing.assert_close(actual, tuple(map(torch.stack, zip(*expected, strict=True))))


@each_function
@pytest.mark.parametrize("context", [contextlib.nullcontext, torch.inference_mode])
def test_a_backward_operator_gives_only_what_is_wanted(device, sample, context):
    for operator, arguments in small(sample, device).kernel_calls():
        if "wanted" not in [each.name for each in operator._schema.arguments]:
            continue
        arguments = tree_map_only(torch.Tensor, torch.Tensor.detach, arguments)
        count = len(operator._schema.returns)
        everything = operator(**arguments | {"wanted": 2**count - 1})
        for index, path in itertools.product(range(count), ["kernels", "portable"]):
            with on_path(path), context():
                gradients = operator(**arguments | {"wanted": 1 << index})
            torch.testing.assert_close(gradients[index], everything[index])
            assert sum(each.numel() for each in gradients) == everything[index].numel()
