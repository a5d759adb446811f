"""What the compiled library asks of Python, because PyTorch's stable ABI does not tell it."""

import threading
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

_aten = torch.ops.aten
_REPEATS: dict[str, Callable[..., Any]] = {
    "aten::mm.out": lambda a, b, c: torch.mm(a, b, out=c),
    "aten::bmm.out": lambda a, b, c: torch.bmm(a, b, out=c),
    "aten::mm.dtype_out": lambda a, b, c: _aten.mm.dtype_out(a, b, c.dtype, out=c),
    "aten::bmm.dtype_out": lambda a, b, c: _aten.bmm.dtype_out(a, b, c.dtype, out=c),
    "aten::linear.out": lambda a, b, bias, c: _aten.linear.out(a, b, bias, out=c),
    "aten::copy_.": Tensor.copy_,
    "aten::empty_like.": torch.empty_like,
    "aten::_conj.": Tensor.conj,
    "aten::resolve_conj.": Tensor.resolve_conj,
    "aten::random_.from": Tensor.random_,
    # Wrapping memory in a tensor fails only if the device has.
    "borrow": lambda like: torch.accelerator.synchronize(like.device),
}
_caught = threading.local()


def _repeat_failed_call(call: str, tensors: list[Tensor], size: int) -> str:
    """Makes again a call that failed in C++, and keeps its exception. Returns any message."""
    try:
        if call == "allocate":
            tensors[0].new_empty(size, dtype=torch.uint8)
        else:
            _REPEATS[call](*tensors)
    except Exception as error:
        _caught.error = error.with_traceback(None)
        return str(error) or repr(error)
    return ""


def pytorch_error_behind(error: Exception) -> Exception | None:
    """PyTorch's own exception, if a kernel raised `error` because a call to PyTorch failed."""
    caught = vars(_caught).pop("error", None)
    return caught if caught is not None and str(caught) in str(error) else None


def matmul_settings() -> int:
    """Bit 0 is set if a GPU's float32 products use TF32, and bit 1 if float16 ones sum in that."""
    settings = torch.backends.cuda.matmul
    return (settings.fp32_precision == "tf32") + 2 * settings.allow_fp16_accumulation


_library = torch.library.Library("fusegrad", "FRAGMENT")
_library.define("_repeat_failed_call(str call, Tensor[] tensors, int size) -> str")
_library.impl("_repeat_failed_call", _repeat_failed_call, "CompositeExplicitAutograd")
