import inputs
import oracle
import pytest
import torch
from attending import offsets_of
from hypothesis import given
from hypothesis import strategies as st
from inputs import on_path
from samples import assert_same_bits

from fusegrad.jagged import pad, unpad

paths = pytest.mark.parametrize("path", ["kernels", "portable"])


@given(data=st.data())
def test_matches_the_formula(device, data):
    lengths = data.draw(st.lists(st.integers(0, 9), min_size=1, max_size=5))
    before, after, longer = (data.draw(st.sampled_from([0, 2])) for _ in range(3))
    row = data.draw(st.sampled_from([(), (0,), (3,), (8,), (2, 25), (1500,)]))
    offsets, total = offsets_of(lengths, device) + before, before + sum(lengths) + after
    dtype, length = data.draw(inputs.dtypes), max(lengths) + longer
    values = inputs.draw_tensor(data, (total, *row), dtype, device)
    dense = inputs.draw_tensor(data, (len(lengths), length, *row), dtype, device)
    with on_path(data.draw(st.sampled_from(["kernels", "portable"]))):
        oracle.assert_matches(pad, oracle.pad, [values, offsets], max_length=length, fill=-3)
        oracle.assert_matches(unpad, oracle.unpad, [dense, offsets], total=total)


@pytest.mark.parametrize(
    ("dtype", "fill"),
    [
        (torch.bool, True),
        (torch.uint8, 255),
        (torch.int8, -128),
        (torch.int16, 7),
        (torch.int32, -1),
        (torch.int64, -1),
        (torch.int64, 2**63 - 1),
        (torch.bfloat16, -torch.inf),
        (torch.complex64, 2),
    ],
    ids=str,
)
def test_any_dtype(device, dtype, fill):
    values, offsets = (
        torch.arange(12, device=device).view(4, 3).to(dtype),
        offsets_of([1, 3], device),
    )
    dense = pad(values, offsets, 3, fill)
    assert_same_bits(dense, oracle.pad(values, offsets, 3, fill))
    assert_same_bits(unpad(dense, offsets, 4), values)


@paths
def test_no_sequences(device, path):
    values, offsets = torch.ones(2, 3, device=device), offsets_of([], device)
    with on_path(path):
        assert pad(values, offsets, 4).shape == (0, 4, 3)
        assert_same_bits(unpad(values.new_ones(0, 4, 3), offsets, 2), values * 0)


@paths
@pytest.mark.parametrize("offsets", [[0, 2, 1], [0, 2, 5], [0, 3, 4], [-1, 0, 1]], ids=str)
def test_bad_offsets_are_named_on_the_cpu(path, offsets):
    offsets = torch.tensor(offsets)
    with on_path(path), pytest.raises(ValueError, match=r"^pad: offsets must"):
        pad(torch.ones(4), offsets, 2)
    with on_path(path), pytest.raises(ValueError, match=r"^unpad: offsets must"):
        unpad(torch.ones(2, 2), offsets, 4)


def test_past_two_to_the_31_elements_with_int32_offsets(gpu):
    offsets = offsets_of([5] * 1024 + [2048], gpu, torch.int32)
    values = torch.randn(int(offsets[-1]), 1024, dtype=torch.bfloat16, device=gpu)
    dense = pad(values, offsets, 2048)
    assert_same_bits(dense[-1], values[-2048:])
    assert_same_bits(unpad(dense, offsets, len(values)), values)
