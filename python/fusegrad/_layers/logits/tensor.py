"""The tensor that stands for logits. It works below autograd, which sees an ordinary tensor."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from ..._core.dtypes import FLOATS
from ..._core.torch_private import outside_compile
from ..torch_private import (
    map_only,
    strided_wrapper,
    without_subclass_dispatch,
    without_subclass_functions,
)
from .gradients import Head, observe
from .loss import fused_cross_entropy
from .recipes import (
    CAST,
    CLONE,
    PRODUCTS,
    QUOTIENTS,
    TANH,
    Buffer,
    Operands,
    Product,
    Step,
    Tracked,
    View,
)

aten = torch.ops.aten
_DETACH = aten.detach.default
_VIEWS = frozenset(
    (
        *(aten.view.default, aten._reshape_alias.default, aten.alias.default, _DETACH),
        *(aten.slice.Tensor, aten.select.int, aten.unsqueeze.default),
        *(aten.squeeze.default, aten.squeeze.dim, aten.squeeze.dims),
        *(aten.t.default, aten.transpose.int, aten.permute.default),
    )
)
_SET_DATA = Tensor.data.__set__  # type: ignore[attr-defined]


def _on_values(name: str) -> Callable[..., Any]:
    """For a method that reaches a tensor's memory without an operator."""

    def method(self: "LazyLogits", *args: Any, **kwargs: Any) -> Any:
        return getattr(self.plain(f"Tensor.{name}"), name)(*args, **kwargs)

    return method


class LazyLogits(Tensor):
    """Views, casts, scales and `tanh` of it are lazy too. Any other operator computes it.

    A detached tensor lets go of `tracked`, and so of the model's graph.
    """

    buffer: Buffer
    tracked: Tracked | None

    @staticmethod
    def __new__(
        cls: Any, buffer: Buffer, view: View, dtype: torch.dtype, device: torch.device
    ) -> "LazyLogits":
        # A view of an ordinary tensor is an ordinary one even in inference mode.
        with torch.inference_mode(False):
            self = strided_wrapper(cls, *view, dtype, device)
        self.buffer, self.tracked = buffer, None
        return self

    def __init__(self, *_: object) -> None:
        pass

    def plain(self, reader: str) -> Tensor:
        """An ordinary tensor over the same memory, through which gradients flow."""
        self.buffer.read(reader)
        return self.view_as(self)

    def __repr__(self, **options: Any) -> str:  # type: ignore[override]
        return self.plain("Tensor.__repr__").__repr__(**options)

    def __deepcopy__(self, memo: dict[int, Any]) -> Tensor:
        return self.plain("deepcopy").__deepcopy__(memo)

    numpy, tolist, data_ptr = map(_on_values, ("numpy", "tolist", "data_ptr"))
    untyped_storage, storage = map(_on_values, ("untyped_storage", "storage"))
    __reduce_ex__, __dlpack__ = map(_on_values, ("__reduce_ex__", "__dlpack__"))
    __format__, is_shared = map(_on_values, ("__format__", "is_shared"))
    share_memory_, apply_ = map(_on_values, ("share_memory_", "apply_"))

    @classmethod
    @outside_compile
    def __torch_function__(
        cls, func: Any, types: Sequence[type], args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        if any(kind not in (cls, Tensor) for kind in types):
            args, kwargs = map_only(cls, lambda each: each.plain(func.__name__), (args, kwargs))
            return func(*args, **kwargs)
        with without_subclass_functions():
            if func is functional.cross_entropy and type(args[0]) is cls:
                if (loss := fused_cross_entropy(*args, **kwargs)) is not None:
                    return loss
                args[0].buffer.read("a form of cross_entropy that the operator does not have")
            elif func == _SET_DATA:
                return _set_data(*args)
            else:
                _before(func, args, kwargs)
            return func(*args, **kwargs)

    @classmethod
    @outside_compile
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        first: Any = args[0] if args else None
        is_first = type(first) is cls
        if is_first and (lazy := _deferred(first, func, args[1:], kwargs)) is not None:
            is_tracked = torch.is_grad_enabled() and func is not _DETACH
            lazy.tracked = first.tracked if is_tracked else None
            return lazy

        def values_of(each: LazyLogits) -> Tensor:
            values = each.buffer.read(func.overloadpacket.__name__)
            return View.of(each).of_values(values)

        real_args, real_kwargs = map_only(cls, values_of, (args, kwargs))
        result = func(*real_args, **real_kwargs)
        if is_first and torch.Tag.inplace_view in func.tags:
            _set_data(first, result)
        return first if is_first and result is real_args[0] else result


def _is_from_pytorch(hook: Any) -> bool:
    """FSDP's hooks only wait for backward to reach an output, and read no gradient."""
    function = hook.func if type(hook) is functools.partial else hook
    return str(getattr(function, "__module__", "")).startswith("torch.distributed.fsdp")


def _before(func: Any, args: Any, kwargs: Any) -> None:
    if func is Tensor.retain_grad:
        observe(args[0])
    elif func is Tensor.register_hook:
        if not _is_from_pytorch(args[1]):
            observe(args[0])
    elif func in (torch.autograd.grad, torch.autograd.backward, Tensor.backward):
        map_only(LazyLogits, observe, (args[1:], kwargs))
    elif func is Tensor.detach:
        # It may be kept for long, and should then not hold a weight that is larger.
        product = args[0].buffer.product
        if product.rows <= product.width:
            args[0].buffer.read("detach")


def _set_data(tensor: LazyLogits, values: Tensor) -> None:
    """Gives it the memory and the shape of `values`."""
    if type(values) is LazyLogits:
        values = values.plain("Tensor.data")
    tensor.buffer.read("Tensor.data")
    tensor.buffer = Buffer(tensor.buffer.product)
    tensor.buffer.values = values.detach()
    outline = LazyLogits(tensor.buffer, View.of(values), values.dtype, values.device)
    with without_subclass_functions(), without_subclass_dispatch():
        tensor.data = outline


def _deferred(logits: LazyLogits, func: Any, args: Any, kwargs: Any) -> LazyLogits | None:
    buffer, view, dtype, device = logits.buffer, View.of(logits), logits.dtype, logits.device
    if buffer.values is not None:
        return None
    func = aten.view.default if func is aten._unsafe_view.default else func
    if func in _VIEWS:
        return LazyLogits(buffer, View.of(func(_outline(view), *args, **kwargs)), dtype, device)
    argument = None
    if func in PRODUCTS or func in QUOTIENTS:
        if type(argument := args[0]) not in (int, float):
            return None
    elif func is CAST:
        argument = dtype = kwargs.get("dtype") or dtype
        is_moved = (kwargs.get("device") or device) != device or kwargs.get("pin_memory")
        if is_moved or dtype not in FLOATS or kwargs.get("layout") not in (None, torch.strided):
            return None
    elif func is not TANH and func is not CLONE:
        return None
    product = buffer.product
    # A small part takes less memory than the operands do.
    is_most = 2 * logits.numel() >= product.rows * product.classes
    if not (is_most and view.has_whole_rows(product.classes)):
        return None
    result = _outline(view).clone(memory_format=kwargs.get("memory_format"))
    if not result.is_contiguous():
        return None
    made = Buffer(product, (*buffer.steps, Step(view, func, argument)))
    return LazyLogits(made, View.of(result), dtype, device)


def _outline(view: View) -> Tensor:
    """A tensor without values, from which PyTorch works out a result's strides."""
    shape, strides, offset = view
    reach = sum(size * step for size, step in zip(shape, strides, strict=True))
    return torch.empty(offset + reach + 1, device="meta").as_strided(*view)


def unevaluated(operands: Operands) -> LazyLogits:
    """Nothing else may change the operands."""
    input, tracked = operands[0], Tracked(operands)
    product = Product(operands, tracked)
    view = View.of(torch.empty((*input.shape[:-1], product.classes), device="meta"))
    logits = Head.apply(
        lambda: LazyLogits(Buffer(product), view, input.dtype, input.device), *operands
    )
    logits.tracked = tracked
    return logits
