"""Renders a report as text."""

from itertools import groupby

from .._core.benchmark import FLOPS_PER_SECOND
from ._report import Report, Result, contenders, headline

_OUTCOME = {True: "met", False: "missed", None: "undecided"}
_PRODUCTS = ("matmul", "linear", "product_sweep")
_HEAD = "linear_cross_entropy"
_PEERS = {
    "cce": "Cut Cross-Entropy, without its filter on gradients",
    "chunked": "PyTorch's linear_cross_entropy, with the default options for chunks",
    "cudnn": "softmax attention, which is another function",
    "einsum": "its output and that gradient may be permuted",
}


def table(report: Report) -> str:
    results = report["results"]
    lines = [
        headline(report),
        "Median microseconds, and floor / time: the floor moves each tensor once at the copy rate.",
    ]
    for operator, group in groupby(results, key=lambda result: result["operator"]):
        lines += ["", *_operator_table(operator, list(group))]

    notes = []
    if any("both" in result["floor_us"] for result in results):
        notes.append(f"both: wall time of forward plus backward, {report['threads']} CPU threads.")
    if any(result["wall_time"] and {*result["floor_us"]} - {"both"} for result in results):
        notes.append(f"A direction alone: its wall time, {report['threads']} CPU threads.")
    if any(result["operator"] in _PRODUCTS for result in results):
        rate = f"{FLOPS_PER_SECOND / 1e12:g} TFLOP/s"
        notes.append(f"A product's floor is its arithmetic at {rate}, if that takes longer.")
    if any(result.get("flops") for result in results):
        notes.append("TF: TFLOP/s of two products forward and five backward, on the pairs seen.")
    notes += [f"{name}: {_PEERS[name]}." for name in contenders(results) if name in _PEERS]
    if any(result["peak_bytes"] for result in results):
        notes.append("memory: the inputs, and the most that forward plus backward holds besides.")
    if any(result["peak_bytes"] and result["operator"] == _HEAD for result in results):
        notes.append(f"memory of {_HEAD}: without the inputs, and with their gradients.")
    missing = dict.fromkeys(name for result in results for name in result.get("missing_peers", ()))
    notes += [f"{name}: skipped, since it is not installed." for name in missing]
    recorded = dict.fromkeys(name for result in results for name in result["recorded"])
    notes += [f"{name}: recorded on an H100, not timed in this run." for name in recorded]
    if any(verdict["met"] is None for result in results for verdict in result["verdicts"].values()):
        notes.append("undecided: the target refers to a peer or a case that was not timed.")
    for result in results:
        where = f"{result['operator']} {result['case']}"
        notes += [f"{peer} on {where}: {why}" for peer, why in result["failed_peers"].items()]
        if result["error"]:
            notes.append(f"FAILED {where}: {result['error']}")
    return "\n".join([*lines, "", *notes, *report["notes"]]).rstrip()


def progress_line(result: Result) -> str:
    """fusegrad's figures for one case, which survive a run that is killed later."""
    figures = [
        f"{phase} {time:,.1f} us, {result['percent']['fusegrad'][phase]:.1f}%"
        for phase, time in result["time_us"].get("fusegrad", {}).items()
    ]
    return f"{result['operator']} {result['case']}: {result['error'] or '; '.join(figures)}"


def _operator_table(operator: str, results: list[Result]) -> list[str]:
    names = contenders(results)
    has_targets = any(result["verdicts"] for result in results)
    rows = [[operator, "pass", *names, *(["measured", "target", ""] if has_targets else [])]]
    for result in results:
        if result["error"]:
            rows.append([result["case"], "", "FAILED"])
            continue
        for index, phase in enumerate(result["floor_us"]):
            row = ["" if index else result["case"], phase]
            row += [_cell(result, name, phase) for name in names]
            rows.append(row + _verdict_cells(result, phase))
        if peaks := result["peak_bytes"]:
            cells = [f"{peaks[name] / 1e9:.2f} GB" if name in peaks else "-" for name in names]
            rows.append(["", "memory", *cells, *_verdict_cells(result, "memory")])
    return _align(rows, right=range(2, 2 + len(names)))


def _verdict_cells(result: Result, phase: str) -> list[str]:
    verdict = result["verdicts"].get(phase)
    return [verdict["measured"], verdict["target"], _OUTCOME[verdict["met"]]] if verdict else []


def _cell(result: Result, name: str, phase: str) -> str:
    if name not in result["time_us"]:
        return "fails" if name in result["failed_peers"] else "-"
    time, flops = result["time_us"][name][phase], result.get("flops")
    if flops:
        return f"{time:,.1f} {flops[phase] / time / 1e6:5.3g} TF"
    return f"{time:,.1f} {result['percent'][name][phase]:3.0f}%"


def _align(rows: list[list[str]], right: range) -> list[str]:
    widths = [max(len(row[i]) for row in rows if i < len(row)) for i in range(len(rows[0]))]
    return [
        "  ".join(
            cell.rjust(widths[i]) if i in right else cell.ljust(widths[i])
            for i, cell in enumerate(row)
        ).rstrip()
        for row in rows
    ]
