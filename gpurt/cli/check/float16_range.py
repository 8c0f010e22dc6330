"""Finds the tensors that come near float16's limit, or would once the model is converted."""

import math
from dataclasses import dataclass

import onnx
from onnx import TensorProto, helper, numpy_helper

from gpurt.cli.check.piece_runner import PieceRunner
from gpurt.cli.check.survey import Survey
from gpurt.cli.model_files import all_graphs
from gpurt.dtypes import FLOAT16, FLOAT32

FLOAT16_MAX = 65504
_NEAR = FLOAT16_MAX / 2  # other inputs may well double a peak
_TYPE_ATTRIBUTES = ("to", "dtype", "output_dtype")


@dataclass(frozen=True)
class LargeTensor:
    tensor: str
    name: str  # of its node, or empty for an input
    op_type: str
    dtype: str
    peak: float  # as float32 computes it


def large_tensors(survey: Survey) -> list[LargeTensor]:
    """Returns, in execution order, the tensors that reach half of float16's range.

    They are the float16 ones, or in a model that has none, the float32 ones.
    """
    dtype = FLOAT16 if any(each.dtype == FLOAT16 for each in survey.tensors.values()) else FLOAT32
    names = [name for name, each in survey.tensors.items() if each.dtype == dtype]
    exact = survey
    if dtype == FLOAT16 and any(survey.tensors[name].peak == math.inf for name in names):
        exact = Survey(_in_float32(survey.runner))  # which sees how far past the limit, and what follows
    rows = []
    for name in names:
        if _NEAR <= (peak := exact.tensors[name].peak) < math.inf:
            node = survey.graph.producer(name) or onnx.NodeProto(op_type="input")
            rows.append(LargeTensor(name, node.name, node.op_type, dtype.name, peak))
    return rows


def nodes_to_keep_in_float32(survey: Survey, large: list[LargeTensor]) -> list[onnx.NodeProto]:
    """Returns the nodes that make or read these tensors, which must all be float32 for them to be."""
    graph = survey.graph
    positions = {graph.producers[each.tensor] for each in large if each.tensor in graph.producers}
    positions.update(at for each in large for at in graph.readers[each.tensor])
    return [graph.nodes[at] for at in sorted(positions)]


def _in_float32(runner: PieceRunner) -> PieceRunner:
    """Returns a runner of a copy of the model that has float32 wherever it had float16."""
    model = onnx.ModelProto()
    model.CopyFrom(runner.graph.model)
    for graph in list(all_graphs(model)):
        _widen(graph)
    feeds = {
        name: value.astype(FLOAT32) if getattr(value, "dtype", None) == FLOAT16 else value
        for name, value in runner.feeds.items()
    }
    return PieceRunner(model, feeds, runner.open_model)


def _widen(graph: onnx.GraphProto) -> None:
    del graph.value_info[:]
    for each in (*graph.input, *graph.output):
        if each.type.tensor_type.elem_type == TensorProto.FLOAT16:
            each.type.tensor_type.elem_type = TensorProto.FLOAT
    for node in graph.node:
        for attribute in node.attribute:
            if attribute.name in _TYPE_ATTRIBUTES and attribute.i == TensorProto.FLOAT16:
                attribute.i = TensorProto.FLOAT
            elif attribute.t.data_type == TensorProto.FLOAT16 and not attribute.t.external_data:
                attribute.t.CopyFrom(
                    numpy_helper.from_array(numpy_helper.to_array(attribute.t).astype(FLOAT32))
                )
    for weight in graph.initializer:
        if weight.data_type == TensorProto.FLOAT16:  # a node converts it, so it may stay on disk
            name, weight.name = weight.name, f"{weight.name}/float16"
            graph.node.insert(0, helper.make_node("Cast", [weight.name], [name], to=TensorProto.FLOAT))
