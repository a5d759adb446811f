"""Higher orders, forward mode and torch.func."""

import functools

import oracle
import pytest
import torch
from inputs import random, seed_on
from torch.autograd import gradcheck, gradgradcheck

import fusegrad

SEED = seed_on("cpu")
CONCAT = {"concat_u": True, "concat_u_activation": "sigmoid", "concat_x": True}
# Each takes fusegrad or the oracle, two [rows, 6] tensors, a weight and a bias.
CALLS = {
    "gate": lambda m, *t: m.norm_multiply_dropout(*t, 0.5),
    "gate in groups": lambda m, *t: m.norm_multiply_dropout(
        *t, 0.5, 0.4, seed=SEED, u_activation="silu", groups=2
    ),
    "gate concatenated": lambda m, *t: m.norm_multiply_dropout(*t, 0.5, 0.4, seed=SEED, **CONCAT),
    "layer_norm": lambda m, x, _, weight, bias: m.layer_norm(x, [6], weight, bias, 0.5),
    "rms_norm": lambda m, x, _, weight, __: m.rms_norm(x, [6], weight, 0.5, weight_offset=1),
    "add_norm": lambda m, *t: torch.stack(m.add_norm(*t, 0.5)),
    "add_norm rms": lambda m, *t: torch.stack(m.add_norm(*t, 0.5, 0.4, seed=SEED, kind="rms")),
    "var_mean": lambda m, x, *_: torch.stack(m.var_mean(x, -2)),
}


def doubles(device, *shapes):
    return [shape and random(shape, torch.float64, device) for shape in shapes]


@pytest.mark.parametrize("name", CALLS)
@pytest.mark.parametrize("parameters", [((6,), (6,)), (None, (6,)), ((6,), None)], ids=str)
def test_first_and_second_order_in_both_modes(device, name, parameters):
    call = functools.partial(CALLS[name], fusegrad)
    tensors = doubles(device, (2, 6), (2, 6), *parameters)
    assert gradcheck(call, tensors, check_forward_ad=True, check_batched_grad=True, fast_mode=True)
    assert gradgradcheck(call, tensors, check_fwd_over_rev=True, fast_mode=True)


@pytest.mark.parametrize("name", CALLS)
def test_four_orders_match_the_formula(device, name):
    tensors = doubles(device, (3, 6), (3, 6), (6,), (6,))

    def orders(module):
        values = [CALLS[name](module, *tensors)]
        for _ in range(4):
            total = sum(value.sin().mean() for value in values)
            values = torch.autograd.grad(total, tensors, create_graph=True, materialize_grads=True)
            yield values

    for actual, expected in zip(orders(fusegrad), orders(oracle), strict=True):
        torch.testing.assert_close(actual, expected, rtol=1e-9, atol=1e-9)


@pytest.mark.parametrize(
    "norm",
    [
        lambda x: fusegrad.layer_norm(x, [2], eps=1.0),
        lambda x: fusegrad.norm_multiply_dropout(x, torch.ones_like(x), eps=1.0),
        lambda x: fusegrad.add_norm(x, torch.ones_like(x), eps=1.0)[0],
    ],
)
def test_known_derivatives(device, norm):
    t = torch.ones((), dtype=torch.float64, device=device, requires_grad=True)
    value = norm(torch.stack([t, -t]))[0]
    for expected in (0.353553, -0.530330, 0.795495):
        (value,) = torch.autograd.grad(value, t, create_graph=True)
        assert value.item() == pytest.approx(expected, abs=1e-6)


@pytest.mark.parametrize("name", CALLS)
@pytest.mark.parametrize("transform", ["per-sample grad", "jacfwd", "hessian", "weights"])
def test_function_transforms(device, name, transform):
    x, u, weights = (each.detach() for each in doubles(device, (4, 3, 6), (4, 3, 6), (4, 6)))

    def apply(module):
        def loss(weight, x, u):
            return CALLS[name](module, x, u, weight, None).sin().sum()

        if transform == "per-sample grad":
            return torch.func.vmap(torch.func.grad(loss, (0, 1)), (None, 0, 0))(weights[0], x, u)
        if transform == "weights":
            return torch.func.vmap(loss, (0, None, None))(weights, x[0], u[0])
        return getattr(torch.func, transform)(loss, argnums=1)(weights[0], x[0], u[0])

    torch.testing.assert_close(apply(fusegrad), apply(oracle))


@pytest.mark.parametrize("randomness", ["same", "different"])
def test_vmap_obeys_its_randomness(device, randomness):
    x = torch.randn(3, 8, 32, device=device)
    gate = functools.partial(fusegrad.norm_multiply_dropout, dropout_ratio=0.5)
    dropped = torch.func.vmap(gate, randomness=randomness)(x, x) == 0
    assert dropped.any()
    assert torch.equal(dropped[0], dropped[1]) == (randomness == "same")


def test_a_tensor_that_outlived_its_transform_keeps_its_history(device):
    (x,) = doubles(device, (3, 6))
    kept = []
    torch.func.grad(lambda inner: kept.append(inner) or inner.sum())(x)
    gradients = [
        torch.autograd.grad(module.layer_norm(kept[0], [6]).sin().sum(), x)
        for module in (fusegrad, oracle)
    ]
    torch.testing.assert_close(*gradients)


def test_raw_operator_under_vmap(device):
    x, u = torch.randn(2, 3, 4, 8, device=device)
    forward = torch.ops.fusegrad.norm_multiply_dropout_forward
    batched = torch.func.vmap(lambda x, u: forward(x, u, None, None)[:3])(x, u)
    torch.testing.assert_close(batched, forward(x, u, None, None)[:3])


def test_unneeded_gradients_are_not_allocated(device):
    x, u, weight, bias = (each.detach() for each in doubles(device, (5, 8), (5, 8), (8,), (8,)))
    y, *saved = torch.ops.fusegrad.norm_multiply_dropout_forward(x, u, weight, bias)
    backward = torch.ops.fusegrad.norm_multiply_dropout_backward
    everything = backward(y, x, u, weight, bias, *saved)
    for index in range(4):
        gradients = backward(y, x, u, weight, bias, *saved, wanted=1 << index)
        assert torch.equal(gradients[index], everything[index])
        assert sum(each.numel() for each in gradients) == everything[index].numel()


def test_forward_mode_inside_a_compiled_function():
    def tangent(module, x, direction):
        with torch.autograd.forward_ad.dual_level():
            dual = torch.autograd.forward_ad.make_dual(x, direction)
            y = module.layer_norm(module.embedding(torch.arange(3) % 2, dual), [4])
            return torch.autograd.forward_ad.unpack_dual(y).tangent

    x, direction = torch.randn(2, 3, 4, dtype=torch.float64)
    compiled = torch.compile(tangent, backend="aot_eager", fullgraph=True)
    torch.testing.assert_close(compiled(fusegrad, x, direction), tangent(oracle, x, direction))
