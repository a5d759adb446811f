"""Runs an operator on DTensors, and compares it with its formula on the whole tensors."""

import contextlib
from typing import NamedTuple

import oracle
import torch
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor
from torch.distributed.tensor.debug import CommDebugMode
from torch.utils._python_dispatch import TorchDispatchMode

R, P, S0, S1, S2 = Replicate(), Partial(), Shard(0), Shard(1), Shard(2)


def leaf(*shape, dtype=torch.float32):
    """Every rank draws the same, since `conftest.py` seeds them alike."""
    return torch.randn(shape).to(dtype).requires_grad_()


def spread(tensor, mesh, placements):
    """A leaf with the values of `tensor`. The terms of a partial sum differ from rank to rank."""
    placements = placements if isinstance(placements, tuple) else (placements,)
    cut = [R if each == P else each for each in placements]
    result = distribute_tensor(tensor.detach().clone(), mesh, cut, src_data_rank=None)
    if P in placements:
        local = result.to_local()
        for axis in (axis for axis, each in enumerate(placements) if each == P):
            owners = torch.arange(local.numel()).view(local.shape) % mesh.size(axis)
            local = local * (owners == mesh.get_local_rank(axis))
        result = DTensor.from_local(
            local, mesh, placements, shape=result.shape, stride=result.stride()
        )
    return result.requires_grad_(tensor.requires_grad)


def own_rows(table):
    """The numbers of the rows that this rank holds."""
    placements = tuple(each if each == S0 else R for each in table.placements)
    return spread(torch.arange(len(table)), table.device_mesh, placements).to_local()


class _Traffic(TorchDispatchMode):
    bytes = 0

    def __torch_dispatch__(self, op, types, arguments=(), options=None):
        # A subclass first turns the call into plain ones, which come back here.
        if any(each is not torch.Tensor and "Fake" not in each.__name__ for each in types):
            return NotImplemented
        if "c10d" in op.namespace and not any(word in op.name() for word in ("wait", "wrap")):
            # Only this one takes its output first.
            given = arguments[op.name() == "c10d::alltoall_base_"]
            self.bytes += sum(each.nbytes for each in (given if type(given) is list else [given]))
        return op(*arguments, **options or {})


def bytes_sent(function):
    """What this rank hands to collectives."""
    with _Traffic() as traffic:
        function()
    return traffic.bytes


class Run(NamedTuple):
    """Placements, and the count of collectives in forward and backward together."""

    outputs: list
    gradients: list
    collectives: int | None


def assert_matches(
    function, formula, mesh, *operands, incoming=None, count=True, inspect=None, **options
):
    """Each operand is a whole tensor and its placements. `incoming` are the outputs' gradients'.

    `inspect` is called with the gradients.
    """
    tensors = [spread(tensor, mesh, placements) for tensor, placements in operands]
    twins = [oracle.exact(each) if each.is_floating_point() else each for each, _ in operands]
    expected = oracle.as_tuple(formula(*twins, **options))
    forward, backward = (CommDebugMode() if count else contextlib.nullcontext() for _ in range(2))
    with forward:
        outputs = oracle.as_tuple(function(*tensors, **options))
    whole = [torch.randn(output.shape).to(output.dtype) for output in outputs]
    d_outputs = [
        spread(each, mesh, incoming or tuple(R if at == P else at for at in output.placements))
        for each, output in zip(whole, outputs, strict=True)
    ]
    with backward:
        gradients = torch.autograd.grad(outputs, _trained(tensors), d_outputs)
    truths = torch.autograd.grad(expected, _trained(twins), [each.double() for each in whole])
    results = zip((*outputs, *gradients), (*expected, *truths), strict=True)
    for index, (result, truth) in enumerate(results):
        oracle.assert_rounded(result.full_tensor(), truth, f"result {index}", scale=4)
    if inspect:
        inspect(*gradients)
    return Run(
        [_placements(each) for each in outputs],
        [_placements(each) for each in gradients],
        forward.get_total_counts() + backward.get_total_counts() if count else None,
    )


def _trained(tensors):
    return [each for each in tensors if each.requires_grad]


def _placements(tensor):
    return tensor.placements if tensor.device_mesh.ndim > 1 else tensor.placements[0]
