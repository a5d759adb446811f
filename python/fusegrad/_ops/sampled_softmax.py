"""The cross-entropy of a positive row of a table against sampled negative ones."""

from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.compiler import is_compiling
from torch.nn import functional

from .._routing import needs_formula
from .._torch_private import transforms_active
from .casts import widen
from .checks import Check, accumulation_dtype
from .embedding_dot import (
    check_candidates,
    check_factors,
    dot_backward,
    dot_forward,
    empty_gradients,
    empty_scales,
    factor_gradients,
    in_one_dtype,
)
from .ids import ID_DTYPES, check_range, padding_row
from .operator import Node, Operator, records_gradients

_check = Check("sampled_softmax_loss")
_OPTIONS = "bool normalize=False, SymInt padding_idx=-1"
# What `candidates` holds for a query of weight 0.
_IGNORED = -1


def _fake_forward(queries: Tensor, weight: Tensor, *arguments: Any) -> tuple[Tensor, ...]:
    positives, negatives, weights, temperature, normalize, padding_idx, of_queries, eps = arguments
    wide, count = accumulation_dtype(queries.dtype), queries.shape[:1]
    check_factors(_check, queries, weight, padding_idx)
    check_candidates(_check, "negatives", negatives, queries)
    _check.device("positives", positives, queries)
    _check.shape("positives", positives, count)
    _check.dtype("positives", positives, negatives.dtype, negatives.dtype)
    if weights is not None:
        _check.matches("weights", weights, queries.new_empty(count, dtype=wide))
    _check.eps(eps)
    if not temperature > 0:
        raise _check.error(f"temperature must be positive, but is {temperature:g}")
    candidates = negatives.new_empty(negatives.shape[0], negatives.shape[1] + 1)
    return (
        queries.new_empty((), dtype=wide),
        candidates,
        queries.new_empty(candidates.shape, dtype=wide),
        empty_scales(queries, candidates, normalize),
        queries.new_empty(queries.shape if of_queries else 0, dtype=wide),
    )


def _log_probabilities(
    queries: Tensor, weight: Tensor, candidates: Tensor, *options: Any
) -> tuple[Tensor, Tensor]:
    """Of each candidate; and the rows' scales."""
    temperature, normalize, padding_idx, eps = options
    dots, scales = dot_forward(queries, weight, candidates, normalize, eps, padding_idx, True)
    left_out = functional.pad(candidates[:, 1:] == candidates[:, :1], (1, 0))
    return (dots / temperature).masked_fill(left_out, -torch.inf).log_softmax(1), scales


def _stand_ins(queries: Tensor, candidates: Tensor, ignored: Tensor) -> tuple[Tensor, Tensor]:
    """With harmless values in the `ignored` rows: a query of zeros, and an id that others read."""
    ignored = ignored[:, None]
    read = functional.pad(candidates[:, :1].masked_fill(ignored, 0), (0, 0, 0, 1)).amax()
    return queries.masked_fill(ignored, 0), torch.where(ignored, read, candidates)


def _slopes(log_probabilities: Tensor, weights: Tensor | None, temperature: float) -> Tensor:
    negative = log_probabilities[:, 1:].exp()
    # The positive's probability less one, without the cancellation.
    slopes = torch.cat([-negative.sum(1, keepdim=True), negative], 1) / temperature
    if weights is None:
        return slopes / slopes.shape[0]
    return slopes * (weights / weights.sum()).masked_fill(weights == 0, 0)[:, None]


def _unusable(queries: Tensor, weight: Tensor, candidates: Tensor, *options: Any) -> Tensor:
    """Which rows have an id outside the table, or a loss that is not finite."""
    outside = ((candidates < 0) | (candidates.long() >= weight.shape[0])).any(1)
    queries, candidates = _stand_ins(queries.detach(), candidates, outside)
    losses = _log_probabilities(queries, weight.detach(), candidates, *options)[0][:, 0]
    return outside | ~losses.isfinite()


class RowLosses(NamedTuple):
    """`queries` and `candidates` are those that were read, with stand-ins for the ignored."""

    losses: Tensor
    queries: Tensor
    candidates: Tensor
    log_probabilities: Tensor
    scales: Tensor


def row_losses(queries: Tensor, weight: Tensor, *arguments: Any) -> RowLosses:
    """Each query's loss, which is 0 if it is ignored."""
    positives, negatives, weights, *options = arguments
    candidates = torch.cat([positives[:, None], negatives], 1)
    ignored = None if weights is None else weights == 0
    counted = candidates if ignored is None else candidates.masked_fill(ignored[:, None], 0)
    check_range(_check, "positives", counted[:, 0], weight.shape[0])
    check_range(_check, "negatives", counted[:, 1:], weight.shape[0])
    if ignored is not None:
        # The derivative by a weight of 0 is still its query's loss, if that has one.
        if records_gradients([weights]) or transforms_active():
            ignored = ignored & _unusable(queries, weight, candidates, *options)
        queries, candidates = _stand_ins(queries, candidates, ignored)
    log_probabilities, scales = _log_probabilities(queries, weight, candidates, *options)
    losses = -log_probabilities[:, 0]
    losses = losses if ignored is None else losses.masked_fill(ignored, 0)
    return RowLosses(losses, queries, candidates, log_probabilities, scales)


def weighted_mean(weighted_sum: Tensor, total_weight: Tensor) -> Tensor:
    """Of nothing it is NaN, with zero gradients, as in `cross_entropy`."""
    is_empty = (total_weight == 0) & (weighted_sum == 0)
    return (weighted_sum / total_weight.masked_fill(is_empty, 1)).masked_fill(is_empty, torch.nan)


def _forward_formula(queries: Tensor, weight: Tensor, *arguments: Any) -> tuple[Tensor, ...]:
    """Also the way to a gradient for `weights`; the dots then still come from their kernels."""
    positives, negatives, weights, *options, of_queries, eps = arguments
    *_, query_slopes = _fake_forward(queries, weight, *arguments)
    losses, queries, candidates, log_probabilities, scales = row_losses(
        queries, weight, positives, negatives, weights, *options, eps
    )
    temperature, normalize, padding_idx = options
    slopes = _slopes(log_probabilities, weights, temperature).detach()
    if of_queries:
        factors = widen(queries.detach()), widen(weight.detach())
        query_slopes, _ = dot_backward(
            slopes, *factors, candidates, scales, normalize, eps, padding_idx, 1
        )
    if weights is None:
        return losses.mean(), candidates, slopes, scales, query_slopes
    ignored = weights[:, None] == 0
    return (
        weighted_mean((losses * weights).sum(), weights.sum()),
        candidates.masked_fill(ignored, _IGNORED),
        slopes,
        scales.masked_fill(ignored, 0) if normalize else scales,
        query_slopes,
    )


def _fake_backward(d_loss: Tensor, *arguments: Any) -> tuple[Tensor, Tensor]:
    queries, weight, candidates, slopes, scales, query_slopes, *options = arguments
    normalize, padding_idx, wanted, eps = options
    _check.eps(eps)
    check_factors(_check, queries, weight, padding_idx)
    check_candidates(_check, "candidates", candidates, queries)
    like_slopes = queries.new_empty(candidates.shape, dtype=accumulation_dtype(queries.dtype))
    _check.all_match(
        {"d_loss": d_loss, "slopes": slopes, "scales": scales},
        (like_slopes.new_empty(()), like_slopes, empty_scales(queries, candidates, normalize)),
    )
    # The rank first: comparing shapes would ask whether T is 0, which may depend on data.
    if query_slopes.dim() != 1 or query_slopes.shape[0] != 0:
        _check.matches("query_slopes", query_slopes, like_slopes.new_empty(queries.shape))
    return empty_gradients(queries, weight, wanted)


def _backward_formula(d_loss: Tensor, *arguments: Any) -> tuple[Tensor, Tensor]:
    _fake_backward(d_loss, *arguments)
    queries, weight, candidates, slopes, scales, _, normalize, padding_idx, wanted, eps = arguments
    queries, candidates = _stand_ins(queries, candidates, candidates[:, 0] == _IGNORED)
    return dot_backward(
        d_loss * slopes, queries, weight, candidates, scales, normalize, eps, padding_idx, wanted
    )


class SampledSoftmax(Node):
    inputs = 2

    @staticmethod
    def forward(ctx: Any, *arguments: Any) -> Tensor:
        queries, weight, ((_, _, weights, *options, _, eps), (loss, *saved)) = arguments
        ctx.options = *options, eps
        ctx.save_for_backward(queries, weight, *saved, weights)
        ctx.set_materialize_grads(False)
        return loss

    @staticmethod
    def backward(ctx: Any, d_loss: Tensor | None) -> tuple[Tensor | None, ...]:
        if d_loss is None:
            return None, None, None
        queries, weight, candidates, slopes, *saved, weights = ctx.saved_tensors
        temperature, *options, eps = ctx.options
        if torch.is_grad_enabled():
            # The kernel's slopes have no history, and the next order needs theirs.
            rows, ids = _stand_ins(queries, candidates, candidates[:, 0] == _IGNORED)
            log_probabilities, _ = _log_probabilities(rows, weight, ids, *ctx.options)
            slopes = _slopes(log_probabilities, weights, temperature)
        of_queries, of_weight, _ = ctx.needs_input_grad
        arguments = (d_loss, queries, weight, candidates, slopes, *saved, *options)
        return *factor_gradients(_backward, of_queries, of_weight, *arguments, after=(eps,)), None


def _trains_weights(*arguments: Any) -> bool:
    weights = arguments[4]
    return weights is not None and weights.requires_grad


_forward = Operator(
    "sampled_softmax_forward(Tensor queries, Tensor weight, Tensor positives, Tensor negatives, "
    f"Tensor? weights, float temperature=1., {_OPTIONS}, bool differentiates_queries=False, "
    "float eps=1e-06) "
    "-> (Tensor loss, Tensor candidates, Tensor slopes, Tensor scales, Tensor query_slopes)",
    fake=_fake_forward,
    formula=_forward_formula,
    node=SampledSoftmax,
    unless=_trains_weights,
)
_backward = Operator(
    "sampled_softmax_backward(Tensor d_loss, Tensor queries, Tensor weight, Tensor candidates, "
    f"Tensor slopes, Tensor scales, Tensor query_slopes, {_OPTIONS}, int wanted=3, "
    "float eps=1e-06) -> (Tensor d_queries, Tensor d_weight)",
    fake=_fake_backward,
    formula=_backward_formula,
)


def sampled_softmax_loss(
    queries: Tensor,
    weight: Tensor,
    positives: Tensor,
    negatives: Tensor,
    *,
    temperature: float = 1.0,
    normalize: bool = False,
    weights: Tensor | None = None,
    padding_idx: int | None = None,
    eps: float = 1e-6,
) -> Tensor:
    """The cross-entropy of `positives [T]` against `negatives [T, N]`, both rows of `weight`.

    The logits are `embedding_dot(queries, weight, ...) / temperature`, and a negative equal to its
    positive is left out. The result is the mean over T, weighted by `weights [T]` if given, in
    float32 (float64 for float64 input). A query of weight 0 plays no part, whatever it or its ids
    hold. Nothing of size T×N×D is allocated.
    """
    queries, weight = in_one_dtype(_check, queries, weight)
    _check.tensor("positives", positives)
    _check.tensor("negatives", negatives)
    for name, value in (("temperature", temperature), ("eps", eps)):
        if not isinstance(value, float):
            _check.number(name, value)
    if positives.dtype != negatives.dtype:
        _check.dtype("positives", positives, *ID_DTYPES)
        _check.dtype("negatives", negatives, *ID_DTYPES)
        _check.storages(positives=positives, negatives=negatives)
        positives, negatives = positives.long(), negatives.long()
    if weights is not None:
        _check.tensor("weights", weights)
        if not weights.is_complex():
            _check.storages(weights=weights)
            weights = weights.to(accumulation_dtype(queries.dtype))
    padding = -1 if padding_idx is None else padding_row(_check, padding_idx, weight)
    arguments = (queries, weight, positives, negatives, weights, temperature, normalize, padding)
    # The GPU kernel takes the queries' gradient while it holds the rows.
    ahead = queries.is_cuda and records_gradients([queries]) and not _trains_weights(*arguments)
    return _forward(*arguments, ahead and (is_compiling() or not needs_formula(queries)), eps)[0]
