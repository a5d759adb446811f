"""How a file of `ops` describes small calls and bad calls, and how the tests run a sample."""

from collections.abc import Callable
from operator import attrgetter
from typing import NamedTuple

import oracle
import torch
from torch.func import functional_call
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import fusegrad

# By label: the rows, their width, a table's rows, and the ids of each row. A test may change them.
SIZES = {"r": 5, "d": 12, "v": 7, "n": 3}


class Operand(NamedTuple):
    """`shape` is labels and numbers. `kind` is "trained", "optional", "ids", "counts" or "seed"."""

    shape: str
    kind: str = "trained"
    deviation: float = 1.0

    @property
    def has_rows(self):
        return "r" in self.shape.split()

    def make(self, sizes, generator, dtype, device):
        shape = [sizes[each] if each in sizes else int(each) for each in self.shape.split()]
        if self.kind == "seed":
            return torch.tensor([2**61 + 12345], device=device)
        if self.kind == "counts":
            return (torch.arange(1.0, shape[0] + 1) % 3).to(device, oracle.wide(dtype))
        if self.kind == "ids":
            # Skewed, and with the row that the samples use for padding.
            ids = (sizes["v"] * torch.rand(shape, generator=generator) ** 2).long()
            ids.view(-1)[:1] = 1
            return ids.to(device)
        values = self.deviation * torch.randn(shape, generator=generator)
        return values.to(dtype).to(device).requires_grad_()


ROWS, PARAMETER, SEED = Operand("r d"), Operand("d", "optional"), Operand("1", "seed")
TABLE, IDS = Operand("v d"), Operand("r n", "ids")


class Sample(NamedTuple):
    """`call` takes fusegrad's `function` or its definition, and then the operands."""

    function: str
    operands: list[Operand]
    call: Callable = lambda function, *tensors: function(*tensors)
    variant: str = ""
    # Some options change gradients on purpose, and finite differences cannot check those.
    has_true_derivatives: bool = True
    # The positions of operands that the function is not handed, or does not read.
    unread: tuple[int, ...] = ()
    # How often a value is rounded to its dtype between the steps of a function that has several.
    roundings: int = 0
    # These come from the sample's file.
    home: str = ""
    plans: dict | None = None

    @property
    def name(self):
        return self.function.rpartition(".")[2]

    def __str__(self):
        return f"{self.home}: {self.function} {self.variant}".rstrip()


class BadCall(NamedTuple):
    """`message` is how the error's must begin."""

    function: Callable
    arguments: tuple
    keywords: dict
    message: str


def bad_calls(function, good, rows, name=None):
    """Each row has the arguments that differ from the `good` ones, and the message."""
    name = name or function.__name__
    return [BadCall(function, (), good | changes, f"{name}: {text}") for changes, text in rows]


def module(*sizes, **options):
    """Calls the module with the given tensors as its parameters, then its inputs."""

    def call(kind, *tensors):
        with torch.device("meta"):
            layer = kind(*sizes, **options)
        names = [name for name, _ in layer.named_parameters()]
        return functional_call(
            layer, dict(zip(names, tensors, strict=False)), tensors[len(names) :]
        )

    return call


class Step:
    """A sample's forward and backward. Every device gets the same random values."""

    def __init__(self, sample, device, dtype=torch.float32, place=lambda tensor: tensor, **sizes):
        self.sample, self.call = sample, sample.call
        self._generator, self._incoming = torch.Generator().manual_seed(torch.initial_seed()), None
        self.tensors = [
            place(each.make(SIZES | sizes, self._generator, dtype, device))
            for each in sample.operands
        ]
        self.subject = attrgetter(sample.function)(fusegrad)

    @property
    def leaves(self):
        return [each for each in self.tensors if each is not None and each.requires_grad]

    def ours(self, *tensors):
        return tuple(tree_leaves(self.call(self.subject, *tensors)))

    def formula(self, *tensors):
        return oracle.as_tuple(self.sample.call(getattr(oracle, self.sample.name), *tensors))

    def assert_matches(self, **options):
        options["roundings"] = self.sample.roundings
        oracle.assert_matches(self.ours, self.formula, self.tensors, **options)

    def __call__(self):
        """The outputs, then the gradients."""
        outputs = self.ours(*self.tensors)
        if self._incoming is None:
            values = [torch.randn(each.shape, generator=self._generator) for each in outputs]
            self._incoming = [
                a.to(b.dtype).to(b.device) for a, b in zip(values, outputs, strict=True)
            ]
        gradients = torch.autograd.grad(outputs, self.leaves, self._incoming)
        return [each.detach() for each in (*outputs, *gradients)]

    def kernel_calls(self):
        """Each call that the step makes to one of our dispatcher operators."""
        calls = []

        class Recorder(TorchDispatchMode):
            def __torch_dispatch__(self, function, types, args=(), kwargs=None):
                if function.namespace == "fusegrad":
                    names = [each.name for each in function._schema.arguments]
                    calls.append((function, dict(zip(names, args, strict=False))))
                return function(*args, **(kwargs or {}))

        with Recorder():
            self()
        return calls


def orders(function, tensors, count):
    """The gradients of a function of the outputs, then those of a function of these, and so on."""
    values = function(*tensors)
    leaves = [each for each in tensors if each is not None and each.requires_grad]
    for _ in range(count):
        total = sum(value.sin().mean() for value in values)
        values = torch.autograd.grad(total, leaves, create_graph=True, materialize_grads=True)
        yield values


def assert_same_bits(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)
