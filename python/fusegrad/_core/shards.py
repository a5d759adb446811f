"""One call on DTensors: chooses what each dimension of the mesh splits, and finds the local call.

Autograd sees only that call and the steps to and from it, so what a backward pass saves, such as a
mask, never leaves its rank. The module is imported when the first DTensor arrives.
"""

import copy
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Partial, Placement, Replicate, Shard

from .boundary import Layout, Placements, from_local, to_local
from .declaration import Declaration, Labels, as_list, as_returned
from .torch_private import replicates_implicitly

_Call = TypeVar("_Call", bound=Declaration)
# A label that no tensor has.
_TERMS = "terms"


def _with_tensors(call: _Call, change: Callable[[str, Any], Any]) -> _Call:
    changed = copy.copy(call)
    for name, given in call.arguments().items():
        if isinstance(given, Tensor):
            setattr(changed, name, change(name, given))
        elif isinstance(given, (tuple, list)) and given and isinstance(given[0], Tensor):
            setattr(changed, name, [change(name, each) for each in given])
    return changed


def _label_split_by(placement: Placement, labels: Labels) -> Any:
    is_labelled = type(placement) is Shard and placement.dim < len(labels)
    return labels[placement.dim] if is_labelled else None  # type: ignore[attr-defined]


def _placement(label: Any, labels: Labels, otherwise: Placement) -> Placement:
    if label is None:
        return Replicate()
    return Shard(labels.index(label)) if label in labels else otherwise


def row_axes(tensor: Any) -> list[int]:
    """The axes of a DTensor's mesh that split its rows."""
    return [axis for axis, each in enumerate(tensor.placements) if _label_split_by(each, [True])]


def extent_along(mesh: DeviceMesh, axes: Sequence[int], size: int) -> tuple[int, int]:
    """Where this rank's part of a dimension starts, and its length: as `torch.chunk` cuts."""
    start, coordinate = 0, mesh.get_coordinate() or ()
    for axis in axes:
        chunk = (size + mesh.size(axis) - 1) // mesh.size(axis)
        skipped = min(chunk * coordinate[axis], size)
        start, size = start + skipped, min(chunk, size - skipped)
    return start, size


class Shards:
    """An operator's `on_shards` calls `split`, runs the local call, and calls `join`."""

    def __init__(self, call: Declaration) -> None:
        first: Any = call.first_tensor()
        self.check, self._results, self.mesh = call.check, call.results, first.device_mesh
        coordinate = self.mesh.get_coordinate()
        if coordinate is None:
            raise self.check.error("the mesh must include this rank, but does not")
        self.coordinate: Sequence[int] = coordinate
        # A write to one of these must be noticed by the backward pass.
        self._watched: list[Tensor] = []

    def on_mesh(self, name: str, given: Tensor) -> DTensor:
        if not isinstance(given, DTensor):
            # It may differ from rank to rank, which nothing here could notice.
            if not replicates_implicitly():
                raise self.check.not_distributed(name)
            return from_local(given, self._whole(given.shape))
        if given.device_mesh != self.mesh:
            raise self.check.error(f"{name} must be on {self.mesh}, but is on {given.device_mesh}")
        return given

    @staticmethod
    def outline(call: _Call) -> _Call:
        """The whole call on meta tensors. All ranks check that, so all fail alike."""
        return _with_tensors(call, lambda _, t: torch.empty(t.shape, dtype=t.dtype, device="meta"))

    def split(
        self,
        call: _Call,
        outline: Declaration | None = None,
        keeping: Sequence[str] = (),
        leading: str | None = None,
    ) -> _Call:
        """Returns this rank's part of the call. The tables named in `keeping` stay DTensors.

        Where the argument `leading` is split, the others follow it, whatever that costs.
        """
        operands: list[tuple[DTensor, str]] = []

        def place(name: str, given: Tensor) -> DTensor:
            operands.append((self.on_mesh(name, given), name))
            return operands[-1][0]

        call = _with_tensors(call, place)
        outline = outline or self.outline(call)
        self._outputs = dict(zip(call.results, as_list(outline.fake()), strict=True))
        self.shapes = {name: each.shape for name, each in self._outputs.items()}
        self.labels, self._saved = outline.labels(), call.read_in_backward()
        # The label that each dimension of the mesh splits.
        self.splits = [self._choose(axis, operands, leading) for axis in range(self.mesh.ndim)]
        return _with_tensors(
            call,
            lambda name, given: given if name in keeping else self._local_argument(name, given),
        )

    def _choose(
        self, axis: int, operands: Sequence[tuple[DTensor, str]], leading: str | None
    ) -> Any:
        """Of the labels that are split already, the one that leaves the least to communicate."""
        placed = [
            (t.placements[axis], self.labels.get(name, ()), t.numel()) for t, name in operands
        ]

        def traffic(label: Any) -> int:
            moved = sum(
                size
                for placement, labels, size in placed
                if placement not in (Replicate(), _placement(label, labels, Replicate()))
            )
            summed = [
                s for name, s in self.shapes.items() if label not in self.labels.get(name, ())
            ]
            return moved + sum(shape.numel() for shape in summed)

        found = [_label_split_by(placement, labels) for placement, labels, _ in placed]
        for label, (_, name) in zip(found, operands, strict=True):
            if label is not None and name == leading:
                return label
        return min([label for label in found if label is not None], key=traffic, default=None)

    def _placements(self, labels: Labels, otherwise: Placement) -> Placements:
        return tuple(_placement(label, labels, otherwise) for label in self.splits)

    def _layout(self, shape: torch.Size, labels: Labels) -> Layout:
        """Every shard uses an input that lacks its label, so each has a term of the gradient."""
        values, gradients = (self._placements(labels, each) for each in (Replicate(), Partial()))
        return Layout(self.mesh, shape, values, gradients)

    def _whole(self, shape: torch.Size) -> Layout:
        replicas = (Replicate(),) * self.mesh.ndim
        return Layout(self.mesh, shape, replicas, replicas)

    def _local_argument(self, name: str, given: DTensor, layout: Layout | None = None) -> Tensor:
        layout = layout or self._layout(given.shape, self.labels.get(name, ()))
        if name in self._saved and layout.values == given.placements:
            self._watched.append(given)
        return to_local(given, layout)

    def own_rows(self, name: str, table: Any, sparse: bool) -> Tensor:
        """This rank's part of a table that was kept. Its rows stay where they are."""
        axes = row_axes(table)
        layout = self._layout(table.shape, self.labels.get(name, ()))
        values, gradients = (
            tuple(Shard(0) if axis in axes else each for axis, each in enumerate(placements))
            for placements in (layout.values, layout.gradients)
        )
        if sparse and values != table.placements:
            raise self.check.error(
                f"sparse=True needs {name} placed as {values}, but it is {table.placements}"
            )
        return self._local_argument(name, table, Layout(self.mesh, table.shape, values, gradients))

    def local(self, name: str, given: Tensor, labels: Labels = (), same_along: Any = ()) -> Tensor:
        """This rank's part. Along the mesh's axes `same_along`, each has the whole gradient."""
        layout = self._layout(given.shape, labels)
        gradients = [
            (layout.values if axis in same_along else layout.gradients)[axis]
            for axis in range(self.mesh.ndim)
        ]
        return to_local(self.on_mesh(name, given), layout._replace(gradients=tuple(gradients)))

    def axes(self, label: Any) -> list[int]:
        """The mesh's axes that split it. For None, those along which ranks are replicas."""
        return [axis for axis, split in enumerate(self.splits) if split == label]

    def extent(self, label: Any, size: int) -> tuple[int, int]:
        return extent_along(self.mesh, () if label is None else self.axes(label), size)

    def capacity(self, name: str, shape: Sequence[int]) -> list[int]:
        """The shape of the largest part of an argument, which is the first rank's."""
        sizes = list(shape)
        for axis, label in enumerate(self.splits):
            if label is not None and label in self.labels[name]:
                dim, ranks = self.labels[name].index(label), self.mesh.size(axis)
                sizes[dim] = (sizes[dim] + ranks - 1) // ranks
        return sizes

    def leave_partial(self, axes: Sequence[int]) -> None:
        """Makes the results sums along axes that split nothing so far."""
        for axis in axes:
            self.splits[axis] = _TERMS

    def leave_replicated(self, axes: Sequence[int]) -> None:
        """Marks the axes along which the ranks have already joined their results."""
        for axis in axes:
            self.splits[axis] = None

    def join(self, outputs: Any) -> Any:
        """The whole call's results, from the local one's."""
        local, joined = dict(zip(self.shapes, as_list(outputs), strict=True)), {}
        # Saved results come first, so that the others can watch them.
        for name in sorted(local, key=lambda name: name not in self._saved):
            joined[name] = self.joined(name, local[name])
            if name in self._saved and self._results[name].grad:
                self._watched.append(joined[name])
        return as_returned([joined[name] for name in local])

    def joined(self, name: str, local: Tensor) -> DTensor:
        """One of those results."""
        layout = self._layout(self.shapes[name], self.labels.get(name, ())).of_gradient()
        return from_local(local, layout, watched=self._watched)

    def reduced(self, name: str, local: Tensor, scattered_along: Sequence[int]) -> DTensor:
        """The same, but no partial sum. Those axes split its rows, where they split nothing yet."""
        layout = self._layout(self.shapes[name], self.labels.get(name, ())).of_gradient()
        placements = tuple(
            each if type(each) is Shard else Shard(0) if axis in scattered_along else Replicate()
            for axis, each in enumerate(layout.values)
        )
        return from_local(local, layout, placements, self._watched)

    def alone(self, first: Tensor) -> Any:
        """The results, with empty ones after the `first`: they serve only the local backward."""
        others = [
            torch.empty(0, dtype=t.dtype, device=first.device) for t in self._outputs.values()
        ]
        return as_returned([first, *map(self.replicated, others[1:])])

    def replicated(self, local: Tensor) -> DTensor:
        return from_local(local, self._whole(local.shape))

    def summed(self, term: Tensor) -> DTensor:
        """The sum of the shards' terms, on every rank."""
        layout = self._layout(term.shape, ()).of_gradient()
        return from_local(term, layout, self._whole(term.shape).values, self._watched)

    def greatest(self, local: Tensor) -> Tensor:
        """The elementwise maximum of the shards' integers, on every rank."""
        whole = self._whole(local.shape)
        return to_local(
            from_local(local, whole._replace(values=self._placements((), Partial("max")))), whole
        )

    def of_first_replica(self, local: Tensor) -> Tensor:
        """The integers that the first of the ranks with this shard holds."""
        replicas = [axis for axis in self.axes(None) if self.mesh.size(axis) > 1]
        if not replicas:
            return local
        whole = self._whole(local.shape)
        terms = [Partial() if axis in replicas else Replicate() for axis in range(self.mesh.ndim)]
        term = local * int(not any(self.coordinate[axis] for axis in replicas))
        return to_local(from_local(term, whole._replace(values=tuple(terms))), whole)
