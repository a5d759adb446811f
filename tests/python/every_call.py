"""A small call of every public operator and module."""

import pytest
import torch
from torch.func import functional_call
from torch.utils._pytree import tree_leaves

import fusegrad

ROWS, VECTOR, TABLE = (5, 12), (12,), (7, 12)
IDS = torch.tensor([[3, 0, 3], [6, 1, 1], [2, 2, 2], [0, 5, 6], [4, 3, 1]])
SEED = torch.tensor([2**61 + 12345])
GATE = {"u_activation": "silu", "groups": 2, "concat_u": True, "concat_x": True}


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


# A public name, then a variant. Each has its tensors, of which a shape stands for random values,
# and a function of the public object and those tensors.
CASES = {
    "add_norm": (
        [ROWS, ROWS, VECTOR, VECTOR, SEED],
        lambda f, *t: f(*t[:4], dropout_ratio=0.4, seed=t[4]),
    ),
    "add_norm in place": (
        [ROWS, ROWS, VECTOR, SEED],
        lambda f, x, r, w, s: f(x, r * 1, w, dropout_ratio=0.4, seed=s, kind="rms", inplace=True),
    ),
    "dot": ([VECTOR, VECTOR], lambda f, *t: f(*t)),
    "embedding": ([IDS, TABLE], lambda f, *t: f(*t, 1)),
    "embedding by frequency": ([IDS, TABLE], lambda f, *t: f(*t, scale_grad_by_freq=True)),
    "embedding_dense_backward": ([(5, 3, 12), IDS], lambda f, *t: f(*t, 7, 1, True)),
    "embedding_dot": ([ROWS, TABLE, IDS], lambda f, *t: f(*t, normalize=True, padding_idx=1)),
    "layer_norm": ([ROWS, VECTOR, VECTOR], lambda f, x, *t: f(x, 12, *t)),
    "linear": ([(2, *ROWS), TABLE, (7,)], lambda f, *t: f(*t)),
    "matmul": ([(2, 1, 3, 5), (4, *ROWS)], lambda f, *t: f(*t)),
    "matmul_backward": ([(2, 3, 12), (2, 3, 5), ROWS], lambda f, *t: f(*t)),
    "norm_multiply_dropout": (
        [ROWS, ROWS, VECTOR, VECTOR, SEED],
        lambda f, *t: f(*t[:4], dropout_ratio=0.4, seed=t[4], **GATE),
    ),
    "rms_norm": ([ROWS, VECTOR], lambda f, x, weight: f(x, 12, weight, weight_offset=1.0)),
    "sampled_softmax_loss": (
        [ROWS, TABLE, IDS[:, 0].flip(0), IDS, torch.arange(5.0)],
        lambda f, *t: f(*t[:4], temperature=0.5, normalize=True, weights=t[4]),
    ),
    "slice_backward": ([ROWS], lambda f, grad: f(grad, (11, 12), 0, 1, 10, 2)),
    "slices": ([ROWS], lambda f, x: f(x, 1, [slice(0, 5), slice(3, 11, 2)])),
    "var_mean": ([(2, *ROWS)], lambda f, x: f(x, (0, 2))),
    "nn.Embedding": ([TABLE, IDS], module(7, 12, padding_idx=1)),
    "nn.LayerNorm": ([VECTOR, VECTOR, ROWS], module(12)),
    "nn.Linear": ([TABLE, (7,), ROWS], module(12, 7)),
    "nn.NormMultiplyDropout": ([VECTOR, VECTOR, ROWS, ROWS, SEED], module(12, 1e-5, 0.4)),
    "nn.RMSNorm": ([VECTOR, ROWS], module(12)),
}
each_case = pytest.mark.parametrize("name", CASES)


class Step:
    """A case's forward and backward. Every device gets the same random values."""

    def __init__(self, name, device, dtype=torch.float32, place=lambda tensor: tensor):
        generator = torch.Generator().manual_seed(0)

        def random(shape):
            return torch.randn(shape, generator=generator).to(dtype).to(device)

        specs, self.call = CASES[name]
        self.tensors = [
            place(random(each).requires_grad_() if isinstance(each, tuple) else each.to(device))
            for each in specs
        ]
        public = name.split()[0]
        home = fusegrad.nn if "." in public else fusegrad
        self.subject = getattr(home, public.removeprefix("nn."))
        self._incoming = [random(each.shape).to(each) for each in self._outputs()]

    def _outputs(self):
        return tree_leaves(self.call(self.subject, *self.tensors))

    def __call__(self):
        """The outputs, then the gradients."""
        outputs, leaves = self._outputs(), [each for each in self.tensors if each.requires_grad]
        gradients = torch.autograd.grad(outputs, leaves, self._incoming)
        return [each.detach() for each in (*outputs, *gradients)]


def assert_same_bits(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)
