"""Judges fusegrad's figures against a case's target."""

from collections.abc import Sequence

from ._model import Case, Near, Percent, Speedup
from ._report import Result, Verdict


def judge(case: Case, result: Result, earlier: Sequence[Result]) -> dict[str, Verdict]:
    """The verdict on each phase that has a target; a `Near` one looks among `earlier` results."""
    verdicts = {}
    for phase, percent in result["percent"].get("fusegrad", {}).items():
        match case.target:
            case Percent(forward, backward):
                least = {"forward": forward, "backward": backward}.get(phase)
                if least is not None:
                    verdicts[phase] = _at_least(percent, least, f"{least:g}%")
            case Near() as near:
                verdicts[phase] = _near(near, result, phase, earlier)
            case Speedup() as speedup:
                verdicts[phase] = _speedup(speedup, result, phase)
    return verdicts


def _at_least(percent: float, least: float | None, target: str) -> Verdict:
    met = None if least is None else percent >= least
    return Verdict(target=target, measured=f"{percent:.1f}%", met=met)


def _near(target: Near, result: Result, phase: str, earlier: Sequence[Result]) -> Verdict:
    percent = result["percent"]["fusegrad"][phase]
    for other in earlier:
        is_baseline = (other["operator"], other["case"]) == (result["operator"], target.case)
        if is_baseline and not other["error"]:
            baseline = other["percent"]["fusegrad"][phase]
            return _at_least(
                percent, baseline - target.points, f"{baseline:.1f}% - {target.points:g}"
            )
    return _at_least(percent, None, f"{target.case} - {target.points:g}")


def _speedup(target: Speedup, result: Result, phase: str) -> Verdict:
    times = {name: by_phase[phase] for name, by_phase in result["time_us"].items()}
    peers = [*target.peers, *result["recorded"]]
    timed = [peer for peer in peers if peer in times]
    wanted = f"{round(target.ratio, 2):g}x {peers[0] if len(peers) == 1 else 'best'}"
    if not timed:
        return Verdict(target=wanted, measured="", met=None)
    best = min(timed, key=times.__getitem__)
    ratio = times[best] / times["fusegrad"]
    # A peer that was not timed might be the best: a miss stands, but a win proves nothing.
    met = None if ratio >= target.ratio and timed != peers else ratio >= target.ratio
    return Verdict(target=wanted, measured=f"{ratio:.2f}x {best}", met=met)
