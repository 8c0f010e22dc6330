"""Compares gpurt's results with a reference runtime's, and finds the first node that differs."""

import argparse
import contextlib
import warnings
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import onnx

import gpurt
from gpurt.cli import error_metric
from gpurt.cli.check.comparison import SteppedComparison
from gpurt.cli.check.control_flow_inliner import has_nested_nodes
from gpurt.cli.check.loop_unroller import MAX_ITERATIONS
from gpurt.cli.check.model_graph import Values
from gpurt.cli.check.piece_runner import RUN_ERRORS, Opener, opener
from gpurt.cli.check.reference import ReferenceFailure, ReferenceRuntime, ReferenceSession
from gpurt.cli.check.sync_points import find_sync_points
from gpurt.cli.feeds import make_feeds, shapes_of, showing_shapes
from gpurt.cli.model_files import SourceModel, all_graphs, source_model
from gpurt.cli.sessions import has_cuda_flag, main_provider, open_session
from gpurt.cli.sizes import without_unused_cache_slots
from gpurt.cli.terminal import (
    CPU,
    CUDA,
    one_line,
    print_status,
    print_table,
    printable,
)
from gpurt.dtypes import BFLOAT16, FLOAT16, DType
from gpurt.wording import quoted

SECOND_SIZE = 7  # at a size of 1, a wrong softmax, reduction or transpose still gives the right answer
_HALVES = {onnx.TensorProto.FLOAT16: FLOAT16, onnx.TensorProto.BFLOAT16: BFLOAT16}


@dataclass
class RuntimeReport:
    provider: str
    against: str
    tolerance: float = 0
    shapes: dict[str, list[int]] = field(default_factory=dict)  # of the last run's inputs
    errors: dict[str, float] = field(default_factory=dict)  # the worst of each output
    agrees: bool = True
    synchronized: bool = False  # whether the reference had to follow gpurt past a tie
    first_difference: dict[str, Any] | None = None


@dataclass(frozen=True)
class RuntimeOutcome:
    """A report, with the reference that it used and the last run that it compared."""

    report: RuntimeReport
    model: SourceModel
    reference: ReferenceRuntime
    feeds: Values
    outputs: Values
    uses_float16: bool  # the provider's option


def compare_with_runtime(arguments: argparse.Namespace) -> RuntimeOutcome:
    session = open_session(arguments)
    provider, source = main_provider(session), source_model(arguments.model, session)
    reference = ReferenceRuntime(arguments, source, provider, arguments.against)
    try:
        return _compare(arguments, session, source, reference)
    except ReferenceFailure as error:
        # Its CPU provider lacks much that models for CUDA use, such as bfloat16.
        if arguments.against or reference.name == "numpy" or provider == CPU:
            raise
        print_status(f"Comparing with numpy, since {one_line(str(error))}")
        return _compare(arguments, session, source, ReferenceRuntime(arguments, source, provider, "numpy"))


def errors_past_ties(
    model: onnx.ModelProto, open_ours: Opener, reference: ReferenceRuntime, feeds: Values, outputs: Values
) -> dict[str, float] | None:
    """Returns the errors when the reference follows gpurt at each sync point, or None if it cannot."""
    inlines = has_nested_nodes(model)
    if not (inlines or find_sync_points(model.graph)):
        return None
    try:
        return SteppedComparison(model, open_ours, reference, feeds, inlines=inlines).errors(outputs)
    except RUN_ERRORS:
        return None


def _compare(
    arguments: argparse.Namespace,
    session: gpurt.InferenceSession,
    source: SourceModel,
    reference: ReferenceRuntime,
) -> RuntimeOutcome:
    """Runs both runtimes and compares their outputs. On a mismatch it looks for a tie, then the node."""
    model, report = source.read(), RuntimeReport(main_provider(session), reference.name)
    open_ours = opener(arguments, source)
    if report.provider == CPU and (custom := reference.custom_operators(model)):
        print_status(
            printable(f"Not checked, since the reference has to use the same code: {quoted(custom)}")
        )
    inner_types = half_dtypes_computed_in(model, session)
    for feeds, actual, expected in _paired_runs(arguments, session, reference.open(model)):
        types = error_metric.dtypes_of([*feeds.values(), *expected.values()]) | inner_types
        tolerance = error_metric.tolerance_for(types) if arguments.tolerance is None else arguments.tolerance
        report.tolerance, report.shapes = tolerance, shapes_of(feeds)
        errors = {name: error_metric.error_between(actual[name], expected[name]) for name in actual}
        if max(errors.values(), default=0) > tolerance:
            print_status("The outputs differ. Looking for the cause...")
            synced = errors_past_ties(model, open_ours, reference, feeds, actual)
            if synced and max(synced.values()) <= tolerance:
                errors, report.synchronized = {name: synced[name] for name in actual}, True
            else:
                report.agrees = False
                with contextlib.suppress(*RUN_ERRORS):  # a plugin may not run with inner tensors as outputs
                    stepped = SteppedComparison(model, open_ours, reference, feeds)
                    report.first_difference = stepped.first_difference(tolerance)
        report.errors = {name: max(error, report.errors.get(name, 0)) for name, error in errors.items()}
        if not report.agrees:
            break
    vacuous = [name for name, value in expected.items() if _has_no_finite_values(value)]
    if vacuous and report.agrees:
        warnings.warn(
            f"{vacuous[0]!r} holds no finite number, so it proves little; give real inputs", stacklevel=1
        )
    return RuntimeOutcome(report, source, reference, feeds, actual, has_cuda_flag(session, "use_float16"))


def _paired_runs(
    arguments: argparse.Namespace, session: gpurt.InferenceSession, theirs: ReferenceSession
) -> Iterator[tuple[Values, Values, Values]]:
    """Yields inputs with gpurt's outputs and the reference's: at size 1, larger, and replayed."""
    names = [each.name for each in session.get_outputs()]

    def outputs(run: Callable[..., Any], feeds: Values) -> Values:
        return without_unused_cache_slots(session, feeds, dict(zip(names, run(names, feeds), strict=True)))

    feeds, larger = make_feeds(session, arguments), make_feeds(session, arguments, SECOND_SIZE)
    with showing_shapes(feeds):
        actual = outputs(session.run, feeds)
    expected = outputs(theirs.run, feeds)
    yield feeds, actual, expected
    if shapes_of(larger) != shapes_of(feeds):
        try:
            feeds, expected = larger, outputs(theirs.run, larger)
        except ReferenceFailure:
            print_status(
                "Only sizes of 1 were checked, which hide some faults. Give others with --dim or --shape."
            )
        else:
            with showing_shapes(feeds):
                actual = outputs(session.run, feeds)
            yield feeds, actual, expected
    if main_provider(session) == CUDA:  # the second run captures a graph, and the third replays it
        session.run(names, feeds)
        yield feeds, outputs(session.run, feeds), expected


def print_report(report: RuntimeReport) -> None:
    print(f"{report.provider} against {report.against}, with a tolerance of {report.tolerance:.2g}")
    rows = (
        [name, error_metric.format_error(error), "agrees" if error <= report.tolerance else "DIFFERS"]
        for name, error in report.errors.items()
    )
    print_table([["output", "error", ""], *rows])
    if report.agrees:
        if report.synchronized:
            print("A near tie or a random draw went another way, so the reference followed gpurt there.")
        return
    print(printable(f"The inputs had the shapes {report.shapes}"))
    if node := report.first_difference:
        where = "{op_type} {name!r} (number {index} in the graph), which makes {outputs}".format(**node)
        print(printable(f"The first node that differs is {where}"))
        if node["op_type"] in ("Loop", "Scan"):
            print(f"The difference lies inside that loop. Past {MAX_ITERATIONS} iterations, it may be a tie.")
    else:
        print("No node is found at fault. --reduce FILE.onnx also finds faults that need several.")


def _has_no_finite_values(value: Any) -> bool:
    return isinstance(value, np.ndarray) and value.dtype.kind == "f" and not np.isfinite(value).any()


def half_dtypes_computed_in(model: onnx.ModelProto, session: gpurt.InferenceSession) -> set[DType]:
    """Returns the 16-bit dtypes that the model computes in. Weights only stored in one do not count."""
    graphs = list(all_graphs(model))
    nodes = [node for body in (*graphs, *model.functions) for node in body.node]
    operands = {name for node in nodes if node.op_type != "Cast" for name in node.input}
    types = {each.data_type for graph in graphs for each in graph.initializer if each.name in operands}
    for node in nodes:
        if operands.intersection(node.output):
            types |= {each.i if each.name == "to" else each.t.data_type for each in node.attribute}
    is_lowered = has_cuda_flag(session, "use_float16") or has_cuda_flag(session, "use_tf32")
    return {_HALVES[each] for each in types if each in _HALVES} | ({FLOAT16} if is_lowered else set())
