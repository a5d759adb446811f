"""The promises that all operators share, on the inputs that tend to break them."""

import itertools
import weakref

import inputs
import oracle
import pytest
import torch
from inputs import random, seed_on

import fusegrad
from fusegrad._native import prefer_plan

DROPOUT = {"dropout_ratio": 0.5, "seed": seed_on("cpu")}
CONCAT = {"concat_u": True, "concat_x": True, "u_activation": "silu"}
# Each takes fusegrad or the oracle, then its tensors: full-size ones first, parameters last.
CALLS = {
    "gate": (2, 2, lambda m, *t: m.norm_multiply_dropout(*t, **DROPOUT)),
    "gate concat": (2, 2, lambda m, *t: m.norm_multiply_dropout(*t, **DROPOUT, **CONCAT)),
    "layer_norm": (1, 2, lambda m, x, *t: m.layer_norm(x, x.shape[-1:], *t)),
    "rms_norm": (1, 1, lambda m, x, weight: m.rms_norm(x, x.shape[-1:], weight, 1e-5)),
    "add_norm": (2, 2, lambda m, *t: m.add_norm(*t, **DROPOUT)),
    "add_norm rms": (2, 2, lambda m, x, r, *t: m.add_norm(x, widened(r), *t, kind="rms")),
    "var_mean of rows": (1, 0, lambda m, x: m.var_mean(x, -1)),
    "var_mean of columns": (1, 0, lambda m, x: m.var_mean(x, 0)),
}


def widened(tensor):
    return tensor.to(oracle.wide(tensor.dtype))


class Call:
    def __init__(self, name, device):
        self.full_size, self.parameters, self._call = CALLS[name]
        self.device = device

    def tensors(self, shape, dtype=torch.float32):
        shapes = [shape] * self.full_size + [shape[-1:]] * self.parameters
        return [random(each, dtype, self.device) for each in shapes]

    def ours(self, *tensors):
        return oracle.as_tuple(self._call(fusegrad, *tensors))

    def formula(self, *tensors):
        return oracle.as_tuple(self._call(oracle, *tensors))

    def assert_matches(self, tensors, **options):
        oracle.assert_matches(self.ours, self.formula, tensors, **options)


@pytest.fixture(params=CALLS)
def call(request, device):
    return Call(request.param, device)


@pytest.mark.parametrize("rows", [65535, 65536, 65537])
def test_row_counts_around_a_grid_limit(call, rows):
    call.assert_matches(call.tensors((rows, 8)))


def test_each_parameter_absent_or_frozen_and_each_input_frozen(call):
    choices = [["trained", "frozen"]] * call.full_size
    choices += [["trained", "frozen", "absent"]] * call.parameters
    for states in itertools.product(*choices):
        tensors = [
            None if state == "absent" else tensor.requires_grad_(state == "trained")
            for tensor, state in zip(call.tensors((5, 24)), states, strict=True)
        ]
        call.assert_matches(tensors)


@pytest.mark.parametrize("layout", ["offset", "column slice"])
@pytest.mark.parametrize("width", [50, 64])
def test_each_argument_misplaced_in_turn(call, layout, width):
    for index in range(call.full_size + call.parameters):
        tensors = call.tensors((5, width))
        tensors[index] = random(tensors[index].shape, device=call.device, layout=layout)
        call.assert_matches(tensors)
    call.assert_matches(call.tensors((5, width)), lay_out=inputs.LAYOUTS[layout])


@pytest.mark.parametrize("dtype", oracle.FLOATS, ids=str)
def test_all_plans_agree(call, dtype):
    """Reaches every kernel with few launches besides, which suits `tools/sanitize-gpu`."""
    for width in (50, 201, 1096):
        tensors = call.tensors((11, width), dtype)
        incoming = [torch.randn_like(output) for output in call.ours(*tensors)]
        runs = []
        for plan in ["", *inputs.PLANS[call.device]]:
            with prefer_plan(plan):
                outputs = call.ours(*tensors)
                results = [*outputs, *torch.autograd.grad(outputs, tensors, incoming)]
            runs.append(torch.cat([each.detach().flatten() for each in results]))
        # Each may round a sum the other way.
        slack = 256 * torch.finfo(oracle.wide(dtype)).eps
        rtol = torch.finfo(dtype).eps
        torch.testing.assert_close(
            torch.stack(runs), runs[0].expand(len(runs), -1), rtol=rtol, atol=slack
        )


def test_gradient_of_a_sum(call):
    call.assert_matches(
        call.tensors((4, 3, 24)), lay_out=lambda each: each.new_ones(()).expand(each.shape)
    )


def test_two_calls_share_one_incoming_gradient(call):
    def summed(function):
        return lambda a, b, *rest: tuple(map(torch.add, function(a, *rest), function(b, *rest)))

    tensors = [random((5, 40), device=call.device), *call.tensors((5, 40))]
    oracle.assert_matches(summed(call.ours), summed(call.formula), tensors)


@pytest.mark.parametrize("width", [50, 512, 70000])
def test_stale_memory_never_shows(call, width):
    tensors = call.tensors((5, width))
    for plan in ["", "storage=split tiles=3"]:
        for size in (8, 512, width, 5 * width, 40 * width):
            stale = [torch.full((size,), float("nan"), device=call.device) for _ in range(8)]
            del stale
        with prefer_plan(plan):
            call.assert_matches(tensors)


@pytest.mark.parametrize("shape", [(3000, 200), (2, 300000)], ids=str)
def test_same_bits_every_run_and_at_any_thread_count(call, shape):
    tensors = call.tensors(shape)
    incoming = [torch.randn_like(output) for output in call.ours(*tensors)]

    def run():
        outputs = call.ours(*tensors)
        return [*outputs, *torch.autograd.grad(outputs, tensors, incoming)]

    oracle.assert_same_bits_at_any_thread_count(run)


def test_outputs_are_freed_without_the_garbage_collector(call):
    outputs = [weakref.ref(each) for each in call.ours(*call.tensors((4, 16)))]
    assert all(output() is None for output in outputs)


def test_inference_mode_gives_the_same_values(call):
    tensors = call.tensors((4, 16))
    with torch.inference_mode():
        outputs = call.ours(*(each.clone() for each in tensors))
    assert all(map(torch.equal, outputs, call.ours(*tensors)))
