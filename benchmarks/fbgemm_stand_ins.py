"""The three operators of fbgemm that Meta's research models call, for machines without it.

Like fbgemm's, each copy is one kernel that a compiler cannot see into, and unpadding to an unknown
number of rows waits for the device.
"""

import functools
import importlib
import importlib.util
from typing import Any

import torch
from torch import Tensor

import fusegrad

_libraries: list[torch.library.Library] = []


def _pad(values: Tensor, offsets: Tensor, length: int) -> Tensor:
    return fusegrad.jagged.pad(values.detach(), offsets, length)


def _unpad(dense: Tensor, offsets: Tensor, rows: int | None) -> Tensor:
    return fusegrad.jagged.unpad(
        dense.detach(), offsets, int(offsets[-1]) if rows is None else rows
    )


def _padded_shape(values: Tensor, offsets: Tensor, length: int) -> Tensor:
    return values.new_empty(offsets.shape[0] - 1, length, *values.shape[1:])


def _unpadded_shape(dense: Tensor, offsets: Tensor, rows: int | None) -> Tensor:
    count = torch.library.get_ctx().new_dynamic_size() if rows is None else rows
    return dense.new_empty(count, *dense.shape[2:])


def _define_copy(library: torch.library.Library, name: str, inverse: str, dim: int) -> None:
    kernel, shape = (_pad, _padded_shape) if name == "pad" else (_unpad, _unpadded_shape)

    def remember(ctx: Any, inputs: Any, output: Tensor) -> None:
        ctx.save_for_backward(inputs[1])
        ctx.size = inputs[0].shape[dim]

    def backward(ctx: Any, gradient: Tensor) -> Any:
        return (
            getattr(torch.ops.stand_in, inverse)(gradient, *ctx.saved_tensors, ctx.size),
            None,
            None,
        )

    library.define(f"{name}(Tensor x, Tensor offsets, SymInt? size) -> Tensor")
    library.impl(name, torch.compiler.disable(kernel), "CompositeExplicitAutograd")
    torch.library.register_fake(f"stand_in::{name}", shape, lib=library)
    torch.library.register_autograd(
        f"stand_in::{name}", backward, setup_context=remember, lib=library
    )


@functools.cache
def provide_fbgemm() -> str:
    """Says what provides the operators."""
    if importlib.util.find_spec("fbgemm_gpu"):
        importlib.import_module("fbgemm_gpu")
        return "fbgemm"
    copies, fbgemm = (torch.library.Library(name, "DEF") for name in ("stand_in", "fbgemm"))
    _libraries.extend([copies, fbgemm])
    _define_copy(copies, "pad", "unpad", 0)
    _define_copy(copies, "unpad", "pad", 1)

    def offsets_of(t_in: Tensor) -> Tensor:
        return torch.nn.functional.pad(t_in.cumsum(0, dtype=t_in.dtype), (1, 0))

    def padded(values: Tensor, offsets: Any, max_lengths: Any, padding_value: float = 0) -> Tensor:
        return torch.ops.stand_in.pad(values, offsets[0], max_lengths[0])

    def unpadded(dense: Tensor, x_offsets: Any, rows: int | None = None) -> Any:
        return torch.ops.stand_in.unpad(dense, x_offsets[0], rows), x_offsets

    schemas = {
        "asynchronous_complete_cumsum(Tensor t_in) -> Tensor": offsets_of,
        "jagged_to_padded_dense(Tensor values, Tensor[] offsets, SymInt[] max_lengths, "
        "float padding_value=0) -> Tensor": padded,
        "dense_to_jagged(Tensor dense, Tensor[] x_offsets, SymInt? total_L=None) "
        "-> (Tensor, Tensor[])": unpadded,
    }
    for schema, function in schemas.items():
        name = fbgemm.define(schema)
        fbgemm.impl(name, torch.compiler.disable(function), "CompositeImplicitAutograd")
    return "stand-ins for fbgemm"
