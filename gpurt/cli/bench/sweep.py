"""Measures a model at each combination of the sizes that `--dim` lists."""

import argparse
import itertools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import gpurt
from gpurt.cli.bench.latency import format_figure
from gpurt.cli.error_messages import describe
from gpurt.cli.layout import fit_table
from gpurt.cli.terminal import CommandError, print_status, printable

RUNTIMES = ("gpurt", "onnxruntime", "onnxruntime by default")

Point = dict[str, Any]  # a report, with its `sizes`; or those and an `error`


def swept_names(arguments: argparse.Namespace) -> list[str]:
    return [name for name, sizes in _listed_sizes(arguments).items() if len(sizes) > 1]


def _listed_sizes(arguments: argparse.Namespace) -> dict[str, list[int]]:
    """Returns the sizes of each `--dim` that has its own. The others name one of these."""
    given = dict(arguments.dim)
    listed = {name: sizes for name, sizes in given.items() if isinstance(sizes, list)}
    if unknown := [text for text in given.values() if isinstance(text, str) and text not in listed]:
        raise argparse.ArgumentTypeError(
            f"argument --dim: {unknown[0]!r} is neither a whole number nor another --dim that has numbers"
        )
    return listed


def label(sizes: Mapping[str, int], names: Sequence[str]) -> str:
    return printable(", ".join(f"{name}={sizes[name]}" for name in names))


def measure_points(
    arguments: argparse.Namespace, measure: Callable[[argparse.Namespace], Point]
) -> list[Point]:
    """Measures each combination. After the first, one that fails, as a large one may, is only recorded."""
    choices, swept, points = _listed_sizes(arguments), swept_names(arguments), list[Point]()
    for combination in itertools.product(*choices.values()):
        sizes = dict(zip(choices, combination, strict=True))
        sizes |= {name: sizes[other] for name, other in dict(arguments.dim).items() if name not in choices}
        if swept:
            print_status(f"At {label(sizes, swept)}:")
        try:
            report = measure(argparse.Namespace(**vars(arguments) | {"dim": list(sizes.items())}))
        except (
            CommandError,
            MemoryError,
            gpurt.Fail,
            gpurt.InvalidArgument,
            gpurt.RuntimeException,
        ) as error:
            if not points:
                raise
            report = {"error": describe(error)}
            print_status(f"gpurt: error: at {label(sizes, swept)}: {report['error']}")
        points.append({"sizes": sizes, **report})
    return points


def items_per_second(point: Point, runtime: str, name: str) -> float:
    """Returns the throughput along one size, such as a batch's rows, at the median latency."""
    return float(1000 * point["sizes"][name] / point[runtime]["p50_ms"])


def print_table(points: Sequence[Point], swept: Sequence[str]) -> None:
    peer = next((name for name in reversed(RUNTIMES[1:]) if name in points[0]), None)
    memory = "host_mb" if points[0]["gpurt"]["device_mb"] is None else "device_mb"
    rows = [
        [*swept, "median, ms", "p99, ms", f"{swept[0]}/s", "host MB" if memory == "host_mb" else "GPU MB"]
    ]
    rows[0] += [f"{peer}, ms", "speed-up"] * bool(peer)
    for point in points:
        figures: list[object] = ["failed"]
        if ours := point.get("gpurt"):
            figures = [
                ours["p50_ms"],
                ours["p99_ms"],
                items_per_second(point, "gpurt", swept[0]),
                ours[memory],
            ]
            if peer in point:
                figures += [point[peer]["p50_ms"], point[peer]["p50_ms"] / ours["p50_ms"]]
        row = [*(str(point["sizes"][name]) for name in swept), *map(format_figure, figures)]
        rows.append(row + [""] * (len(rows[0]) - len(row)))
    print("\n".join(fit_table(rows, numeric=range(len(rows[0])))))
