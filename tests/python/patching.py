"""What the tests of `fusegrad.patch` share."""

import copy
import io

import torch
from inputs import kernels_run
from torch import nn
from torch.nn import functional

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


def norm_with(forward, name="LlamaRMSNorm"):
    """In a class of its own, which a test may change."""
    return type(name, (Norm,), {"forward": forward})()


def mean_square(x):
    return x.pow(2).mean(-1, keepdim=True)


def runs_the_kernel(module, x):
    return kernels_run(lambda: module(x)) == {"layer_norm_forward"}


def t5(self, x):
    x = x * torch.rsqrt(mean_square(x.to(torch.float32)) + self.eps)
    if self.weight.dtype in [torch.float16, torch.bfloat16]:
        x = x.to(self.weight.dtype)
    return self.weight * x


def without_autocast(self, x):
    with torch.autocast(x.device.type, enabled=False):
        return self._norm(x) * self.weight


NORMS = {
    "llama": Norm.forward,
    "t5": t5,
    "gemma": lambda self, x: (self._norm(x.float()) * (1.0 + self.weight.float())).type_as(x),
    "olmo": lambda self, x: (self.weight * self._norm(x.float())).to(x.dtype),
    "no casts": lambda self, x: self._norm(x) * self.weight,
    "no autocast": without_autocast,
    "division": lambda self, x: x / torch.sqrt(torch.mean(x * x, -1, True) + 0.1) * self.weight,
    "reciprocal": lambda self, x: 1 / (self.eps + mean_square(x)).sqrt() * self.weight * x,
    "power": lambda self, x: x * (x.square().mean([-1], True) + self.eps) ** -0.5 * self.weight,
    "functional": lambda self, x: functional.rms_norm(x, self.weight.shape, self.weight, self.eps),
    "unweighted functional": lambda self, x: torch.rms_norm(x, (x.size(-1),)) * self.weight,
}


class Head(nn.Linear):
    def describe(self):
        return f"{self.out_features} classes"


class Doubled(nn.Module):
    def forward(self, weight):
        return 2 * weight


def small_model(device="cpu"):
    shared = nn.Linear(8, 8)
    layers = [nn.Embedding(11, 8), nn.LayerNorm(8), shared, nn.RMSNorm(8), shared, Norm()]
    model = nn.Sequential(*layers, Head(8, 11, bias=False))
    model[-1].weight = model[0].weight
    return randomized(model).to(device)


def ids(device="cpu"):
    return torch.tensor([[3, 0, 3], [10, 1, 5]], device=device)


def saved_and_loaded(model):
    file = io.BytesIO()
    torch.save(model, file)
    return torch.load(io.BytesIO(file.getvalue()), weights_only=False)
