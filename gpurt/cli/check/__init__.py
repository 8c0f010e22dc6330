"""`gpurt check`: compares a model with another runtime or with its source, and finds what is at fault."""

import argparse
import warnings
from collections.abc import Callable
from dataclasses import asdict
from functools import partial
from pathlib import Path
from typing import Any

from gpurt.cli import error_metric
from gpurt.cli.check import against_runtime, against_source
from gpurt.cli.check.against_runtime import RuntimeOutcome
from gpurt.cli.check.bug_report import BugReport, ReportPaths
from gpurt.cli.check.failures import Failure
from gpurt.cli.check.piece_runner import RUN_ERRORS, PieceRunner, on_the_cpu, opener
from gpurt.cli.check.reduce_difference import (
    reduce_runtime_difference,
    reduce_source_difference,
    still_differs,
)
from gpurt.cli.check.reduce_failure import FailureSearch
from gpurt.cli.check.survey import Survey, is_finite
from gpurt.cli.check.value_report import ValueReport, print_values, report_values
from gpurt.cli.feeds import add_feed_arguments
from gpurt.cli.model_files import model_path
from gpurt.cli.sessions import add_model_arguments
from gpurt.cli.terminal import add_json_argument, print_json, print_status, printable
from gpurt.wording import did_you_mean

_RUNTIMES = ("onnxruntime", "numpy")
_MOST_OPERATORS = 12


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.description = (
        "Compare a model's results with another runtime's or its source's, and name the nodes at fault. "
        "The status is 1 if an output differs, or if a conversion to float16 overflows."
    )
    add_model_arguments(parser)
    add_feed_arguments(parser)
    parser.add_argument(
        "--against",
        type=_runtime_or_model,
        metavar="onnxruntime|numpy|SOURCE",
        help="a runtime, or the model that this one was quantized or converted from, which gives "
        "--tolerance other defaults (default: onnxruntime's CPU provider if it can run the model)",
    )
    parser.add_argument(
        "--reduce",
        type=lambda text: ReportPaths(Path(text)),
        metavar="FILE.onnx",
        help="save the smallest subgraph that still differs or fails, with its data, as a bug report",
    )
    error_metric.add_tolerance_argument(parser)
    add_json_argument(parser)


def run(arguments: argparse.Namespace) -> int:
    if arguments.reduce:
        arguments.reduce.require_unused()
        if (search := FailureSearch(arguments)).failure:
            return _report_failure(arguments, search, search.failure)
    reduce: Callable[[], BugReport | None]
    if isinstance(arguments.against, Path):
        compared = against_source.compare_with_source(arguments)
        report, values = asdict(compared.report), compared.values
        passes = compared.report.agrees and not values.overflows
        print_report = partial(against_source.print_report, compared.report, not arguments.input)
        reduce = partial(reduce_source_difference, arguments, compared)
    else:
        outcome = against_runtime.compare_with_runtime(arguments)
        report, values = asdict(outcome.report), _look_at_values(arguments, outcome)
        passes = outcome.report.agrees
        print_report = partial(against_runtime.print_report, outcome.report)
        reduce = partial(reduce_runtime_difference, arguments, outcome)
    if not arguments.json:
        print_report()
        print_values(values, not arguments.input)
    if arguments.reduce:
        if passes:
            print_status("There is no difference to reduce, so nothing was written.")
        report["reduced"] = None if passes else _save_reduced(arguments, reduce, still_differs)
    if arguments.json:
        print_json(_for_json(report | asdict(values)))
    return int(not passes)


def _report_failure(arguments: argparse.Namespace, search: FailureSearch, failure: Failure) -> int:
    if not arguments.json:
        print(printable(f"The model fails on {search.provider}: {failure.message}"))
    reduced = _save_reduced(arguments, search.reduce, search.recurs)
    if arguments.json:
        print_json(
            {"provider": search.provider, "agrees": False, "failure": asdict(failure), "reduced": reduced}
        )
    return 1


def _save_reduced(
    arguments: argparse.Namespace,
    reduce: Callable[[], BugReport | None],
    recurs: Callable[[argparse.Namespace], bool],
) -> dict[str, Any] | None:
    """Reduces the model and writes the bug report. Returns what the JSON report says of it."""
    print_status("Reducing the model's nodes...")
    if (bug := reduce()) is None:
        print_status("No layer that the models share adds any error, so nothing was written.")
        return None
    if not (files := bug.write(arguments.reduce, recurs)):
        print_status("The fault does not recur in a new session on the saved files, so they were not kept.")
        return None
    nodes, command = bug.excerpt.model.graph.node, bug.command(arguments.reduce)
    if not arguments.json:
        operators = ", ".join(node.op_type for node in nodes[:_MOST_OPERATORS])
        operators += ", ..." if len(nodes) > _MOST_OPERATORS else ""
        print("\n" + printable(f"Reduced to {len(nodes)} node{'s' * (len(nodes) != 1)}: {operators}"))
        if not bug.expected:
            print("No reference here can run it either, so it has no expected outputs.")
        print(printable(f"Wrote {', '.join(map(str, files))}. To reproduce it:"))
        print(printable(f"  {command}"))
    listed = [{"name": node.name, "op_type": node.op_type} for node in nodes]
    return {"files": list(map(str, files)), "nodes": listed, "command": command}


def _runtime_or_model(text: str) -> str | Path:
    if text in _RUNTIMES:
        return text
    if not Path(text).exists():
        raise argparse.ArgumentTypeError(
            f"{text!r} is not onnxruntime, numpy or a model that exists{did_you_mean(text, _RUNTIMES)}"
        )
    return model_path(text)


def _look_at_values(arguments: argparse.Namespace, outcome: RuntimeOutcome) -> ValueReport:
    """Surveys the last run. That takes many small sessions, so it is on the CPU unless it has to explain."""
    is_sound = all(map(is_finite, outcome.outputs.values())) and not arguments.plugin
    open_model = opener(on_the_cpu(arguments) if is_sound else arguments, outcome.model)
    runner = PieceRunner(outcome.model.read(), outcome.feeds, open_model)
    try:
        return report_values(
            Survey(runner.flattened(), outcome.uses_float16 and not is_sound), outcome.outputs
        )
    except RUN_ERRORS as error:
        warnings.warn(f"no NaN or overflow was looked for inside the model: {error}", stacklevel=1)
        return ValueReport()


def _for_json(report: Any) -> Any:
    """Replaces NaN and infinity, which JSON cannot hold, with None at any depth."""
    if isinstance(report, dict):
        return {key: _for_json(value) for key, value in report.items()}
    if isinstance(report, list):
        return list(map(_for_json, report))
    return error_metric.error_for_json(report) if isinstance(report, float) else report
