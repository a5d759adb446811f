"""Runs a function through the backend's rewrites, and compares it with the function itself."""

import torch

from fusegrad._compile.mask_inputs import checking_masks
from fusegrad._compile.passes import Policy, rewrite_graph
from fusegrad._core.report import Report


class Rewritten:
    """Stops short of Inductor, which is slow. `then` names the backend that takes its place."""

    def __init__(self, function, then="eager", always=True, skip=(), **settings):
        self.graphs, self.modules = [], []

        def backend(module, inputs):
            return checking_masks(module, inputs, lambda: rewrite(module, inputs))

        def rewrite(module, inputs):
            findings = rewrite_graph(module, Policy(always, frozenset(skip)))
            assert not [each for each in findings if "reading it raised" in (each.reason or "")]
            self.modules.append(module)
            compiled = torch._dynamo.lookup_backend(then)(module, inputs)
            self.graphs.append(findings)
            return compiled

        torch.compiler.reset()
        self.function = function
        self.compiled = torch.compile(function, backend=backend, **{"fullgraph": True, **settings})

    def __call__(self, *arguments, **keywords):
        return self.compiled(*arguments, **keywords)

    @property
    def report(self):
        return Report([each for findings in self.graphs for each in findings], len(self.graphs))

    def assert_same(self, *arguments, tolerance=1e-9):
        assert_same(self.compiled, self.function, *arguments, tolerance=tolerance)
        return self.report


def leaves(*shapes, device="cpu", dtype=torch.float64):
    return [torch.randn(shape, device=device).to(dtype).requires_grad_() for shape in shapes]


def results(function, arguments):
    """The outputs, the gradients and the arguments afterwards, from copies of the arguments."""
    arguments = [
        each.detach().clone().requires_grad_(each.requires_grad) if torch.is_tensor(each) else each
        for each in arguments
    ]
    outputs = function(*arguments)
    outputs = (
        [outputs] if torch.is_tensor(outputs) else [each for each in outputs if each is not None]
    )
    trained = [each for each in arguments if getattr(each, "requires_grad", False)]
    used = [each for each in outputs if each.requires_grad]
    generator = torch.Generator().manual_seed(1)
    incoming = [torch.randn(each.shape, generator=generator).to(each) for each in used]
    gradients = torch.autograd.grad(used, trained, incoming, materialize_grads=True) if used else ()
    return [*outputs, *gradients, *filter(torch.is_tensor, arguments)]


def assert_same(compiled, function, *arguments, tolerance):
    """Shapes and dtypes too. `tolerance` is a share of each tensor's largest value."""
    pairs = zip(results(compiled, arguments), results(function, arguments), strict=True)
    for actual, expected in pairs:
        actual, expected = actual.to_dense(), expected.to_dense()
        largest = float(expected.detach().double().abs().max()) if expected.numel() else 0
        torch.testing.assert_close(actual, expected, rtol=0, atol=tolerance * largest)
