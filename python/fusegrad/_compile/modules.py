"""Turns the calls of `fusegrad.nn`'s modules back into PyTorch's, for the rules to judge anew.

A patched model would otherwise keep the kernels that Inductor's fusions beat.
"""

from typing import Any

import torch
from torch.fx import GraphModule, Node
from torch.nn import functional

from .. import nn
from .._torch_private import is_plain_fake
from .values import example, tensors_in

_ops = torch.ops.fusegrad


def _is_of_a_module(node: Node) -> bool:
    stack = list(node.meta.get("nn_module_stack", {}).values())
    kind = stack[-1][1] if stack else None
    if not (isinstance(kind, type) and issubclass(kind, torch.nn.Module)):
        return False
    tensors = list(tensors_in([example(each) for each in node.all_input_nodes]))
    # PyTorch's operators refuse the mixed dtypes that ours take.
    is_usual = all(is_plain_fake(each) and each.dtype == tensors[0].dtype for each in tensors)
    return is_usual and kind.forward in (
        nn.Linear.forward,
        nn.LayerNorm.forward,
        nn.RMSNorm.forward,
    )


def hand_back_modules(module: GraphModule) -> None:
    for node in list(module.graph.nodes):
        if node.target is _ops.linear_forward.default and _is_of_a_module(node):
            node.target = functional.linear
        elif node.target is _ops.layer_norm_forward.default and _is_of_a_module(node):
            arguments: Any = node.args
            x, weight, bias, shape, eps, rms, _ = arguments
            for output in list(node.users):
                if output.args[1] != 0:
                    module.graph.erase_node(output)
                elif rms:
                    output.target, output.args = functional.rms_norm, (x, shape, weight, eps)
                else:
                    output.target = functional.layer_norm
                    output.args = x, shape, weight, bias, eps
            module.graph.erase_node(node)
