"""The patterns' uses of PyTorch's private interfaces."""

import contextlib
from typing import Any

import torch

# What Dynamo records for `torch.nn.functional.pad`.
native_pad = torch._C._nn.pad


def is_plain_fake(value: object) -> bool:
    """Whether a traced value stands for a tensor of no subclass, outside `torch.func`."""
    return type(value) is torch._subclasses.FakeTensor


def size_seen(size: int | torch.SymInt | torch.SymFloat) -> Any:
    """A size's value in the traced call, without a guard. None if it depends on data."""
    return size if isinstance(size, int) else size.node.hint


def size_guessed(size: Any) -> int:
    """Good for ordering strides: as `size_seen`, with 2 for what depends on data."""
    if (seen := size_seen(size)) is not None:
        return seen
    known, expression = size.node.shape_env, size.node.expr
    hints = known.backed_var_to_val if hasattr(known, "backed_var_to_val") else known.var_to_val
    return int(expression.subs({each: hints.get(each, 2) for each in expression.free_symbols}))


def has_meta_kernel(name: str) -> bool:
    has_fake = torch._library.simple_registry.singleton.find(name).fake_impl.kernel is not None
    return has_fake or torch._C._dispatch_has_kernel_for_dispatch_key(name, "Meta")


def writes_arguments(target: object) -> bool | None:
    """What a dispatcher operator's schema says. None for any other callable."""
    if isinstance(target, torch._ops.OpOverloadPacket):
        names = ["default"] if "default" in target.overloads() else target.overloads()
        return all(writes_arguments(getattr(target, name)) for name in names)
    return target._schema.is_mutable if isinstance(target, torch._ops.OpOverload) else None


def output_keywords(target: object) -> set[str]:
    """The names under which an operator's overloads take tensors to write their results to."""
    if not isinstance(target, torch._ops.OpOverloadPacket):
        return set()
    schemas = [getattr(target, name)._schema for name in target.overloads()]
    return {argument.name for schema in schemas for argument in schema.arguments if argument.is_out}


def has_tag(name: str, tag: torch.Tag) -> bool:
    """Whether ATen has an operator of this name, with the tag on one of its overloads."""
    packet = getattr(torch.ops.aten, name, None)
    # For a name such as `__eq__`, it is a method of the namespace itself.
    if not isinstance(packet, torch._ops.OpOverloadPacket):
        return False
    return any(tag in getattr(packet, each).tags for each in packet.overloads())


def is_random(name: str) -> bool:
    """Whether PyTorch's function or method of this name may draw from a generator."""
    return has_tag(name, torch.Tag.nondeterministic_seeded) or any(
        word in name for word in ("dropout", "gumbel", "fractional", "attention")
    )


def without_fakes() -> Any:
    return torch._subclasses.fake_tensor.unset_fake_temporarily()


def rename_size(old: Any, new: Any) -> None:
    """From now on, every fake tensor that has the size `old` has `new`."""
    old.node.shape_env._eliminate_unbacked(old.node.expr, new.node.expr)


def operator_arguments(node: Any, name: str) -> list[Any] | None:
    """In its schema's order and with its defaults, if `node` calls the dispatcher's `name`."""
    target = getattr(node, "target", None)
    packet = getattr(target, "overloadpacket", target)
    if not isinstance(packet, torch._ops.OpOverloadPacket) or packet._qualified_op_name != name:
        return None
    rest = packet.default._schema.arguments[len(node.args) :]
    return [*node.args, *(node.kwargs.get(each.name, each.default_value) for each in rest)]


def keeping_sizes_symbolic() -> contextlib.AbstractContextManager[None]:
    """As in Dynamo's own calls. Some of ATen's shape rules in C++, such as `pad`'s, fix a size."""
    from torch._dispatch.python import enable_python_dispatcher

    return enable_python_dispatcher()
