"""`F.cross_entropy` of lazy logits, as `linear_cross_entropy` of what they are made from."""

import weakref
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor
from torch.nn import functional

from ..._core.dtypes import autocasts, in_own_dtype, widen
from ..._core.routing import PLAIN_TYPES, are_ordinary
from ..._core.torch_private import transforms_active
from ..._ops.linear_cross_entropy import linear_cross_entropy
from ..checkpoints import in_first_pass, in_second_pass
from .gradients import Junction, head_node
from .recipes import Operands, View, evaluated, scale_and_cap

if TYPE_CHECKING:
    from .tensor import LazyLogits

_fusing_checkpoints = weakref.WeakSet[object]()


def _suit(logits: Tensor, target: Any, weight: Any) -> bool:
    """Whether PyTorch takes them too, and as class indices."""
    if type(target) is not Tensor or target.dtype != torch.int64 or target.device != logits.device:
        return False
    if logits.dim() < 2 or target.shape != (logits.shape[0], *logits.shape[2:]):
        return False
    if weight is not None:
        if type(weight) not in PLAIN_TYPES or weight.requires_grad:
            return False
        dtypes = (logits.dtype, torch.float32) if autocasts(logits) else (logits.dtype,)
        if weight.shape != logits.shape[1:2] or weight.dtype not in dtypes:
            return False
    return are_ordinary(target, weight) and not transforms_active()


def _classes_last(logits: Tensor) -> View:
    order = [0, *range(2, logits.dim()), 1]
    shape, strides, offset = View.of(logits)
    return View([shape[dim] for dim in order], [strides[dim] for dim in order], offset)


def _may_fuse_in_this_pass() -> bool:
    """If only a checkpoint's first pass read the logits, its second must compute them too."""
    if (checkpoint := in_first_pass()) is not None:
        _fusing_checkpoints.add(checkpoint)
    return (checkpoint := in_second_pass()) is None or checkpoint in _fusing_checkpoints


def fused_cross_entropy(
    logits: "LazyLogits",
    target: Any,
    weight: Any = None,
    size_average: object = None,
    reduce: object = None,
    **options: Any,
) -> Tensor | None:
    """None for a call that needs the logits themselves. `options` are PyTorch's other three."""
    buffer, product = logits.buffer, logits.buffer.product
    if buffer.values is not None or size_average is not None or reduce is not None:
        return None
    if not _suit(logits, target, weight) or not _are_usual(**options):
        return None
    rows, form = _classes_last(logits), scale_and_cap(buffer.steps, product.dtype)
    if form is None or not rows.has_whole_rows(product.classes):
        return None
    # Each fused loss holds a gradient of the weight, so a loop over a few rows at a time must not.
    is_one_of_many = product.has_fused_loss and 2 * target.numel() < product.width
    if is_one_of_many or product.is_outside_checkpoint():
        return None
    is_tracked = torch.is_grad_enabled() and logits.requires_grad
    head = head_node(logits) if is_tracked else None
    if is_tracked and (head is None or head.is_observed or logits.tracked is None):
        return None
    if not _may_fuse_in_this_pass():
        return None

    operands = (is_tracked and logits.tracked and logits.tracked.operands) or product.operands()
    dtype = torch.float32 if autocasts(logits) else logits.dtype
    input, linear_weight, bias = operands
    for view in (*(step.view for step in buffer.steps), rows):
        input = view.of_inputs(input, product.classes)
    with in_own_dtype(input):
        loss = linear_cross_entropy(
            input,
            linear_weight,
            target,
            linear_bias=bias,
            weight=None if weight is None else widen(weight),
            logit_scale=form[0],
            softcap=form[1],
            **options,
        ).to(dtype)
    product.has_fused_loss = True
    if not is_tracked:
        return loss
    steps, whole = buffer.steps, View.of(logits)

    def plain(operands: Operands, target: Tensor, weight: Tensor | None) -> tuple[Tensor, Tensor]:
        values = whole.of_values(evaluated(operands, steps))
        weight = None if weight is None else weight.to(dtype)
        with in_own_dtype(values):
            return values, functional.cross_entropy(values.to(dtype), target, weight, **options)

    return Junction.apply(loss, logits, head, plain, (operands, target, weight))


def _are_usual(
    ignore_index: object = -100, reduction: object = "mean", label_smoothing: Any = 0.0
) -> bool:
    """PyTorch is left to answer for any others, with its own errors."""
    is_share = type(label_smoothing) in (int, float) and 0 <= label_smoothing <= 1
    return is_share and type(ignore_index) is int and reduction in ("mean", "sum", "none")
