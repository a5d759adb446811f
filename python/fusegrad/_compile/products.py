"""The rewrite of matrix products, where the planner expects to beat PyTorch."""

import functools
from collections.abc import Iterator, Sequence

import torch
from torch.fx import Node

from .gains import product_shortfall
from .rewrite import Builder, Rewrite
from .spellings import read
from .values import dtype_of, example, has_shape, is_float, shape_of

_ops = torch.ops.fusegrad


def product_rewrites(node: Node) -> Iterator[Rewrite]:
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
            return [builder.call(_ops.matmul_forward.default, left, right)]
        weight = builder.call("t", right) if addmm else right
        return [builder.call(_ops.linear_forward.default, left, weight, shift)]

    no_gain = functools.partial(product_shortfall, node, a, b, bias, not (matmul or addmm))
    yield Rewrite("matmul" if matmul else "linear", [node], [a, b, bias], build, no_gain=no_gain)
