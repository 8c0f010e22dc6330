"""Compares a quantized or converted model with its source, ranks its layers, and says which to leave out."""

import argparse
import math
import re
import warnings
from dataclasses import dataclass, field

import numpy as np
import onnx

import gpurt
from gpurt import dtypes
from gpurt.cli.check import advice
from gpurt.cli.check.added_error import MOST_LAYERS, Layer, LayerComparison
from gpurt.cli.check.against_runtime import SECOND_SIZE, half_dtypes_computed_in
from gpurt.cli.check.model_graph import ModelGraph, Values
from gpurt.cli.check.model_pair import pair_models
from gpurt.cli.check.pairing import TensorPairing
from gpurt.cli.check.piece_runner import RUN_ERRORS
from gpurt.cli.check.value_report import ValueReport, keyword_argument, names_of, report_values
from gpurt.cli.feeds import make_feeds, shapes_of, showing_shapes
from gpurt.cli.model_files import SourceModel, all_graphs, source_model, source_model_for
from gpurt.cli.sessions import has_cuda_flag, main_provider, open_session
from gpurt.cli.terminal import CPU, print_status, print_table, printable

_TOLERANCES = {"float32": 0.001, "float16": 0.02, "bfloat16": 0.05, "quantized": 0.1}
_QUANTIZED = re.compile("Quantize|QLinear|Integer|NBits|Bnb4|QGemm|QMoE|QAttention|Float8")


@dataclass(frozen=True)
class LayerRow:
    tensor: str
    name: str  # of the source's node that does most of the layer's work
    op_type: str
    nodes: list[str]
    added: float
    total: float
    output_error: float | None


@dataclass
class SourceReport:
    provider: str
    against: str
    precision: str
    tolerance: float
    shapes: dict[str, list[int]]
    errors: dict[str, float]
    agrees: bool
    layers: list[LayerRow]
    nodes_to_exclude: list[str] = field(default_factory=list)


@dataclass(frozen=True)
class SourceOutcome:
    report: SourceReport
    values: ValueReport
    model: SourceModel
    source: SourceModel
    pairing: TensorPairing
    comparison: LayerComparison


def compare_with_source(arguments: argparse.Namespace) -> SourceOutcome:
    session = open_session(arguments)
    model, provider = source_model(arguments.model, session), main_provider(session)
    source = source_model_for(arguments.against, [CPU, *session.get_providers()])
    precision = _precision(model.read(), session)
    if precision == "float32" and _is_quantized(source.read()):
        warnings.warn(
            f"the source {arguments.against} is quantized, and the model is not; swap them to find the "
            "layers that quantize badly",
            stacklevel=1,
        )
    feeds, outputs = _run_whole(arguments, session)
    uses_float16 = has_cuda_flag(session, "use_float16")
    del session  # from here on, only some layers' weights are in memory
    print_status("Comparing the models layer by layer...")
    pairing, output_names = pair_models(arguments, model, source, feeds, uses_float16)
    comparison = LayerComparison(pairing)
    errors = comparison.output_errors(
        {name: _in_source_form(pairing, name, ours, outputs[ours]) for name, ours in output_names.items()}
    )
    tolerance = _TOLERANCES[precision] if arguments.tolerance is None else arguments.tolerance
    rows = [_row(pairing, layer) for layer in comparison.layers]
    agrees = max(errors.values()) <= tolerance
    report = SourceReport(
        provider,
        str(arguments.against),
        precision,
        tolerance,
        shapes_of(feeds),
        errors,
        agrees,
        rows,
    )
    culprits = advice.worst_layers(comparison.layers, max(errors.values()))
    if precision == "quantized":
        report.nodes_to_exclude = advice.nodes_to_exclude(pairing, comparison, culprits)
    values = report_values(pairing.model, outputs)
    if not any(each.dtype == dtypes.FLOAT16 for each in pairing.model.tensors.values()):
        values = ValueReport(values.first_non_finite)
    elif precision == "float16" and not agrees:
        values.node_block_list = advice.node_block_list(pairing, values.node_block_list, culprits)
    elif values.float16_range:
        values.node_block_list = advice.node_block_list(pairing, values.node_block_list, [])
    return SourceOutcome(report, values, model, source, pairing, comparison)


def print_report(report: SourceReport, has_random_inputs: bool) -> None:
    subject = printable(f"A {report.precision} model against {report.against}")
    print(f"{subject}, with a tolerance of {report.tolerance:.2g}")
    errors = sorted(report.errors.items(), key=lambda pair: -pair[1])[:MOST_LAYERS]
    rows = ([name, _format(x), "agrees" if x <= report.tolerance else "DIFFERS"] for name, x in errors)
    print_table([["output", "error", ""], *rows])
    if len(errors) < len(report.errors):
        print(f"The other {len(report.errors) - len(errors)} outputs are closer.")
    if worst := [row for row in report.layers[:MOST_LAYERS] if row.added]:
        print(f"\nThe layers that add the most error, of {len(report.layers)}:")
        cells = (
            [*map(_format, (row.added, row.total, row.output_error)), row.op_type, row.name or row.tensor]
            for row in worst
        )
        print_table([["added", "total", "at outputs", "operator", "node"], *cells])
    if report.nodes_to_exclude:
        print("To leave the worst in float, quantize the source again, adding")
        print(f"  {keyword_argument('nodes_to_exclude', report.nodes_to_exclude)}")
    elif report.precision == "quantized" and not report.agrees:
        if worst and not worst[0].name:
            print("Give the source's nodes names, so that a quantizer can be told to exclude the worst.")
        else:
            print("No layer stands out. Try per_channel=True, a smaller block_size or more bits.")
    if has_random_inputs:
        print("Some inputs were random, and errors depend on the data; give real ones with -i.")


def _run_whole(arguments: argparse.Namespace, session: gpurt.InferenceSession) -> tuple[Values, Values]:
    """Returns inputs and the model's outputs, with sizes above 1 if the model takes them."""
    feeds = make_feeds(session, arguments, SECOND_SIZE)
    try:
        results = session.run(None, feeds)
    except RUN_ERRORS:
        with showing_shapes(feeds := make_feeds(session, arguments)):
            results = session.run(None, feeds)
    return feeds, dict(zip((each.name for each in session.get_outputs()), results, strict=True))


def _in_source_form(pairing: TensorPairing, name: str, own_name: str, output: object) -> object:
    expected = pairing.source.outputs[name]
    if own_name in pairing.encodings and isinstance(expected, np.ndarray):
        return pairing.encodings[own_name].decode(output, dtypes.widened(expected.dtype))
    return output


def _is_quantized(model: onnx.ModelProto) -> bool:
    return any(_QUANTIZED.search(node.op_type) for graph in all_graphs(model) for node in graph.node)


def _precision(model: onnx.ModelProto, session: gpurt.InferenceSession) -> str:
    """Returns the coarsest form in which the model holds its numbers."""
    if _is_quantized(model):
        return "quantized"
    halves = {each.name for each in half_dtypes_computed_in(model, session)}
    halves |= {each.type.removeprefix("tensor(").removesuffix(")") for each in session.get_inputs()}
    return next((name for name in ("bfloat16", "float16") if name in halves), "float32")


def _row(pairing: TensorPairing, layer: Layer) -> LayerRow:
    graph, nodes = pairing.source.graph, advice.float_nodes(pairing, layer)
    main = max(
        [graph.nodes[graph.producers[layer.tensor]], *reversed(nodes)],
        key=lambda node: _weight_size(graph, node),
    )
    return LayerRow(
        layer.tensor, main.name, main.op_type, names_of(nodes), layer.added, layer.total, layer.output_error
    )


def _weight_size(graph: ModelGraph, node: onnx.NodeProto) -> int:
    return sum(math.prod(graph.weights[name].dims) for name in node.input if name in graph.weights)


def _format(error: float | None) -> str:
    return "" if error is None else f"{error:.2g}"
