"""The cross-entropy of a positive row of a table against sampled negative ones."""

import math

import torch
from torch import Tensor
from torch.compiler import is_compiling

from ..._core.dtypes import AUTOCAST_DTYPES, HALVES, ID_DTYPES, accumulation_dtype, autocasts
from ..._core.operator import records_gradients
from ..._core.reductions import reduction_number
from ..._core.routing import needs_formula
from ..embedding.ids import padding_row
from ..embedding.sparse import stays_sparse
from ..embedding_dot import in_float32, in_one_dtype
from .loss import CHECK
from .own import SampledSoftmax
from .shared import SharedSoftmax

__all__ = ["SampledSoftmax", "SharedSoftmax", "sampled_softmax_loss"]


def _with_rows(
    queries: Tensor, weight: Tensor, rows: Tensor, sparse: bool
) -> tuple[Tensor, Tensor, Tensor]:
    """As `in_one_dtype`: the rows may have any dtype that the table may."""
    CHECK.tensors(queries=queries, weight=weight, positive_rows=rows)
    if queries.dtype in AUTOCAST_DTYPES and not (rows.dtype in HALVES and autocasts(queries)):
        CHECK.dtype("positive_rows", rows, queries.dtype, torch.float32)
    queries, weight = in_one_dtype(CHECK, queries, weight, sparse)
    if rows.dtype == queries.dtype or queries.dtype not in AUTOCAST_DTYPES:
        return queries, weight, rows
    CHECK.storages(queries=queries, weight=weight, positive_rows=rows)
    return queries.float(), in_float32(weight, sparse), rows.float()


def _as_sums(name: str, given: Tensor | None, dtype: torch.dtype) -> Tensor | None:
    """In the dtype in which `dtype` is summed."""
    if given is None:
        return None
    CHECK.tensor(name, given)
    if given.dtype == accumulation_dtype(dtype) or given.is_complex():
        return given
    CHECK.storages(**{name: given})
    return given.to(accumulation_dtype(dtype))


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
    log_q: Tensor | None = None,
    remove_hits: bool = True,
    hit_logit: float = -math.inf,
    reduction: str = "mean",
    positive_rows: Tensor | None = None,
    sparse: bool = False,
) -> Tensor:
    """The cross-entropy of a positive row of a table against sampled negative ones.

        ids[t] = [positives[t], *negatives[t]]
        logits = embedding_dot(queries, weight, ids) / temperature - log_q[ids]
        losses = weights * -log_softmax(logits)[:, 0]

    The candidates' rows are never gathered. A negative that is repeated counts each time.

    - `temperature` is a positive number. To learn one, divide the queries by it instead.
    - `weights` leave out padded positions: a query of weight 0 is not read, whatever it or its ids
      hold. `padding_idx` only stops that row's gradient.
    - `log_q` is the log of each row's chance to be drawn.
    - With `remove_hits`, a negative that equals its positive has the logit `hit_logit`, which by
      default leaves it out. Neither `temperature` nor `log_q` changes that logit.
    - `reduction` gives `sum(losses) / sum(weights)` for "mean", `sum(losses)` for "sum", and
      `losses` for "none". A mean of nothing is NaN, with zero gradients.
    - `positive_rows` stand in for `weight[positives]`, and get a gradient. `positives` must then
      lie in the table only if there is a `log_q`.
    - `normalize`, `eps`, `sparse` and the table's dtype are as in `embedding_dot`.

    `weights` and `log_q` get gradients if they require them. That takes temporaries of the table's
    size, or with `sparse` a wait for the GPU.

    Negatives that all queries share make the logits a matrix product, which suits thousands of them
    and is never stored. On a GPU it runs on tensor cores in 16 bits, under autocast, or where
    PyTorch allows TF32.

    Shapes: `queries` and `positive_rows` are `[T, D]`, `weight` is `[V, D]`, `log_q` is `[V]`, and
    `positives` and `weights` are `[T]`. `negatives` is `[T, N]`, or `[N]` if all queries share
    them. The result is float32, or float64 for float64 input.

    >>> ids = torch.tensor([0]), torch.tensor([[1, 0]])
    >>> fusegrad.sampled_softmax_loss(torch.zeros(1, 2), torch.eye(2), *ids)
    tensor(0.6931)
    """
    sparse = stays_sparse(sparse, weight)
    if positive_rows is None:
        queries, weight = in_one_dtype(CHECK, queries, weight, sparse)
    else:
        queries, weight, positive_rows = _with_rows(queries, weight, positive_rows, sparse)
    CHECK.tensors(positives=positives, negatives=negatives)
    CHECK.number("temperature", temperature)
    CHECK.number("eps", eps)
    CHECK.number("hit_logit", hit_logit)
    if negatives.dim() not in (1, 2):
        shape = list(negatives.shape)
        raise CHECK.error(f"negatives must have 1 or 2 dimensions, but has shape {shape}")
    if positives.dtype != negatives.dtype:
        CHECK.dtype("positives", positives, *ID_DTYPES)
        CHECK.dtype("negatives", negatives, *ID_DTYPES)
        CHECK.storages(positives=positives, negatives=negatives)
        positives, negatives = positives.long(), negatives.long()
    call = (SharedSoftmax if negatives.dim() == 1 else SampledSoftmax)(
        queries,
        weight,
        positives,
        negatives,
        _as_sums("weights", weights, queries.dtype),
        temperature,
        normalize,
        padding_row(CHECK, padding_idx, weight),
        eps=eps,
        positive_rows=positive_rows,
        log_q=_as_sums("log_q", log_q, queries.dtype),
        remove_hits=remove_hits,
        hit_logit=None if hit_logit == -math.inf else hit_logit,
        reduction=reduction_number(CHECK, reduction),
        sparse=sparse,
    )
    if isinstance(call, SharedSoftmax):
        dtype = torch.get_autocast_dtype("cuda") if queries.is_cuda and autocasts(queries) else None
        call.product_dtype = dtype if dtype in HALVES else None
    # The GPU kernel takes the queries' gradient while it holds the rows.
    elif queries.is_cuda and records_gradients(queries) and call.uses_node():
        call.differentiates_queries = is_compiling() or not needs_formula(queries)
    return call.run()[0]
