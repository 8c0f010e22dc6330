"""The reference runtime of `gpurt check`, and the model edits that make onnxruntime exact."""

import argparse
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import onnx
from onnx import TensorProto, helper

import gpurt
from gpurt.cli.check.mixed_session import MixedSession, operators_used
from gpurt.cli.check.piece_runner import on_the_cpu, opener
from gpurt.cli.model_files import SourceModel, all_graphs
from gpurt.cli.plugins import load_plugins
from gpurt.cli.sessions import import_onnxruntime, session_options
from gpurt.cli.terminal import CPU, CommandError

# These change the outputs.
_OWN_KEYS = ("session.last_position_outputs", "session.sampled_output", "session.sampled_rows_output")
_STANDARD_DOMAINS = ("", "ai.onnx", "ai.onnx.ml", "com.microsoft")
_OUTPUT = -1
# For each integer GEMM, the positions of its 8-bit operands, each with that of its zero point.
_INTEGER_OPERANDS = {
    "MatMulInteger": {0: 2, 1: 3},
    "ConvInteger": {0: 2, 1: 3},
    "QLinearMatMul": {0: 2, 3: 5, _OUTPUT: 7},
    "QLinearConv": {0: 2, 3: 5, _OUTPUT: 7},
    "QGemm": {0: 2, 3: 5, _OUTPUT: 8},
    "MatMulIntegerToFloat": {0: 4, 1: 5},
    "DynamicQuantizeMatMul": {1: 3},
    "DynamicQuantizeLSTM": {1: 9, 2: 11},
    "QAttention": {1: 7},
}


class ReferenceFailure(CommandError):
    """The reference cannot load the model, or cannot run it on these inputs."""


class ReferenceRuntime:
    """onnxruntime's CPU provider with its optimisations off, or gpurt's numpy provider."""

    def __init__(
        self, arguments: argparse.Namespace, source: SourceModel, provider: str, asked: str | None
    ) -> None:
        self._arguments, self._source = arguments, source
        self._runtime = (asked != "numpy" and import_onnxruntime()) or gpurt
        self.name = "numpy" if self._runtime is gpurt else "onnxruntime"
        if self.name == "numpy" and asked != "numpy" and (asked or provider == CPU):
            raise CommandError("onnxruntime is not installed; `pip install onnxruntime` adds it")
        if self.name == "numpy" and provider == CPU:
            raise CommandError("that would compare numpy with itself; it takes a GPU, or onnxruntime")
        if self.name != "numpy" and (keys := [key for key, _ in arguments.config if key in _OWN_KEYS]):
            raise CommandError(
                f"onnxruntime does not support {keys[0]}; leave it out, or on a GPU use --against numpy"
            )

    def open(self, model: onnx.ModelProto) -> "ReferenceSession":
        """Opens a session on the source model, or on an edit of it."""
        if self.name == "onnxruntime" and (custom := self.custom_operators(model)):
            open_ours = opener(on_the_cpu(self._arguments), self._source)
            return ReferenceSession(self.name, MixedSession(model, custom, open_ours, self._open_whole))
        return ReferenceSession(self.name, self._open_whole(model))

    def custom_operators(self, model: onnx.ModelProto) -> list[str]:
        """Returns the plugins' operators that the model uses and onnxruntime does not have."""
        loaded = {name for plugin in load_plugins(self._arguments) for name in plugin.operators}
        used = loaded and loaded & operators_used(model.graph.node, model)
        return sorted(name for name in used if name.partition("::")[0] not in _STANDARD_DOMAINS)

    def _open_whole(self, model: onnx.ModelProto) -> Any:
        if self.name == "onnxruntime":
            model = _exact_in_onnxruntime(model)
        options = session_options(self._arguments, self._runtime, self._source.config_for_bytes)
        options.log_severity_level = 4
        options.graph_optimization_level = self._runtime.GraphOptimizationLevel.ORT_DISABLE_ALL
        is_compiled = any(node.op_type == "EPContext" for node in model.graph.node)
        with _reporting_failures(
            self.name, "; check the model that it was compiled from" if is_compiled else ""
        ):
            return self._runtime.InferenceSession(model.SerializeToString(), options, [CPU])


@dataclass(frozen=True)
class ReferenceSession:
    runtime: str
    session: Any

    def run(self, names: Sequence[str], feeds: Mapping[str, Any]) -> list[Any]:
        with _reporting_failures(self.runtime):
            return list(self.session.run(names, feeds))


@contextmanager
def _reporting_failures(runtime: str, cure: str = "") -> Iterator[None]:
    try:
        yield
    except ReferenceFailure:
        raise
    except Exception as error:  # onnxruntime's have no common base
        raise ReferenceFailure(f"{runtime} cannot run this: {error}{cure}") from None


def _exact_in_onnxruntime(source: onnx.ModelProto) -> onnx.ModelProto:
    """Returns a copy on which onnxruntime neither rounds activations to 8 bits nor saturates on int8."""
    model = onnx.ModelProto()
    model.CopyFrom(source)
    graphs = list(all_graphs(model))
    signed = {t.name for graph in graphs for t in graph.initializer if t.data_type == TensorProto.INT8}
    signed |= {each.name for each in model.graph.input if each.type.tensor_type.elem_type == TensorProto.INT8}
    for graph in graphs:
        for node in graph.node:
            for attribute in node.attribute:
                if attribute.name == "accuracy_level":
                    attribute.i = 0
        for node in [node for node in graph.node if node.op_type in _INTEGER_OPERANDS]:
            _make_unsigned(graph, node, signed)
    return model


def _make_unsigned(graph: onnx.GraphProto, node: onnx.NodeProto, signed: set[str]) -> None:
    """Adds 128 to each int8 operand and its zero point. Without VNNI, only uint8 pairs are summed exactly."""
    prefix, place = f"{node.output[0]}/unsigned", list(graph.node).index(node)
    before: list[onnx.NodeProto] = []
    after: list[onnx.NodeProto] = []
    for operand, zero_point in _INTEGER_OPERANDS[node.op_type].items():
        names = dict(enumerate(node.input))
        if not signed & {names.get(operand), names.get(zero_point)}:
            continue
        shifted, shifted_zero = f"{prefix}/{operand}", f"{prefix}/{zero_point}"
        if operand == _OUTPUT:
            after += _shift_nodes(shifted, node.output[0], -128)
            node.output[0] = shifted
        else:
            before += _shift_nodes(names[operand], shifted, 128)
            node.input[operand] = shifted
        if names.get(zero_point):
            before += _shift_nodes(names[zero_point], shifted_zero, 128)
        else:
            before.append(_constant(shifted_zero, TensorProto.UINT8, 128))
            node.input.extend([""] * (zero_point + 1 - len(node.input)))
        node.input[zero_point] = shifted_zero
    for position, nodes in ((place + 1, after), (place, before)):
        for each in reversed(nodes):
            graph.node.insert(position, each)


def _shift_nodes(source: str, result: str, amount: int) -> list[onnx.NodeProto]:
    """Returns the nodes that convert int8 to uint8 by adding 128, or back by subtracting it."""
    wide, addend, total = (f"{result}/{step}" for step in ("wide", "addend", "total"))
    return [
        helper.make_node("Cast", [source], [wide], to=TensorProto.INT32),
        _constant(addend, TensorProto.INT32, amount),
        helper.make_node("Add", [wide, addend], [total]),
        helper.make_node("Cast", [total], [result], to=TensorProto.UINT8 if amount > 0 else TensorProto.INT8),
    ]


def _constant(name: str, data_type: int, value: int) -> onnx.NodeProto:
    return helper.make_node("Constant", [], [name], value=helper.make_tensor(name, data_type, [], [value]))
