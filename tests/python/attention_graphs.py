"""What the backend made of a function's attention."""

import torch
from compiling import Rewritten

from fusegrad._compile.passes import OPERATORS
from fusegrad._ops.attention import Attention

OPTIONAL = "offsets targets mask bias position_bias time_bias"


class Attending(Rewritten):
    """It leaves layers alone, and keeps the graphs."""

    def __init__(self, function, **settings):
        super().__init__(function, skip={"hstu_layer"} & set(OPERATORS), **settings)

    @property
    def nodes(self):
        return [node for module in self.modules for node in module.graph.nodes]

    @property
    def calls(self):
        target = torch.ops.fusegrad.hstu_attention_forward.default
        return [Attention(*node.args) for node in self.nodes if node.target is target]

    @property
    def reasons(self):
        found = self.report.left_alone
        return [each.reason for each in found if each.operator == "hstu_attention"]

    def has_pairs(self, length):
        """Whether any tensor of the graph has an element for each pair of a sequence."""
        values = (node.meta.get("example_value") for node in self.nodes)
        shapes = ([str(n) for n in each.shape] for each in values if torch.is_tensor(each))
        return any(shape.count(str(length)) > 1 for shape in shapes)


def options_of(call):
    """Those that it uses, in a few words."""
    words = [name for name in OPTIONAL.split() if getattr(call, name) is not None]
    words += [f"{name}={n}" for name in ("window", "context") if (n := getattr(call, name))]
    return " ".join(["causal"] * call.causal + words)
