"""Serves a call with `sparse` where its kernels alone cannot, on a copy of the rows that it uses.

That covers the portable path, higher orders, and a table that the kernels would have to copy.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from ..._core.declaration import as_list
from ..._core.dtypes import widens_to
from ..._core.operator import Operator
from ..._core.routing import is_dtensor, needs_formula
from ..._core.torch_private import outside_compile
from . import Embedding
from .ids import is_concrete, may_wait_for
from .sparse import keep_coalesced

_run_uncompiled = outside_compile(Operator.run)


def _joined(ids: Sequence[Tensor]) -> Tensor:
    return torch.cat([each.flatten().long() for each in ids])


class UsedRows:
    """`table` has the rows that are `named`. The `trained` ones get a sparse gradient from it."""

    def __init__(
        self, call: "TableReader", named: Sequence[Tensor], trained: Sequence[Tensor]
    ) -> None:
        ids, weight = _joined(named), call.weight
        self.rows = ids[(ids >= 0) & (ids < weight.shape[0])].unique()
        (places,) = torch.isin(self.rows, _joined(trained)).nonzero(as_tuple=True)
        live = Embedding(weight, self.rows[places], call.padding_idx, sparse=True).run()
        table = Embedding(weight.detach(), self.rows).run().index_copy(0, places, live)
        # A kernel needs some row, even if it reads none.
        self.table = functional.pad(table, (0, 0, 0, 1), value=1).to(call.first_tensor().dtype)

    def options(self) -> dict[str, Any]:
        return {"weight": self.table, "padding_idx": -1, "sparse": False}

    def places(self, ids: Tensor) -> Tensor:
        """In `table`. An id that lies outside the whole table gives -1."""
        wide = ids.long().contiguous()
        places = torch.searchsorted(self.rows, wide).masked_fill(~torch.isin(wide, self.rows), -1)
        return places.to(ids.dtype)

    def ids_at(self, places: Tensor) -> Tensor:
        """The reverse. A negative place stays as it is."""
        ids = functional.pad(self.rows, (0, 1))[places.clamp(min=0)]
        return torch.where(places < 0, places, ids.to(places.dtype))

    def entries(self, vector: Tensor) -> Tensor:
        """Of one with a number for each row of the whole table, those for `table`."""
        return functional.pad(Embedding(vector[:, None], self.rows).run()[:, 0], (0, 1))


class TableReader(Operator):
    """A subclass declares these as its fields, and gives `run_on_used_rows`.

    With `sparse`, `weight` may have 16 bits beside a first tensor of float32.
    """

    weight: Tensor
    padding_idx: int
    sparse: bool

    def run_on_used_rows(self) -> Any:
        """Checks the ids, and returns the results of the same call on `UsedRows`."""
        raise NotImplementedError

    def run(self) -> Any:
        # A compiled graph would forget that the gradient is coalesced. `is_compiling` cannot tell:
        # after the break, Dynamo skips this frame and then compiles those below it.
        return _run_uncompiled(self) if self.sparse else Operator.run(self)

    def route(self) -> Any:
        first, weight = self.first_tensor(), self.weight
        is_local = isinstance(first, Tensor) and isinstance(weight, Tensor)
        if not self.sparse or not is_local or is_dtensor(first):
            return super().route()
        widens = widens_to(weight.dtype, first.dtype)
        is_copied = widens or (weight.layout == torch.strided and weight.stride()[-1:] != (1,))
        if (is_copied or needs_formula(first) or not self.uses_node()) and may_wait_for(weight):
            self.check_tensors()
            outline = first.new_empty(()).expand(weight.shape) if widens else weight
            self.but(weight=outline).checked_sizes()
            return self.run_on_used_rows()
        return Operator.route(self.but(weight=weight.float()) if widens else self)

    def remember(self, ctx: Any, outputs: Any) -> None:
        ctx.sparse = self.sparse

    @classmethod
    def restored(cls, ctx: Any) -> Any:
        """The forward call, with all that it needs to run again."""
        return cls.node.restore(ctx)

    @classmethod
    def gradients(cls, ctx: Any, *incoming: Any) -> Any:
        """As `backward`, from the backward operators."""
        return super().backward(ctx, *incoming)

    @classmethod
    def backward(cls, ctx: Any, *incoming: Any) -> Any:
        if not ctx.sparse:
            return cls.gradients(ctx, *incoming)
        if (torch.is_grad_enabled() or needs_formula(incoming[0])) and is_concrete(incoming[0]):
            gradients = cls.restored(ctx)._gradients_on_used_rows(ctx.needs_input_grad, incoming[0])
        else:
            gradients = cls.gradients(ctx, *incoming)
        for place, each in enumerate(gradients):
            if each is not None and each.is_sparse:
                keep_coalesced(ctx, each, place)
        return gradients

    def _gradients_on_used_rows(self, needs: Sequence[bool], d_out: Tensor) -> list[Tensor | None]:
        names = [name for name, spec in self.tensors.items() if spec.grad]
        keeps_graph = torch.is_grad_enabled()
        with torch.enable_grad():
            # Through an alias, one input's gradient leaves out what reaches it by way of another.
            wanted = [name for name, need in zip(names, needs, strict=False) if need]
            inputs = {name: torch.ops.aten.alias(getattr(self, name)) for name in wanted}
            out = as_list(self.but(**inputs).run_on_used_rows())[0]
        found = torch.autograd.grad(out, list(inputs.values()), d_out, create_graph=keeps_graph)
        return [dict(zip(wanted, found, strict=True)).get(name) for name in names]
