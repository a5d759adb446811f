"""Bad arguments of the embedding operators get one message from kernels, formula and fake rule."""

import re
import subprocess
import sys

import pytest
import torch
from tables import taking

import fusegrad

QUERIES, TABLE, IDS = torch.ones(3, 4), torch.ones(5, 4), torch.zeros(3, 2, dtype=torch.int64)
GOOD = {
    "embedding": {"input": IDS, "weight": TABLE},
    "embedding_dense_backward": {
        "grad": torch.ones(3, 2, 4),
        "indices": IDS,
        "num_weights": 5,
        "padding_idx": -1,
        "scale_grad_by_freq": False,
    },
    "embedding_dot": {"queries": QUERIES, "weight": TABLE, "indices": IDS},
    "sampled_softmax_loss": {
        "queries": QUERIES,
        "weight": TABLE,
        "positives": IDS[:, 0],
        "negatives": IDS,
    },
}
NOT_FLOATING = "must be float16, bfloat16, float32 or float64, but is int64"
OF_A_TABLE = [
    ({"weight": TABLE[0]}, "weight must have 2 dimensions, but has shape [4]"),
    ({"weight": TABLE[0], "padding_idx": 0}, "weight must have 2 dimensions, but has shape [4]"),
    ({"padding_idx": 5}, "padding_idx must be in [-5, 5), but is 5"),
    ({"padding_idx": -6}, "padding_idx must be in [-5, 5), but is -6"),
    ({"padding_idx": "a"}, "padding_idx must be an integer, but is str"),
    ({"padding_idx": 1.5}, "padding_idx must be an integer, but is float"),
    ({"weight": None}, "'weight' must be a tensor, but is NoneType"),
]
OF_THE_FACTORS = [
    *OF_A_TABLE,
    ({"queries": QUERIES.long(), "weight": TABLE.long()}, f"queries {NOT_FLOATING}"),
    ({"queries": QUERIES[None]}, "queries must have 2 dimensions, but has shape [1, 3, 4]"),
    ({"weight": TABLE[:, :3]}, "weight must have shape [5, 4], but has [5, 3]"),
    ({"weight": TABLE.half()}, "weight must be float32, but is float16"),
    ({"queries": QUERIES.double()}, "weight must be float64, but is float32"),
    (
        {"queries": QUERIES.half(), "weight": TABLE.bfloat16()},
        "weight must be float16 or float32, but is bfloat16",
    ),
    ({"queries": [1.0]}, "'queries' must be a tensor, but is list"),
]
BAD = {
    "embedding": [
        *OF_A_TABLE,
        ({"weight": TABLE.long()}, f"weight {NOT_FLOATING}"),
        ({"input": IDS.float()}, "indices must be int32 or int64, but is float32"),
        ({"input": IDS.byte()}, "indices must be int32 or int64, but is uint8"),
        ({"input": [0]}, "'input' must be a tensor, but is list"),
    ],
    "embedding_dense_backward": [
        ({"grad": torch.ones(3, 2, 4).long()}, f"grad {NOT_FLOATING}"),
        ({"grad": torch.ones(6, 4)}, "grad must have 3 dimensions, but has shape [6, 4]"),
        ({"grad": torch.ones(2, 3, 4)}, "grad must have shape [3, 2, 4], but has [2, 3, 4]"),
        ({"indices": IDS.float()}, "indices must be int32 or int64, but is float32"),
        ({"num_weights": -1}, "num_weights must not be negative, but is -1"),
        ({"padding_idx": 5}, "padding_idx must be -1 or in [0, 5), but is 5"),
        ({"padding_idx": None}, "padding_idx must be an integer, but is NoneType"),
        ({"num_weights": 5.0}, "num_weights must be an integer, but is float"),
        (
            {"num_weights": 2**62},
            f"num_weights must give a table of under 2^63 bytes, but is {2**62}",
        ),
        ({"padding_idx": -2}, "padding_idx must be -1 or in [0, 5), but is -2"),
    ],
    "embedding_dot": [
        *OF_THE_FACTORS,
        ({"indices": IDS[0]}, "indices must have 2 dimensions, but has shape [2]"),
        ({"indices": IDS[:2]}, "indices must have shape [3, 2], but has [2, 2]"),
        ({"indices": IDS.float()}, "indices must be int32 or int64, but is float32"),
        ({"eps": "a"}, "eps must be a number, but is str"),
        ({"eps": torch.ones(())}, "eps must be a number, but is a tensor"),
        ({"eps": -1.0}, "eps must not be negative or NaN, but is -1"),
        ({"eps": torch.nan}, "eps must not be negative or NaN, but is nan"),
    ],
    "sampled_softmax_loss": [
        *OF_THE_FACTORS,
        ({"positives": IDS[:2, 0]}, "positives must have shape [3], but has [2]"),
        ({"positives": IDS[:, :1]}, "positives must have shape [3], but has [3, 1]"),
        ({"positives": QUERIES[:, 0]}, "positives must be int32 or int64, but is float32"),
        ({"negatives": IDS[0]}, "negatives must have 2 dimensions, but has shape [2]"),
        ({"negatives": IDS[:2]}, "negatives must have shape [3, 2], but has [2, 2]"),
        ({"negatives": QUERIES}, "negatives must be int32 or int64, but is float32"),
        ({"weights": torch.ones(2)}, "weights must have shape [3], but has [2]"),
        ({"temperature": None}, "temperature must be a number, but is NoneType"),
        ({"temperature": 0.0}, "temperature must be positive, but is 0"),
        ({"temperature": torch.nan}, "temperature must be positive, but is nan"),
        ({"temperature": torch.ones(())}, "temperature must be a number, but is a tensor"),
    ],
}
ID_ARGUMENTS = [
    ("embedding", "input"),
    ("embedding_dense_backward", "indices"),
    ("embedding_dot", "indices"),
    ("sampled_softmax_loss", "positives"),
    ("sampled_softmax_loss", "negatives"),
]


def arguments_on(device, name, changes=()):
    arguments = {**GOOD[name], **dict(changes)}
    return {
        key: each.to(device) if torch.is_tensor(each) else each for key, each in arguments.items()
    }


@pytest.mark.parametrize("name", BAD)
@pytest.mark.parametrize("path", ["kernels", "portable", "meta"])
def test_bad_argument_is_named(device, path, name):
    for changes, message in BAD[name]:
        arguments = arguments_on("meta" if path == "meta" else device, name, changes)
        expected = pytest.raises(ValueError, match=re.escape(f"{name}: {message}"))
        with taking(path if path == "portable" else ""), expected:
            getattr(fusegrad, name)(**arguments)


@pytest.mark.parametrize(("name", "argument"), ID_ARGUMENTS)
@pytest.mark.parametrize("route", ["sums=private", "sums=sorted", "portable"])
@pytest.mark.parametrize("bad", [5, -1, 2**32, -(2**63)])
def test_bad_id_is_an_index_error_on_the_cpu(name, argument, route, bad):
    ids = GOOD[name][argument].clone()
    ids.view(-1)[-1] = bad
    message = f"{name}: {argument.replace('input', 'indices')} must be in [0, 5), but holds {bad}"
    with taking(route), pytest.raises(IndexError, match=re.escape(message)):
        getattr(fusegrad, name)(**arguments_on("cpu", name, {argument: ids}))


@pytest.mark.parametrize("route", ["", "portable"])
def test_no_id_fits_an_empty_table(route):
    with taking(route), pytest.raises(IndexError, match=r"must be in \[0, 0\), but holds 0"):
        fusegrad.embedding(IDS, TABLE[:0])


def test_negative_id_is_an_index_error_under_a_transform():
    with pytest.raises(IndexError):
        torch.func.vmap(fusegrad.embedding, (0, None))(IDS - 1, TABLE)


@pytest.mark.parametrize(("name", "argument"), [e for e in ID_ARGUMENTS if "weight" in GOOD[e[0]]])
@pytest.mark.parametrize("bad", [5, -1])
def test_bad_id_does_not_reach_the_next_of_stacked_tables(name, argument, bad):
    def call(ids, weight):
        return getattr(fusegrad, name)(**{**GOOD[name], argument: ids, "weight": weight})

    ids = torch.stack([GOOD[name][argument]] * 3).int()
    ids[1] = bad
    with pytest.raises(IndexError):
        torch.func.vmap(call)(ids, torch.stack([TABLE] * 3))


_ON_THE_GPU = """
import torch, fusegrad
def call(bad):
    q, w = torch.ones(2, 64, 64, device="cuda")
    ids = torch.zeros(64, 100, dtype=torch.int64, device="cuda")
    ids[-1, -1] = bad
    g = torch.ones(64, 100, 64, device="cuda")
    {call}
    torch.cuda.synchronize()
call(63)
print("a good id passes", flush=True)
call({bad})
"""


def test_bad_id_is_a_device_assert_on_the_gpu(gpu):
    """Each in a process of its own, since nothing runs after an assert; all at once, for speed."""
    calls = [
        ("fusegrad.embedding(ids, w)", -1),
        ("fusegrad.embedding_dense_backward(g, ids, 64, -1, False)", 2**32),
        ("fusegrad.embedding_dense_backward(g[-1], ids[-1], 64, -1, False)", 64),
        ("fusegrad.embedding_dense_backward(g[..., :1], ids, 64, -1, False)", -1),
        ("fusegrad.embedding_dot(q, w, ids)", 64),
        ("fusegrad.sampled_softmax_loss(q, w, ids[:, -1], ids[:, :-1])", -1),
    ]
    processes = [
        subprocess.Popen(
            [sys.executable, "-c", _ON_THE_GPU.format(call=call, bad=bad)],
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
        )
        for call, bad in calls
    ]
    outputs = [process.communicate()[0] for process in processes]
    for call, output in zip(calls, outputs, strict=True):
        assert "a good id passes" in output, (call, output)
        assert "device-side assert" in output, (call, output)


@pytest.mark.parametrize(("name", "argument"), ID_ARGUMENTS)
def test_ids_on_another_device(gpu, name, argument):
    arguments = {**arguments_on(gpu, name), argument: GOOD[name][argument]}
    with pytest.raises(ValueError, match=r"must be on \S+, but is on"):
        getattr(fusegrad, name)(**arguments)


@pytest.mark.parametrize("route", ["", "portable"])
@pytest.mark.parametrize("name", ["d_out", "scales"])
def test_backward_of_the_dot_checks_what_forward_saved(device, route, name):
    arguments, ops = arguments_on(device, "embedding_dot"), torch.ops.fusegrad
    outputs = ops.embedding_dot_forward(**arguments, normalize=True)
    saved = dict(zip(["d_out", "scales"], outputs, strict=True))
    saved[name] = saved[name][:-1]
    with taking(route), pytest.raises(ValueError, match=f"{name} must have shape"):
        ops.embedding_dot_backward(**arguments, **saved, normalize=True)


SAVED = ["d_loss", "candidates", "slopes", "scales", "query_slopes"]


@pytest.mark.parametrize("route", ["", "portable"])
@pytest.mark.parametrize("name", SAVED)
def test_backward_of_the_loss_checks_what_forward_saved(device, route, name):
    queries, weight, *ids = arguments_on(device, "sampled_softmax_loss").values()
    outputs = torch.ops.fusegrad.sampled_softmax_forward(
        queries, weight, *ids, None, 1.0, True, -1, True
    )
    saved = dict(zip(SAVED, outputs, strict=True))
    saved[name] = saved[name].expand(2) if name == "d_loss" else saved[name][:-1]
    with taking(route), pytest.raises(ValueError, match="must have shape"):
        torch.ops.fusegrad.sampled_softmax_backward(
            queries=queries, weight=weight, normalize=True, **saved
        )
