"""Registers a declaration with PyTorch: its schema, dispatcher entries and autograd node."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Annotated, Any, TypeVar

import torch
from torch import Tensor
from typing_extensions import dataclass_transform

from .checks import Check
from .fields import Spec, result, tensor
from .fingerprint import tag_compile_caches
from .gradients import Gradients
from .kernel import Kernel
from .node import Node
from .operator import Operator
from .routing import PLAIN_TYPES

_Kind = TypeVar("_Kind", bound=type[Operator])
# An integer that may vary between the calls of one compiled graph.
SymInt = Annotated[int, "SymInt"]

library = torch.library.Library("fusegrad", "DEF")
_TAGS = (torch.Tag.pt2_compliant_tag,)
_SIMPLE_TYPES: dict[Any, str] = {
    **{each: each.__name__ for each in (Tensor, bool, int, float, str)},
    SymInt: "SymInt",
    torch.dtype: "ScalarType",
}
_SCHEMA_TYPES = {
    annotation: name + suffix
    for each, name in _SIMPLE_TYPES.items()
    for annotation, suffix in ((each, ""), (each | None, "?"), (Sequence[each], "[]"))  # type: ignore[valid-type]
}


@dataclass_transform(field_specifiers=(tensor,))
def declare(name: str) -> Callable[[_Kind], _Kind]:
    """Makes the class a dataclass, and defines `torch.ops.fusegrad.<name>` from it.

    Its fields are in the order of the C++ function's arguments and results.
    """

    def decorate(kind: _Kind) -> _Kind:
        fields = dataclasses.fields(dataclasses.dataclass(kind, eq=False, repr=False))  # type: ignore[arg-type]
        specs = {each.name: each.metadata["spec"] for each in fields if each.metadata}
        kind.names = tuple(each.name for each in fields if each.init)
        kind.tensors = {key: spec for key, spec in specs.items() if key in kind.names}
        kind.results = {key: spec for key, spec in specs.items() if key not in kind.names}
        types = {each.name: _SCHEMA_TYPES[each.type] for each in fields if each.init}
        kind.may_be_none = {n: "?" in t for n, t in types.items() if t in ("Tensor", "Tensor?")}
        kind.options = tuple(key for key, each in types.items() if "Tensor" not in each)
        kind.check = getattr(kind, "check", Check(name.removesuffix("_forward")))
        _register(kind, name, _schema(fields, kind.results))
        if backward := vars(kind).get("Backward"):
            _derive_backward(backward, kind, fields)
            declare(name.removesuffix("_forward") + "_backward")(backward)
        if backward or any(spec.grad for spec in kind.tensors.values()):
            kind.node = Node(kind)
        return kind

    return decorate


def composite(schema: str, function: Callable[..., Any]) -> Callable[..., Any]:
    """An operator that Dynamo records whole, and that runs `function` when autograd traces it."""
    name = library.define(schema, tags=_TAGS)
    library.impl(name, _tagging(function), "CompositeImplicitAutograd")
    library.impl(name, function, "FuncTorchBatchedDecomposition")
    return getattr(torch.ops.fusegrad, name).default


def _schema(fields: Sequence[Any], results: dict[str, Spec]) -> str:
    def argument(field: Any) -> str:
        alias = "(a!)" if field.metadata and field.metadata["spec"].written else ""
        default = "" if field.default is dataclasses.MISSING else f"={field.default}"
        return f"{_SCHEMA_TYPES[field.type]}{alias} {field.name}{default}"

    arguments = ", ".join(argument(each) for each in fields if each.init)
    outputs = ", ".join(f"Tensor {name}" for name in results)
    return f"({arguments}) -> " + ("Tensor" if len(results) == 1 else f"({outputs})")


def _register(kind: type[Operator], name: str, signature: str) -> None:
    """The compiled library adds the CPU and CUDA kernels."""

    def evaluate(*arguments: Any) -> Any:
        return kind.from_dispatcher(*arguments).evaluate()

    def route(*arguments: Any) -> Any:
        call = kind.from_dispatcher(*arguments)
        call.prepare_for_tracing()
        return call.route()

    def fake(*arguments: Any) -> Any:
        return kind.from_dispatcher(*arguments).fake()

    library.define(name + signature, tags=_TAGS)
    kind.kernel = Kernel(kind, getattr(torch.ops.fusegrad, name).default)
    library.impl(name, _tagging(route), "Autograd")
    library.impl(name, evaluate, "CompositeExplicitAutograd")
    # Autograd cannot run on batched tensors there, so `vmap` loops over such a formula instead.
    if kind.formula is not Gradients.formula:
        library.impl(name, evaluate, "FuncTorchBatchedDecomposition")
    torch.library.register_fake(f"fusegrad::{name}", _tagging(fake), lib=library)


def _tagging(function: Callable[..., Any]) -> Callable[..., Any]:
    """Wraps a function that a compiler runs for the operator, so that it tags the caches."""

    def call(*arguments: Any) -> Any:
        first = arguments[0]
        for each in first[:1] if isinstance(first, list) else [first]:
            if type(each) not in PLAIN_TYPES:
                tag_compile_caches(each.device)
        return function(*arguments)

    return call


def _derive_backward(kind: type[Gradients], forward: type[Operator], fields: Sequence[Any]) -> None:
    """Gives it the fields that it `takes`, and a result for each argument that has a gradient."""
    inputs = kind.gives or [name for name, spec in forward.tensors.items() if spec.grad]
    known = {each.name: (each.type, each.default) for each in fields}
    known |= {"wanted": (int, 2 ** len(inputs) - 1), "parameter_dtypes": (bool, False)}
    kind.Forward, kind.incoming, kind.__annotations__ = forward, {}, {}
    for word in kind.takes.split():
        name = word.removesuffix("?")
        plain = Tensor if word == name else Tensor | None
        annotation, default = known.get(name, (plain, dataclasses.MISSING))
        if name not in known:
            assert name == "d_out" or name.removeprefix("d_") in forward.results, f"no {name}"
            kind.incoming[name] = next(iter(forward.results)) if name == "d_out" else name[2:]
        kind.__annotations__[name] = annotation
        if "Tensor" in _SCHEMA_TYPES[annotation]:
            default = default if name in forward.tensors else dataclasses.MISSING
            setattr(kind, name, tensor(grad=name in kind.differentiable, default=default))
        elif default is not dataclasses.MISSING:
            setattr(kind, name, default)
    kept = forward.may_be_none | forward.results
    saved = [name for name in kind.__annotations__ if name in kept]
    forward.saves = (*saved, *forward.saves)
    for name in inputs:
        kind.__annotations__[f"d_{name}"] = Tensor
        setattr(kind, f"d_{name}", result())
    kind.check = forward.check
