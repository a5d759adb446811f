"""One step of each optimiser from a random state, and clipping."""

import functools
import math

import oracle
import torch

from fusegrad import optim

from ..case import Case

_PLANS = {"cpu": ["isa=baseline", "isa=avx2"], "cuda": []}


def _parameters(draw, dtypes, writes_gradients=False):
    """Each is a weight, its gradient's values, and their rows if it is sparse."""
    count = draw.one_of(1, 1, 2, 3, 3, 70 if draw.chance(0.1) else 4)
    for _ in range(count):
        rank, dtype = draw.one_of(0, 1, 2, 2, 2, 2, 3), draw.one_of(*dtypes)
        shape = draw.sizes(*[None] * rank, budget=max(draw.budget // count, 1))
        weight = draw.leaf(shape, dtype, written=True).detach()
        if not (shape and shape[0] and draw.chance(0.6)):
            yield weight, draw.leaf(shape, dtype, written=writes_gradients).detach(), None
            continue
        ids = draw.ids((draw.size(2 * shape[0]),), shape[0]).long()
        ids = ids.unique() if draw.chance(0.4) else ids
        yield weight, draw.leaf((len(ids), *shape[1:]), dtype).detach(), ids


def _with_gradient(weight, values, ids):
    parameter = torch.nn.Parameter(weight)
    if ids is not None:
        values = torch.ops.aten._sparse_coo_tensor_unsafe(ids[None], values, weight.shape)
    parameter.grad = values
    return parameter


def _dense(weight, values, ids):
    return values if ids is None else torch.zeros_like(weight).index_add(0, ids, values)


def _step(kind, entries, states, **options):
    parameters = [_with_gradient(*each) for each in entries]
    optimizer = kind(parameters, **options)
    optimizer.state.update(zip(parameters, states, strict=True))
    optimizer.step()
    kept = [optimizer.state[each][name] for each in parameters for name in _NAMES[kind]]
    return [each.detach() for each in parameters], kept


def _adam(grad, state, betas, eps):
    t = int(state["step"]) + 1
    m = betas[0] * state["exp_avg"] + (1 - betas[0]) * grad
    v = betas[1] * state["exp_avg_sq"] + (1 - betas[1]) * grad * grad
    return m / (1 - betas[0] ** t) / ((v / (1 - betas[1] ** t)).sqrt() + eps), [m, v]


def _by_row(values, like):
    return values.view(*like.shape[:1], *[1] * (like.dim() - 1))


def _adagrad(grad, state, eps):
    squares = torch.atleast_1d(grad * grad)[..., None].flatten(1)
    total = state["sum"] + squares.sum(1) / max(squares.shape[1], 1)
    root = _by_row(total, grad) if grad.dim() else total[0]
    return grad / (root.sqrt() + eps), [total]


def _formula(kind, entries, states, lr, weight_decay, seed, **options):
    weights, kept = [], []
    for (weight, values, ids), state in zip(entries, states, strict=True):
        change, new = _RULES[kind](_dense(weight, values, ids), state, **options)
        pairs = [(weight, (1 - lr * weight_decay) * weight - lr * change)]
        pairs += zip((state[name] for name in _NAMES[kind]), new, strict=True)
        first, *rest = (b if ids is None else a.index_copy(0, ids, b[ids]) for a, b in pairs)
        weights.append(first)
        kept += rest
    return weights, kept


_NAMES = {optim.LazyAdamW: ["exp_avg", "exp_avg_sq"], optim.RowwiseAdagrad: ["sum"]}
_RULES = {optim.LazyAdamW: _adam, optim.RowwiseAdagrad: _adagrad}


def _optimizer(kind, draw):
    entries, states = list(_parameters(draw, [draw.dtype] * 4 + oracle.FLOATS)), []
    for weight, _, _ in entries:
        shape = weight.shape if kind is optim.LazyAdamW else weight.shape[:1] or (1,)
        state = {name: draw.values(shape, oracle.wide(weight.dtype)) for name in _NAMES[kind]}
        state[_NAMES[kind][-1]].square_()
        states.append(state | {"step": torch.tensor(draw.one_of(0, 1, 9, 100_000))})
    options = {"lr": draw.one_of(0.01, 0.5), "eps": draw.one_of(1e-8, 0.05)}
    options |= {"weight_decay": draw.one_of(0.0, 0.3), "seed": draw.random.getrandbits(40)}
    if kind is optim.LazyAdamW:
        options["betas"] = draw.one_of((0.9, 0.999), (0.7, 0.9), (0.0, 0.5))
    functions = functools.partial(_step, kind), functools.partial(_formula, kind)
    # Stochastic rounding takes either neighbour.
    return Case(*functions, (entries, states), options, draw.route(_PLANS), units=1, writes=True)


def _clip(entries, max_norm, norm_type):
    parameters = [_with_gradient(*each) for each in entries]
    return optim.clip_grad_norm_(parameters, max_norm, norm_type), [p.grad for p in parameters]


def _clipped(entries, max_norm, norm_type):
    grads = [_dense(*each) for each in entries]
    values = torch.cat([torch.zeros(1), *(each.flatten() for each in grads)])
    norm = torch.linalg.vector_norm(values, norm_type)
    return norm, [each * (max_norm / (norm + 1e-6)).clamp(max=1) for each in grads]


def clip_grad_norm_(draw):
    entries = list(_parameters(draw, [draw.dtype], writes_gradients=True))
    arguments = entries, draw.one_of(0.5, 30.0), draw.one_of(2.0, 2.0, 3.0, math.inf)
    # As in PyTorch, the norms and the factor have the gradients' dtype, and ATen sums the squares.
    narrowing, chain = 2 * torch.finfo(draw.dtype).eps, sum(each[0].numel() for each in entries)
    return Case(_clip, _clipped, arguments, {}, narrowing=narrowing, chain=chain, writes=True)


MAKERS = {f"optim.{kind.__name__}": functools.partial(_optimizer, kind) for kind in _NAMES}
MAKERS["optim.clip_grad_norm_"] = clip_grad_norm_
