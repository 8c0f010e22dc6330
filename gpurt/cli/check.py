"""`gpurt check`: compares a model's results with a reference's, and finds the node where they part."""

from __future__ import annotations

import argparse
import warnings
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import onnx

import gpurt
from gpurt.cli import differences
from gpurt.cli.comparison import SteppedComparison
from gpurt.cli.feeds import add_feed_arguments, make_feeds
from gpurt.cli.model_files import all_graphs, source_model
from gpurt.cli.reference import Reference, ReferenceFailure
from gpurt.cli.sessions import add_model_arguments, chief_provider, open_session
from gpurt.cli.terminal import CUDA, add_json_argument, note, print_json, print_table, printable
from gpurt.dtypes import BFLOAT16, FLOAT16, DType

_SECOND_SIZE = 7  # at a size of 1, a wrong softmax, reduction or transpose still gives the right answer
_HALVES = {onnx.TensorProto.FLOAT16: FLOAT16, onnx.TensorProto.BFLOAT16: BFLOAT16}


def add_parser(subparsers: argparse._SubParsersAction[Any]) -> None:
    parser = subparsers.add_parser(
        "check",
        help="compare a model's results with onnxruntime's, or CUDA's with numpy's",
        description="Compare results, and name the first node that differs. The status is 1 if any does.",
    )
    parser.set_defaults(run=run)
    add_model_arguments(parser)
    add_feed_arguments(parser)
    parser.add_argument(
        "--against",
        choices=("onnxruntime", "numpy"),
        help="default: onnxruntime's CPU provider if it is installed",
    )
    differences.add_tolerance_argument(parser)
    add_json_argument(parser)


def run(arguments: argparse.Namespace) -> int:
    session = open_session(arguments)
    provider, source = chief_provider(session), source_model(arguments.model, session)
    reference, model = Reference(arguments, source, provider), source.read()
    inner_types = _inner_types(model, session)
    report: dict[str, Any] = {"provider": provider, "against": reference.name}
    errors: dict[str, float] = {}
    culprit, is_synced = None, False
    for feeds, actual, expected in _runs(arguments, session, reference, reference.open(model)):
        tolerance = arguments.tolerance
        if tolerance is None:
            types = differences.types_of([*feeds.values(), *expected.values()]) | inner_types
            tolerance = differences.tolerance_for(types)
        found = {name: differences.error_between(actual[name], expected[name]) for name in actual}
        agrees = all(error <= tolerance for error in found.values())
        if not agrees:
            note("The outputs differ. Looking for the cause...")
            stepped = SteppedComparison(arguments, source, reference, feeds)
            if (synced := stepped.errors(actual)) and max(synced.values()) <= tolerance:
                found, agrees, is_synced = {name: synced[name] for name in actual}, True, True
            else:
                culprit = stepped.first_difference(tolerance)
        errors = {name: max(error, errors.get(name, 0)) for name, error in found.items()}
        if not agrees:
            break
    report |= {
        "tolerance": tolerance,
        "shapes": {name: list(each.shape) for name, each in feeds.items() if isinstance(each, np.ndarray)},
        "errors": {name: differences.reported(error) for name, error in errors.items()},
        "agrees": agrees,
        "synchronized": is_synced,
        "first_difference": culprit,
    }
    if agrees and (vacuous := [name for name, value in expected.items() if _has_no_numbers(value)]):
        warnings.warn(
            f"{vacuous[0]!r} holds no finite number, so it proves little; give real inputs", stacklevel=1
        )
    print_json(report) if arguments.json else _print_report(report, errors)
    return int(not agrees)


def _runs(
    arguments: argparse.Namespace, session: gpurt.InferenceSession, reference: Reference, theirs: Any
) -> Iterator[tuple[dict[str, Any], dict[str, Any], dict[str, Any]]]:
    """Inputs, with gpurt's outputs and the reference's. Sizes that were left out are 1, and then larger."""
    names = [each.name for each in session.get_outputs()]

    def named(outputs: list[Any]) -> dict[str, Any]:
        return dict(zip(names, outputs, strict=True))

    small = make_feeds(session, arguments)
    yield small, named(session.run(names, small)), named(reference.run(theirs, names, small))
    large = make_feeds(session, arguments, _SECOND_SIZE)
    if any(isinstance(each, np.ndarray) and each.shape != small[name].shape for name, each in large.items()):
        try:
            expected = named(reference.run(theirs, names, large))
        except ReferenceFailure:
            note(
                "Only sizes of 1 were checked, which hide some faults. Give real ones with --dim or --shape."
            )
        else:
            yield large, named(session.run(names, large)), expected


def _print_report(report: Mapping[str, Any], errors: Mapping[str, float]) -> None:
    tolerance = report["tolerance"]
    print(f"{report['provider']} against {report['against']}, with a tolerance of {tolerance:.2g}")
    verdicts = (
        [n, differences.shown(e), "agrees" if e <= tolerance else "DIFFERS"] for n, e in errors.items()
    )
    print_table([["output", "error", ""], *verdicts])
    if report["agrees"]:
        if report["synchronized"]:
            print("A near tie or a random draw went another way, so the reference followed gpurt there.")
        return
    print(printable(f"The inputs had the shapes {report['shapes']}"))
    if culprit := report["first_difference"]:
        where = "{op_type} {name!r} (number {index} in the graph), which makes {outputs}".format(**culprit)
        print(printable(f"The first node that differs is {where}"))
    else:
        print("No node is found at fault.")


def _has_no_numbers(value: Any) -> bool:
    return isinstance(value, np.ndarray) and value.dtype.kind == "f" and not np.isfinite(value).any()


def _inner_types(model: onnx.ModelProto, session: gpurt.InferenceSession) -> set[DType]:
    """The narrow types in which anything is computed. Weights that are only stored in one do not count."""
    graphs = list(all_graphs(model))
    nodes = [node for body in (*graphs, *model.functions) for node in body.node]
    operands = {name for node in nodes if node.op_type != "Cast" for name in node.input}
    types = {each.data_type for graph in graphs for each in graph.initializer if each.name in operands}
    for node in nodes:
        if operands.intersection(node.output):
            types |= {each.i if each.name == "to" else each.t.data_type for each in node.attribute}
    options = session.get_provider_options().get(CUDA, {})
    is_lowered = "1" in map(options.get, ("use_float16", "use_tf32"))
    return {_HALVES[each] for each in types if each in _HALVES} | ({FLOAT16} if is_lowered else set())
