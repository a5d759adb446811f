"""An id outside the table is an `IndexError` on the CPU, and a device assert on the GPU."""

import re
import subprocess
import sys

import pytest
import torch
from tables import taking

import fusegrad
from ops import embedding, embedding_bag, embedding_dot, sampled_softmax

TABLE, IDS = embedding.WEIGHT, embedding.ZEROS
GOOD = {
    "embedding": embedding.GOOD,
    "embedding_bag": embedding_bag.GOOD,
    "embedding_dense_backward": embedding.GOOD_SUMS,
    "embedding_dot": embedding_dot.GOOD,
    "sampled_softmax_loss": sampled_softmax.GOOD,
}
ID_ARGUMENTS = [
    ("embedding", "input"),
    ("embedding_bag", "input"),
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
        ("fusegrad.embedding_bag(ids, w)", -1),
        ("fusegrad.embedding_dot(q, w, ids)", 64),
        ("fusegrad.sampled_softmax_loss(q, w, ids[:, -1], ids[:, :-1])", -1),
        ("fusegrad.sampled_softmax_loss(q, w, ids[:, 0], ids[-1])", -1),
        ("fusegrad.linear_cross_entropy(q, w, ids[:, -1])", 64),
        # Offsets and lengths, with ids[-1, -2:] as the offsets of one sequence.
        ("fusegrad.embedding_bag(ids[0], w, ids[-1, -2:])", 101),
        ("fusegrad.jagged.pad(g, ids[-1, -2:], 63)", 64),
        ("fusegrad.jagged.unpad(g[:1], ids[-1, -2:], 63)", 64),
        ("fusegrad.hstu_attention(g, g, g, ids[-1, -2:], 99)", 65),
        ("fusegrad.hstu_attention(*[g.half()] * 3, ids[-1, -2:], 99)", -1),
        ("fusegrad.hstu_attention(*[g[None]] * 3, targets=ids[-1, -1:])", 65),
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
