"""Draws sweeps and rooflines with matplotlib, which is the `plot` extra."""

import contextlib
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import matplotlib
import numpy as np
from matplotlib.figure import Figure
from matplotlib.ticker import FuncFormatter, NullFormatter

from gpurt.cli.bench.sweep import RUNTIMES, Point, items_per_second, label
from gpurt.cli.layout import format_quantity, shorten
from gpurt.cli.terminal import CommandError

_UNDATED: dict[str, dict[str, Any]] = {".png": {}, ".svg": {"Date": None}, ".pdf": {"CreationDate": None}}
# A model's names stay text, and nothing varies between two drawings of the same figures.
_STYLE: Any = {
    "text.parse_math": False,
    "text.usetex": False,
    "svg.fonttype": "none",
    "svg.hashsalt": "gpurt",
}
_STYLE |= {"axes.spines.top": False, "axes.spines.right": False, "legend.frameon": False}


class Panel(NamedTuple):
    """Figures that vary with a size, as labelled lines."""

    title: str
    x_label: str
    y_label: str
    lines: Mapping[str, Mapping[int, float]]


def check_path(path: Path) -> None:
    """Raises now, rather than after the measurements, if no plot can go there."""
    if path.suffix.lower() not in _UNDATED:
        raise CommandError(f"--plot writes {', '.join(_UNDATED)} files, and not {str(path)!r}")
    if not path.parent.is_dir():
        raise CommandError(f"--plot cannot write {str(path)!r}: create its folder first")


def draw(panels: Sequence[Panel], path: Path) -> None:
    with _figure(path, 4.4 * len(panels), 3.2) as figure:
        for axes, panel in zip(figure.subplots(1, len(panels), squeeze=False)[0], panels, strict=True):
            for name, points in panel.lines.items():
                axes.plot(*zip(*sorted(points.items()), strict=True), marker="o", label=name)
            sizes = sorted({size for points in panel.lines.values() for size in points})
            axes.set_xscale("log", base=2) if sizes[0] else axes.set_xscale("symlog", base=2)
            axes.set_xticks(sizes, [f"{size:,}" for size in sizes])
            axes.xaxis.set_minor_formatter(NullFormatter())
            axes.set(title=panel.title, xlabel=panel.x_label, ylabel=panel.y_label, ylim=(0, None))
            axes.legend(fontsize="small" if len(panel.lines) > 3 else None)


def draw_sweep(points: Sequence[Point], swept: Sequence[str], path: Path) -> None:
    """Draws latency and throughput along the first swept size, a line to each runtime and other size."""
    name, *others = swept
    latency: dict[str, dict[int, float]] = {}
    throughput: dict[str, dict[int, float]] = {}
    for point in points:
        for runtime in (each for each in RUNTIMES if each in point):
            line, size = runtime + f", {label(point['sizes'], others)}" * bool(others), point["sizes"][name]
            latency.setdefault(line, {})[size] = point[runtime]["p50_ms"]
            throughput.setdefault(line, {})[size] = items_per_second(point, runtime, name)
    axis = shorten(name, 30)
    panels = [
        Panel("Latency", axis, "median, ms", latency),
        Panel("Throughput", axis, f"{axis} a second", throughput),
    ]
    draw(panels, path)


def draw_roofline(profile: Mapping[str, Any], path: Path) -> None:
    """Draws each node that has FLOPs under the main device's roofline, with an area for its time."""
    nodes = [row for row in profile["nodes"] if row["arithmetic_share"] and row["bytes"]]
    if not nodes:
        raise CommandError("there is no roofline to draw: the model has no matmul, convolution or attention")
    peaks = profile["peaks"][nodes[0]["provider"]]
    nodes = [row for row in nodes if row["provider"] == nodes[0]["provider"]]
    bandwidth, rates = peaks["bytes_per_second"], peaks["flops_per_second"]
    with _figure(path, 6.4, 4.4) as figure:
        axes = figure.subplots()
        for family in dict.fromkeys(row["family"] for row in nodes):
            own = [row for row in nodes if row["family"] == family]
            flops, nbytes, seconds, share = (
                np.array([x[k] for x in own]) for k in ("flops", "bytes", "seconds", "share")
            )
            axes.scatter(flops / nbytes, flops / seconds, 12 + 600 * share, alpha=0.6, label=family)
        intensities = [row["flops"] / row["bytes"] for row in nodes]
        roofs = {name: rates[name] for name in ("float32", "tf32", "float16", "int8") if name in rates}
        ends = [*intensities, *(rate / bandwidth for rate in roofs.values())]
        xs = np.geomspace(min(ends) / 2, max(ends) * 4, 400)
        for name, rate in roofs.items():
            axes.plot(xs, np.minimum(xs * bandwidth, rate), color="gray", linewidth=1)
            axes.annotate(name, (xs[-1], rate), ha="right", va="bottom", color="gray", fontsize="small")
        axes.set(xscale="log", yscale="log", xlabel="FLOPs a byte", ylabel="FLOP/s")
        slowest = min(row["flops"] / row["seconds"] for row in nodes)
        axes.set_ylim(10 ** np.floor(np.log10(slowest)), 2 * max(roofs.values()))
        axes.set_title(f"Roofline of {shorten(peaks['name'], 40)}")
        for axis in (axes.xaxis, axes.yaxis):
            axis.set_major_formatter(FuncFormatter(lambda value, _: format_quantity(value)))
            axis.set_minor_formatter(NullFormatter())
        axes.legend(loc="lower right")


@contextlib.contextmanager
def _figure(path: Path, width: float, height: float) -> Iterator[Figure]:
    with matplotlib.rc_context(_STYLE):
        figure = Figure((width, height), layout="constrained")
        yield figure
        figure.savefig(path, dpi=150, metadata=_UNDATED[path.suffix.lower()])
