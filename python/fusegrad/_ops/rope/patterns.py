"""Finds rotations, and gives the queries' and the keys' one call."""

import functools
import itertools
import math
from collections.abc import Iterator, Sequence

from torch.fx import Node

from ..._core.dtypes import widens_to
from ..._graph.fusion import lost_fusions
from ..._graph.memo import once
from ..._graph.rewrite import Builder, Pattern, Rewrite, Stage
from ..._graph.spellings import name_of, readers, squeezed
from ..._graph.torch_private import size_seen
from ..._graph.values import dtype_of, equal_sizes, example, is_permuted, shape_of, trains
from . import Rope
from .recognition import Rotation, rotations_at

# In reads or writes of the heads, as measured on an H200. Inductor's forward is as fast as ours.
_GAIN_IN_BACKWARD = 5
# A step that can no longer share a kernel writes its result and the next reads it, both ways.
_LOST_FUSION = 4
# Below this many bytes, the host's time for a call eats the gain.
_LEAST_BYTES_SAVED = 2**26


@once
def _next_sums(table: Node) -> dict[Node, Node]:
    """Maps the sum of each rotation that uses `table` to the sum of the next such rotation."""
    views = [table]
    for view in views:
        views += [user for user in readers(view) if squeezed(user) is table]
    products = (user for view in views for user in readers(view) if name_of(user) == "mul")
    sums = {user for each in products for user in readers(each) if rotations_at(user)}
    return dict(itertools.pairwise(sorted(sums)))


def _go_together(q: Rotation, k: Rotation) -> bool:
    def traits(each: Rotation) -> list[object]:
        dtypes = map(dtype_of, (each.heads, each.total, each.result))
        return [squeezed(each.cos), squeezed(each.sin), each.head_dim, trains(each.result), *dtypes]

    def sizes(each: Rotation) -> list[object]:
        shared = [size for dim, size in enumerate(shape_of(each.heads)) if dim != each.head_dim]
        return shared + shape_of(each.cos)

    return traits(q) == traits(k) and equal_sizes(sizes(q), sizes(k))


def _shortfall(rewrite: Rewrite, rotations: Sequence[Rotation]) -> str | None:
    heads = [each.heads for each in rotations]
    if not trains(rewrite.replaces[-1]):
        return "it needs no gradient, and Inductor's forward is as fast"
    lost = lost_fusions(rewrite, heads[:1])
    gain = _GAIN_IN_BACKWARD - _LOST_FUSION * len(lost)
    if gain <= 0:
        return f"Inductor is as fast, because it fuses it with {' and '.join(lost)}"
    size = sum((size_seen(example(x).numel()) or math.inf) * dtype_of(x).itemsize for x in heads)
    return None if gain * size >= _LEAST_BYTES_SAVED else "it is too small to repay a call"


def _rewrite(*rotations: Rotation) -> Rewrite:
    first, results = rotations[0], [each.result for each in rotations]
    dtype, head_dim = dtype_of(first.total), first.head_dim

    def build(builder: Builder) -> Sequence[Node]:
        def exchanged(node: Node) -> Node:
            return node if head_dim == 1 else builder.call("transpose", node, 1, 2)

        def heads(node: Node) -> Node:
            return exchanged(
                node if widens_to(dtype_of(node), dtype) else builder.cast(node, dtype)
            )

        def table(node: Node) -> Node:
            for _ in range(4 - example(node).dim()):
                node = builder.call("unsqueeze", node, 0)
            return builder.cast(builder.call("squeeze", node, head_dim), dtype)

        q, k, *_ = [*(heads(each.heads) for each in rotations), None]
        cos, sin = table(first.cos), table(first.sin)
        call = builder.run(Rope, q=q, k=k, cos=cos, sin=sin, dtype=dtype_of(first.result))
        parts = map(exchanged, builder.parts(len(rotations), call))
        # A sum that starts with the concatenated halves is in rows, whatever the heads were.
        return [
            new if is_permuted(example(old)) else builder.call("contiguous", new)
            for new, old in zip(parts, results, strict=True)
        ]

    reads = dict.fromkeys(node for each in rotations for node in (each.heads, each.cos, each.sin))
    rewrite = Rewrite("rope", results, list(reads), build, keeps_layout=True)
    rewrite.no_gain = functools.partial(_shortfall, rewrite, rotations)
    return rewrite


def _rotations(node: Node) -> Iterator[Rewrite]:
    for q in rotations_at(node):
        following = _next_sums(squeezed(q.cos)).get(node)
        for k in rotations_at(following) if following else ():
            if _go_together(q, k):
                yield _rewrite(q, k)
        yield _rewrite(q)


# Ahead of `slices`, which would take the halves.
PATTERNS = [Pattern(("rope",), _rotations, Stage.ROTATIONS)]
