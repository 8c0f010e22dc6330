"""Writes some of a model's nodes as a model of their own, with each weight stored as the caller decides."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import TypeAlias

import numpy as np
import onnx
import onnx_ir as ir

from gpurt import dtypes
from gpurt.dtypes import NDArray
from gpurt.graph import weights

# Returns the location of a weight's bytes, or None to keep them in the model.
WeightStore: TypeAlias = Callable[[ir.Value, NDArray], weights.ExternalLocation | None]


def serialize(
    nodes: Sequence[ir.Node],
    inputs: Iterable[ir.Value],
    outputs: Iterable[ir.Value],
    constants: Mapping[ir.Value, NDArray],
    opsets: Mapping[str, int],
    store: WeightStore,
) -> onnx.ModelProto:
    """Returns the nodes as a model. The constants that they or the outputs use become initializers."""
    inputs, outputs = list(inputs), list(outputs)
    writer = _ProtoWriter(constants, store)
    model = onnx.ModelProto(ir_version=onnx.IR_VERSION)
    model.opset_import.extend(onnx.helper.make_opsetid(*each) for each in opsets.items())
    writer.add_nodes(model.graph, nodes, outputs)

    for value in dict.fromkeys([*used_values(nodes), *inputs, *outputs]):
        if value in constants and value not in writer.written:
            model.graph.initializer.append(writer.tensor(value, constants[value]))
    model.graph.name = "subgraph"
    model.graph.input.extend(map(ir.serde.serialize_value, inputs))
    model.graph.output.extend(map(ir.serde.serialize_value, outputs))
    return model


def used_values(nodes: Iterable[ir.Node]) -> list[ir.Value]:
    """Returns the values that the nodes read, at any depth of their subgraphs."""
    found = []
    for node in nodes:
        found += [value for value in node.inputs if value is not None]
        for graph in _subgraphs(node).values():
            found += [*used_values(graph), *graph.outputs]
    return found


def raw_bytes(array: NDArray) -> memoryview:
    """Returns an array's bytes as ONNX stores them. Only sub-byte types, which are packed, are copied."""
    tensor = ir.Tensor(array, ir.DataType(dtypes.to_onnx(array.dtype)))
    if tensor.dtype.bitwidth < 8:
        return memoryview(tensor.tobytes())
    return np.ascontiguousarray(array).reshape(-1).view(np.uint8).data


def _subgraphs(node: ir.Node) -> dict[str, ir.Graph]:
    attributes = node.attributes.values()
    return {each.name: each.as_graph() for each in attributes if each.type == ir.AttributeType.GRAPH}


class _ProtoWriter:
    """Serializes nodes, subgraphs and weights, asking `store` where each weight's bytes go."""

    def __init__(self, constants: Mapping[ir.Value, NDArray], store: WeightStore) -> None:
        self._constants, self._store = constants, store
        self.written: set[ir.Value] = set()

    def add_nodes(self, into: onnx.GraphProto, nodes: Iterable[ir.Node], outputs: Sequence[ir.Value]) -> None:
        for node in nodes:
            into.node.append(self._serialize_node(node))
            typed = (value for value in node.outputs if value.name and value.type and value not in outputs)
            into.value_info.extend(map(ir.serde.serialize_value, typed))

    def tensor(self, value: ir.Value, array: NDArray) -> onnx.TensorProto:
        self.written.add(value)
        place = None if array.dtype == dtypes.STRING or not array.size else self._store(value, array)
        if place is None:
            return onnx.numpy_helper.from_array(array, value.name)
        tensor = onnx.TensorProto(name=value.name, dims=array.shape, data_type=dtypes.to_onnx(array.dtype))
        tensor.data_location = onnx.TensorProto.EXTERNAL
        for key in ("location", "offset", "length"):
            tensor.external_data.add(key=key, value=str(getattr(place, key)))
        return tensor

    def _serialize_node(self, node: ir.Node) -> onnx.NodeProto:
        inputs = ["" if value is None else value.name or "" for value in node.inputs]
        outputs = [value.name or "" for value in node.outputs]
        proto = onnx.helper.make_node(node.op_type, inputs, outputs, name=node.name, domain=node.domain)
        subgraphs = _subgraphs(node)
        for name, attribute in node.attributes.items():
            if name in subgraphs:
                graph = proto.attribute.add(name=name, type=onnx.AttributeProto.GRAPH).g
                self._serialize_graph_into(graph, subgraphs[name])
            elif node.op_type == "Constant" and attribute.type == ir.AttributeType.TENSOR:
                tensor = self.tensor(node.outputs[0], weights.to_array(attribute.as_tensor()))
                proto.attribute.append(onnx.helper.make_attribute(name, tensor))
            elif isinstance(attribute.value, bytes):  # onnx-ir has no such attribute
                proto.attribute.append(onnx.helper.make_attribute(name, attribute.value))
            else:
                proto.attribute.append(ir.serde.serialize_attribute(attribute))
        if node.op_type == "Constant":
            self.written.update(node.outputs)
        return proto

    def _serialize_graph_into(self, into: onnx.GraphProto, graph: ir.Graph) -> None:
        into.name = graph.name or "body"
        into.input.extend(map(ir.serde.serialize_value, graph.inputs))
        into.output.extend(map(ir.serde.serialize_value, graph.outputs))
        for value in graph.initializers.values():
            stored = value.const_value
            array = self._constants[value] if stored is None else weights.to_array(stored)
            into.initializer.append(self.tensor(value, array))
        self.add_nodes(into, graph, graph.outputs)
