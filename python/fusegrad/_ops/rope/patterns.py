"""Finds rotations, and gives the queries' and the keys' one call."""

import functools
import itertools
from collections.abc import Iterator, Sequence

from torch.fx import Node

from ..._core.dtypes import widens_to
from ..._graph.memo import once
from ..._graph.rewrite import Builder, Pattern, Rewrite, Stage
from ..._graph.spellings import name_of, readers, squeezed
from ..._graph.values import dtype_of, equal_sizes, example, is_permuted, shape_of, trains
from . import Rope
from .recognition import Rotation, rotations_at


@once
def _next_sums(table: Node) -> dict[Node, Node]:
    """For the sum of each rotation by that table, the next one's."""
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


def _shortfall(rotations: Sequence[Rotation]) -> str | None:
    return "Inductor is as fast, because it too takes one pass each way"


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
    no_gain = functools.partial(_shortfall, rotations)
    return Rewrite("rope", results, list(reads), build, no_gain=no_gain, keeps_layout=True)


def _rotations(node: Node) -> Iterator[Rewrite]:
    for q in rotations_at(node):
        following = _next_sums(squeezed(q.cos)).get(node)
        for k in rotations_at(following) if following else ():
            if _go_together(q, k):
                yield _rewrite(q, k)
        yield _rewrite(q)


# Ahead of `slices`, which would take the halves.
PATTERNS = [Pattern(("rope",), _rotations, Stage.ROTATIONS)]
