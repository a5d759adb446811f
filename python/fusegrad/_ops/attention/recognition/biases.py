"""Sorts what is added to the scores into our operator's two tables and a dense rest."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch.fx import Node

from ...._core.dtypes import accumulation_dtype
from ...._graph.arranging import arranged
from ...._graph.axes import Placed, unmoved
from ...._graph.effects import changes_later
from ...._graph.source import mention
from ...._graph.spellings import either_way, name_of, read
from ...._graph.values import dtype_of, is_float, is_tensor
from .factors import fill_of, source_of
from .frame import Mismatch, setting
from .positions import PositionBias, position_bias_at, table_for_heads
from .site import Site
from .terms import Terms
from .times import TimeBias, time_bias_at

_DEEPEST = 5


class Addend(NamedTuple):
    placed: Placed
    weight: float = 1.0
    table: PositionBias | TimeBias | None = None


def _terms_of(addend: Addend, length: Any) -> list[Addend]:
    """Of a sum, or of a product with a number."""
    placed, weight = addend.placed, addend.weight
    if call := read(placed.node, "add") or read(placed.node, "sub"):
        sign = 1 if name_of(placed.node) == "add" else -1
        parts = (call.input, weight), (call.other, sign * weight)
        return [Addend(placed.operand(each), times) for each, times in parts]
    for tensor, scalar in either_way(placed.node, "mul"):
        if (value := setting(scalar, length)) is not None:
            return [Addend(placed.operand(tensor), weight * value)]
    if (call := read(placed.node, "div")) and (value := setting(call.other, length)):
        return [Addend(placed.operand(call.input), weight / value)]
    return []


def _split(addend: Addend, terms: Terms, depth: int = 0) -> list[Addend]:
    inner = source_of(addend.placed) if is_tensor(addend.placed.node) else addend.placed
    if is_tensor(inner.node) and fill_of(inner.node) == 0:
        return []
    if not is_float(inner.node) or changes_later(inner.node):
        return [addend]
    if table := time_bias_at(inner, terms.frame) or position_bias_at(inner, terms):
        return [addend._replace(table=table)]
    parts = _terms_of(addend._replace(placed=inner), terms.frame.length) if depth < _DEEPEST else []
    found = [each for part in parts for each in _split(part, terms, depth + 1)]
    # Beside a dense bias, only the table of times saves anything.
    has_times = any(isinstance(each.table, TimeBias) for each in found)
    return found if found and (has_times or all(each.table for each in found)) else [addend]


@dataclass
class Biases:
    position: tuple[PositionBias, float] | None = None
    time: tuple[TimeBias, float] | None = None
    dense: list[Addend] = field(default_factory=list)

    @property
    def reads(self) -> list[Node]:
        found = [each.placed.node for each in self.dense if is_tensor(each.placed.node)]
        if self.time:
            time = self.time[0]
            found += [time.rows.table.node, time.query_times.node, time.key_times.node]
        return found + ([self.position[0].table] if self.position else [])

    def arguments(self, site: Site) -> dict[str, Any]:
        builder, call, frame = site.builder, site.call, site.frame
        names = "bias position_bias time_bias time_edges times query_times"
        found: dict[str, Any] = dict.fromkeys(names.split())

        def weighted(node: Node, weight: float) -> Node:
            if weight != 1 or dtype_of(node) != site.dtype:
                node = builder.cast(node, accumulation_dtype(site.dtype))
            return node if weight == 1 else call("mul", node, weight)

        def dense(addend: Addend) -> Node:
            placed, groups = addend.placed, [frame.batch, frame.heads, [frame.query], [frame.key]]
            if not is_tensor(placed.node):
                wide = accumulation_dtype(site.dtype)
                placed = Placed(
                    call(torch.full, [], placed.node, dtype=wide, device=site.device), ()
                )
            return weighted(arranged(call, placed, groups, broadcasts=True), addend.weight)

        if self.dense:
            found["bias"] = functools.reduce(functools.partial(call, "add"), map(dense, self.dense))
        if self.position:
            position, weight = self.position
            found["position_bias"] = weighted(position.build(builder, call, frame), weight)
        if self.time:
            time, weight = self.time
            found["time_bias"] = weighted(table_for_heads(call, time.rows, frame), weight)
            found["time_edges"] = builder.constant(time.edges)
            found["times"] = builder.share(site.by_row(time.key_times, frame.key))
            found["query_times"] = builder.share(site.by_row(time.query_times, frame.query))
            found["clamp_gaps"] = time.clamps_gaps
        return found


def read_biases(addends: Sequence[Addend], terms: Terms) -> Biases:
    found = Biases()
    for each in (part for addend in addends for part in _split(addend, terms)):
        if isinstance(each.table, PositionBias) and not found.position:
            found.position = each.table, each.weight
        elif isinstance(each.table, TimeBias) and not found.time:
            found.time = each.table, each.weight
        elif is_tensor(each.placed.node):
            found.dense.append(each._replace(placed=unmoved(each.placed)))
        elif isinstance(each.placed.node, Node):
            raise Mismatch(f"{mention(each.placed.node)} adds a number that may vary")
        else:
            found.dense.append(each)
    return found
