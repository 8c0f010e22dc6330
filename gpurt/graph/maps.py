"""Maps, which only `ai.onnx.ml` uses, and for which onnx-ir has no type.

A map is held as a 0-d array of objects, and a sequence of maps as a 1-D one. So each is declared as such a
tensor, whose denotation keeps the real type.
"""

import onnx
import onnx_ir as ir
from google.protobuf import text_format

_MARK = "holds "


def encode_as_tensors(graph: onnx.GraphProto) -> None:
    """Redeclares each map, or sequence of maps, as a string tensor whose denotation holds its type."""
    declared = {info.name for info in (*graph.output, *graph.value_info) if info.type.WhichOneof("value")}
    undeclared = {info.name: info for info in graph.output}
    for node in graph.node:
        if node.op_type == "ZipMap" and node.output and node.output[0] not in declared:
            info = undeclared.get(node.output[0]) or graph.value_info.add(name=node.output[0])
            info.type.CopyFrom(_zipmap_output_type(node))
    for info in (*graph.input, *graph.output, *graph.value_info):
        is_sequence = info.type.sequence_type.elem_type.HasField("map_type")
        if is_sequence or info.type.HasField("map_type"):
            denotation = _MARK + text_format.MessageToString(info.type, as_one_line=True)
            shape = [None] if is_sequence else []
            info.type.CopyFrom(onnx.helper.make_tensor_type_proto(onnx.TensorProto.STRING, shape))
            info.type.denotation = denotation


def restore(graph: onnx.GraphProto) -> None:
    """Gives back their map types to the values that `encode_as_tensors` redeclared."""
    for info in (*graph.input, *graph.output, *graph.value_info):
        if (real := _type_from_denotation(info.type.denotation)) is not None:
            info.type.CopyFrom(real)


def map_type(value: ir.Value) -> onnx.TypeProto | None:
    """Returns the ONNX type of a map or a sequence of maps, and None for any other value."""
    return _type_from_denotation(getattr(value.type, "denotation", None) or "")


def _type_from_denotation(denotation: str) -> onnx.TypeProto | None:
    if not denotation.startswith(_MARK):
        return None
    try:
        real: onnx.TypeProto = text_format.Parse(denotation.removeprefix(_MARK), onnx.TypeProto())
    except text_format.ParseError:
        return None
    return real


def _zipmap_output_type(node: onnx.NodeProto) -> onnx.TypeProto:
    has_strings = any(attribute.name == "classlabels_strings" for attribute in node.attribute)
    keys = onnx.TensorProto.STRING if has_strings else onnx.TensorProto.INT64
    values = onnx.helper.make_tensor_type_proto(onnx.TensorProto.FLOAT, None)
    return onnx.helper.make_sequence_type_proto(onnx.helper.make_map_type_proto(keys, values))
