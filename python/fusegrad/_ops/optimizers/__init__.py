"""An optimiser's step: one call for all the parameters on a device."""

from collections import defaultdict
from collections.abc import Sequence

import torch
from torch import Tensor

from ..._core.declare import library
from ..._core.dtypes import accumulation_dtype
from ..._core.kernel import cause_of
from ..._core.routing import is_dtensor, needs_formula
from ..._core.torch_private import below_autograd, direct_call, stored_indices, stored_values
from ..._core.torch_private import unchecked_sparse_tensor as sparse_tensor
from . import formula
from .update import Rule, Update, rows_of

__all__ = ["Rule", "Update", "step"]

# How a gradient comes, as the binding numbers it.
_DENSE, _REPEATING_ROWS, _DISTINCT_ROWS = range(3)

library.define(
    "_optimizer_step(Tensor(a!)[] weights, Tensor[] grads, Tensor[] rows, Tensor(b!)[] steps, "
    "Tensor(c!)[] squares, Tensor(d!)[] means, int[] facts, float lr, Tensor? lr_tensor, "
    "float[] betas, float eps, float weight_decay, int seed) -> ()"
)
torch.library.register_fake("fusegrad::_optimizer_step", lambda *_: None, lib=library)
_kernel = direct_call(torch.ops.fusegrad._optimizer_step.default)


def _as_real(tensor: Tensor) -> Tensor:
    if not tensor.is_complex():
        return tensor
    if not tensor.is_sparse:
        return torch.view_as_real(tensor.resolve_conj())
    values, shape = _as_real(stored_values(tensor)), (*tensor.shape, 2)
    return sparse_tensor(stored_indices(tensor), values, shape, is_coalesced=tensor.is_coalesced())


def _prepared(update: Update) -> Update:
    """With real tensors, and a gradient of a dtype that the kernels take."""
    weight, grad, step, squares, mean, *rest = update
    if weight.is_complex():
        weight, grad = _as_real(weight if weight.dim() else weight[None]), _as_real(grad)
        grad, shape = grad if grad.dim() > 1 else grad[None], weight.shape
        if mean is not None:
            squares, mean = _as_real(squares).view(shape), _as_real(mean).view(shape)
    if grad.dtype != weight.dtype:
        grad = grad.to(accumulation_dtype(weight.dtype))
    return Update(weight, grad, step, squares, mean, *rest)


def _quick_rows_of(grad: Tensor) -> tuple[Tensor, Tensor | None, bool]:
    """As `rows_of`, but the usual ids stay `[1, count]`, which the binding takes too."""
    if not grad.is_sparse:
        return grad, None, True
    if grad.sparse_dim() == 1:
        return stored_values(grad), stored_indices(grad), grad.is_coalesced()
    return rows_of(grad)


def _run_kernel(rule: Rule, updates: Sequence[Update]) -> None:
    weights, given, steps, squares, means, numbers, first_rows = zip(*updates, strict=True)
    grads, rows, facts = [], [], list[int]()
    for grad, number, first_row in zip(given, numbers, first_rows, strict=True):
        values, ids, are_distinct = _quick_rows_of(grad)
        grads.append(values)
        if ids is not None:
            rows.append(ids)
        form = _DENSE if ids is None else _DISTINCT_ROWS if are_distinct else _REPEATING_ROWS
        facts += form, number, first_row
    lr, *options = rule
    is_read_there = isinstance(lr, Tensor) and not lr.is_cpu and lr.device == weights[0].device
    rates = (0.0, lr) if is_read_there else (float(lr), None)
    means = means if rule.betas else ()
    try:
        with below_autograd():
            _kernel(weights, grads, rows, steps, squares, means, facts, *rates, *options)
    except (RuntimeError, ValueError) as error:
        if cause := cause_of(error):
            raise cause from None
        raise
    torch.autograd.graph.increment_version(weights)


def step(rule: Rule, updates: Sequence[Update]) -> None:
    """Changes the weights and their state in place. Gradients must be off."""
    if any(is_dtensor(update.weight) for update in updates):
        from .sharded import local_updates

        updates = [local for update in updates for local in local_updates(rule, update)]
    by_device = defaultdict(list)
    for update in updates:
        dtype = update.weight.dtype
        is_usual = update.grad.dtype is dtype and not dtype.is_complex
        by_device[update.weight.device].append(update if is_usual else _prepared(update))
    for device, together in by_device.items():
        if device.type == "meta" or not needs_formula(together[0].weight):
            _run_kernel(rule, together)
            continue
        for update in together:
            formula.validate(rule, update)
        for update in together:
            formula.apply(rule, update)
