"""Finds an activation times another tensor."""

from collections.abc import Iterator, Sequence

from torch.fx import Node

from ..._graph.precision import Precision
from ..._graph.rewrite import Builder, Pattern, Rewrite
from ..._graph.values import dtype_of
from . import ACTIVATIONS, Gated
from .recognition import gate_at


def _gates(node: Node) -> Iterator[Rewrite]:
    if not (found := gate_at(node)):
        return
    reads = [found.gate, found.up]
    dtype = Precision.of(node, reads).rows

    def build(builder: Builder) -> Sequence[Node]:
        gate, up = (builder.cast(each, dtype) for each in reads)
        out = builder.run(Gated, gate=gate, up=up, activation=ACTIVATIONS.index(found.activation))
        return [builder.cast(out, dtype_of(node))]

    reason = "Inductor is as fast, because it too takes one pass each way"
    yield Rewrite("gated", [node], reads, build, no_gain=lambda: reason)


PATTERNS = [Pattern(("gated",), _gates)]
