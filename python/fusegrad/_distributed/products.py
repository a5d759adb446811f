"""The rules of the products: any dimension may be split, and the inner one gives a partial sum."""

from typing import Any

from torch import Tensor

from .boundary import to_local
from .call import Call, Labels, unless_omitted


def _matmul_labels(a: Tensor, b: Tensor) -> tuple[Labels, Labels, Labels]:
    """Of `a`, `b` and their product. Batch dimensions count from the end, as they broadcast."""

    def batch(tensor: Tensor) -> Labels:
        return [None if tensor.shape[dim] == 1 else dim for dim in range(-tensor.dim(), -2)]

    row, column = ["row"] * (a.dim() > 1), ["column"] * (b.dim() > 1)
    return (
        [*batch(a), *row, "inner"],
        [*batch(b), "inner", *column],
        [*range(-max(a.dim(), b.dim()), -2), *row, *column],
    )


def _unsaved(call: Call, first: str, second: str) -> list[str]:
    """An operand is read only for the other's gradient."""
    pairs = (first, second), (second, first)
    return [name for name, other in pairs if not call.given[other].requires_grad]


def _matmul(call: Call) -> Any:
    call.infer()
    a, b, product = _matmul_labels(call.given["a"], call.given["b"])
    call.split({"a": a, "b": b}, [product], _unsaved(call, "a", "b"))
    return call.run()


def _matmul_backward(call: Call) -> Any:
    d_a, d_b = call.infer()
    a, b = call.given["a"], call.given["b"]
    of_a, of_b, product = _matmul_labels(a, b)
    call.split(
        {"grad": product, "a": of_a, "b": of_b},
        [unless_omitted(d_a, a, of_a), unless_omitted(d_b, b, of_b)],
    )
    return call.run()


def _linear(call: Call) -> Any:
    call.infer()
    rows, bias = range(call.given["input"].dim() - 1), call.given["bias"]
    call.given["bias"] = None
    call.split(
        {"input": (*rows, "inner"), "weight": ("column", "inner")},
        [(*rows, "column")],
        _unsaved(call, "input", "weight"),
    )
    if bias is not None:
        # One term of a partial sum gets the bias. All get its whole gradient, so none is sent.
        layout = call.input_layout(bias.shape, ("column",))
        axes = [axis for axis, label in enumerate(call.splits) if label == "inner"]
        gradients = tuple(
            layout.values[axis] if axis in axes else each
            for axis, each in enumerate(layout.gradients)
        )
        bias = to_local(bias, layout._replace(gradients=gradients))
        is_first = not any(call.coordinate[axis] for axis in axes)
        call.local["bias"] = bias if is_first else bias - bias.detach().nan_to_num()
    return call.run()


RULES = {
    "matmul_forward": _matmul,
    "matmul_backward": _matmul_backward,
    "linear_forward": _linear,
    "_mixed_matmul": _matmul,
    "_mixed_linear": _linear,
}
