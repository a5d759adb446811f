"""The prover and the tracking of axes, against trying every case."""

import itertools
import operator
import random

import torch
from torch.fx import Graph, GraphModule

from fusegrad._graph.arithmetic import Term, greatest, implies, least, value_at, variable
from fusegrad._graph.arranging import arranged_values
from fusegrad._graph.axes import Placed, axes_in, unmoved
from fusegrad._graph.memo import remembering
from fusegrad._ops.attention.formula import seen_pairs
from fusegrad._ops.attention.recognition.masks import Rule

X, Y = variable("x"), variable("y")


def random_number(draw, depth):
    if depth == 0:
        return X * draw.randint(-2, 2) + Y * draw.randint(-2, 2) + draw.randint(-3, 3)
    step = draw.choice([least, greatest, operator.add, operator.sub])
    return step(random_number(draw, depth - 1), random_number(draw, 0))


def random_truth(draw):
    step = draw.choice([operator.lt, operator.ge, Term.equals])
    first, second = (step(random_number(draw, 2), random_number(draw, 0)) for _ in range(2))
    return draw.choice([first & second, first | second, ~first | second])


def test_what_is_proved_is_true_and_most_truths_are_proved():
    draw, box = random.Random(0), (X >= -3) & (X <= 3) & (Y >= -3) & (Y <= 3)
    points = [{"x": x, "y": y} for x, y in itertools.product(range(-3, 4), repeat=2)]
    outcomes = []
    for _ in range(150):
        premise, claim = random_truth(draw), random_truth(draw)
        is_true = all(value_at(claim, at) for at in points if value_at(premise, at))
        outcomes.append((implies(box & premise, claim), is_true))
    assert (True, False) not in outcomes
    assert outcomes.count((True, True)) > 30 + 5 * outcomes.count((False, True))


def test_the_rule_that_proofs_use_is_the_operators():
    settings = itertools.product([False, True], [0, 2], [0, 1, 3], [2, 6], [0, 1, 2])
    for causal, window, context, length, targets in settings:
        seen = Rule(causal, window, context, variable("targets")).seen(Term(length))
        pairs = itertools.product(range(length), repeat=2)
        found = [value_at(seen, {"query": i, "key": j, "targets": targets}) for i, j in pairs]
        expected = seen_pairs(torch.tensor([length]), targets, length, causal, window, context)
        assert found == expected.flatten().tolist()


def random_move(draw, tensor):
    shape, dim = list(tensor.shape), draw.randrange(-tensor.dim(), tensor.dim())
    start = draw.randrange(shape[dim])
    factor = draw.choice([n for n in range(1, shape[dim] + 1) if shape[dim] % n == 0])
    return draw.choice(
        [
            ("permute", draw.sample(range(len(shape)), len(shape))),
            ("reshape", draw.sample(shape, len(shape))),
            ("transpose", dim, 0),
            ("flatten", dim),
            ("unflatten", dim, (factor, -1)),
            ("unsqueeze", dim),
            ("expand", 2, *(draw.choice([1, 3]) if n == 1 else n for n in shape)),
            ("repeat", *(draw.choice([1, 1, 2]) for _ in shape)),
            ("narrow", dim, start, draw.randint(1, shape[dim] - start)),
            ("__getitem__", (None, ..., draw.choice([start % shape[-1], -1, slice(-2, None)]))),
            ("__getitem__", (slice(start % shape[0], None, draw.choice([1, 1, 2])), None)),
        ]
    )


def test_axes_lead_to_the_same_elements():
    draw, whole_chains = random.Random(0), 0
    for _ in range(300):
        graph = Graph()
        node = first = graph.placeholder("x")
        first.meta["example_value"] = tensor = torch.arange(48).view(2, 4, 6)
        for _ in range(4):
            name, *rest = random_move(draw, tensor)
            tensor, given = getattr(tensor, name)(*rest), (node, *rest)
            is_index = name == "__getitem__"
            node = (
                graph.call_function(operator.getitem, given)
                if is_index
                else graph.call_method(name, given)
            )
            node.meta["example_value"] = tensor
        graph.output(node)
        module, last = GraphModule({}, graph), Placed.anew(node)
        with remembering(module.graph):
            found = unmoved(last)
        source, groups = found.node.meta["example_value"], [axes_in(dim) for dim in last.dims]
        assert torch.equal(arranged_values(source, found, groups), tensor)
        whole_chains += found.node is first
    assert whole_chains > 150
