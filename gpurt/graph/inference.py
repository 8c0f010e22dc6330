"""ONNX's type and shape inference, one node at a time."""

from collections.abc import Mapping, MutableMapping
from typing import TypeAlias

import onnx
import onnx_ir as ir
from google.protobuf.message import Error as ProtobufError

from gpurt.dtypes import NDArray
from gpurt.graph import scopes, serialization, weights

KnownTypes: TypeAlias = MutableMapping[ir.Value, onnx.TypeProto]

_SHAPE_SIZED = 64  # larger constants cannot be the shapes or axes that inference reads
# What ONNX, onnx-ir and protobuf raise for a node that they cannot make sense of.
INFERENCE_ERRORS = (
    onnx.shape_inference.InferenceError,
    onnx.checker.ValidationError,
    ProtobufError,
    RuntimeError,
    ValueError,
)


def tensor_type(code: int, shape: tuple[int | str | None, ...] | None) -> onnx.TypeProto:
    return onnx.helper.make_tensor_type_proto(code, shape)


def infer_outputs(
    node: ir.Node, opsets: Mapping[str, int], known: KnownTypes, constants: Mapping[ir.Value, NDArray]
) -> None:
    """Adds the types of the node's outputs to `known`, if ONNX can infer them."""
    inputs = {value.name or "": value for value in node.inputs if value is not None}
    opset = opsets.get(node.domain, 0)
    small = {name: constants[value] for name, value in inputs.items() if value in constants}
    types = {name: known[value] for name, value in inputs.items() if value in known}
    types |= {
        name: tensor_type(onnx.helper.np_dtype_to_tensor_dtype(a.dtype), a.shape) for name, a in small.items()
    }
    if len(types) < len(inputs) or not onnx.defs.has(node.op_type, opset, node.domain):
        return
    try:
        inferred = onnx.shape_inference.infer_node_outputs(
            onnx.defs.get_schema(node.op_type, opset, node.domain),
            _without_weights(node),
            types,
            {name: onnx.numpy_helper.from_array(a) for name, a in small.items() if a.size <= _SHAPE_SIZED},
            opset_imports=[onnx.helper.make_opsetid(*each) for each in opsets.items()],
        )
    except INFERENCE_ERRORS:
        return  # whoever runs the node says what is wrong with it
    known.update({value: inferred[value.name] for value in node.outputs if value.name in inferred})


def _without_weights(node: ir.Node) -> onnx.NodeProto:
    """Serializes a node without its subgraphs' large weights, since inference needs only types."""
    if not list(scopes.subgraphs(node)):
        return ir.serde.serialize_node(node)

    def leave_out(_: ir.Value, array: NDArray) -> weights.ExternalLocation | None:
        return weights.ExternalLocation("", 0, 0) if array.size > _SHAPE_SIZED else None

    proto: onnx.NodeProto = serialization.serialize([node], [], [], {}, {}, leave_out).graph.node[0]
    return proto


def shape_of(known: KnownTypes, value: ir.Value) -> tuple[int | None, ...] | None:
    if value not in known or not known[value].tensor_type.HasField("shape"):
        return None
    dims = known[value].tensor_type.shape.dim
    return tuple(dim.dim_value if dim.HasField("dim_value") else None for dim in dims)
