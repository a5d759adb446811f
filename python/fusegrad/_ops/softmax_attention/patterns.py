"""Frees `scaled_dot_product_attention` from a mask and from copies of heads that it does not need.

With a mask, PyTorch's kernels compute the hidden half of causal attention too.
"""

from collections.abc import Iterator
from typing import Any

import torch
from torch.backends import cuda
from torch.fx import Node
from torch.nn import functional

from ..._graph.evaluation import for_real, is_constant, value_of
from ..._graph.memo import once
from ..._graph.moves import broadcast_source
from ..._graph.reshapes import reshape_source
from ..._graph.rewrite import Builder, Pattern, Rewrite, Stage
from ..._graph.spellings import read
from ..._graph.values import (
    dtype_of,
    equal_sizes,
    example,
    is_float,
    is_literal,
    memory_order,
    shape_of,
)

NAME = "scaled_dot_product_attention"


@once
def _flag_for(mask: Node) -> bool | None:
    """The value of `is_causal` that says all that the mask says, if there is one."""
    if (values := value_of(mask) if is_constant(mask) else None) is None or values.is_meta:
        return None
    with for_real():
        seen = values
        if values.is_floating_point():
            seen = values == 0
            if not (seen | (values <= torch.finfo(values.dtype).min)).all():
                return None
        if seen.all():
            return False
        is_causal = seen.dim() > 1 and torch.equal(seen, torch.ones_like(seen).tril())
        return True if is_causal else None


def _flag_without_mask(call: Any) -> bool | None:
    if call.is_causal is not False or (flag := _flag_for(call.attn_mask)) is None:
        return None
    # A mask that is broadcast is no triangle, and not every kernel has an oblong one.
    lengths = [shape_of(call.query)[-2], shape_of(call.key)[-2]]
    is_square = equal_sizes(lengths, lengths[::-1])
    fits = is_square and equal_sizes(shape_of(call.attn_mask)[-2:], lengths)
    return flag if fits or not flag else None


def _distinct_heads(node: Node) -> Node | None:
    """Of heads that each come several times in a row. It may keep a third dimension of size one."""
    if example(node).dim() != 4:
        return None
    if call := read(node, "repeat_interleave"):
        return (
            call.input if call.dim in (1, -3) and isinstance(example(call.repeats), int) else None
        )
    repeated: Any = reshape_source(node)
    if not (source := broadcast_source(repeated)) or example(repeated).dim() != 5:
        return None
    (batch, _, *rest), (_, groups, times, *_) = shape_of(node), shape_of(repeated)
    keeps_heads_whole = equal_sizes(shape_of(repeated), [batch, groups, times, *rest])
    is_repeat = keeps_heads_whole and equal_sizes(shape_of(source), [batch, groups, 1, *rest])
    return source if is_repeat else None


def _groups_stay_fused(node: Node, inputs: list[Node], is_causal: bool) -> bool:
    """On a GPU, only flash attention and cuDNN take groups. Without them all scores are stored."""
    q, k, v = (example(each).detach().to(dtype_of(node)) for each in inputs)
    k, v = (each.squeeze(2) if each.dim() == 5 else each for each in (k, v))
    if q.dim() != 4 or not equal_sizes([q.size(0), *k.shape[:3]], [k.size(0), *v.shape[:3]]):
        return False
    # One head of queries would be broadcast.
    if not equal_sizes([q.size(1)], [shape_of(node)[1]]):
        return False
    if not q.is_cuda:
        return all(is_literal(each.stride(-1), 1) for each in (k, v))
    # Some GPUs have no backward for wide heads.
    q.requires_grad_(example(node).requires_grad)
    return cuda.can_use_flash_attention(cuda.SDPAParams(q, k, v, None, 0.0, is_causal, True))


def _laid_out_as(builder: Builder, new: Node, old: Node) -> Node:
    """Each of PyTorch's kernels has its own layout."""
    order = memory_order(example(old))
    if memory_order(example(new)) == order:
        return new
    in_order = builder.call("contiguous", builder.call("permute", new, order))
    return builder.call("permute", in_order, [order.index(dim) for dim in range(len(order))])


def _rewrite(node: Node, call: Any, heads: list[Node] | None, is_causal: bool) -> Rewrite:
    def build(builder: Builder) -> list[Node]:
        q, k, v = (builder.cast(each, dtype_of(node)) for each in inputs)
        if heads:
            k, v = (builder.call("squeeze", x, 2) if example(x).dim() == 5 else x for x in (k, v))
        options = {"is_causal": is_causal, "scale": call.scale}
        options["enable_gqa"] = bool(heads) or call.enable_gqa
        attended = builder.call(functional.scaled_dot_product_attention, q, k, v, **options)
        return [_laid_out_as(builder, attended, node)]

    inputs = [call.query, *(heads or (call.key, call.value))]
    reads = [*inputs, call.attn_mask]
    return Rewrite(NAME, [node], reads, build, keeps_layout=True, needs_flash=bool(heads))


def _find(node: Node) -> Iterator[Rewrite]:
    call = read(node, NAME)
    if not (call and is_float(node) and is_literal(call.dropout_p, 0)):
        return
    is_causal = call.is_causal if call.attn_mask is None else _flag_without_mask(call)
    if not isinstance(is_causal, bool):
        return
    k, v = _distinct_heads(call.key), _distinct_heads(call.value)
    if k and v and _groups_stay_fused(node, [call.query, k, v], is_causal):
        yield _rewrite(node, call, [k, v], is_causal)
    if call.attn_mask is not None:
        yield _rewrite(node, call, None, is_causal)


PATTERNS = [Pattern((NAME,), _find, Stage.ATTENTION)]
