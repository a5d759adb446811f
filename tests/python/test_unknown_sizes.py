"""Every operator traces when the sizes of its tensors depend on data, each in its own way."""

import inputs
import pytest
import torch
from every_call import CASES, Step


def with_unknown_length(tensor, mask):
    return tensor[mask]


@pytest.mark.parametrize("name", [name for name in CASES if not name.startswith("nn.")])
@pytest.mark.parametrize("path", ["kernels", "portable"])
def test_each_tensors_first_size_is_a_symbol_of_its_own(name, path):
    step = Step(name, "cpu")
    call, subject = CASES[name][1], step.subject

    def selected(masks, *tensors):
        return call(subject, *map(with_unknown_length, tensors, masks))

    masks = [torch.ones(len(each), dtype=torch.bool) for each in step.tensors]
    expected = step()
    torch.compiler.reset()
    compiled = torch.compile(selected, backend="aot_eager", fullgraph=True)
    step.call = lambda _, *tensors: compiled(masks, *tensors)
    with torch._dynamo.config.patch(capture_dynamic_output_shape_ops=True), inputs.on_path(path):
        torch.testing.assert_close(step(), expected)
