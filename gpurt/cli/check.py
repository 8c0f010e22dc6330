"""`gpurt check`: compares a model's results with a reference's, and finds the node where they part."""

from __future__ import annotations

import argparse
import functools
import warnings
from collections.abc import Callable, Iterator
from dataclasses import asdict, dataclass, field
from typing import Any

import numpy as np
import onnx

import gpurt
from gpurt.cli import differences
from gpurt.cli.comparison import SteppedComparison
from gpurt.cli.feeds import add_feed_arguments, make_feeds, shapes_of, showing_shapes
from gpurt.cli.inlining import CONTROL_FLOW
from gpurt.cli.model_files import SourceModel, all_graphs, source_model
from gpurt.cli.reference import Reference, ReferenceFailure
from gpurt.cli.sessions import add_model_arguments, chief_provider, open_session
from gpurt.cli.sizes import defined_parts
from gpurt.cli.terminal import (
    CPU,
    CUDA,
    add_json_argument,
    note,
    one_line,
    print_json,
    print_table,
    printable,
)
from gpurt.cli.unrolling import MAX_ITERATIONS
from gpurt.dtypes import BFLOAT16, FLOAT16, DType

Values = dict[str, Any]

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
        help="default: onnxruntime's CPU provider if it is installed and can run the model",
    )
    differences.add_tolerance_argument(parser)
    add_json_argument(parser)


@dataclass
class _Verdict:
    against: str
    tolerance: float = 0
    shapes: dict[str, list[int]] = field(default_factory=dict)  # of the last run's inputs
    errors: dict[str, float] = field(default_factory=dict)  # the worst of each output
    agrees: bool = True
    synchronized: bool = False  # whether the reference had to follow gpurt past a tie
    first_difference: dict[str, Any] | None = None


def run(arguments: argparse.Namespace) -> int:
    session = open_session(arguments)
    provider, source = chief_provider(session), source_model(arguments.model, session)
    reference = Reference(arguments, source, provider, arguments.against)
    try:
        verdict = _compare(arguments, session, source, reference)
    except ReferenceFailure as error:
        # Its CPU provider lacks much that models for CUDA use, such as bfloat16.
        if arguments.against or reference.name == "numpy" or provider == CPU:
            raise
        note(f"Comparing with numpy, since {one_line(str(error))}")
        verdict = _compare(arguments, session, source, Reference(arguments, source, provider, "numpy"))
    if arguments.json:
        errors = {name: differences.reported(error) for name, error in verdict.errors.items()}
        print_json({"provider": provider, **asdict(verdict), "errors": errors})
    else:
        _print_verdict(provider, verdict)
    return int(not verdict.agrees)


def _compare(
    arguments: argparse.Namespace, session: gpurt.InferenceSession, source: SourceModel, reference: Reference
) -> _Verdict:
    model, verdict = source.read(), _Verdict(reference.name)
    inner_types = _inner_types(model, session)
    for feeds, actual, expected in _runs(arguments, session, reference, reference.open(model)):
        types = differences.types_of([*feeds.values(), *expected.values()]) | inner_types
        tolerance = differences.tolerance_for(types) if arguments.tolerance is None else arguments.tolerance
        verdict.tolerance, verdict.shapes = tolerance, shapes_of(feeds)
        errors = {name: differences.error_between(actual[name], expected[name]) for name in actual}
        if max(errors.values(), default=0) > tolerance:
            note("The outputs differ. Looking for the cause...")
            compare = functools.partial(SteppedComparison, arguments, source, reference, feeds)
            stepped = compare()
            is_nested = bool(model.functions) or any(
                node.op_type in CONTROL_FLOW for node in model.graph.node
            )
            synced = (compare(inlines=True) if is_nested else stepped).errors(actual)
            if synced and max(synced.values()) <= tolerance:
                errors, verdict.synchronized = {name: synced[name] for name in actual}, True
            else:
                verdict.agrees, verdict.first_difference = False, stepped.first_difference(tolerance)
        verdict.errors = {name: max(error, verdict.errors.get(name, 0)) for name, error in errors.items()}
        if not verdict.agrees:
            return verdict
    if vacuous := [name for name, value in expected.items() if _has_no_numbers(value)]:
        warnings.warn(
            f"{vacuous[0]!r} holds no finite number, so it proves little; give real inputs", stacklevel=1
        )
    return verdict


def _runs(
    arguments: argparse.Namespace, session: gpurt.InferenceSession, reference: Reference, theirs: Any
) -> Iterator[tuple[Values, Values, Values]]:
    """Inputs, with gpurt's outputs and the reference's. Sizes that were left out are 1, and then larger."""
    names = [each.name for each in session.get_outputs()]

    def outputs(run: Callable[..., Any], feeds: Values) -> Values:
        return defined_parts(session, feeds, dict(zip(names, run(names, feeds), strict=True)))

    run_reference = functools.partial(reference.run, theirs)
    feeds, larger = make_feeds(session, arguments), make_feeds(session, arguments, _SECOND_SIZE)
    with showing_shapes(feeds):
        actual = outputs(session.run, feeds)
    expected = outputs(run_reference, feeds)
    yield feeds, actual, expected
    if shapes_of(larger) != shapes_of(feeds):
        try:
            feeds, expected = larger, outputs(run_reference, larger)
        except ReferenceFailure:
            note("Only sizes of 1 were checked, which hide some faults. Give others with --dim or --shape.")
        else:
            with showing_shapes(feeds):
                actual = outputs(session.run, feeds)
            yield feeds, actual, expected
    if chief_provider(session) == CUDA:  # the second run captures a graph, and the third replays it
        session.run(names, feeds)
        yield feeds, outputs(session.run, feeds), expected


def _print_verdict(provider: str, verdict: _Verdict) -> None:
    print(f"{provider} against {verdict.against}, with a tolerance of {verdict.tolerance:.2g}")
    rows = (
        [name, differences.shown(error), "agrees" if error <= verdict.tolerance else "DIFFERS"]
        for name, error in verdict.errors.items()
    )
    print_table([["output", "error", ""], *rows])
    if verdict.agrees:
        if verdict.synchronized:
            print("A near tie or a random draw went another way, so the reference followed gpurt there.")
        return
    print(printable(f"The inputs had the shapes {verdict.shapes}"))
    if node := verdict.first_difference:
        where = "{op_type} {name!r} (number {index} in the graph), which makes {outputs}".format(**node)
        print(printable(f"The first node that differs is {where}"))
        if node["op_type"] in ("Loop", "Scan"):
            print(f"The difference lies inside that loop. Past {MAX_ITERATIONS} iterations, it may be a tie.")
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
