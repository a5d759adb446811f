"""The patched module accepts what PyTorch's accepts, and no other dtypes."""

import copy
import itertools

import pytest
import torch
from inputs import kernels_run
from oracle import FLOATS
from patching import Norm, patched_copy, randomized
from torch import nn
from torch.testing._internal.two_tensor import TwoTensor

import fusegrad

pytestmark = [
    pytest.mark.filterwarnings("ignore::UserWarning"),
    pytest.mark.usefixtures("_kernels_at_any_size"),
]
MODULES = {
    "Linear": lambda: nn.Linear(8, 4),
    "LayerNorm": lambda: nn.LayerNorm(8),
    "LayerNorm without parameters": lambda: nn.LayerNorm(8, elementwise_affine=False),
    "LayerNorm with a negative eps": lambda: nn.LayerNorm(8, -1e-3),
    "RMSNorm": lambda: nn.RMSNorm(8),
    "own RMS norm": Norm,
    "Embedding": lambda: nn.Embedding(8, 4, padding_idx=1),
    "EmbeddingBag": lambda: nn.EmbeddingBag(8, 4, padding_idx=1),
}
TABLES = nn.Embedding, nn.EmbeddingBag
DTYPES = [*FLOATS, torch.complex64, torch.int64]


class Tagged(torch.Tensor):
    pass


def nested(layout):
    return lambda x: torch.nested.nested_tensor([x[:1], x[1:]], layout=layout)


INPUTS = {
    "nested": nested(torch.strided),
    "jagged": nested(torch.jagged),
    "sparse": torch.Tensor.to_sparse,
    "compressed": torch.Tensor.to_sparse_csr,
    "mkldnn": torch.Tensor.to_mkldnn,
    "subclass": lambda x: x.as_subclass(Tagged),
    "wrapper": lambda x: TwoTensor(x, x.clone()),
    "parameter": lambda x: nn.Parameter(x, requires_grad=False),
    "negative view": lambda x: torch.complex(x, x).conj().imag,
    "masked": lambda x: torch.masked.masked_tensor(x, x > 0),
    "no rows": lambda x: x[:0],
    "one row": lambda x: x[0],
    "one value": lambda x: x[0, 0],
    "one column": lambda x: x[:, :1],
}


def input_for(module, device):
    if isinstance(module, TABLES):
        return torch.randint(8, (3, 8), device=device)
    return torch.randn(3, 8, device=device)


def dense(tensor):
    if tensor.is_nested:
        return torch.cat(tensor.unbind())
    if isinstance(tensor, TwoTensor):
        return tensor.b
    return tensor.get_data() if torch.masked.is_masked_tensor(tensor) else tensor.to_dense()


def agrees_if_accepted(theirs, make_input, eps=2**-23):
    """Whether PyTorch's module took the input."""
    try:
        input = make_input()
        expected = theirs(input)
    except (RuntimeError, TypeError, ValueError, IndexError):
        return False
    actual = fusegrad.patch(copy.copy(theirs))(input)
    assert (type(actual), actual.layout) == (type(expected), expected.layout)
    actual, expected = dense(actual), dense(expected)
    largest = max(expected.nan_to_num().abs().flatten().tolist(), default=0)
    torch.testing.assert_close(actual, expected, rtol=0, atol=4 * eps * largest, equal_nan=True)
    return True


def with_parameters(module, change, names=("weight", "bias")):
    for name, parameter in list(module.named_parameters()):
        if name in names:
            setattr(module, name, nn.Parameter(change(parameter.detach()), requires_grad=False))
    return module


@pytest.fixture(params=MODULES)
def make(request, device):
    return lambda: randomized(MODULES[request.param]()).to(device)


def test_every_kind_of_input(make, device):
    module = make()
    x = input_for(module, device)
    accepted = {
        name for name, kind in INPUTS.items() if agrees_if_accepted(module, lambda k=kind: k(x))
    }
    assert accepted >= {"subclass", "wrapper", "no rows"}
    # One bag needs offsets.
    assert ("one row" in accepted) != isinstance(module, nn.EmbeddingBag)


def test_every_kind_of_weight(make, device):
    x, accepted = input_for(make(), device), set()
    for name in ("sparse", "subclass"):
        if agrees_if_accepted(with_parameters(make(), INPUTS[name], ["weight"]), lambda: x):
            accepted.add(name)
    assert "subclass" in accepted


@pytest.mark.parametrize("autocast", [False, True])
def test_every_mix_of_dtypes(make, device, autocast):
    accepted = 0
    for dtypes in itertools.product(DTYPES, repeat=2):
        # PyTorch would take the weights for the ids, and a GPU would assert on their values.
        if isinstance(make(), nn.EmbeddingBag) and dtypes[1] == torch.int64:
            continue
        module = with_parameters(make(), lambda each, dtypes=dtypes: each.to(dtypes[1]))
        x = input_for(module, device).to(dtypes[0])
        rounded_to = {*dtypes, torch.float32, torch.bfloat16 if autocast else torch.float32}
        eps = max(torch.finfo(each).eps for each in rounded_to - {torch.int64})
        with torch.autocast(device, torch.bfloat16, enabled=autocast):
            accepted += agrees_if_accepted(module, lambda x=x: x, eps)
    assert accepted >= len(FLOATS)


def output_dtype(module, x):
    try:
        return module(x).dtype
    except RuntimeError:
        return None


@pytest.mark.parametrize("autocast_on", [None, "cpu", "cuda"])
def test_the_same_mixes_of_dtypes_are_refused(make, device, autocast_on):
    for input_dtype, weight_dtype, bias_dtype in itertools.product(FLOATS, repeat=3):
        theirs = with_parameters(make(), lambda each, to=weight_dtype: each.to(to), ["weight"])
        theirs = with_parameters(theirs, lambda each, to=bias_dtype: each.to(to), ["bias"])
        x = input_for(theirs, device)
        x = x.to(input_dtype) if x.is_floating_point() else x
        with torch.autocast(autocast_on or "cpu", torch.bfloat16, enabled=bool(autocast_on)):
            assert output_dtype(patched_copy(theirs), x) == output_dtype(theirs, x)


@pytest.mark.parametrize("order", list(itertools.permutations(range(3))), ids=str)
def test_the_output_has_the_same_strides(make, device, order):
    theirs, x = make(), torch.randn(8, 8, 8, device=device).permute(order)
    x = x.abs().long().clamp(max=7) if isinstance(theirs, TABLES) else x
    x = x[0] if isinstance(theirs, nn.EmbeddingBag) else x
    assert patched_copy(theirs)(x).stride() == theirs(x).stride()


def test_a_table_on_the_meta_device_takes_ids_from_the_cpu():
    table = fusegrad.patch(nn.Embedding(8, 4, device="meta"))
    assert table(torch.tensor([1, 2])).shape == (2, 4)


@pytest.mark.parametrize("hooked", [False, True])
def test_the_fast_path_of_a_transformer_encoder(device, hooked):
    """It makes nested tensors, which a hook sends through each module in turn."""
    layer = nn.TransformerEncoderLayer(8, 2, 16, batch_first=True, device=device)
    theirs = nn.TransformerEncoder(layer, 2).eval()
    if hooked:
        theirs.layers[1].register_forward_hook(lambda *_: None)
    x = torch.randn(2, 3, 8, device=device)
    padding = torch.tensor([[False, False, True], [False] * 3], device=device)
    with torch.no_grad():
        expected = theirs(x, src_key_padding_mask=padding)
        actual = patched_copy(theirs)(x, src_key_padding_mask=padding)
    assert not expected[0, 2].any()
    torch.testing.assert_close(actual, expected)


def test_a_transformer_with_attention_trains(device):
    theirs = nn.Transformer(8, 2, 1, 1, 16, dropout=0.0, device=device)
    ours, x = patched_copy(theirs), torch.randn(3, 2, 8, device=device)
    assert kernels_run(lambda: ours(x, x)) == {"layer_norm_forward", "linear_forward"}
    results = [
        (y := model(x, x), *torch.autograd.grad(y, list(model.parameters()), x))
        for model in (ours, theirs)
    ]
    torch.testing.assert_close(*results)
