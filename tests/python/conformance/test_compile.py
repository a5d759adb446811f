"""No graph break, no recompilation for another row count, and `opcheck` passes."""

import inputs
import pytest
import torch
from inputs import kernels_run, on_path
from samples import Step
from torch.utils._pytree import tree_map_only

from ops import FUNCTIONS, each_function, each_sample

paths = pytest.mark.parametrize("path", ["kernels", "portable"])


@each_function
def test_opcheck(device, sample):
    def place(tensor):
        return inputs.LAYOUTS["reversed dims"](tensor.detach()).requires_grad_(tensor.requires_grad)

    def fresh(tensor):
        return tensor.detach().requires_grad_(tensor.requires_grad)

    step = Step(sample, device, torch.bfloat16, place)
    calls = step.kernel_calls()
    assert calls
    for index, (operator, arguments) in enumerate(calls):
        copy = fresh if index == 0 and not operator._schema.is_mutable else torch.Tensor.detach
        torch.library.opcheck(
            operator, tree_map_only(torch.Tensor, copy, tuple(arguments.values()))
        )


def assert_compiles_once(samples, device):
    def steps(rows):
        return [Step(each, device, torch.float64, r=rows, n=rows % 7 + 4, d=24) for each in samples]

    def together(functions):
        return lambda operands: [f(*each) for f, each in zip(functions, operands, strict=True)]

    def results(function, steps):
        outputs = [each for some in function([step.tensors for step in steps]) for each in some]
        leaves = [leaf for step in steps for leaf in step.leaves]
        return outputs, torch.autograd.grad(
            outputs, leaves, [each.detach().cos() for each in outputs]
        )

    torch.compiler.reset()
    ours, formula = (
        together([getattr(s, name) for s in steps(13)]) for name in ("ours", "formula")
    )
    compiled = torch.compile(ours, fullgraph=True, dynamic=True)
    for rows, stance in [(13, "default"), (9, "fail_on_recompile"), (300, "fail_on_recompile")]:
        with torch.compiler.set_stance(stance):
            actual = results(compiled, steps(rows))
        torch.testing.assert_close(actual, results(formula, steps(rows)), rtol=1e-11, atol=1e-11)
    in_eager = kernels_run(lambda: results(ours, steps(9)))
    assert kernels_run(lambda: results(compiled, steps(9))) == in_eager


@pytest.mark.parametrize("home", sorted({sample.home for sample in FUNCTIONS}))
def test_compiles_once_for_all_row_counts_and_keeps_our_backward(device, home):
    assert_compiles_once([each for each in FUNCTIONS if each.home == home], device)


@each_function
@paths
def test_each_tensors_first_size_is_a_symbol_of_its_own(sample, path):
    step = Step(sample, "cpu")
    call, subject = sample.call, step.subject

    def selected(masks, *tensors):
        return call(subject, *[each[mask] for each, mask in zip(tensors, masks, strict=True)])

    masks = [torch.ones(len(each), dtype=torch.bool) for each in step.tensors]
    expected = step()
    torch.compiler.reset()
    compiled = torch.compile(selected, backend="aot_eager", fullgraph=True)
    step.call = lambda _, *tensors: compiled(masks, *tensors)
    with torch._dynamo.config.patch(capture_dynamic_output_shape_ops=True), on_path(path):
        torch.testing.assert_close(step(), expected)
        assert path == "kernels" or not kernels_run(step)


@each_sample
@pytest.mark.parametrize("strict", [False, True])
def test_an_exported_program_holds_pytorchs_operators_only(sample, strict):
    step = Step(sample, "cpu")

    class Model(torch.nn.Module):
        def forward(self, *tensors):
            return step.ours(*tensors)

    if strict and sample.function.startswith("nn."):
        pytest.skip("the sample constructs its module, which Dynamo cannot trace")
    tensors = tuple(each.detach() for each in step.tensors)
    program = torch.export.export(Model(), tensors, strict=strict)
    assert not [node for node in program.graph.nodes if "fusegrad" in str(node.target)]
    torch.testing.assert_close(program.module()(*tensors), Model()(*tensors))
