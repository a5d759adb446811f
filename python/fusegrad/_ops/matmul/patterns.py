"""The rewrite of matrix products, where the planner expects to beat PyTorch."""

import functools
import operator
from collections.abc import Iterator, Sequence

import torch
from torch import Tensor
from torch.fx import Node

from ..._core.native import product_speedup
from ..._graph.rewrite import Builder, Pattern, Rewrite
from ..._graph.spellings import read
from ..._graph.torch_private import has_meta_kernel, size_seen
from ..._graph.values import dtype_of, example, has_shape, is_float, is_tensor, shape_of, trains
from . import Matmul, MatmulGradients
from .linear import Linear

# The planner's estimates are rough, and Inductor can fuse the copies around a product.
_PRODUCT_MARGIN = 1.25


def _shortfall(
    result: Node, a: Node, b: Node, bias: Node | None, b_is_transposed: bool
) -> str | None:
    shapes = [[size_seen(size) or 0 for size in shape_of(each)] for each in (a, b)]
    if any(len(shape) < 2 for shape in shapes):
        return "Inductor fuses a product with a vector"
    if any(0 in shape for shape in shapes):
        return "a size is zero, or depends on data"
    wanted = (trains(a) + 2 * trains(b) + 4 * trains(bias)) * trains(result)
    speedup = product_speedup(example(result), shapes[0], shapes[1], b_is_transposed, wanted)
    return None if speedup >= _PRODUCT_MARGIN else "PyTorch's product is expected to be as fast"


def _products(node: Node) -> Iterator[Rewrite]:
    if matmul := read(node, "matmul"):
        a, b, bias = matmul.input, matmul.other, None
    elif addmm := read(node, "addmm"):
        a, b, bias = addmm.mat1, addmm.other, addmm.input
    elif linear := read(node, "linear"):
        a, b, bias = linear.input, linear.weight, linear.bias
    else:
        return
    if not (is_float(node) and is_float(a) and is_float(b)):
        return
    if not matmul and (
        example(b).dim() != 2 or not (bias is None or has_shape(bias, shape_of(node)[-1:]))
    ):
        return

    def build(builder: Builder) -> Sequence[Node]:
        # Under autocast, the operands are rounded to the result's dtype.
        left, right, shift = (each and builder.cast(each, dtype_of(node)) for each in (a, b, bias))
        if matmul:
            return [builder.run(Matmul, a=left, b=right)]
        weight = builder.call("t", right) if addmm else right
        return [builder.run(Linear, input=left, weight=weight, bias=shift)]

    no_gain = functools.partial(_shortfall, node, a, b, bias, not (matmul or addmm))
    yield Rewrite("matmul" if matmul else "linear", [node], [a, b, bias], build, no_gain=no_gain)


def _fake_matmul_backward(
    grad: Tensor, a: Tensor, b: Tensor, mask: Sequence[bool]
) -> tuple[Tensor | None, ...]:
    pairs = zip((a, b), mask, strict=True)
    return tuple(grad.new_empty(each.shape) if wanted else None for each, wanted in pairs)


# PyTorch has this operator for few devices, and without a fake Dynamo would not record it.
if not has_meta_kernel("aten::matmul_backward"):
    torch.library.register_fake("aten::matmul_backward", _fake_matmul_backward)


def _gradients(node: Node) -> Iterator[Rewrite]:
    call = read(node, "matmul_backward")
    if not call or not all(is_tensor(each) for each in (call.grad, call.input, call.other)):
        return
    parts = [user for user in node.users if read(user, "getitem") and example(user) is not None]
    tensors = [call.grad, call.input, call.other]

    def build(builder: Builder) -> Sequence[Node]:
        wanted = call.mask[0] + 2 * call.mask[1]
        both = builder.run(
            MatmulGradients, grad=call.grad, a=call.input, b=call.other, wanted=wanted
        )
        return [builder.call(operator.getitem, both, part.args[1]) for part in parts]

    if parts:
        yield Rewrite("matmul_backward", parts, tensors, build)


PATTERNS = [Pattern(("matmul", "linear"), _products), Pattern(("matmul_backward",), _gradients)]
