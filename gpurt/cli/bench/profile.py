"""Says where a run's time goes, by operator and by node, against the device's roofline.

A fused step's time is never divided among its nodes, since nothing could measure the parts. Its row names
them all. The kernels of one fused node, such as a GEMM and its separate epilogue, share a row too.
"""

import argparse
import dataclasses
import json
import math
import statistics
import tempfile
import time
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import gpurt
from gpurt.cli.bench.latency import SECONDS, WARM_UP_RUNS
from gpurt.cli.feeds import make_feeds, showing_shapes
from gpurt.cli.layout import counted, fit_table, format_quantity, format_seconds, format_share, wrap
from gpurt.cli.peaks import gpu_of, measure_cpu_peaks
from gpurt.cli.sessions import open_session, session_options
from gpurt.cli.terminal import CPU, CUDA, CommandError
from gpurt.roofline import DevicePeaks, StepCost, StepFamily

_MOST_RUNS = 20  # by default; each keeps an event for every step
_EXACT_FLOPS = (StepFamily.GEMM, StepFamily.GEMV, StepFamily.CONVOLUTION)  # attention's are an upper bound

Event = Mapping[str, Any]  # of a trace
Row = dict[str, Any]


def measure(arguments: argparse.Namespace) -> dict[str, Any]:
    """Runs the model with profiling on, and returns the report."""
    with tempfile.TemporaryDirectory() as folder:
        options = session_options(arguments)
        options.enable_profiling, options.profile_file_prefix = True, str(Path(folder, "profile"))
        session = open_session(arguments, options)
        try:
            _run_repeatedly(session, make_feeds(session, arguments), arguments.runs)
        finally:
            trace = session.end_profiling()
        events = json.loads(Path(trace).read_bytes())
    steps, peaks = [event for event in events if event["cat"] == "Node"], {}
    if any(step["args"]["provider"] == CUDA for step in steps):
        peaks[CUDA] = gpurt.get_gpu_peaks(gpu_of(session))
    if cpu_steps := [step for step in steps if step["args"]["provider"] == CPU]:
        peaks[CPU] = _raised_to_fastest_step(measure_cpu_peaks(arguments.threads), cpu_steps)
    return summarize(events, peaks, skipped_runs=1 + WARM_UP_RUNS)


def _raised_to_fastest_step(measured: DevicePeaks, steps: Iterable[Event]) -> DevicePeaks:
    """Scales the arithmetic rates up if a step beat them, as when other programs disturbed their timing."""
    costs = ((_cost_of(step), step["dur"] / 1e6) for step in steps if step["dur"])
    shares = (measured.arithmetic_seconds(cost) / took for cost, took in costs if cost.family in _EXACT_FLOPS)
    factor = max([1.0, *shares])
    rates = {dtype: factor * rate for dtype, rate in measured.flops_per_second.items()}
    return dataclasses.replace(measured, flops_per_second=rates)


def _run_repeatedly(session: gpurt.InferenceSession, feeds: Mapping[str, Any], runs: int | None) -> None:
    with showing_shapes(feeds):
        for _ in range(1 + WARM_UP_RUNS):
            session.run(None, feeds)
        stop = time.perf_counter() + SECONDS
        for _ in range(runs or _MOST_RUNS):
            session.run(None, feeds)
            if not runs and time.perf_counter() > stop:
                break


def summarize(events: Iterable[Event], peaks: Mapping[str, DevicePeaks], skipped_runs: int) -> dict[str, Any]:
    """Returns the report for a trace. Each node's time is its median over the runs."""
    runs = list(_split_runs(events))[skipped_runs:]
    if not runs:
        raise CommandError(
            "a run has more steps than a profile holds; try smaller sizes, or fewer iterations"
        )
    by_node: dict[Hashable, list[Row]] = {}
    for _, steps in runs:
        for key, row in _merge((_step_row(step, peaks) for step in steps), _node_key).items():
            by_node.setdefault(key, []).append(row)
    nodes = [
        rows[-1]
        | {"seconds": statistics.median([x["seconds"] for x in rows] + [0] * (len(runs) - len(rows)))}
        for rows in by_node.values()
    ]
    operators = [
        {key: value for key, value in row.items() if key != "nodes"}
        for row in _merge(nodes, _operator_key).values()
    ]
    total = sum(row["seconds"] for row in nodes)
    return {
        "runs": len(runs),
        "run_seconds": statistics.median(seconds for seconds, _ in runs),
        "step_seconds": total,
        "peaks": {provider: dataclasses.asdict(each) for provider, each in peaks.items()},
        "operators": _ranked(operators, total),
        "nodes": _ranked(nodes, total),
    }


def _split_runs(events: Iterable[Event]) -> Iterator[tuple[float, list[Event]]]:
    """Yields each whole run's seconds and steps. A run's own event comes after those of its steps."""
    steps: list[Event] = []
    for event in events:
        if event["cat"] == "Node":
            steps.append(event)
        elif event["cat"] == "Session" and event["name"] == "model_run":
            yield event["dur"] / 1e6, steps
            steps = []


def _cost_of(step: Event) -> StepCost:
    return StepCost(**{name: value for name, value in step["args"].items() if name in StepCost._fields})


def _step_row(event: Event, peaks: Mapping[str, DevicePeaks]) -> Row:
    details, cost = event["args"], _cost_of(event)
    device = peaks.get(details["provider"])  # a plugin's has none
    return {
        **{name: details[name] for name in ("provider", "op_types", "nodes")},
        "family": cost.family,
        "kernels": [details["step"]],
        "steps": 1,
        "seconds": event["dur"] / 1e6,
        "bytes": cost.bytes,
        "flops": cost.flops,
        "memory_seconds": device.memory_seconds(cost) if device else 0,
        "arithmetic_seconds": device.arithmetic_seconds(cost) if device else 0,
    }


def _node_key(row: Row) -> Hashable:
    return row["provider"], *row["op_types"], *row["nodes"]


def _operator_key(row: Row) -> Hashable:
    return row["provider"], row["family"], *row["op_types"]


def _merge(rows: Iterable[Row], key_of: Callable[[Row], Hashable]) -> dict[Hashable, Row]:
    """Adds up the rows that have the same key."""
    merged: dict[Hashable, Row] = {}
    for row in rows:
        if (total := merged.get(key := key_of(row))) is None:
            merged[key] = dict(row)
            continue
        total["family"] = min(total["family"], row["family"], key=list(StepFamily).index)
        total["kernels"] = list(dict.fromkeys([*total["kernels"], *row["kernels"]]))
        for name in ("steps", "seconds", "bytes", "flops", "memory_seconds", "arithmetic_seconds"):
            total[name] += row[name]
    return merged


def _ranked(rows: Iterable[Row], total: float) -> list[Row]:
    """Returns the rows, the slowest first, with their shares of the steps' time and of the peaks."""

    def with_shares(row: Row) -> Row:
        row, seconds = dict(row), row["seconds"]
        memory, arithmetic = (
            round(row.pop(least) / (seconds or math.inf), 12)
            for least in ("memory_seconds", "arithmetic_seconds")
        )
        # A step that beats the peak skipped some of the FLOPs counted, as in a KV cache that is not full.
        return row | {
            "bandwidth_share": memory or None,
            "arithmetic_share": arithmetic if 0 < arithmetic <= 1 else None,
            "share": seconds / total if total else 0,
        }

    return sorted(map(with_shares, rows), key=lambda row: -row["seconds"])


def print_report(report: Mapping[str, Any], most_rows: int, sizes: str) -> None:
    run, steps = report["run_seconds"], report["step_seconds"]
    title = f"Profile of {counted(report['runs'], 'run')}" + f" at {sizes}" * bool(sizes)
    parts = map(format_seconds, (run, steps, max(run - steps, 0)))
    text = "{}: {} a run, of which {} in steps and {} around them, profiling included.".format(title, *parts)
    lines = ["", *wrap(text, "", 3)]
    for peaks in report["peaks"].values():
        rates = peaks["flops_per_second"]
        shown = (
            f"{format_quantity(rates[x], 'FLOP/s')} in {x}" for x in ("float32", "float16") if x in rates
        )
        bandwidth = format_quantity(peaks["bytes_per_second"], "B/s")
        lines += wrap(
            f"Memory and math are shares of the peaks of {peaks['name']}: {bandwidth}, {', '.join(shown)}.",
            "",
            2,
        )
    is_mixed = len({row["provider"] for row in report["nodes"]}) > 1

    def family(row: Row) -> str:
        return str(row["family"] + f" on {row['provider'].removesuffix('ExecutionProvider')}" * is_mixed)

    def by_operator(row: Row) -> list[str]:
        return [family(row), "+".join(row["op_types"]) or "(no node)"]

    def by_node(row: Row) -> list[str]:
        first, *fused = row["nodes"]
        return ["+".join(row["kernels"]), first + f" +{len(fused)} fused" * bool(fused)]

    lines += _table(report["operators"], most_rows, ["family", "operators"], by_operator)
    lines += _table(report["nodes"], most_rows, ["kernels", "node"], by_node)
    print("\n".join(lines))


def _table(
    rows: Sequence[Row], most: int, titles: Sequence[str], labels: Callable[[Row], list[str]]
) -> list[str]:
    cells = [["time", "share", "steps", "memory", "math", *titles]]
    for row in rows[:most]:
        peaks = map(format_share, (row["bandwidth_share"], row["arithmetic_share"]))
        cells.append(
            [
                format_seconds(row["seconds"]),
                format_share(row["share"]),
                f"{row['steps']:,}",
                *peaks,
                *labels(row),
            ]
        )
    if rest := rows[most:]:
        seconds, share, steps = (sum(row[key] for row in rest) for key in ("seconds", "share", "steps"))
        cells.append(
            [format_seconds(seconds), format_share(share), f"{steps:,}", "", "", "", f"{len(rest):,} more"]
        )
    return ["", *fit_table(cells, numeric=range(5))]
