"""The rules for `cos` and `sin`, and their gradients."""

import torch
from torch import Tensor

from ..._core.checks import Check
from ..._core.declaration import Labels, Output
from ..._core.declare import declare
from ..._core.dtypes import widen
from ..._core.fields import FLOAT, beside, like, result, tensor
from ..._core.operator import Operator
from ..._core.symbolic import is_known


def quarter_turn(x: Tensor) -> Tensor:
    half = x.shape[-1] // 2
    return torch.cat([-x[..., half:], x[..., :half]], -1)


def check_tables(check: Check, q: Tensor, cos: Tensor) -> None:
    (batch, _, length, channels), (tables, _, width) = q.shape, cos.shape
    if not is_known(tables == 1):
        check.shape("cos", cos, [batch, length, width])
    if is_known(width % 2 != 0) or is_known(width > channels):
        raise check.error(
            f"cos must have an even width of at most {channels}, but has shape {list(cos.shape)}"
        )


def labels_of(cos: Tensor) -> tuple[Labels, Labels]:
    """The dimensions' labels for `q` or `k`, and for `cos` or `sin`."""
    return ["b", "heads", "n", None], [None if is_known(cos.shape[0] == 1) else "b", "n", None]


@declare("rope_tables_backward")
class TableGradients(Operator):
    """The gradients of `cos` and `sin`. Of `cos` it reads only the shape and the dtype."""

    d_q_out: Tensor = tensor("b q_heads n d", FLOAT)
    q: Tensor = tensor("b q_heads n d", FLOAT)
    d_k_out: Tensor | None = tensor("b k_heads n d", like("d_q_out"))
    k: Tensor | None = tensor("b k_heads n d", like("q"))
    cos: Tensor = tensor("tables n r", beside("q"))
    wanted: int = 3

    d_cos: Tensor = result()
    d_sin: Tensor = result()

    check = Check("rope")

    def formula(self) -> list[Tensor]:
        width = self.cos.shape[-1]
        pairs = [
            (widen(d_out[..., :width]), widen(x[..., :width]))
            for d_out, x in ((self.d_q_out, self.q), (self.d_k_out, self.k))
            if d_out is not None and x is not None
        ]
        of_cos = torch.cat([d_out * x for d_out, x in pairs], 1)
        of_sin = torch.cat([d_out * quarter_turn(x) for d_out, x in pairs], 1)
        return [terms.sum(1).sum_to_size(self.cos.shape) for terms in (of_cos, of_sin)]

    def check_options(self) -> None:
        check_tables(self.check, self.q, self.cos)
        self.check.dtype("cos", self.cos, *beside("d_q_out")(self))
        if (self.d_k_out is None) != (self.k is None):
            raise self.check.error("d_k_out and k must be given together, but only one is")

    def outputs(self) -> list[Output]:
        self.checked_sizes()
        shape, dtype = self.cos.shape, self.cos.dtype
        return [Output(shape if self.wanted & bit else None, dtype) for bit in (1, 2)]

    def labels(self) -> dict[str, Labels]:
        heads, tables = labels_of(self.cos)
        found = dict.fromkeys(("d_q_out", "q", "d_k_out", "k"), heads) | {"cos": tables}
        wanted = {"d_cos": self.wanted & 1, "d_sin": self.wanted & 2}
        return found | {name: tables if bit else () for name, bit in wanted.items()}
