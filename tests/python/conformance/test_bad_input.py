"""A bad argument is named, in the same words by the kernels, the formula and the fake rule."""

import contextlib
import functools
import inspect
import re

import inputs
import pytest
import torch
from inputs import on_path
from samples import Step
from torch.utils._pytree import tree_map_only

import fusegrad
from ops import BAD_CALLS, FUNCTIONS, each_function, each_of, each_sample

paths = pytest.mark.parametrize("path", ["kernels", "portable"])


@pytest.mark.parametrize("call", BAD_CALLS, ids=lambda call: call.message)
@pytest.mark.parametrize("path", ["kernels", "portable", "meta"])
def test_bad_argument_is_named(device, path, call):
    target = "meta" if path == "meta" else device
    arguments, keywords = tree_map_only(torch.Tensor, lambda t: t.to(target), call[1:3])
    with on_path(path), pytest.raises(ValueError, match="^" + re.escape(call.message)):
        call.function(*arguments, **keywords)


def spoiled(sample, device, spoil, kinds):
    """The step with each operand of those kinds spoiled in turn."""
    for index, operand in enumerate(sample.operands):
        if operand.kind in kinds and index not in sample.unread:
            step = Step(sample, device)
            step.tensors[index] = spoil(step.tensors[index])
            yield step


class NoTensor:
    """It has what the samples read of their operands."""

    def __init__(self, like):
        self.shape, self.dtype, self.device = like.shape, like.dtype, like.device


@each_function
@pytest.mark.parametrize(
    "context", [contextlib.nullcontext, fusegrad.portable, lambda: torch.autocast("cpu")]
)
def test_an_operand_that_is_no_tensor(sample, context):
    for step in spoiled(sample, "cpu", NoTensor, ("trained", "optional", "ids", "counts", "seed")):
        with (
            context(),
            pytest.raises(ValueError, match=r"^\w+: '\w+' must be a tensor, but is NoTensor"),
        ):
            step.ours(*step.tensors)


@each_function
@pytest.mark.parametrize(
    "context", [contextlib.nullcontext, fusegrad.portable, lambda: torch.autocast("cpu")]
)
def test_a_needed_tensor_that_is_none(sample, context):
    step = Step(sample, "cpu")
    subject, handed = step.subject, []
    step.subject = lambda *given, **more: handed.append((given, more))
    with contextlib.suppress(TypeError):  # The sample may go on to use a result.
        step.ours(*step.tensors)
    (given, more), parameters = handed[0], inspect.signature(subject).parameters.values()
    for index, (value, parameter) in enumerate(zip(given, parameters, strict=False)):
        if torch.is_tensor(value) and parameter.default is parameter.empty:
            message = r"^\w+: '\w+' must be a tensor, but is NoneType"
            with context(), pytest.raises(ValueError, match=message):
                subject(*given[:index], None, *given[index + 1 :], **more)


@each_of([sample for sample in FUNCTIONS if len(sample.operands) > 1])
def test_operands_on_two_devices(gpu, sample):
    for step in spoiled(sample, gpu, lambda t: t.cpu(), ("trained", "optional", "ids", "counts")):
        with pytest.raises(ValueError, match=r"^\w+: \w+ must be on \S+, but is on"):
            step.ours(*step.tensors)


@each_sample
@paths
@pytest.mark.parametrize("bytes_left", [0, 16])
def test_an_operand_whose_storage_was_resized(device, sample, path, bytes_left):
    shrink = functools.partial(inputs.shrunk, bytes_left=bytes_left)
    for step in spoiled(sample, device, shrink, ("trained", "optional", "ids", "counts", "seed")):
        with on_path(path), pytest.raises(ValueError, match=inputs.REFUSED):
            step()


@each_function
@paths
def test_backward_checks_what_forward_gave_it(device, sample, path):
    calls = Step(sample, device).kernel_calls()
    results = {each.name for each in calls[0][0]._schema.returns}
    for operator, arguments in calls[1:]:
        arguments = tree_map_only(torch.Tensor, torch.Tensor.detach, arguments)
        for name, given in arguments.items():
            if torch.is_tensor(given) and (name in results or name.startswith("d_")):
                longer = (
                    given.new_zeros(len(given) + 1, *given.shape[1:])
                    if given.dim()
                    else given.expand(2)
                )
                with (
                    on_path(path),
                    pytest.raises(ValueError, match=r"must have (shape|2 dimensions)"),
                ):
                    operator(**arguments | {name: longer})
