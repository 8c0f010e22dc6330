"""`gpurt bench`: times a model beside onnxruntime, at one size or many, and shows where the time goes."""

import argparse
from pathlib import Path
from typing import Any

from gpurt.cli.bench import latency, profile, sweep
from gpurt.cli.bench.child_process import in_new_process
from gpurt.cli.feeds import add_feed_arguments
from gpurt.cli.sessions import add_model_arguments, at_least
from gpurt.cli.terminal import CommandError, add_json_argument, print_json, print_status
from gpurt.extras import needing


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.description = "Time run() from host arrays to host arrays. Each runtime gets a process of its own."
    add_model_arguments(parser)
    add_feed_arguments(parser, can_sweep=True)
    add = parser.add_argument
    add("--runs", type=at_least(1), metavar="N", help=f"default: {latency.SECONDS} seconds' worth")
    add("--alone", action="store_true", help="leave onnxruntime out")
    add("--profile", action="store_true", help="also show where gpurt's time goes, by operator and by node")
    add(
        "--top",
        type=at_least(1),
        default=12,
        metavar="N",
        help="the rows of a profile's tables (default: 12)",
    )
    add("--plot", type=Path, metavar="FILE", help="draw the sweep, or else the profile: a .png, .svg or .pdf")
    add_json_argument(parser)


def run(arguments: argparse.Namespace) -> int:
    swept = sweep.swept_names(arguments)
    if arguments.plot:
        if not (swept or arguments.profile):
            raise CommandError("--plot draws a sweep or a profile: add --dim NAME=1,8,32 or --profile")
        with needing("plot", "--plot"):
            from gpurt.cli.bench import plots
        plots.check_path(arguments.plot)

    def measure(point: argparse.Namespace) -> dict[str, Any]:
        report = latency.compare(point, tries_precisions=not swept)
        if point.profile:
            print_status("Profiling gpurt...")
            report["profile"] = in_new_process(profile.measure, point)
        return report

    points = sweep.measure_points(arguments, measure)
    if arguments.json:
        print_json({"sweep": points} if swept else {k: v for k, v in points[0].items() if k != "sizes"})
    else:
        sweep.print_table(points, swept) if swept else latency.print_report(points[0])
        for point in (each for each in points if "profile" in each):
            profile.print_report(point["profile"], arguments.top, sweep.label(point["sizes"], swept))
    if arguments.plot and swept:
        plots.draw_sweep(points, swept, arguments.plot)
    elif arguments.plot:
        plots.draw_roofline(points[0]["profile"], arguments.plot)
    return int(any("error" in point for point in points))
