"""Replaces a whole HSTU layer, whose attention an earlier round has put in the graph."""

import itertools
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch.fx import Node

from ..._core.dtypes import HALVES, accumulation_dtype, dtype_name
from ..._graph.memo import once
from ..._graph.rewrite import Builder, Pattern, Rewrite, Stage
from ..._graph.source import mention
from ..._graph.spellings import cast_source, name_of, read, subject
from ..._graph.values import dtype_of, example, is_float, shape_of
from . import Layer
from .columns import Product, chain, fixed, width_of
from .recognition import Found, NoLayer, Part, layer_around

_SHARED_TENSORS = ("offsets", "targets", "mask", "time_edges", "times", "query_times")
_SHARED_OPTIONS = ("max_length", "alpha", "scale", "causal", "window", "context")


def _transposed(node: Any) -> Node | None:
    call = read(node, "transpose")
    swaps = call and {call.dim0, call.dim1} in ({0, 1}, {-2, -1}, {0, -1}, {-2, 1})
    is_transpose = swaps or name_of(node) in ("t", "T", "mT")
    return subject(node) if is_transpose and example(node).dim() == 2 else None


class _Call:
    """The arguments of a layer that was found. Its parameters go uncast, and get wide gradients."""

    def __init__(self, found: Found) -> None:
        self.found, self.inner = found, dtype_of(found.attention.q)
        self.rows = torch.promote_types(dtype_of(found.x), dtype_of(found.result))
        self.dtypes = {self.inner, self.rows, torch.float32}
        self.heads, self.head_size = map(fixed, shape_of(found.attention.q)[1:])

    def _steps(self, parameter: Any) -> list[Any]:
        """From what the model's step reads back to the parameter."""

        def source(node: Any) -> Node | None:
            uncast = cast_source(node)
            is_exact = uncast and dtype_of(node) in self.dtypes and dtype_of(uncast) in self.dtypes
            return uncast if is_exact else _transposed(node)

        return chain(parameter, source)

    def _parameters(self) -> list[Any]:
        found = self.found
        norms = [(each.weight, each.bias) for each in (found.in_norm, found.out_norm)]
        products = [(part.product.weight, part.bias) for part in found.parts]
        tables = found.attention.position_bias, found.attention.time_bias
        pairs = [*norms, *products, tables, (found.output.weight, found.out_bias)]
        return [each for pair in pairs for each in pair if each is not None]

    def _parameter(self, builder: Builder, node: Any, transpose: bool = False) -> Any:
        if node is None:
            return None
        *steps, source = self._steps(node)
        if dtype_of(source) != self.inner:
            source = builder.cast(source, accumulation_dtype(self.inner))
        turns = transpose + sum(_transposed(each) is not None for each in steps)
        return builder.call("t", source) if turns % 2 else source

    def _vector(self, builder: Builder, node: Any) -> Any:
        vector = self._parameter(builder, node)
        is_flat = vector is None or example(vector).dim() == 1
        return vector if is_flat else builder.call("flatten", vector)

    def _weight(self, builder: Builder, product: Product) -> Node:
        return self._parameter(builder, product.weight, product.is_transposed)

    def _in_order(self, builder: Builder, wholes: Sequence[Any]) -> Any:
        """The columns of u, v, q and k, however the model orders them or spreads them."""
        pieces = [
            builder.call("narrow", whole, -1, part.columns.start, part.columns.width)
            for part, whole in zip(self.found.parts, wholes, strict=True)
        ]
        return builder.call(torch.cat, pieces, -1)

    def _projection(self, builder: Builder) -> dict[str, Any]:
        parts = self.found.parts
        if _are_one_run(parts):
            weight, bias = self._weight(builder, parts[0].product), parts[0].bias
            return {"in_weight": weight, "in_bias": self._vector(builder, bias)}
        weight = self._in_order(builder, [self._weight(builder, part.product) for part in parts])
        biases = [self._vector(builder, part.bias) for part in parts]
        return {"in_weight": weight, "in_bias": biases[0] and self._in_order(builder, biases)}

    def _of_out_norm(self, builder: Builder, node: Any) -> Any:
        vector, found = self._vector(builder, node), self.found
        # A layer norm of each head has the same parameters for all heads.
        is_shared = vector and found.per_head_norm and found.out_norm.groups is None
        return builder.call("repeat", vector, self.heads) if is_shared else vector

    def build(self, builder: Builder) -> Sequence[Node]:
        found, attention = self.found, self.found.attention
        call = builder.run(
            Layer,
            x=builder.cast(found.x, self.rows),
            **self._projection(builder),
            out_weight=self._weight(builder, found.output),
            out_bias=self._vector(builder, found.out_bias),
            in_norm_weight=self._vector(builder, found.in_norm.weight),
            in_norm_bias=self._vector(builder, found.in_norm.bias),
            out_norm_weight=self._of_out_norm(builder, found.out_norm.weight),
            out_norm_bias=self._of_out_norm(builder, found.out_norm.bias),
            position_bias=self._parameter(builder, attention.position_bias),
            time_bias=self._parameter(builder, attention.time_bias),
            **{name: getattr(attention, name) for name in (*_SHARED_TENSORS, *_SHARED_OPTIONS)},
            heads=self.heads,
            head_size=self.head_size,
            production=found.production,
            concat=found.concat,
            per_head_norm=found.per_head_norm,
            eps=float(found.in_norm.eps),
            dropout_ratio=found.dropout_ratio,
            recompute=builder.recompute,
            clears_spare_rows=False,
            inner_dtype=None if self.inner == self.rows else self.inner,
            seed=None,
        )
        return [builder.cast(builder.parts(1, call)[0], dtype_of(found.result))]

    def _wrong_precision(self, steps: set[Node]) -> str | None:
        """The layer's products and attention have one dtype, and its other steps are wider."""
        found, inner = self.found, dtype_name(self.inner)
        if self.inner != self.rows and (self.inner not in HALVES or self.rows != torch.float32):
            return f"its attention is in {inner}, and its residual in {dtype_name(self.rows)}"
        products = [found.output.step, *(part.product.step for part in found.parts)]
        for step in sorted(filter(is_float, steps)):
            if dtype_of(step) not in ({self.inner} if step in products else self.dtypes):
                return f"{mention(step)} is in {dtype_name(dtype_of(step))}, and not in {inner}"
        return None

    def rewrite(self) -> Rewrite:
        found, chains = self.found, [self._steps(each) for each in self._parameters()]
        shared = [getattr(found.attention, name) for name in _SHARED_TENSORS]
        reads = list(dict.fromkeys([found.x, *(steps[-1] for steps in chains), *shared]))
        rewrite = Rewrite("hstu_layer", [found.result], reads, self.build)
        # Other layers may share a parameter's cast.
        rewrite.repeats = [step for steps in chains for step in steps[:-1]]
        rewrite.draws = found.dropout_ratio > 0
        rewrite.mismatch = self._wrong_precision(rewrite.covered)
        return rewrite


def _are_one_run(parts: Sequence[Part]) -> bool:
    """Whether they are all the columns of one product, in the layer's order."""
    whole = parts[0].columns.whole
    starts = [part.columns.start for part in parts]
    ends = list(itertools.accumulate(part.columns.width for part in parts))
    is_one = all(part.columns.whole is whole for part in parts)
    return is_one and [*starts, width_of(whole)] == [0, *ends]


@once
def _layer_or_reason(node: Node) -> Found | str | None:
    try:
        return layer_around(node)
    except NoLayer as reason:
        return str(reason)


def _layers(node: Node) -> Iterator[Rewrite]:
    if isinstance(found := _layer_or_reason(node), Found):
        yield _Call(found).rewrite()


def _near_miss(node: Node) -> str | None:
    return reason if isinstance(reason := _layer_or_reason(node), str) else None


PATTERNS = [Pattern(("hstu_layer",), _layers, Stage.LAYERS, near_miss=_near_miss)]
