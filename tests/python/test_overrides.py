"""Objects that override PyTorch's functions, such as quantised weights and `torch.fx` proxies."""

import pytest
import torch
from inputs import kernels_run
from torch._functorch import config
from torch.nn import functional

import fusegrad

# A module's name, its constructor's arguments, and an input.
MODULES = [
    ("Linear", (4, 3), torch.arange(8.0).view(2, 4)),
    ("LayerNorm", (4,), torch.arange(8.0).view(2, 4)),
    ("RMSNorm", (4,), torch.arange(8.0).view(2, 4)),
    ("Embedding", (5, 4), torch.tensor([3, 0, 3])),
]
each_module = pytest.mark.parametrize(
    ("name", "sizes", "input"), MODULES, ids=[each[0] for each in MODULES]
)


@pytest.fixture(autouse=True)
def _no_aliasing_check():
    """PyTorch 2.11's check of a compiled graph's first run refuses any subclass of Tensor."""
    names = [name for name in ["check_custom_op_aliasing"] if hasattr(config, name)]
    with config.patch(dict.fromkeys(names, False)):
        yield


class Halved(torch.Tensor):
    """Stands for twice the values that it stores."""

    @classmethod
    def __torch_function__(cls, function, types, args=(), kwargs=None):
        result = super().__torch_function__(function, types, args, kwargs)
        layers = (functional.linear, functional.layer_norm, functional.rms_norm)
        scales = function in (*layers, functional.embedding, torch.matmul, torch.dot)
        return 2 * result.as_subclass(torch.Tensor) if scales else result


class Plain(torch.Tensor):
    pass


@each_module
def test_a_weight_that_overrides_the_function_is_obeyed(name, sizes, input):
    module = getattr(fusegrad.nn, name)(*sizes)
    expected = 2 * module(input)
    module.weight = torch.nn.Parameter(module.weight.detach().as_subclass(Halved))
    torch.testing.assert_close(module(input), expected)


@pytest.mark.parametrize("function", [fusegrad.matmul, fusegrad.dot, fusegrad.linear])
def test_an_operand_that_overrides_the_product_is_obeyed(function):
    assert function(torch.ones(3), torch.ones(3).as_subclass(Halved)) == 6


def test_an_override_is_obeyed_when_compiled():
    compiled = torch.compile(fusegrad.dot, backend="aot_eager")
    assert compiled(torch.ones(3), torch.ones(3).as_subclass(Halved)) == 6


@each_module
def test_symbolic_trace(name, sizes, input):
    model = torch.nn.Sequential(getattr(fusegrad.nn, name)(*sizes))
    torch.testing.assert_close(torch.fx.symbolic_trace(model)(input), model(input))


@pytest.mark.parametrize("compiled", [False, True])
def test_a_subclass_that_overrides_nothing_keeps_the_kernels(compiled):
    module = fusegrad.nn.LayerNorm(4)
    run = torch.compile(module, backend="aot_eager", fullgraph=True) if compiled else module
    assert "layer_norm_forward" in kernels_run(lambda: run(torch.randn(2, 4).as_subclass(Plain)))
