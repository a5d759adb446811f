"""Recognises the steps of an HSTU layer around a call of its attention."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

from torch.fx import Node

from ..._graph.source import mention
from ..._graph.spellings import (
    cast_source,
    dropout_at,
    either_way,
    name_of,
    operands,
    read,
    sole_reader,
    unwidened,
    value_readers,
)
from ..._graph.values import (
    equal_sizes,
    example,
    has_shape,
    is_float,
    is_last_dim,
    shape_of,
)
from ..attention import Attention
from ..layer_norm.recognition import Norm, norm_at
from .columns import (
    Columns,
    Product,
    chain,
    columns_of,
    fixed,
    has_varying_width,
    plain,
    product_at,
    same_rows,
)

# No layer has more steps from its attention to its output product, or from a norm to its end.
_MOST_STEPS_TO_PRODUCT, _MOST_STEPS_IN_NORM = 48, 6


class NoLayer(Exception):
    """Says which step differs from the layer's."""


class Part(NamedTuple):
    """One of u, v, q and k. The bias is its product's."""

    columns: Columns
    product: Product
    bias: Node | None


@dataclass(frozen=True)
class Found:
    # An `Attention` whose arguments are nodes.
    attention: Any
    x: Node
    in_norm: Norm
    parts: list[Part]
    out_norm: Norm
    per_head_norm: bool
    production: bool
    concat: bool
    dropout_ratio: float
    output: Product
    out_bias: Node | None
    result: Node


def _is_bias(node: Any, product: Product) -> bool:
    width = shape_of(product.step)[-1]
    return has_shape(node, [width]) or has_shape(node, [1, width])


def _projection(node: Node) -> tuple[Product, Node | None] | None:
    """A product and its bias."""
    if product := product_at(node):
        fits = product.added is None or _is_bias(product.added, product)
        return (product, product.added) if fits else None
    for first, bias in either_way(node, "add"):
        product = product_at(chain(first, cast_source)[-1])
        if product and product.added is None and _is_bias(bias, product):
            return product, bias
    return None


def _part(name: str, node: Node) -> Part:
    columns = columns_of(node)
    if has_varying_width(columns.whole):
        raise NoLayer(f"the width of the projection that gives {name} may vary")
    if (projection := _projection(columns.whole)) is None:
        raise NoLayer(f"{name} comes from {mention(columns.whole)}, and not from a product")
    return Part(columns, *projection)


def _norm_giving(node: Any) -> Norm | None:
    """The layer norm of which `node` is the result, a cast or a reshape."""
    results, level = chain(node, same_rows), [node]
    for _ in range(len(results) + _MOST_STEPS_IN_NORM):
        level = [each for each in level if is_float(each)]
        for norm in map(norm_at, level):
            if norm and norm.result in results:
                return norm
        steps = [each for each in level if name_of(each) in ("add", "mul") or same_rows(each)]
        level = list(dict.fromkeys(source for each in steps for source in operands(each)))
    return None


def _checked(norm: Norm) -> Norm:
    if norm.mismatch or norm.rms:
        raise NoLayer(norm.mismatch or f"{mention(norm.result)} is an RMS norm")
    return norm


def _output_product(attention: Node) -> Product | None:
    """The first product that its result leads to."""
    reached = [attention]
    for node in reached:
        for user in value_readers(node):
            if (product := product_at(user)) and product.rows is node:
                return product
            if user not in reached and len(reached) < _MOST_STEPS_TO_PRODUCT:
                reached.append(user)
    return None


def _later_terms(output: Product) -> Iterator[tuple[Node, Any]]:
    """The product, and then each cast and sum, with the term that it adds."""
    node = output.step
    yield node, output.added
    while user := sole_reader(node):
        terms = [other for first, other in either_way(user, "add") if first is node is not other]
        if not terms and cast_source(user) is not node:
            return
        node = user
        yield node, terms[0] if terms else None


def _ending(output: Product, norm: Norm) -> tuple[Node, Node | None, Node]:
    """The layer's input, the output's bias and the layer's result."""
    x = result = bias = None
    source = norm.x
    # A cast that feeds both the norm and the residual may be the result of the layer before.
    if (wider := sole_reader(source)) and unwidened(wider) is source:
        source = wider
    for step, term in _later_terms(output):
        shared = [each for each in chain(source, cast_source) if each in chain(term, cast_source)]
        if x is None and shared:
            x = shared[0]
        elif bias is None and _is_bias(term, output):
            bias = term
        elif term is not None:
            break
        elif x is None or example(step).dtype != example(x).dtype:
            continue
        result = step
    if x is None or result is None or not has_shape(result, shape_of(x)):
        raise NoLayer(f"the layer's input is not added to the result of {mention(output.step)}")
    return x, bias, result


def _is_per_head(norm: Norm, heads: int, value_size: int) -> bool:
    shape = shape_of(norm.x)
    size = fixed(math.prod(shape[-norm.rank :]) // (norm.groups or 1))
    if norm.rank < len(shape) and size in (value_size, heads * value_size):
        if norm.groups is not None and norm.groups != heads:
            raise NoLayer(f"{mention(norm.result)} has not one group for each head")
        return norm.groups is not None or size != heads * value_size
    raise NoLayer(f"{mention(norm.result)} normalises neither whole rows nor heads")


def _gate(node: Node, attention: Node) -> tuple[Node, Norm]:
    """u and the norm, if `node` is their product."""
    for u, normed in either_way(plain(node), "mul"):
        norm = _norm_giving(normed)
        if norm and plain(norm.x) is attention and has_shape(u, shape_of(normed)):
            return u, _checked(norm)
    raise NoLayer(f"{mention(plain(node))} is not u times the norm of the attention's result")


def _joined(node: Node) -> list[Node]:
    """The three pieces that it concatenates, or itself."""
    if (call := read(node, "cat")) is None:
        return [node]
    is_three = isinstance(call.tensors, (tuple, list)) and len(call.tensors) == 3
    if not (is_three and example(node).dim() == 2 and is_last_dim(call.dim, node)):
        raise NoLayer(f"{mention(node)} does not join three pieces of each row")
    return list(call.tensors)


def _is_production(parts: list[Part]) -> bool:
    u, *others = (part.columns.is_activated for part in parts)
    if not u or len(set(others)) > 1:
        raise NoLayer("SiLU is applied neither to u alone nor to all of u, v, q and k")
    return not others[0]


def _input_norm(parts: list[Part]) -> Norm:
    norms = [_norm_giving(part.product.rows) for part in parts]
    norm = norms[0]
    if norm is None or any(each is not norm for each in norms):
        raise NoLayer("u, v, q and k are not projections of one layer norm")
    if example(norm.x).dim() != 2 or norm.rank != 1 or norm.groups is not None:
        raise NoLayer(f"{mention(norm.result)} does not normalise the rows of a matrix")
    if len({part.bias is None for part in parts}) > 1:
        raise NoLayer("only some of u, v, q and k have a bias")
    return _checked(norm)


def layer_around(node: Node) -> Found | None:
    """None unless `node` is jagged attention between two products. Raises if it is no layer."""
    if node.target is not Attention.kernel.overload or node.kwargs:
        return None
    attention: Any = Attention(*node.args)  # type: ignore[arg-type]
    output = _output_product(node)
    if attention.offsets is None or output is None:
        return None
    if attention.bias is not None:
        raise NoLayer("its attention has a dense bias")
    if attention.clamp_gaps:
        raise NoLayer("its attention clamps the gaps between times")
    heads, value_size, head_size = map(fixed, (*shape_of(node)[1:], shape_of(attention.q)[-1]))
    if None in (heads, value_size, head_size):
        raise NoLayer("the number or the size of its heads may vary")

    gated, ratio = dropout_at(plain(output.rows)) or (output.rows, 0.0)
    *copies, product = _joined(plain(gated))
    u, out_norm = _gate(product, node)
    named = {"u": u, "v": attention.v, "q": attention.q, "k": attention.k}
    parts = [_part(*each) for each in named.items()]
    production, in_norm = _is_production(parts), _input_norm(parts)
    if copies:
        middle = plain(copies[1]) is node if production else _norm_giving(copies[1]) is out_norm
        if not middle or columns_of(copies[0]) != parts[0].columns:
            expected = "[u, a, u * norm(a)]" if production else "[u, norm(a), u * norm(a)]"
            raise NoLayer(f"{mention(plain(gated))} does not join {expected}, as this style does")
    if in_norm.eps != out_norm.eps:
        raise NoLayer(f"its norms have different eps, {in_norm.eps} and {out_norm.eps}")
    if not equal_sizes(shape_of(in_norm.x)[:1], shape_of(product)[:1]):
        raise NoLayer("its attention's result may have other rows than its input")

    x, out_bias, result = _ending(output, in_norm)
    per_head = _is_per_head(out_norm, heads, value_size)
    middle_steps = out_norm, per_head, production, bool(copies), ratio
    return Found(attention, x, in_norm, parts, *middle_steps, output, out_bias, result)
