"""One call of an operator on DTensors: chooses what each mesh dimension splits, and runs it."""

from collections.abc import Collection, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor, Partial, Placement, Replicate, Shard

from .._ops.operator import Operator
from .._torch_private import argument_names, replicates_implicitly
from .boundary import Layout, Placements, from_local, to_local

# As in einsum, dimensions with one label are split alike, and an output that lacks the label is a
# partial sum. A dimension labelled None, or past the last label, stays whole.
Label = int | str | None
Labels = Sequence[Label]


def _stand_in(argument: Any) -> Any:
    if isinstance(argument, list):
        return [_stand_in(each) for each in argument]
    if isinstance(argument, Tensor):
        return torch.empty(argument.shape, dtype=argument.dtype, device="meta")
    return argument


def _listed(argument: Any) -> list[Any]:
    return list(argument) if isinstance(argument, (tuple, list)) else [argument]


def _label_split_by(placement: Placement, labels: Labels) -> Label:
    is_labelled = type(placement) is Shard and placement.dim < len(labels)
    return labels[placement.dim] if is_labelled else None  # type: ignore[attr-defined]


def _placement(label: Label, labels: Labels, otherwise: Placement) -> Placement:
    if label is None:
        return Replicate()
    return Shard(labels.index(label)) if label in labels else otherwise


class Call:
    """A rule calls `infer`, then `split`, edits `local` as it needs, and calls `run`."""

    def __init__(self, operator: Operator, arguments: Sequence[Any]) -> None:
        self.operator = operator
        self.given = dict(zip(argument_names(operator.overload), arguments, strict=False))
        self.mesh = _listed(arguments[0])[0].device_mesh
        coordinate = self.mesh.get_coordinate()
        if coordinate is None:
            raise operator.check.error("the mesh must include this rank, but does not")
        self.coordinate: Sequence[int] = coordinate
        self.watched: list[Tensor] = []
        for name, argument in self.given.items():
            if isinstance(argument, (tuple, list)):
                self.given[name] = [self._on_mesh(name, each) for each in argument]
            elif name != "seed" or isinstance(argument, DTensor):
                self.given[name] = self._on_mesh(name, argument)

    def _on_mesh(self, name: str, argument: Any) -> Any:
        if isinstance(argument, DTensor):
            if argument.device_mesh != self.mesh:
                raise self.operator.check.error(
                    f"{name} must be on {self.mesh}, but is on {argument.device_mesh}"
                )
        elif isinstance(argument, Tensor):
            # It may differ from rank to rank, which nothing here could notice.
            if not replicates_implicitly():
                raise self.operator.check.not_distributed(name)
            return from_local(argument, self.whole(argument.shape))
        return argument

    def infer(self, **replaced: Any) -> list[Tensor]:
        """Checks the whole arguments, so all ranks fail alike. Returns the outputs' shapes."""
        arguments = {**self.given, **replaced}.values()
        self.outputs = _listed(self.operator.fake(*map(_stand_in, arguments)))
        return self.outputs

    def split(
        self,
        inputs: Mapping[str, Labels],
        outputs: Sequence[Labels],
        unsaved: Collection[str] = (),
    ) -> None:
        """Sets `local` to this rank's arguments. The backward pass does not read the `unsaved`."""
        self._output_labels = outputs
        operands = [
            (tensor, inputs.get(name, ()))
            for name, argument in self.given.items()
            for tensor in _listed(argument)
            if isinstance(tensor, DTensor)
        ]
        # The label that each dimension of the mesh splits.
        self.splits = [self._choose(axis, operands) for axis in range(self.mesh.ndim)]
        self.local = {
            name: self.to_local(argument, inputs.get(name, ()), name not in unsaved)
            for name, argument in self.given.items()
        }

    def _choose(self, axis: int, operands: Sequence[tuple[DTensor, Labels]]) -> Label:
        """Of the labels that are split already, the one that leaves the least to communicate."""

        def traffic(label: Label) -> int:
            moved = [
                tensor
                for tensor, labels in operands
                if tensor.placements[axis]
                not in (Replicate(), _placement(label, labels, Replicate()))
            ]
            pairs = zip(self.outputs, self._output_labels, strict=True)
            summed = [output for output, labels in pairs if label not in labels]
            return sum(tensor.numel() for tensor in (*moved, *summed))

        found = (_label_split_by(tensor.placements[axis], labels) for tensor, labels in operands)
        candidates = [label for label in dict.fromkeys(found) if label is not None]
        return min(candidates, key=traffic) if candidates else None

    def _placements(self, labels: Labels, otherwise: Placement) -> Placements:
        return tuple(_placement(label, labels, otherwise) for label in self.splits)

    def input_layout(self, shape: torch.Size, labels: Labels) -> Layout:
        """Every shard uses an input that lacks its label, so each has a term of the gradient."""
        values, gradients = (self._placements(labels, each) for each in (Replicate(), Partial()))
        return Layout(self.mesh, shape, values, gradients)

    def output_layout(self, shape: torch.Size, labels: Labels) -> Layout:
        return self.input_layout(shape, labels).of_gradient()

    def whole(self, shape: torch.Size) -> Layout:
        replicas = (Replicate(),) * self.mesh.ndim
        return Layout(self.mesh, shape, replicas, replicas)

    def to_local(self, argument: Any, labels: Labels, saved: bool = False) -> Any:
        if isinstance(argument, list):
            return [self.to_local(each, labels, saved) for each in argument]
        if not isinstance(argument, DTensor):
            return argument
        layout = self.input_layout(argument.shape, labels)
        if saved and layout.values == argument.placements:
            self.watched.append(argument)
        return to_local(argument, layout)

    def extent(self, label: Label, size: int) -> tuple[int, int]:
        """Where this rank's part of a dimension starts, and its length: as `torch.chunk` cuts."""
        start = 0
        for axis, split in enumerate(self.splits):
            if label is not None and split == label:
                chunk = (size + self.mesh.size(axis) - 1) // self.mesh.size(axis)
                skipped = min(chunk * self.coordinate[axis], size)
                start, size = start + skipped, min(chunk, size - skipped)
        return start, size

    def run_locally(self) -> list[Tensor]:
        return _listed(self.operator(*self.local.values()))

    def output(self, index: int, local: Tensor) -> DTensor:
        layout = self.output_layout(self.outputs[index].shape, self._output_labels[index])
        return from_local(local, layout, watched=self.watched)

    def run(self) -> Any:
        outputs = [self.output(index, local) for index, local in enumerate(self.run_locally())]
        return outputs[0] if len(outputs) == 1 else tuple(outputs)


def unless_omitted(output: Tensor, like: Tensor, labels: Labels) -> Labels:
    """An operator leaves out a result, such as an unwanted gradient, by giving it shape [0]."""
    return labels if output.shape[: len(labels)] == like.shape[: len(labels)] else ()
