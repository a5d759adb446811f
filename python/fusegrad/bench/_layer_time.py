"""The time that one more layer adds to forward plus backward."""

from functools import partial

import torch
from torch import Tensor

from .._core.benchmark import Function, Problem
from .._core.declaration import as_list
from ._timing import Call, wall_times_us

_SHALLOW, _DEEP = 4, 36
_ROUNDS = 300


def _stack(
    layer: Function, problem: Problem, d_outputs: list[Tensor], depth: int, how: str
) -> Call:
    """Each layer takes the last one's output as its first input, and has its own other ones."""
    first, *others = problem.inputs.values()
    copies = [[each.detach().clone().requires_grad_() for each in others] for _ in range(depth)]
    leaves = [first, *(each for own in copies for each in own)]
    differentiate = (
        torch.autograd.backward
        if how == "backward"
        else partial(torch.autograd.grad, inputs=leaves)
    )

    def step() -> None:
        x = first
        for own in copies:
            x = as_list(layer(x, *own))[0]
        differentiate((x * d_outputs[0]).sum())

    return step


def layer_times_us(
    problem: Problem, d_outputs: list[Tensor], how: str, with_eager: bool, seconds: float
) -> dict[str, dict[str, float]]:
    """`how` is "backward" or "autograd.grad". A compiler would fuse layers, so it is no peer."""
    layers = {"fusegrad": problem.fusegrad} | ({"eager": problem.formula} if with_eager else {})
    stacks = {
        f"{name} {depth}": _stack(layer, problem, d_outputs, depth, how)
        for name, layer in layers.items()
        for depth in (_SHALLOW, _DEEP)
    }
    times = wall_times_us(stacks, d_outputs[0].device, _ROUNDS, seconds)
    return {
        name: {
            "both": (times[f"{name} {_DEEP}"] - times[f"{name} {_SHALLOW}"]) / (_DEEP - _SHALLOW)
        }
        for name in layers
    }
