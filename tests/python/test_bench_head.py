"""The benchmark of `linear_cross_entropy`."""

import pytest
import torch

from fusegrad._core.benchmark import Case
from fusegrad._ops.linear_cross_entropy import bench
from fusegrad.bench import _measure, _report, _table

(HEAD,) = bench.BENCHMARKS
CPU = torch.device("cpu")


@pytest.mark.parametrize("variant", ["", "ignored"])
def test_the_check_in_chunks_is_the_formula(monkeypatch, variant):
    monkeypatch.setitem(bench._LOGITS_AT_ONCE, "cpu", 50)
    problem = HEAD.build(Case((40, 11, 8), torch.float64, variant), CPU)
    assert int((problem.inputs["target"] >= 0).sum()) == (8 if variant else 40)
    results = []
    for function in (problem.formula, problem.definition):
        loss = function(*problem.inputs.values())
        results.append((loss, torch.autograd.grad(loss, list(problem.leaves.values()))))
    torch.testing.assert_close(*results)


def test_a_peer_is_timed_or_said_to_be_missing(monkeypatch):
    def measured():
        return _measure.measure(HEAD, Case((40, 11, 8)), CPU, 1e9, ["chunked", "cce"], seconds=0)

    if hasattr(torch.nn, "LinearCrossEntropyOptions"):
        assert list(measured()["time_us"]) == ["fusegrad", "chunked"]
        monkeypatch.delattr(torch.nn, "LinearCrossEntropyOptions")
    report = _report.new_report(CPU, 1e9, False) | {"results": [measured()]}
    assert list(report["results"][0]["time_us"]) == ["fusegrad"]
    assert "chunked: skipped, since it is not installed." in _table.table(report)
