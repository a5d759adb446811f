"""Whether a safe rewrite is also faster than what Inductor would make of the same nodes."""

import math
from collections.abc import Sequence

from torch.fx import Node

from .._native import product_speedup
from .effects import Effects
from .memo import from_first_node, from_last_node, once
from .rewrite import Rewrite
from .source import mention
from .spellings import VIEWS, is_pointwise, name_of, readers
from .torch_private import size_seen
from .values import dtype_of, example, is_tensor, shape_of, trains

# A norm's gains on a GPU, in reads or writes of its rows, as measured on an H100.
_GAIN_IN_BACKWARD = 0.5
# From this width on, Inductor's backward no longer holds a row in registers.
_WIDE, _GAIN_IN_WIDE_BACKWARD = 8192, 2.3
# Inductor draws random bits for each element apart, which 16-bit traffic does not hide.
_GAIN_IN_GATE_DROPOUT = 6
_GAIN_IN_RESIDUAL_DROPOUT = {2: 3, 4: 0.5, 8: 0.5}
# A step that can no longer share a kernel writes its result, and the next reads it.
_LOST_FUSION = 2
# Without dropout the gain is slight, and below this many bytes the host's time for a call eats it.
_LEAST_BYTES_SAVED = 2**24
# Inductor's one kernel tests each element against each slice, and keeps up with this many.
_SLICES_AT_FULL_SPEED = 4
# The planner's estimates are rough, and Inductor can fuse the copies around a product.
_PRODUCT_MARGIN = 1.25

_FUSED_BESIDE_POINTWISE = ("cast", "contiguous", "clone", "dropout", "cat", "sum", "mean", "gelu")


@once
def _fuses(node: Node) -> bool:
    """Whether Inductor would compute it inside a neighbour's kernel."""
    name = name_of(node)
    if name is None or not is_tensor(node):
        return False
    if name in VIEWS and is_tensor(node.all_input_nodes[0]):
        # A reshape may have to copy.
        return Effects.storages([node]).isdisjoint(Effects.storages(node.all_input_nodes[:1]))
    return is_pointwise(node) or name in _FUSED_BESIDE_POINTWISE


@from_first_node
def _fused_producer(node: Node) -> Node | None:
    """The step that makes `node`, if its result need not reach memory."""
    if len(readers(node)) != 1:
        return None
    if _fuses(node):
        return node
    is_view = name_of(node) in VIEWS and is_tensor(node.all_input_nodes[0])
    return _fused_producer(node.all_input_nodes[0]) if is_view else None


@from_last_node
def _fused_reader(node: Node) -> Node | None:
    """A step that Inductor would fuse with the making of `node`, and that reads it or a view."""
    found = (
        _fused_reader(user) if name_of(user) in VIEWS else user if _fuses(user) else None
        for user in readers(node)
    )
    return next(filter(None, found), None)


@from_last_node
def _count_readers(node: Node) -> int:
    """Of it and of its views."""
    return sum(_count_readers(user) if name_of(user) in VIEWS else 1 for user in readers(node))


@once
def _training_readers(node: Node) -> list[Node]:
    return [user for user in readers(node) if is_tensor(user) and trains(user)]


def _lost_fusions(rewrite: Rewrite, rows: Sequence[Node]) -> list[str]:
    """The work that Inductor would do inside the norm's kernels, and must do apart beside ours."""
    lost = [mention(producer) for row in rows if (producer := _fused_producer(row))]
    result = rewrite.replaces[-1]
    if fused := _fused_reader(result):
        lost.append(mention(fused))
    elif _count_readers(result) > 1 and trains(result):
        lost.append("the sum of its result's gradients")
    if trains(result) and any(user not in rewrite.covered for user in _training_readers(rows[0])):
        lost.append("the sum of its input's gradients")
    return lost


def norm_shortfall(rewrite: Rewrite, rows: Sequence[Node], casts: int, drops: bool) -> str | None:
    """`rows` are its full-size inputs, and `casts` the passes that it needs only to convert."""
    x, has_backward, gain = rows[0], trains(rewrite.replaces[-1]), 0.0
    on_gpu = example(x).is_cuda
    if not (has_backward or drops) and (on_gpu or rewrite.operator != "layer_norm"):
        return "it needs no gradient, and Inductor's forward is as fast"
    if not on_gpu:
        return None
    if has_backward:
        is_wide = (size_seen(shape_of(x)[-1]) or 0) >= _WIDE
        gain = _GAIN_IN_WIDE_BACKWARD if is_wide else _GAIN_IN_BACKWARD
    if drops and rewrite.operator == "add_norm":
        gain += _GAIN_IN_RESIDUAL_DROPOUT[dtype_of(x).itemsize]
    elif drops:
        gain += _GAIN_IN_GATE_DROPOUT
    lost = _lost_fusions(rewrite, rows) + ["a cast"] * casts
    gain -= _LOST_FUSION * len(lost)
    if gain <= 0:
        return f"Inductor is as fast, because it fuses it with {' and '.join(dict.fromkeys(lost))}"
    size = (size_seen(example(x).numel()) or math.inf) * dtype_of(x).itemsize
    return None if drops or gain * size >= _LEAST_BYTES_SAVED else "it is too small to repay a call"


def slices_shortfall(rewrite: Rewrite, dim: int) -> str | None:
    (base,), views = rewrite.inputs, rewrite.replaces
    # On the CPU, Inductor's loads are slow where a slice ends inside a vector.
    if example(base).is_cpu and dim == example(base).dim() - 1:
        return None
    if fused := base if _fuses(base) else next(filter(None, map(_fused_reader, views)), None):
        return f"Inductor fuses the sum of their gradients with {mention(fused)}"
    if example(base).is_cuda and len(views) <= _SLICES_AT_FULL_SPEED:
        return "Inductor sums so few gradients as fast"
    return None


def product_shortfall(
    result: Node, a: Node, b: Node, bias: Node | None, b_is_transposed: bool
) -> str | None:
    shapes = [[size_seen(size) or 0 for size in shape_of(each)] for each in (a, b)]
    if any(len(shape) < 2 for shape in shapes):
        return "Inductor fuses a product with a vector"
    if any(0 in shape for shape in shapes):
        return "a size is zero, or depends on data"
    wanted = (trains(a) + 2 * trains(b) + 4 * trains(bias)) * trains(result)
    speedup = product_speedup(example(result), shapes[0], shapes[1], b_is_transposed, wanted)
    return None if speedup >= _PRODUCT_MARGIN else "PyTorch's product is expected to be as fast"
