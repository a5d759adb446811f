"""The rules of the operators that index a table."""

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from .._ops.casts import widen
from .._ops.embedding import with_divided_gradient
from .._ops.ids import check_range, occurrences
from .._ops.operator import records_gradients
from .._ops.sampled_softmax import row_losses, weighted_mean
from .boundary import from_local
from .call import Call


def _global_occurrences(call: Call, rows: int) -> Tensor:
    ids = call.to_local(call.given["indices"], ())
    check_range(call.operator.check, "indices", ids, rows)
    return occurrences(ids, rows)


def _look_up_own_rows(call: Call, rows: int) -> Tensor:
    """Zeros for the ids that other ranks hold, so that the ranks' results sum to the lookup."""
    local = call.local
    start, count = call.extent("vocabulary", rows)
    ids = local["indices"].long()
    check_range(call.operator.check, "indices", ids, rows)
    # An id that no rank holds stays out of range, for the kernel to refuse.
    elsewhere = (ids >= 0) & (ids < rows) & ((ids < start) | (ids >= start + count))
    local["indices"] = (ids - start).masked_fill(elsewhere, 0).masked_fill(ids >= rows, -1)
    padding = local["padding_idx"] - start
    local["padding_idx"] = padding if 0 <= padding < count else -1
    if count == 0:
        local["weight"] = functional.pad(local["weight"], (0, 0, 0, 1))
    return call.run_locally()[0].masked_fill(elsewhere[..., None], 0)


def _embedding(call: Call) -> Any:
    call.infer()
    weight, positions = call.given["weight"], range(call.given["indices"].dim())
    trains = records_gradients([weight])
    if trains and call.given["sparse"]:
        raise call.operator.check.error("sparse must be False for a DTensor, but is True")
    call.split(
        {"weight": ("vocabulary", "column"), "indices": positions},
        [(*positions, "column")],
        unsaved=("weight",),
    )
    ids, rows = call.local["indices"], weight.shape[0]
    # A kernel would count only the ids that it sees.
    sees_all = all(label in (None, "column") for label in call.splits)
    counts_here = trains and call.given["scale_grad_by_freq"] and not sees_all
    call.local["scale_grad_by_freq"] &= sees_all
    found = _look_up_own_rows(call, rows) if "vocabulary" in call.splits else call.run_locally()[0]
    if counts_here:
        counts = torch.embedding(_global_occurrences(call, rows), ids)
        found = with_divided_gradient(widen(found), counts).to(found.dtype)
    return call.output(0, found)


def _embedding_dense_backward(call: Call) -> Any:
    call.infer()
    positions = range(call.given["indices"].dim())
    call.split(
        {"grad": (*positions, "column"), "indices": positions},
        [(None, "column")],
        unsaved=("grad",),
    )
    if not call.given["scale_grad_by_freq"] or not any(each in positions for each in call.splits):
        return call.run()
    call.local.update(grad=widen(call.local["grad"]), scale_grad_by_freq=False)
    counts = _global_occurrences(call, call.given["num_weights"]).clamp(min=1)
    return call.output(0, (call.run_locally()[0] / counts).to(call.outputs[0].dtype))


def _embedding_dot(call: Call) -> Any:
    call.infer()
    dots = ("query", "candidate")
    scales = dots if call.given["normalize"] else ()
    call.split({"queries": ("query",), "indices": dots}, [dots, scales])
    return call.run()


def _sampled_softmax(call: Call) -> Any:
    """The fused kernel's mean is 0/0 on a shard with no weight, so this sums the rows' losses."""
    _, *saved = call.infer()
    by_query = dict.fromkeys(("queries", "positives", "negatives", "weights"), ("query",))
    call.split(by_query, [()] * len(call.outputs))
    queries, weight, positives, negatives, weights, *options, _, eps = call.local.values()
    losses = row_losses(queries, weight, positives, negatives, weights, *options, eps).losses
    weights = torch.ones_like(losses) if weights is None else weights
    terms = torch.stack([(losses * weights).sum(), weights.sum()])
    layout, whole = call.output_layout(terms.shape, ()), call.whole(terms.shape)
    sums = from_local(terms, layout, whole.values, call.watched)
    # The other outputs serve only the fused backward, which does not run.
    omitted = [queries.new_empty(0, dtype=each.dtype) for each in saved]
    return weighted_mean(sums[0], sums[1]), *[
        from_local(each, call.whole(each.shape)) for each in omitted
    ]


RULES = {
    "embedding_forward": _embedding,
    "embedding_dense_backward": _embedding_dense_backward,
    "embedding_dot_forward": _embedding_dot,
    "sampled_softmax_forward": _sampled_softmax,
}
