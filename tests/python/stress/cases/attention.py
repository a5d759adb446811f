"""HSTU's attention, and the layer around it."""

import functools
import itertools
import math

import attending
import oracle
import torch

import fusegrad
from ops.attention import PLANS

from ..case import Case, on_tensor_cores


@functools.cache
def _usual_edges():
    return fusegrad.time_edges(attending.logarithmic, 128)


def _head_size(draw):
    return draw.one_of(32, 64, 128, draw.size(256, least=1), draw.size(64, least=1))


def _lengths(draw, heads):
    """As many pairs as the budget has elements, or four times as many in a small case."""
    pairs = max(draw.budget // 2, 2**15) // heads
    count = draw.size(min(300, draw.budget // 2048), least=1)
    return draw.lengths(count, draw.size(math.isqrt(pairs // count), least=1))


def _broadcast(draw, shape):
    sizes = [draw.one_of(size, size, 1) for size in shape]
    return sizes[draw.one_of(0, 0, 1, 2, 4) :]


def _rules(draw, lengths, length):
    options = {
        "causal": draw.chance(0.75),
        "window": draw.one_of(0, 0, 0, draw.size(length + 1), 2**31 - 1),
        "context": draw.one_of(0, 0, 0, 1, draw.size(length + 1)),
        "scale": draw.one_of(None, None, 0.3),
    }
    if draw.chance(0.4):
        options["targets"] = draw.integers([draw.random.randint(0, each) for each in lengths])
    if draw.chance(0.15):
        shape = _broadcast(draw, (len(lengths), 1, length, length))
        options["mask"] = draw.spaced(torch.rand(shape) > 0.3)
    return options


def _tables(draw, rows, length, heads):
    options, columns = {}, draw.one_of((), (), (heads,))
    if draw.chance(0.4):
        entries = 2 * (length + draw.one_of(0, 0, 2)) - 1
        options["position_bias"] = draw.leaf((entries, *columns), draw.beside())
    if draw.chance(0.4):
        some = (torch.rand(draw.size(200)) * 18).exp().long().sort().values
        edges = draw.one_of(_usual_edges(), some)
        gaps = (torch.rand(rows) * 12).exp().long()
        times = 1_700_000_000 + (gaps.cumsum(-1) if draw.chance(0.7) else gaps)
        options |= {"time_edges": edges, "times": draw.spaced(times)}
        options["time_bias"] = draw.leaf((len(edges) + 1, *columns), draw.beside())
        options["query_times"] = draw.one_of(None, times.roll(-1, -1), times.flip(-1))
    return options


def hstu_attention(draw):
    heads, size = draw.one_of(1, 2, 3, 4), _head_size(draw)
    lengths = _lengths(draw, heads)
    length = max(*lengths, 1) + draw.one_of(0, 0, 3)
    if draw.chance(0.25):
        lengths, rows, jagged = [length] * len(lengths), (len(lengths), length), ()
    else:
        edges = list(itertools.accumulate(lengths, initial=0))
        rows, jagged = (edges[-1] + draw.one_of(0, 0, 5),), (draw.integers(edges), length)
    sizes = size, size, draw.one_of(size, size, _head_size(draw))
    options = _rules(draw, lengths, length) | _tables(draw, rows, length, heads)
    options |= {"alpha": size**-0.5, "clamp_gaps": "times" in options and draw.chance(0.3)}
    if draw.chance(0.25):
        shape = _broadcast(draw, (len(lengths), heads, length, length))
        options["bias"] = draw.leaf(shape, draw.beside())
    arguments = *(draw.leaf((*rows, heads, each)) for each in sizes), *jagged
    case = Case(fusegrad.hstu_attention, oracle.hstu_attention, arguments, options)
    return on_tensor_cores(draw, case._replace(route=draw.route(PLANS)), length)


def hstu_layer(draw):
    heads = draw.one_of(1, 2, 3)
    lengths = _lengths(draw, 4 * heads)
    length, edges = max(*lengths, 1), list(itertools.accumulate(lengths, initial=0))
    rows, most = edges[-1] + draw.one_of(0, 0, 5), 32 if draw.budget < 2**17 else 128
    size, width = draw.size(most, least=1), draw.size(2 * most, least=1)
    values = heads * draw.one_of(size, size, draw.size(most, least=1))
    columns, concat, per_head = 2 * (values + heads * size), draw.chance(0.5), draw.chance(0.3)
    gated = values * (3 if concat else 1)
    options = _rules(draw, lengths, length) | _tables(draw, (rows,), length, heads) | draw.dropout()
    options |= {"style": draw.one_of("research", "production"), "alpha": size**-0.5}
    options |= {"concat": concat, "per_head_norm": per_head, "recompute": draw.chance(0.4)}
    # A small one lets a row's norm magnify roundings of 16 bits until they are no longer small.
    options["eps"] = draw.one_of(0.5, 0.05 if draw.dtype.itemsize == 2 else 1e-3)
    outer = draw.one_of(values, heads) if per_head else values
    sizes = {"in_bias": columns, "in_norm_weight": width, "in_norm_bias": width}
    sizes |= {"out_bias": width, "out_norm_weight": outer, "out_norm_bias": outer}
    options |= {name: draw.parameter([each], 0.7) for name, each in sizes.items()}
    weights = [
        draw.leaf(shape, draw.beside(), shape[0] ** -0.5)
        for shape in ((width, columns), (gated, width))
    ]
    if weights[0].stride(0) == 0:
        # Equal rows project a centred row to nothing but its rounding errors.
        weights[0] = draw.values((width, columns), weights[0].dtype, width**-0.5).requires_grad_()
    arguments = draw.leaf((rows, width)), draw.integers(edges), length, *weights, heads, size
    # Between the layer's steps, values have the dtype of `x`.
    case = Case(fusegrad.hstu_layer, oracle.hstu_layer, arguments, options, draw.route(PLANS))
    case = case._replace(narrowing=torch.finfo(draw.dtype).eps)
    return on_tensor_cores(draw, case, max(rows, columns, gated, width))


MAKERS = {each.__name__: each for each in (hstu_attention, hstu_layer)}
