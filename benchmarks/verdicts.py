"""The kinds of target, and whether a figure meets one."""

from collections.abc import Sequence
from dataclasses import dataclass

from fusegrad.bench._report import Result, Verdict


@dataclass(frozen=True)
class Percent:
    """Floor / time, in percent."""

    forward: float | None = None
    backward: float | None = None


@dataclass(frozen=True)
class Speedup:
    """`ratio` times as fast as the best of `peers` and the recorded figures."""

    ratio: float
    peers: tuple[str, ...] = ("eager", "compile")
    # The only phase that is judged, if not all are.
    phase: str | None = None
    # The most GPU memory that the case may hold at once.
    most_bytes: float | None = None
    # Further peers, which count where they were timed.
    optional: tuple[str, ...] = ()


@dataclass(frozen=True)
class Speedups:
    """As `Speedup`, with a ratio for each direction."""

    forward: float
    backward: float
    peers: tuple[str, ...]


@dataclass(frozen=True)
class Near:
    """At most `points` percentage points under another case of the same operator."""

    case: str
    points: float


@dataclass(frozen=True)
class Growth:
    """At most `factor` times the time and memory of another case of the same operator."""

    case: str
    factor: float
    # A limit on the memory, in place of that.
    most_bytes: float | None = None


Target = Percent | Speedup | Speedups | Near | Growth


def judge(target: Target, result: Result, earlier: Sequence[Result]) -> dict[str, Verdict]:
    """The verdict on each phase that has a target; some look among the `earlier` results."""
    verdicts = {}
    for phase, percent in result["percent"].get("fusegrad", {}).items():
        match target:
            case Percent(forward, backward):
                least = {"forward": forward, "backward": backward}.get(phase)
                if least is not None:
                    verdicts[phase] = _at_least(percent, least, f"{least:g}%")
            case Near() as near:
                verdicts[phase] = _near(near, result, phase, earlier)
            case Speedup() as speedup if speedup.phase in (None, phase):
                verdicts[phase] = _speedup(speedup, result, phase)
            case Speedups(forward, backward, peers):
                ratio = forward if phase == "forward" else backward
                verdicts[phase] = _speedup(Speedup(ratio, peers), result, phase)
            case Growth() as growth:
                other = _baseline(growth.case, result, earlier)
                base = other and other["time_us"]["fusegrad"][phase]
                verdicts[phase] = _growth(growth, result["time_us"]["fusegrad"][phase], base)
    if peak := result["peak_bytes"].get("fusegrad"):
        if isinstance(target, Speedup | Growth) and target.most_bytes:
            verdicts["memory"] = Verdict(
                target=f"under {target.most_bytes / 1e9:g} GB",
                measured=f"{peak / 1e9:.2f} GB",
                met=peak < target.most_bytes,
            )
        elif isinstance(target, Growth):
            other = _baseline(target.case, result, earlier)
            verdicts["memory"] = _growth(target, peak, other and other["peak_bytes"]["fusegrad"])
    return verdicts


def _baseline(case: str, result: Result, earlier: Sequence[Result]) -> Result | None:
    for other in earlier:
        if (other["operator"], other["case"]) == (result["operator"], case) and not other["error"]:
            return other
    return None


def _growth(target: Growth, value: float, base: float | None) -> Verdict:
    wanted = f"at most {target.factor:g}x {target.case}"
    if base is None:
        return Verdict(target=wanted, measured="", met=None)
    return Verdict(
        target=wanted, measured=f"{value / base:.2f}x", met=value <= target.factor * base
    )


def _at_least(percent: float, least: float | None, target: str) -> Verdict:
    met = None if least is None else percent >= least
    return Verdict(target=target, measured=f"{percent:.1f}%", met=met)


def _near(target: Near, result: Result, phase: str, earlier: Sequence[Result]) -> Verdict:
    percent = result["percent"]["fusegrad"][phase]
    if other := _baseline(target.case, result, earlier):
        baseline = other["percent"]["fusegrad"][phase]
        return _at_least(percent, baseline - target.points, f"{baseline:.1f}% - {target.points:g}")
    return _at_least(percent, None, f"{target.case} - {target.points:g}")


def _speedup(target: Speedup, result: Result, phase: str) -> Verdict:
    times = {name: by_phase[phase] for name, by_phase in result["time_us"].items()}
    peers = [*target.peers, *result["recorded"], *(set(target.optional) & set(times))]
    timed = [peer for peer in peers if peer in times]
    wanted = f"{round(target.ratio, 2):g}x {peers[0] if len(peers) == 1 else 'best'}"
    if not timed:
        return Verdict(target=wanted, measured="", met=None)
    best = min(timed, key=times.__getitem__)
    ratio = times[best] / times["fusegrad"]
    # A peer that was not timed might be the best: a miss stands, but a win proves nothing.
    met = None if ratio >= target.ratio and timed != peers else ratio >= target.ratio
    return Verdict(target=wanted, measured=f"{ratio:.2f}x {best}", met=met)
