"""The rewrite of a whole sampled softmax, whose kernel reads each candidate's row only once."""

import contextlib
from collections.abc import Iterator, Sequence

from torch.fx import Node

from ..._graph.effects import is_pure
from ..._graph.reductions import Reduced, reductions
from ..._graph.reshapes import shaped_as
from ..._graph.rewrite import Builder, NearMiss, Pattern, Rewrite, Stage
from ..._graph.source import mention
from ..._graph.values import dtype_of, example, is_tensor
from ..embedding_dot.rows import leaving_shared_steps
from .arguments import FoundLoss, losses_of
from .near_misses import near_miss
from .recognition.softmaxes import softmax_at


def _mismatch(found: FoundLoss, rewrite: Rewrite) -> str | None:
    if reason := found.candidates.source.lookup.mismatch:
        return reason
    if found.candidates.negatives.scalings and found.dtype.itemsize == 2:
        return "its temperature is not a constant, and would round the 16-bit queries"
    # A constant may have been made from anything, as by a product with zero.
    foreign = min((step for step in rewrite.covered if not is_pure(step)), default=None)
    return f"one of its constants is made from {mention(foreign)}" if foreign else None


def _rewrite(found: FoundLoss, reduced: Reduced) -> Rewrite:
    node, reads = reduced.node, found.reads(reduced)

    def build(builder: Builder) -> Sequence[Node]:
        loss = found.call(builder, reduced)
        loss = loss if reduced.factor == 1 else builder.call("mul", loss, reduced.factor)
        tensors = [each for each in reads if each and is_tensor(each)]
        return [builder.cast(shaped_as(builder, loss, node, tensors), dtype_of(node))]

    def no_gain() -> str | None:
        is_widened = dtype_of(found.candidates.negatives.dots).itemsize < found.dtype.itemsize
        if is_widened and found.candidates.source.dots.is_shared and example(node).is_cuda:
            return (
                "the model's product with its shared negatives is in 16 bits, and ours would not be"
            )
        return found.candidates.source.lookup.needless_copy(found.dtype)

    rewrite = Rewrite("sampled_softmax_loss", [node], reads, build, no_gain=no_gain)
    rewrite.is_sparse = found.candidates.source.lookup.sparse
    rewrite.mismatch = _mismatch(found, rewrite)
    return leaving_shared_steps(rewrite, found.candidates.source.gathered.step)


def _rewrites(node: Node) -> Iterator[Rewrite]:
    """They start at the rows' losses, and reach as far towards their mean as they can."""
    with contextlib.suppress(NearMiss):
        if softmax := softmax_at(node):
            losses = losses_of(softmax)
            first = Reduced(node, softmax.sign, softmax.reduction)
            for reduced in reductions(first, softmax.ignores_rows()):
                yield from (_rewrite(found, reduced) for found in losses)


PATTERNS = [Pattern(("sampled_softmax_loss",), _rewrites, Stage.LOSSES, near_miss=near_miss)]
