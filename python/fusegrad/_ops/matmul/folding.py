"""Broadcast products in ATen calls that expand no operand."""

from torch import Tensor

from ..._core.symbolic import is_known


def of_rank(rank: int, *tensors: Tensor) -> list[Tensor]:
    return [tensor[(None,) * (rank - tensor.dim())] for tensor in tensors]


def folded_product(a: Tensor, b: Tensor) -> Tensor:
    """`a @ b` for one rank, with the axes that only one has folded into its rows or columns.

    PyTorch would expand the other, and round each term of its gradient before summing them.
    """
    m, n = a.dim() - 2, a.dim() - 1
    rows = [axis for axis in range(m) if is_known(b.shape[axis] == 1)]
    columns = [axis for axis in range(m) if axis not in rows and is_known(a.shape[axis] == 1)]
    shared = [axis for axis in range(m) if axis not in rows + columns]
    left = a.permute(*shared, *columns, *rows, m, n).flatten(len(shared), -2)
    right = b.permute(*shared, m, *rows, *columns, n).flatten(len(shared) + 1)
    of_a, of_b = [*shared, *rows, m], [*columns, n]
    sizes = [a.shape[axis] for axis in of_a] + [b.shape[axis] for axis in of_b]
    return (left @ right).reshape(sizes).movedim(list(range(n + 1)), of_a + of_b)


def summed_product(like: Tensor, left: Tensor, right: Tensor) -> Tensor:
    """`left @ right`, summed over the batch axes that `like` lacks. All three have one rank.

    Those axes join the inner one, so the sum is rounded once and its terms are never stored.
    """
    rank = like.dim()
    summed = [axis for axis in range(rank - 2) if is_known(like.shape[axis] == 1)]
    kept = [axis for axis in range(rank - 2) if axis not in summed]
    left = left.permute(*kept, rank - 2, *summed, rank - 1).flatten(len(kept) + 1)
    right = right.permute(*kept, *summed, rank - 2, rank - 1).flatten(len(kept), -2)
    return folded_product(left, right)
