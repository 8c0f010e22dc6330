"""Makes the bug report for outputs that differ from a reference runtime's or from a source model's."""

import argparse
import contextlib
import io
from dataclasses import replace

import numpy as np
import onnx
from onnx import helper, numpy_helper

from gpurt.cli.check.against_runtime import RuntimeOutcome, compare_with_runtime, errors_past_ties
from gpurt.cli.check.against_source import SourceOutcome, compare_with_source
from gpurt.cli.check.bug_report import BugReport, Excerpt
from gpurt.cli.check.encodings import Encoding
from gpurt.cli.check.model_graph import Values
from gpurt.cli.check.piece_runner import RUN_ERRORS, PieceRunner, changed, opener
from gpurt.cli.check.reducer import Reducer
from gpurt.cli.check.reference import ReferenceFailure
from gpurt.cli.error_metric import error_between
from gpurt.cli.plugins import BUILT_IN_PROVIDERS
from gpurt.cli.sizes import without_unused_cache_slots
from gpurt.cli.terminal import CUDA


def reduce_runtime_difference(arguments: argparse.Namespace, outcome: RuntimeOutcome) -> BugReport:
    report, model, reference = outcome.report, outcome.model, outcome.reference
    open_ours = opener(arguments, model)

    def differs(piece: onnx.ModelProto, feeds: Values) -> bool:
        names = [each.name for each in piece.graph.output]
        try:
            ours, expected = open_ours(piece), reference.open(piece).run(names, feeds)
            for _ in range(runs_to_replay(report.provider)):
                actual, wanted = (
                    without_unused_cache_slots(ours, feeds, dict(zip(names, results, strict=True)))
                    for results in (ours.run(names, feeds), expected)
                )
                if max(error_between(actual[name], wanted[name]) for name in names) > report.tolerance:
                    synced = errors_past_ties(piece, open_ours, reference, feeds, actual)
                    return not synced or max(synced.values()) > report.tolerance
        except (*RUN_ERRORS, ReferenceFailure):  # which is another fault than the one that is followed
            pass
        return False

    reducer = Reducer(model.read(), outcome.feeds, differs, [reference.open, open_ours])
    reducer.reduce()
    piece, feeds = reducer.graph.model, reducer.feeds
    expected = PieceRunner(piece, feeds, reference.open).evaluate(reducer.graph.outputs, feeds)
    given = changed(arguments, against=reference.name, tolerance=report.tolerance)
    return BugReport("check", with_provider(given, report.provider), Excerpt(piece, model), feeds, expected)


def reduce_source_difference(arguments: argparse.Namespace, outcome: SourceOutcome) -> BugReport | None:
    """Cuts the layer that adds the most error out of both models. Their inputs match by position."""
    pairing, comparison = outcome.pairing, outcome.comparison
    if not any(layer.added for layer in comparison.layers):
        return None
    layer, exact = comparison.layers[0], dict(pairing.source.runner.feeds)
    names, steps = comparison.names_read_by(layer), pairing.source.runner.walk()
    while not exact.keys() >= set(names):
        _, live = next(steps)
        exact |= {name: live[name] for name in names if name in live}
    ours, theirs = comparison.inputs_of(layer, exact)
    feeds = Values()
    for name, value in theirs.items():
        own_name = comparison.pairs.get(name, "")
        feeds |= {own_name: ours[own_name]} if own_name in ours else {f"{name}/source": value}
    piece = pairing.model.graph.extract(replace(layer.ours, inputs=tuple(feeds)), feeds)
    source_piece = pairing.source.graph.extract(replace(layer.theirs, inputs=tuple(theirs)), theirs)
    expected = pairing.source.runner.evaluate([layer.tensor], theirs)[layer.tensor]
    if (encoding := pairing.encodings[piece.graph.output[0].name]).scale is not None:
        _dequantize_output(piece, encoding)
    else:
        expected = encoding.encode(expected)
    tolerance = outcome.report.tolerance
    if layer.added <= tolerance:  # the outputs' error is the sum of many layers'
        tolerance = float(f"{layer.added / 2:.2g}")
    return BugReport(
        "check",
        with_provider(changed(arguments, tolerance=tolerance), outcome.report.provider),
        Excerpt(piece, outcome.model),
        feeds,
        {piece.graph.output[0].name: expected},
        Excerpt(source_piece, outcome.source),
    )


def still_differs(arguments: argparse.Namespace) -> bool:
    """Whether `gpurt check` finds a difference with these arguments."""
    compare = compare_with_runtime if isinstance(arguments.against, str) else compare_with_source
    with contextlib.redirect_stderr(io.StringIO()):  # its progress would repeat what has been said
        return not compare(arguments).report.agrees


def with_provider(arguments: argparse.Namespace, provider: str) -> argparse.Namespace:
    """Names the provider that ran, so that a machine without it does not quietly use another."""
    short = {name: short for short, name in BUILT_IN_PROVIDERS.items()}.get(provider, provider)
    return arguments if arguments.provider or arguments.option else changed(arguments, provider=short)


def runs_to_replay(provider: str) -> int:
    return 3 if provider == CUDA else 1  # the second run captures a graph, and the third replays it


def _dequantize_output(piece: onnx.ModelProto, encoding: Encoding) -> None:
    graph = piece.graph
    stored = graph.output[0].name
    scale, zero_point, result = (f"{stored}/{role}" for role in ("scale", "zero_point", "dequantized"))
    graph.initializer.append(numpy_helper.from_array(np.array(encoding.scale, np.float32), scale))
    graph.initializer.append(
        numpy_helper.from_array(np.array(encoding.zero_point).astype(encoding.dtype), zero_point)
    )
    domain = next((node.domain for node in graph.node if node.op_type == "QuantizeLinear"), "")
    graph.node.append(
        helper.make_node("DequantizeLinear", [stored, scale, zero_point], [result], domain=domain)
    )
    graph.output[0].CopyFrom(onnx.ValueInfoProto(name=result))
