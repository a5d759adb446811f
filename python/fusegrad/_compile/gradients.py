"""The rewrite of ATen's backward operators, where a graph calls them by name."""

import operator
from collections.abc import Iterator, Sequence

import torch
from torch import Tensor
from torch.fx import Node

from .rewrite import Builder, Rewrite
from .spellings import read
from .torch_private import has_meta_kernel
from .values import example, is_float, is_tensor

_ops = torch.ops.fusegrad


def _fake_matmul_backward(
    grad: Tensor, a: Tensor, b: Tensor, mask: Sequence[bool]
) -> tuple[Tensor | None, ...]:
    pairs = zip((a, b), mask, strict=True)
    return tuple(grad.new_empty(each.shape) if wanted else None for each, wanted in pairs)


# PyTorch has this operator for few devices, and without a fake Dynamo would not record it.
if not has_meta_kernel("aten::matmul_backward"):
    torch.library.register_fake("aten::matmul_backward", _fake_matmul_backward)


def _same_arguments(node: Node, name: str) -> Iterator[Rewrite]:
    call = read(node, name)
    if call and is_float(node):
        arguments = list(vars(call).values())
        target = getattr(_ops, name).default
        reads = [each for each in arguments if is_tensor(each)]
        yield Rewrite(name, [node], reads, lambda builder: [builder.call(target, *arguments)])


def gradient_rewrites(node: Node) -> Iterator[Rewrite]:
    yield from _same_arguments(node, "embedding_dense_backward")
    yield from _same_arguments(node, "slice_backward")
    call = read(node, "matmul_backward")
    if not call or not all(is_tensor(each) for each in (call.grad, call.input, call.other)):
        return
    parts = [user for user in node.users if read(user, "getitem") and example(user) is not None]
    tensors = [call.grad, call.input, call.other]

    def build(builder: Builder) -> Sequence[Node]:
        wanted = call.mask[0] + 2 * call.mask[1]
        both = builder.call(_ops.matmul_backward.default, *tensors, wanted)
        return [builder.call(operator.getitem, both, part.args[1]) for part in parts]

    if parts:
        yield Rewrite("matmul_backward", parts, tensors, build)
