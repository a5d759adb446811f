"""What an operator says about itself. An instance is one call, and holds its arguments by name."""

from collections.abc import Sequence
from typing import Any, ClassVar, NamedTuple

import torch
from torch import Tensor
from typing_extensions import Self

from .checks import Check
from .dtypes import cast_beside, shaped_as
from .fields import Sizes, Spec, beside, bind, shape_from

# For each dimension, its label if ranks may split it, and otherwise None.
Labels = Sequence[Any]


class Output(NamedTuple):
    """`shape` is None for a result that the call leaves out."""

    shape: Sequence[int] | None
    dtype: torch.dtype


class Declaration:
    """A subclass lists its arguments and then its results as fields, and writes `formula`.

    The other methods follow from the fields. It overrides those that do not fit.
    """

    # The labels of the dimensions along which ranks may share the work on DTensors.
    splits: ClassVar[tuple[str, ...]] = ()
    # The tensors, arguments or results, that the backward pass reads.
    saves: ClassVar[tuple[str, ...]] = ()

    # These are set by `declare`.
    check: ClassVar[Check]
    names: ClassVar[tuple[str, ...]]
    # The arguments that are not tensors.
    options: ClassVar[tuple[str, ...]]
    tensors: ClassVar[dict[str, Spec]]
    results: ClassVar[dict[str, Spec]]
    may_be_none: ClassVar[dict[str, bool]]

    def formula(self) -> Any:
        """The results, from differentiable ATen calls. They are then reshaped and rounded."""
        raise NotImplementedError

    def sizes(self) -> Sizes:
        """The sizes of any labels that the tensors' shapes do not give."""
        return {}

    def check_options(self) -> None:
        """Raises for whatever else the kernels refuse, in their words."""

    def autocast(self) -> None:
        """Casts the arguments to dtypes that go together."""
        for name, spec in self.tensors.items():
            if isinstance(spec.dtype, beside) and not spec.written:
                dtype = getattr(self, spec.dtype.name).dtype
                setattr(self, name, cast_beside(getattr(self, name), dtype))

    def read_in_backward(self) -> tuple[str, ...]:
        return self.saves or self.names

    def arguments(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in self.names}

    def but(self, **changes: Any) -> Self:
        """The same call with some other arguments. Dynamo cannot trace `dataclasses.replace`."""
        return type(self)(**{**self.arguments(), **changes})

    def first_tensor(self) -> Tensor:
        """The first argument, which sets the device and decides who serves the call."""
        return getattr(self, self.names[0])

    def check_tensors(self) -> None:
        """For arguments that go to ATen. The dispatcher and the kernels check for themselves."""
        for name, may_be_none in self.may_be_none.items():
            if (given := getattr(self, name)) is not None or not may_be_none:
                self.check.tensor(name, given)
        self.check.storages(**self.arguments())

    def checked_sizes(self) -> Sizes:
        sizes = self.sizes()
        for name, spec in self.tensors.items():
            given = getattr(self, name)
            if given is None:
                continue
            self.check.device(name, given, self.first_tensor())
            if spec.labels is not None:
                bind(self.check, name, given, spec.labels, sizes)
            if spec.dtype is not None:
                self.check.dtype(name, given, *spec.dtype(self))
        self.check_options()
        return sizes

    def outputs(self) -> list[Output]:
        """Checks the arguments, and describes the results."""
        sizes, outputs = self.checked_sizes(), []
        for spec in self.results.values():
            assert spec.dtype, "a result needs a dtype, unless the operator overrides `outputs`"
            shape = None if spec.is_absent(self) else shape_from(spec.labels or (), sizes)
            outputs.append(Output(shape, spec.dtype(self)[0]))
        return outputs

    def empty(self, output: Output) -> Tensor:
        shape = [0] if output.shape is None else output.shape
        return self.first_tensor().new_empty(shape, dtype=output.dtype)

    def fake(self) -> Any:
        return as_returned([self.empty(each) for each in self.outputs()])

    def evaluate(self) -> Any:
        """What the kernel returns, from the formula."""
        results = []
        for output, values in zip(self.outputs(), as_list(self.formula()), strict=True):
            shape, dtype = output
            results.append(self.empty(output) if shape is None else shaped_as(values, shape, dtype))
        return as_returned(results)

    def labels(self) -> dict[str, Labels]:
        """By tensor or result. A result that lacks a label which is split is a partial sum."""
        sizes = self.checked_sizes()
        found: dict[str, Labels] = {}
        for name, spec in (self.tensors | self.results).items():
            labels: list[Any] = []
            for each in () if spec.is_absent(self) else spec.labels or ():
                axes = range(len(sizes[each]) if "*" in each else 1)
                labels += [(each, axis) if each in self.splits else None for axis in axes]
            found[name] = labels
        return found


def as_list(results: Any) -> list[Any]:
    if results is None:
        return []
    return list(results) if isinstance(results, (tuple, list)) else [results]


def as_returned(results: Sequence[Tensor]) -> Any:
    """The results in the form that the dispatcher returns: None, one tensor, or a tuple."""
    return tuple(results) if len(results) > 1 else results[0] if results else None
