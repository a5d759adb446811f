"""The benchmark of the products: floors, peers and sweep. Nothing asserts a speed."""

import pytest
import torch

import fusegrad
from fusegrad._ops.matmul import cases as product_cases
from fusegrad._ops.matmul.cases import ProductCase
from fusegrad.bench import _check, _measure, _selection

CPU = torch.device("cpu")
MATMUL, LINEAR, PRODUCT_SWEEP = map(_selection.OPERATORS.get, ("matmul", "linear", "product_sweep"))
CASES = [
    ProductCase((40,), other=(40,)),
    ProductCase((7, 8), other=(8,), transposed=(True, False)),
    ProductCase((8,), other=(8, 7)),
    ProductCase((8,), other=(3, 8, 7)),
    ProductCase((3, 8), other=(3, 8, 7), transposed=(False, True)),
    ProductCase((3, 1, 5, 8), other=(1, 2, 8, 7)),
    ProductCase((3, 2, 5, 8), other=(3, 1, 8, 7)),
    ProductCase((3, 5, 8), other=(7, 8), linear=True, bias=True),
]


@pytest.mark.parametrize("case", CASES, ids=lambda case: case.name)
def test_each_kind_is_checked_in_chunks_and_timed_beside_its_peers(device, monkeypatch, case):
    monkeypatch.setattr(_check, "_CHUNK_ELEMENTS", 16)
    result = _measure.measure(MATMUL, case, torch.device(device), 1e10, ["eager", "einsum"])
    assert result["error"] is None
    assert list(result["time_us"]) == ["fusegrad", "eager", "einsum"]


@pytest.mark.parametrize("case", CASES, ids=lambda case: case.name)
def test_einsum_computes_what_the_formula_does(case):
    problem = MATMUL.build(case, CPU)
    tensors = [each.double() for each in problem.inputs.values()]
    assert problem.formula(*tensors).shape == case.result
    torch.testing.assert_close(problem.peers["einsum"](*tensors), problem.formula(*tensors))


@pytest.mark.parametrize(("operator", "shape"), [(MATMUL, (3, 5, 8, 7)), (LINEAR, (5, 8, 7))])
def test_a_wrong_gradient_is_caught_in_every_variant_of_a_shape(monkeypatch, operator, shape):
    cases = _selection.select(CPU, [operator.name], [], [shape], torch.float32)

    def errors():
        return [_measure.measure(*each, CPU, 1e10)["error"] for each in cases]

    assert errors() == [None] * len(operator.variants)
    right = getattr(fusegrad, operator.name)
    monkeypatch.setattr(
        product_cases, operator.name, lambda a, b, *r: right(a, 2 * b - b.detach(), *r)
    )
    assert all("the gradient of b has" in error for error in errors())


def test_the_floor_of_backward_is_its_bytes_or_its_arithmetic():
    floors = [round(case.backward.floor_us(3.05e12)) for case in LINEAR.gpu_cases]
    assert floors == [264, 1392]


def test_the_sweep_runs_only_when_named():
    def names(*operators):
        return {each.name for each, _ in _selection.select(CPU, operators, [], [], torch.float32)}

    assert {"matmul", "linear"} <= names()
    assert "product_sweep" not in names()
    assert names("product_sweep") == {"product_sweep"}


@pytest.mark.parametrize("cases", [PRODUCT_SWEEP.gpu_cases, PRODUCT_SWEEP.cpu_cases])
def test_the_sweep_covers_ranks_broadcasts_transposes_and_odd_sizes(cases):
    matmuls = [case for case in cases if not case.linear]
    assert len({(len(case.shape), len(case.other)) for case in matmuls}) == 16
    assert {case.bias for case in cases if case.linear} == {False, True}
    assert {case.dtype for case in cases} == {torch.bfloat16, torch.float32}
    assert len({case.transposed for case in cases}) == 4
    assert any(1 in case.shape[:-2] + case.other[:-2] for case in matmuls)
    assert any(case.shape[-1] % 8 for case in cases)
    for case in matmuls:
        a, b = (torch.empty(shape, device="meta") for shape in (case.shape, case.other))
        assert (a @ b).shape == case.result
