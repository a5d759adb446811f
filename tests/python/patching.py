"""What the tests of `fusegrad.patch` share."""

import copy

import torch
from torch import nn

import fusegrad


def randomized(module):
    """Weights of one would hide a missing factor."""
    for parameter in module.parameters():
        nn.init.normal_(parameter)
    return module


def patched_copy(module):
    return fusegrad.patch(copy.deepcopy(module))


def step(module, input):
    """The output, then the gradients of the input and the parameters."""
    leaves = list(module.parameters())
    if input.is_floating_point():
        input = input.detach().requires_grad_()
        leaves.insert(0, input)
    output = module(input)
    incoming = torch.arange(output.numel(), device=output.device).cos().view(output.shape)
    return output, *torch.autograd.grad(output, leaves, incoming.to(output.dtype))


def assert_same_step(ours, theirs, input):
    torch.testing.assert_close(step(ours, input), step(theirs, input), rtol=2e-5, atol=2e-5)


class Norm(nn.Module):
    """Llama's, as people copy it."""

    def __init__(self, width=8, eps=1e-2):
        super().__init__()
        self.weight = nn.Parameter(torch.randn(width))
        self.eps = eps

    def _norm(self, x):
        return x * torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + self.eps)

    def forward(self, x):
        return self.weight * self._norm(x.float()).to(x.dtype)
