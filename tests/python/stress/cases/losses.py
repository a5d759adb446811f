"""The two losses."""

import oracle
import torch

import fusegrad
from ops.linear_cross_entropy import PLANS

from ..case import Case, on_tensor_cores
from . import tables


def sampled_softmax_loss(draw):
    rows, width, count, each = tables.sizes(draw, None, 600)
    count, wide, shares = max(count, 1), oracle.wide(draw.dtype), draw.chance(0.4)
    options = {
        "temperature": draw.one_of(1.0, 0.2, 3.0),
        "normalize": draw.chance(0.5),
        "eps": draw.one_of(1e-6, 1e-3, 1.01),
        "padding_idx": draw.padding(rows),
        "reduction": draw.one_of("mean", "sum", "none"),
        **draw.one_of({}, {}, {"remove_hits": False}, {"hit_logit": 0.25}),
    }
    if draw.chance(0.4):
        weights = torch.rand(count, dtype=wide) + 0.5
        weights[1 :: draw.one_of(1, 3)] = 0
        options["weights"] = draw.laid_out(weights)
    if draw.chance(0.3):
        options["log_q"] = draw.laid_out(torch.rand(rows, dtype=wide))
    if draw.chance(0.3):
        options["positive_rows"] = tables.rows_of(draw, (count, width), draw.beside())
    arguments = (
        tables.rows_of(draw, (count, width), draw.dtype),
        tables.rows_of(draw, (rows, width), draw.beside()),
        draw.ids((count,), rows),
        draw.ids((each,) if shares else (count, each), rows),
    )
    functions = fusegrad.sampled_softmax_loss, oracle.sampled_softmax_loss
    case = Case(*functions, arguments, options, tables.route(draw, splits=(1, 2, 3)))
    # Shared negatives make a product.
    return on_tensor_cores(draw, case, max(count, each, width)) if shares else case


def linear_cross_entropy(draw):
    rows, classes = draw.sizes(3000, 20_000, least=1, budget=min(draw.budget, 2**20))
    most = min(16 * draw.budget // max(rows, classes), 1100)
    width = draw.one_of(draw.size(most, least=1), min(draw.one_of(64, 128, 256), most))
    options = {
        "linear_bias": draw.parameter([classes]),
        "reduction": draw.one_of("mean", "sum", "none"),
        "ignore_index": draw.one_of(-100, classes, -1),
        "label_smoothing": draw.one_of(0.0, 0.0, 0.1, 1.0),
        "logit_scale": draw.one_of(1.0, 1.0, 0.3, -1.5),
        "softcap": draw.one_of(None, None, 0.8, 30.0),
    }
    if draw.chance(0.3):
        options["weight"] = draw.laid_out((torch.rand(classes) + 0.5).to(draw.beside()))
    target = draw.ids(draw.leading(rows), classes)
    ignored = torch.rand(target.shape) < draw.one_of(0.0, 0.3, 0.95)
    ignored.view(-1)[draw.random.randrange(rows)] = False
    target[ignored] = options["ignore_index"]
    x = draw.leaf((*target.shape, width))
    arguments = x, draw.leaf((classes, width), draw.beside(), width**-0.5), target
    functions = fusegrad.linear_cross_entropy, oracle.linear_cross_entropy
    route = draw.route(PLANS, splits=(1, 2), packs=(0, 1, 2, 4))
    if rows > 200:
        # A chunk of a few rows at a time would take thousands of launches.
        route = " ".join(f"{each}00" if "chunk=" in each else each for each in route.split())
    case = Case(*functions, arguments, options, route)
    return on_tensor_cores(draw, case, max(rows, classes, width))


MAKERS = tables.with_sparse_gradient(sampled_softmax_loss) | {
    "linear_cross_entropy": linear_cross_entropy
}
