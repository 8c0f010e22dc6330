"""Type and shape inference for a whole model, which annotates its values.

ONNX gets one node at a time, so that each result can be checked. Given a whole graph, it lets forty Gather
nodes double a rank forty times.
"""

import contextlib
from collections.abc import Mapping

import onnx
import onnx_ir as ir

from gpurt.graph import inference, limits, scopes
from gpurt.graph.nodes import describe_node, is_constant

_SHAPE_SIZED = 1000  # bytes; larger constants cannot be the shapes or axes that inference reads


def infer_types_and_shapes(model: ir.Model) -> None:
    _ShapeInference(model.opset_imports).walk(model.graph)


class _ShapeInference:
    """Runs ONNX's inference node by node, and caches the results for identical nodes."""

    def __init__(self, opsets: Mapping[str, int]) -> None:
        self._template = onnx.ModelProto(ir_version=onnx.IR_VERSION)
        self._template.opset_import.extend(onnx.helper.make_opsetid(*each) for each in opsets.items())
        self._types: dict[ir.Value, onnx.TypeProto] = {}
        self._small: dict[ir.Value, ir.TensorProtocol] = {}
        self._cache: dict[bytes, onnx.GraphProto] = {}  # most nodes repeat one of an earlier layer

    def walk(self, graph: ir.Graph) -> None:
        """Infers and records the types of a graph's values, and checks their ranks."""
        for value in graph.initializers.values():
            if value.const_value is not None:
                self._note_constant(value, value.const_value)
        for value in (*graph.inputs, *graph.initializers.values()):
            limits.check(f"the rank of {value.name!r}", len(value.shape or ()), limits.MAX_RANK)
        for node in graph:
            # Whoever runs a node says what is wrong with it.
            with contextlib.suppress(*inference.INFERENCE_ERRORS):
                self._infer(node)
            for value in node.outputs:
                if (rank := len(value.shape or ())) > limits.MAX_RANK:
                    limits.check(f"{describe_node(node)}: the rank of {value.name!r}", rank, limits.MAX_RANK)

    def _note_constant(self, value: ir.Value, tensor: ir.TensorProtocol) -> None:
        """Types a constant, and keeps its data if it is small enough to be a shape."""
        if not value.is_graph_input() or value.type is None:
            value.dtype, value.shape = tensor.dtype, ir.Shape(tensor.shape.numpy())
        if tensor.dtype not in (ir.DataType.STRING, ir.DataType.UNDEFINED) and tensor.nbytes <= _SHAPE_SIZED:
            self._small[value] = tensor

    def _infer(self, node: ir.Node) -> None:
        if is_constant(node) and len(node.outputs) == 1:
            attribute = node.attributes.get("value")
            if attribute is not None and attribute.type == ir.AttributeType.TENSOR:
                return self._note_constant(node.outputs[0], attribute.value)
            for name, kind in (("value_int", ir.AttributeType.INT), ("value_ints", ir.AttributeType.INTS)):
                if name in node.attributes and node.attributes[name].type == kind:
                    integers = ir.tensor(node.attributes[name].value, ir.DataType.INT64)
                    return self._note_constant(node.outputs[0], integers)
        if any(True for _ in scopes.subgraphs(node)):
            # A first pass gives the types of the subgraphs' inputs, from which follow those of their outputs.
            for attribute in self._infer_alone(node).node[0].attribute:
                if attribute.type == onnx.AttributeProto.GRAPH:
                    body = node.attributes[attribute.name].as_graph()
                    for value, info in zip(body.inputs, attribute.g.input, strict=True):
                        self._record_type(value, info.type)
            for graph in scopes.subgraphs(node):
                self.walk(graph)
        if onnx.defs.has(node.op_type, node.domain):
            for value, info in zip(node.outputs, self._infer_alone(node).value_info, strict=False):
                self._record_type(value, info.type)

    def _infer_alone(self, node: ir.Node) -> onnx.GraphProto:
        """Runs inference on the node as a graph of its own. Its subgraphs keep only their signatures."""
        model = onnx.ModelProto()
        model.CopyFrom(self._template)
        graph = model.graph
        call = graph.node.add(op_type=node.op_type, domain=node.domain)
        for index, value in enumerate(node.inputs):
            call.input.append(name := "" if value is None else f"x{index}")
            if value in self._small:
                ir.serde.serialize_tensor_into(tensor := graph.initializer.add(), self._small[value])
                tensor.name = name
            elif value is not None:
                graph.input.add(name=name, type=self._type_of(value))
        for index, value in enumerate(node.outputs):
            call.output.append(f"y{index}" if value.name else "")
            graph.value_info.add(name=f"y{index}", type=self._type_of(value))
        for attribute in node.attributes.values():
            if attribute.type == ir.AttributeType.GRAPH:
                signature = self._signature_of(attribute.as_graph())
                call.attribute.add(name=attribute.name, type="GRAPH", g=signature)
            elif attribute.type != ir.AttributeType.GRAPHS:
                ir.serde.serialize_attribute_into(call.attribute.add(), attribute)
        key = model.SerializeToString()
        if key not in self._cache:
            self._cache[key] = onnx.shape_inference.infer_shapes(key).graph
        return self._cache[key]

    def _signature_of(self, graph: ir.Graph) -> onnx.GraphProto:
        outline = onnx.GraphProto()
        for index, value in enumerate(graph.inputs):
            outline.input.add(name=f"argument {index}", type=self._type_of(value))
        for index, value in enumerate(graph.outputs):
            outline.output.add(name=f"result {index}", type=self._type_of(value))
        return outline

    def _type_of(self, value: ir.Value) -> onnx.TypeProto | None:
        if value not in self._types and value.type is not None:
            self._types[value] = ir.serde.serialize_value(value).type
        return self._types.get(value)

    def _record_type(self, value: ir.Value, inferred: onnx.TypeProto) -> None:
        if not inferred.WhichOneof("value") or inferred == self._types.get(value):
            return
        tensor = inferred
        while (kind := tensor.WhichOneof("value")) in ("sequence_type", "optional_type"):
            tensor = getattr(tensor, str(kind)).elem_type
        for dim in tensor.tensor_type.shape.dim:
            if dim.dim_param.startswith("unk__"):  # invented afresh for each node, so they would collide
                dim.Clear()
        if (known := ir.serde.deserialize_type_proto_for_type(inferred)) is not None:
            value.type, value.shape = known, ir.serde.deserialize_type_proto_for_shape(inferred)
            self._types[value] = inferred
