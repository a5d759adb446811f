"""A rank's part of a DTensor's sparse gradient.

A DTensor cannot hold a sparse tensor: autograd would take it for one, and fail to accumulate it. So
the sparse tensor sits in a wrapper that claims to be dense. DTensor's own rules then apply, and
hand the wrapper the local calls of accumulation, scaling, norms and `GradScaler`.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh

from .checks import ArgumentError
from .torch_private import empty_wrapper, outside_compile, schema_of, stored_values

aten = torch.ops.aten


@dataclass
class _Contents:
    """What the aliases of one gradient share."""

    # It turns dense when a dense gradient is added, as in a single process.
    tensor: Tensor
    mesh: DeviceMesh
    # A view of a part is a copy, so a write to it would be lost.
    is_writable: bool = True


class SparseShard(Tensor):
    """Any call that has no rule here reads a dense copy, or raises if it would write."""

    contents: _Contents

    @staticmethod
    def __new__(cls: Any, contents: _Contents) -> Any:
        wrapper = empty_wrapper(cls, contents.tensor)
        wrapper.contents = contents
        return wrapper

    def __repr__(self, *, tensor_contents: Any = None) -> str:  # type: ignore[override]
        return f"SparseShard({self.contents.tensor})"

    def to_dense(self, *arguments: Any, **options: Any) -> Tensor:
        return self.contents.tensor.to_dense(*arguments, **options)

    def to_sparse(self, *arguments: Any, **options: Any) -> Tensor:
        return self.contents.tensor.to_sparse(*arguments, **options)

    def tolist(self) -> Any:
        return self.to_dense().tolist()

    @classmethod
    @outside_compile
    def __torch_dispatch__(cls, op: Any, _: Any, arguments: Any = (), options: Any = None) -> Any:
        options, name = options or {}, op.overloadpacket.__name__
        if _writes(op, arguments, options, lambda each: not each.contents.is_writable):
            raise _refusal(op)
        found = _RULES[name](op, *arguments, **options) if name in _RULES else NotImplemented
        return _on_dense_copies(op, arguments, options) if found is NotImplemented else found


def wrapped(tensor: Tensor, mesh: DeviceMesh) -> Tensor:
    return SparseShard(_Contents(tensor, mesh)) if tensor.is_sparse else tensor


def unwrapped(tensor: Any) -> Any:
    return tensor.contents.tensor if isinstance(tensor, SparseShard) else tensor


def _among(argument: Any) -> list[SparseShard]:
    given = argument if isinstance(argument, (list, tuple)) else [argument]
    return [each for each in given if isinstance(each, SparseShard)]


def _writes(op: Any, arguments: Any, options: Any, test: Callable[[SparseShard], bool]) -> bool:
    """Whether the call writes to a wrapper that passes the test."""
    for index, formal in enumerate(schema_of(op).arguments):
        given = arguments[index] if index < len(arguments) else options.get(formal.name)
        if formal.alias_info and formal.alias_info.is_write and any(map(test, _among(given))):
            return True
    return False


def _refusal(op: Any) -> ArgumentError:
    return ArgumentError(
        f"{op} cannot write to the sparse gradient of a DTensor, or to a view of a part of it"
    )


def _on_dense_copies(op: Any, arguments: Any, options: Any) -> Any:
    def dense(given: Any) -> Any:
        if isinstance(given, (list, tuple)):
            return [dense(each) for each in given]
        return given.to_dense() if isinstance(given, SparseShard) else given

    def read_only(view: Tensor) -> Tensor:
        return SparseShard(_Contents(view, arguments[0].contents.mesh, is_writable=False))

    if _writes(op, arguments, options, lambda each: each.contents.tensor.is_sparse):
        raise _refusal(op)
    found = op(*dense(arguments), **{name: dense(each) for name, each in options.items()})
    if not op.is_view:
        return found
    return read_only(found) if isinstance(found, Tensor) else list(map(read_only, found))


def _alias(op: Any, shard: SparseShard, *shape: Sequence[int]) -> Any:
    is_whole = not shape or tuple(shape[0]) == shard.shape
    return SparseShard(shard.contents) if is_whole else NotImplemented


def _copied(op: Any, shard: SparseShard, **options: Any) -> Tensor:
    held = unwrapped(shard)
    copy = held.to(options.get("device"), options.get("dtype"), copy=True)
    return wrapped(copy, shard.contents.mesh)


def _blank(op: Any, shard: SparseShard, shape: Sequence[int], *_: Any, **options: Any) -> Any:
    """Autograd fills this by `copy_`, where it cannot take a gradient over for `.grad`."""
    if tuple(shape) != shard.shape or not unwrapped(shard).is_sparse:
        return NotImplemented
    return _copied(op, shard, **options)


def _copy(op: Any, target: Tensor, source: Tensor, *_: Any, **__: Any) -> Any:
    if not (isinstance(target, SparseShard) and target.shape == source.shape):
        return NotImplemented
    target.contents.tensor = unwrapped(source).to(target.device, target.dtype, copy=True)
    return target


def _zero(op: Any, shard: SparseShard) -> Tensor:
    unwrapped(shard).zero_()
    return shard


def _add(op: Any, first: Tensor, second: Any, *, alpha: Any = 1) -> Any:
    if not isinstance(second, Tensor) or first.shape != second.shape:
        return NotImplemented
    left, right = unwrapped(first), unwrapped(second)
    is_in_place = op.overloadpacket is aten.add_
    if is_in_place and not left.is_sparse:
        left.add_(right, alpha=alpha)
        return first
    # ATen adds a sparse tensor to a dense one, but not the reverse.
    total = left.add(right, alpha=alpha) if right.is_sparse else (right * alpha).add(left)
    (shard, *_) = _among([first, second])
    if not is_in_place:
        return wrapped(total, shard.contents.mesh)
    shard.contents.tensor = total.to(first.dtype)
    return first


def _scale(op: Any, shard: Tensor, factor: Any, **options: Any) -> Any:
    if not isinstance(shard, SparseShard) or (isinstance(factor, Tensor) and factor.dim() > 0):
        return NotImplemented
    if op.overloadpacket in (aten.mul_, aten.div_):
        op(stored_values(unwrapped(shard)), factor, **options)
        return shard
    copy = shard.clone()
    return getattr(copy, f"{op.overloadpacket.__name__}_")(factor, **options)


def _norm(
    op: Any, shard: SparseShard, order: float = 2, dim: Any = None, *more: Any, **options: Any
) -> Any:
    held = unwrapped(shard)
    if not held.is_sparse or order <= 0 or dim is not None:
        return NotImplemented
    values = held.coalesce().values()
    # The greatest of no values is an error.
    return op(values if len(values) else values.new_zeros(1, 1), order, dim, *more, **options)


def _one_by_one(op: Any, firsts: Sequence[Tensor], *others: Any, **options: Any) -> Any:
    """A `_foreach` call, as the single calls."""
    name = op.overloadpacket.__name__.removeprefix("_foreach_")
    single = getattr(
        aten, {"norm": "linalg_vector_norm", "powsum": "linalg__powsum"}.get(name, name)
    )
    if name in ("norm", "powsum") and len(others) > 1:
        others, options = others[:1], {"dtype": others[1]}
    found = [
        single(
            first, *[each[index] if isinstance(each, list) else each for each in others], **options
        )
        for index, first in enumerate(firsts)
    ]
    return None if name.endswith("_") else found


def _unscale(op: Any, gradients: Sequence[Tensor], found_inf: Tensor, inverse: Tensor) -> None:
    op([stored_values(unwrapped(each)) for each in gradients], found_inf, inverse)
    # DTensor reduces the flag only where the first gradient is split, and that may be a replica.
    for group in _among(gradients)[0].contents.mesh.get_all_groups():
        dist.all_reduce(found_inf, dist.ReduceOp.MAX, group)


_RULES: dict[str, Callable[..., Any]] = {
    **dict.fromkeys(("alias", "detach", "view"), _alias),
    **dict.fromkeys(("clone", "_to_copy"), _copied),
    "new_empty_strided": _blank,
    "copy_": _copy,
    "zero_": _zero,
    **dict.fromkeys(("add", "add_"), _add),
    **dict.fromkeys(("mul", "mul_", "div", "div_"), _scale),
    **dict.fromkeys(("linalg_vector_norm", "linalg__powsum"), _norm),
    **{
        f"_foreach_{name}": _one_by_one
        for name in ("zero_", "add_", "mul_", "div_", "norm", "powsum")
    },
    "_amp_foreach_non_finite_check_and_unscale_": _unscale,
}
