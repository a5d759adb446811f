"""What `patch` does for speed alone."""

import pytest
import torch
from inputs import at_odd_address, kernels_run

import fusegrad


@pytest.mark.parametrize(("rows", "count"), [(64, 0), (2**15, 2)])
def test_small_inputs_on_a_gpu_stay_with_pytorch(gpu, rows, count):
    model = torch.nn.Sequential(torch.nn.LayerNorm(1024), torch.nn.Linear(1024, 1024)).to(gpu)
    x = torch.randn(rows, 1024, device=gpu)
    assert len(kernels_run(lambda: fusegrad.patch(model)(x))) == count
    assert kernels_run(lambda: fusegrad.patch(fusegrad.nn.LayerNorm(1024, device=gpu))(x))


class OwnNorm(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.randn(4))

    def forward(self, x):
        return x * torch.rsqrt(x.square().mean(-1, keepdim=True) + 1e-6) * self.weight


@pytest.mark.parametrize("make", [lambda: torch.nn.Linear(4, 3), OwnNorm])
def test_parameters_at_odd_addresses_are_moved_once(make):
    layer = make()
    values = layer.weight.detach().clone()
    weight = layer.weight = torch.nn.Parameter(at_odd_address(values))
    assert fusegrad.patch(layer).weight is weight
    assert weight.data_ptr() % 4 == 0
    assert torch.equal(weight, values)
