"""Says which step keeps a softmax of looked-up dots from being fusegrad's sampled softmax."""

from typing import Any

from torch.fx import Node

from ..._graph.memo import from_first_node
from ..._graph.source import mention
from ..._graph.spellings import VIEWS, is_pointwise, name_of, operands, read, sole_reader, subject
from ..._graph.values import is_float, is_last_dim, is_tensor
from ..embedding_dot.patterns import looked_up_dots
from .recognition import Logits, before_flattening, candidates_in, joined, peeled, row_losses

_SOFTMAXES = ("log_softmax", "logsumexp", "cross_entropy")
_STEPS = (*VIEWS, "cast", "cat", "masked_fill", "where", "contiguous", "dropout")


def _is_dots(node: Any) -> bool:
    return next(looked_up_dots(node), None) is not None


@from_first_node
def _comes_from_dots(node: Node) -> bool:
    """Whether only steps on single elements lie between it and a lookup's dots."""
    if not is_float(node):
        return False
    is_step = name_of(node) in _STEPS or is_pointwise(node)
    return _is_dots(node) or (is_step and any(map(_comes_from_dots, operands(node))))


def _foreign_step(step: Node) -> str:
    if name_of(step) in ("masked_fill", "where"):
        return f"{mention(step)} does not fill in the constant `-inf`, once, under a whole mask"
    if name_of(step) in ("add", "sub"):
        return f"{mention(step)} adds a term to the logits, such as a log-Q correction"
    if name_of(step) in ("mul", "div"):
        return f"{mention(step)} scales the logits by something other than one positive number"
    return f"{mention(step)} lies between the dots and the softmax"


def _wrong_logits(rows: Node) -> str | None:
    if candidates_in(rows):
        return None
    whole = peeled(Logits(rows))
    parts = [peeled(Logits(each)) for each in joined(whole.dots) or ()] or [whole]
    for part in parts:
        if not _is_dots(part.dots):
            return _foreign_step(part.dots)
    if all(each.mask is None for each in (whole, *parts)):
        return "it has no mask that leaves out a negative which equals its positive"
    if parts[0].scalings != parts[-1].scalings:
        return f"the parts of {mention(whole.dots)} have different temperatures"
    mask = next(each.mask for each in (whole, *parts) if each.mask is not None)
    return (
        f"the mask from {mention(mask)} is not `negatives == positives`, "
        "or the positive and its negatives do not share their query and table"
    )


def _wrong_reduction(softmax: Node) -> str:
    """Follows the rows' losses to the step that is not their mean."""
    last = softmax
    while (step := sole_reader(last)) and row_losses(step):
        last = step
    if not row_losses(last):
        if name_of(softmax) == "cross_entropy":
            return f"{mention(softmax)} is not a plain mean against targets made by `zeros`"
        return f"what follows {mention(softmax)} is not the loss of the first column alone"
    while step and name_of(step) in ("mul", "neg", "sum"):
        last, step = step, sole_reader(step)
    if name_of(step) == "div" and step:
        return f"{mention(step)} does not divide by the plain sum of the weights, as a guarded mean"
    culprit = step if step and is_tensor(step) else last
    return f"{mention(culprit)} does not take the mean of the rows' losses"


def near_miss(node: Node) -> str | None:
    """For a node that no sampled softmax covers: why not, if it looks like the softmax of one."""
    name = name_of(node)
    if name not in _SOFTMAXES or not _comes_from_dots(logits := subject(node)):
        return None
    call = read(node, name)
    if not call or (name != "cross_entropy" and not is_last_dim(call.dim, logits)):
        return f"{mention(node)} is not a plain softmax over the last dimension"
    return _wrong_logits(before_flattening(logits)) or _wrong_reduction(node)
