"""The project's targets, which judge a saved run of the benchmark."""

from fnmatch import fnmatchcase

import pytest
import targets
from verdicts import Growth, Near, Percent, Speedup, judge

from fusegrad.bench._selection import OPERATORS


def figures(case="", **times):
    return {
        "operator": "op",
        "case": case,
        "error": None,
        "peak_bytes": {},
        "recorded": [name for name in times if name == "meta"],
        "time_us": {name: {"forward": time} for name, time in times.items()},
        "percent": {name: {"forward": 900 / time} for name, time in times.items()},
    }


@pytest.mark.parametrize(
    ("target", "peers", "met"),
    [
        (Percent(90, 99), {}, True),
        (Percent(91, 1), {}, False),
        (Near("92%", points=3), {}, True),
        (Near("92%", points=1), {}, False),
        (Near("not run", points=3), {}, None),
        (Speedup(2), {"eager": 30, "compile": 20}, True),
        (Speedup(2), {"eager": 30, "compile": 20, "meta": 19}, False),
        (Speedup(2), {"eager": 30}, None),
        (Speedup(2), {"eager": 19}, False),
        (Speedup(2), {}, None),
    ],
)
def test_targets(target, peers, met):
    earlier = [figures("92%", fusegrad=900 / 92)]
    verdicts = judge(target, figures(fusegrad=10, **peers), earlier)
    assert verdicts["forward"]["met"] is met


@pytest.mark.parametrize(
    ("target", "time", "peak", "met"),
    [
        (Speedup(1, most_bytes=1e9), 1, 9e8, {"forward": None, "memory": True}),
        (Speedup(1, most_bytes=1e9), 1, 1e9, {"forward": None, "memory": False}),
        (Growth("small", 10), 99, 1001, {"forward": True, "memory": False}),
        (Growth("small", 10), 101, 999, {"forward": False, "memory": True}),
        (Growth("not run", 10), 1, 1, {"forward": None, "memory": None}),
    ],
)
def test_targets_for_memory_and_growth(target, time, peak, met):
    earlier = [{**figures("small", fusegrad=10), "peak_bytes": {"fusegrad": 100}}]
    verdicts = judge(target, {**figures(fusegrad=time), "peak_bytes": {"fusegrad": peak}}, earlier)
    assert {phase: verdict["met"] for phase, verdict in verdicts.items()} == met


def test_a_target_may_judge_one_phase_and_never_counts_einsum():
    times = {"fusegrad": 10, "eager": 30, "compile": 20, "einsum": 1}
    phases = {name: {"forward": time, "backward": time} for name, time in times.items()}
    result = {"recorded": [], "time_us": phases, "percent": phases, "peak_bytes": {}}
    verdicts = judge(Speedup(2, phase="backward"), result, [])
    assert {phase: each["met"] for phase, each in verdicts.items()} == {"backward": True}


@pytest.mark.parametrize(
    ("patterns", "cases"),
    [
        (targets.DEVICE_TIME, "gpu_cases"),
        (targets.GPU_WALL_TIME, "gpu_cases"),
        (targets.CPU_TIME, "cpu_cases"),
    ],
)
def test_every_target_has_a_case(patterns, cases):
    names = [
        f"{name} {case.name}" for name, each in OPERATORS.items() for case in getattr(each, cases)
    ]
    assert [each for each in patterns if not any(fnmatchcase(name, each) for name in names)] == []


@pytest.mark.parametrize(
    ("wall_time", "on_gpu", "judged"),
    [(False, True, "1.3x best"), (True, False, "4x best"), (True, True, None)],
)
def test_a_case_is_held_to_the_target_of_its_device_and_clock(wall_time, on_gpu, judged):
    result = figures("8192x512 bfloat16", fusegrad=10) | {"wall_time": wall_time, "verdicts": {}}
    result |= {"operator": "norm_multiply_dropout", "floor_us": {"forward": 9}}
    targets.add_verdicts(result, [], on_gpu)
    assert result["verdicts"].get("forward", {}).get("target") == judged
    assert result["recorded"] == ["meta"] * (not wall_time)
