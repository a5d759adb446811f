"""The functions that mirror PyTorch's take every spelling of a call that PyTorch's take."""

import pytest
import torch
from torch.nn import functional

import fusegrad

X, SQUARE, IDS = torch.arange(12.0).view(3, 4) ** 2, torch.eye(4).flip(0), torch.tensor([2, 0, 2])
aten = torch.ops.aten
MIRRORED = {
    "var_mean": torch.var_mean,
    "matmul": torch.matmul,
    "dot": torch.dot,
    "linear": functional.linear,
    "layer_norm": functional.layer_norm,
    "rms_norm": functional.rms_norm,
    "embedding": functional.embedding,
    "embedding_dense_backward": aten.embedding_dense_backward,
    "slice_backward": aten.slice_backward,
}
CALLS = {
    "var_mean unbiased alone": lambda f: (f(X, False), f(X, True), f(X, unbiased=False)),
    "var_mean by position": lambda f: (
        f(X, 1, False),
        f(X, 0, True, True),
        f(X, None, False, True),
    ),
    "var_mean by keyword": lambda f: f(input=X, dim=[1], unbiased=False, keepdim=True),
    "var_mean as in NumPy": lambda f: f(X, axis=0, keepdims=True, correction=0),
    "matmul": lambda f: f(input=X, other=SQUARE),
    "matmul into out": lambda f: (f(X, SQUARE, out=(out := torch.empty(0))), out),
    "dot": lambda f: f(input=X[0], tensor=X[1]),
    "dot into out": lambda f: (f(X[0], X[1], out=(out := torch.empty(()))), out),
    "linear": lambda f: f(input=X, weight=SQUARE, bias=X[0]),
    "layer_norm": lambda f: f(input=X, normalized_shape=X.shape[1:], bias=X[0], eps=1),
    "rms_norm": lambda f: f(input=X, normalized_shape=X.shape, weight=X, eps=1),
    "embedding by position": lambda f: (
        f(IDS, table := X.clone(), 0, 9.0, 1.0, True, False),
        table,
    ),
    "embedding by keyword": lambda f: f(input=IDS, weight=X.clone(), max_norm=9.0),
    "embedding_dense_backward": lambda f: f(
        grad_output=X, indices=IDS, num_weights=4, padding_idx=-1, scale_grad_by_freq=True
    ),
    "slice_backward": lambda f: f(grad_output=X, input_sizes=[5, 4], dim=0, start=1, end=4, step=1),
}


@pytest.mark.parametrize("name", CALLS)
def test_as_pytorchs(name):
    function = name.split()[0]
    torch.testing.assert_close(
        CALLS[name](getattr(fusegrad, function)), CALLS[name](MIRRORED[function])
    )


def test_a_bool_in_place_of_dim_is_unbiased():
    assert fusegrad.var_mean(torch.tensor([1.0, 2, 3, 6]), False) == (3.5, 3)


def test_pytorchs_keywords_compile():
    def call(x):
        return fusegrad.var_mean(fusegrad.matmul(input=x, other=SQUARE), axis=0, unbiased=False)

    torch.testing.assert_close(torch.compile(call, backend="eager", fullgraph=True)(X), call(X))


@pytest.mark.parametrize(
    ("arguments", "options", "message"),
    [
        ((0, False), {"correction": 1}, "only one of unbiased and correction"),
        ((0, 2), {}, "unbiased must be a bool"),
        ((False, True), {}, "dim must be an integer"),
        (([True],), {}, "dim must be an integer"),
        ((), {"dim": 0, "axis": 1}, "one argument twice"),
    ],
)
def test_an_ambiguous_spelling_is_refused(arguments, options, message):
    with pytest.raises((ValueError, TypeError), match=message):
        fusegrad.var_mean(X, *arguments, **options)
