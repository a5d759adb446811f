"""`dot`, `matmul`, `linear` and `matmul_backward`."""

import math

import products
import torch

import fusegrad

from ..case import Case


def _matrix_sizes(draw, batch):
    budget = max(draw.budget // batch, 1)
    if draw.chance(0.4):
        return [draw.size(math.isqrt(budget)) for _ in range(3)]
    return draw.sizes(None, None, None, budget=budget)


def _matmul_shapes(draw):
    batch = draw.one_of([], [draw.size(40)], [draw.size(4), draw.size(4)], [2, 3, 2])
    m, k, n = _matrix_sizes(draw, max(math.prod(batch), 1))

    def shape(*matrix):
        leading = [draw.one_of(size, size, size, 1) for size in batch]
        return (k,) if draw.chance(0.1) else (*leading[draw.one_of(0, 0, 0, 1, 3) :], *matrix)

    return shape(m, k), shape(k, n)


def _case(draw, ours, formula, shapes, may_autocast=True):
    dtype = draw.dtype if draw.chance(0.85) else draw.one_of(torch.complex64, torch.complex128)
    # Under autocast, a parameter in float32 holds values that the cast keeps.
    casts = may_autocast and dtype.itemsize == 2 and draw.chance(0.25)

    def operand(place, shape):
        layout = draw.one_of("contiguous", "transposed", draw.layout(tuple(products.LAYOUTS)))
        values = products.random(shape, dtype, "cpu", layout, draw.chance(0.5)).detach()
        values = values.float() if casts and place > 0 and draw.chance(0.5) else values
        return values.requires_grad_(draw.chance(0.85))

    operands = tuple(operand(*each) for each in enumerate(shapes))
    words = {"lanes": (1, 8, 32), "splits": (1, 2, 5)}
    route = draw.route(products.PLANS, **words)
    chain = max(math.prod(shape) // max(min(shape[-2:], default=1), 1) for shape in shapes)
    chain = max(chain, *(math.prod(shape) for shape in shapes if len(shape) == 1), 1)
    case = Case(ours, formula, operands, {}, route, chain=chain, sums_in_blas=True)
    if draw.device == "cuda" and dtype.itemsize == 2 and ours is not fusegrad.dot:
        # Tensor cores truncate their sum after every eight terms or more, always towards zero.
        case = case._replace(narrowing=chain / 8 * torch.finfo(torch.float32).eps)
    return case._replace(autocast=dtype if casts else None)


def dot(draw):
    return _case(draw, fusegrad.dot, products.matmul, [(draw.size(draw.budget),)] * 2, False)


def matmul(draw):
    return _case(draw, fusegrad.matmul, products.matmul, _matmul_shapes(draw))


def in_tiles(draw):
    """The kernels for tensor cores take only 16 bits in aligned rows, which chance seldom gives."""
    draw.dtype, draw.is_tidy = draw.one_of(torch.float16, torch.bfloat16), True
    m, k, n = (8 * draw.size(draw.one_of(8, 32, 34), least=1) for _ in range(3))
    batch = draw.one_of((), (2,), (3,))
    shapes = draw.one_of(*[[(*a, m, k), (*b, k, n)] for a in ((), batch) for b in ((), batch)])
    case = _case(draw, fusegrad.matmul, products.matmul, shapes)
    strategy, splits = draw.one_of("tiled", "fused"), draw.one_of("", "splits=3 stages=2")
    return case._replace(route=f"strategy={strategy} tiles={draw.one_of(22, 24, 42)} {splits}")


def linear(draw):
    m, k, n = _matrix_sizes(draw, 1)
    shapes = [(*draw.leading(m), k), (n, k), (n,)][: draw.one_of(2, 3)]
    return _case(draw, fusegrad.linear, products.linear, shapes)


def _gradients(grad, a, b):
    with torch.enable_grad():
        factors = [each.detach().requires_grad_() for each in (a, b)]
        return torch.autograd.grad(products.matmul(*factors), factors, grad)


def matmul_backward(draw):
    a, b = _matmul_shapes(draw)
    batch = torch.broadcast_shapes(a[:-2], b[:-2])
    shapes = (*batch, *a[-2:-1], *(b[-1:] if len(b) > 1 else ())), a, b
    case = _case(draw, fusegrad.matmul_backward, _gradients, shapes, False)
    return case.converted(torch.Tensor.detach)


MAKERS = {each.__name__: each for each in (dot, matmul, linear, matmul_backward)}
MAKERS["matmul/tiles"] = in_tiles
