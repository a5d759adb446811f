"""The rule of the slices' gradients: any dimension but the sliced one may be split."""

from typing import Any

from .._ops.slices import slice_backward_and_copy
from .call import Call


def _padded(call: Call) -> Any:
    call.infer()
    name, sizes = next(iter(call.given)), call.given["input_sizes"]
    labels = [None if dim == call.given["dim"] % len(sizes) else dim for dim in range(len(sizes))]
    call.split({name: labels}, [labels], unsaved=(name,))
    call.local["input_sizes"] = [call.extent(*each)[1] for each in zip(labels, sizes, strict=True)]
    return call.run()


RULES = {
    "slice_backward": _padded,
    "slices_backward": _padded,
    "slice_backward_out": lambda call: slice_backward_and_copy(*call.given.values()),
}
