"""Infers the dtypes of a graph's values, past the operators that ONNX does not know.

Custom kernels and plugins choose nodes by dtype, so every value that can have one needs it.
"""

from typing import TypeAlias

import onnx
import onnx_ir as ir

from gpurt import dtypes, errors
from gpurt.ep.custom_schemas import OperatorDefinition
from gpurt.graph import PreparedGraph, declared_shape, describe_node, inference
from gpurt.runtime.custom.catalog import CustomOpCatalog, NodeInfo
from gpurt.runtime.custom.kernel import shape_matches

_FLOAT = ir.DataType.FLOAT
# The index of an input whose type an output has, or the type itself; in a list, the first that exists.
_Source: TypeAlias = int | ir.DataType | list[int | ir.DataType]
# Outputs of onnxruntime's own operators. Every other operator's outputs have the type of its first input.
_CONTRIB_OUTPUTS: dict[str, tuple[_Source, ...]] = {
    "BiasDropout": (0, ir.DataType.BOOL),
    "DequantizeLinear": (1,),
    "EmbedLayerNormalization": (2, 0, 2),
    "GatedDeltaNet": (0, _FLOAT, _FLOAT),
    "GatherBlockQuantized": (2,),
    "GemmaRotaryEmbedding": (1, 1),
    "GroupQueryAttention": (0, [3, 0], [4, 0], 0),
    "LinearAttention": (0, [3, 0]),
    "MatMulInteger16": (ir.DataType.INT32,),
    "MatMulIntegerToFloat": (2,),
    "PagedAttention": (0, 3, 4),
    "QAttention": (2, 2),
    "QEmbedLayerNormalization": (_FLOAT, 0),
    "QGemm": ([8, _FLOAT],),
    "QLinearConcat": (1,),
    "QLinearConv": (7,),
    "QLinearWhere": (1,),
    "QuantizeLinear": ([2, ir.DataType.UINT8],),
    "RemovePadding": (0, 1, 1, 1),
    "SimplifiedLayerNormalization": (1, _FLOAT),
    "SkipLayerNormalization": (0, _FLOAT, _FLOAT, 0),
    "SkipSimplifiedLayerNormalization": (0, _FLOAT, _FLOAT, 0),
    "Unique": (0, ir.DataType.INT64, ir.DataType.INT64),
}
_QUANTIZED_CACHES: dict[int | None, ir.DataType] = {8: ir.DataType.INT8, 4: ir.DataType.UINT8}  # by bit width


def complete_types(model: PreparedGraph, catalog: CustomOpCatalog) -> None:
    """Sets the missing dtypes of the model's values, and checks custom nodes against their schemas."""
    opsets = model.onnx.opset_imports
    for value, constant in model.constants.items():
        value.dtype = value.dtype or ir.DataType(dtypes.to_onnx(constant.dtype))
    for node in model.nodes:
        if node.domain not in opsets and (version := catalog.newest_version(node.domain)):
            opsets[node.domain] = version  # as in onnxruntime
        if definition := catalog.custom_definition(node, opsets):
            try:
                _infer_custom(node, definition, model, catalog)
            except errors.InvalidGraph as error:
                raise errors.InvalidGraph(f"{describe_node(node)}: {error}") from None
        elif any(value.name and value.type is None for value in node.outputs):
            # Some of onnxruntime's own are in the default domain.
            is_contrib = node.domain == "com.microsoft" or not (node.domain or onnx.defs.has(node.op_type))
            _infer_contrib(node) if is_contrib else _infer_standard(node, model)


def _infer_custom(
    node: ir.Node, definition: OperatorDefinition, model: PreparedGraph, catalog: CustomOpCatalog
) -> None:
    """Checks a custom node against its schema, and sets its outputs' dtypes and shapes."""
    schema = definition.schema
    node_info = NodeInfo.of(node, model.constants, schema)
    present = [[each is not None for each in side] for side in (node_info.inputs, node_info.outputs)]
    schema.check_node(present[0], present[1], node_info.attributes)
    types = node_info.infer_types(definition)
    schema.bind_labels(node_info.input_types, types)
    for value, declared, dtype in zip(node.outputs, node_info.output_types, types, strict=True):
        if dtype is not None and declared is not None and dtype != declared:
            raise errors.InvalidGraph(
                f"{value.name!r} is declared {declared}, but the operator returns {dtype}"
            )
        if dtype is not None:
            value.dtype = ir.DataType(dtypes.to_onnx(dtype))
    # The inferrer may read a constant CPU input, and only a run gives one that is not a weight.
    on_host = {
        index
        for kernel in catalog.kernels_for_operator(node)
        for index in kernel.required_constant_cpu_inputs
    }
    reads_values = any(
        each and each.constant is None for index, each in enumerate(node_info.inputs) if index in on_host
    )
    if definition.shape_inferrer is not None and node_info.has_fixed_shapes and not reads_values:
        shapes = node_info.infer_shapes(
            definition.shape_inferrer, node_info.fixed_shapes, node_info.constants
        )
        for value, shape in zip(node.outputs, shapes, strict=True):
            if shape is not None and not shape_matches(shape, declared_shape(value)):
                raise errors.InvalidGraph(
                    f"{value.name!r} is declared {value.shape}, but the operator returns {list(shape)}"
                )
            if shape is not None and (None not in shape or value.shape is None):
                value.shape = ir.Shape(shape)


def _infer_contrib(node: ir.Node) -> None:
    """Sets the output dtypes of one of onnxruntime's contrib operators."""
    sources = _CONTRIB_OUTPUTS.get(node.op_type, (0,) * len(node.outputs))
    if cache := _QUANTIZED_CACHES.get(node.attributes.get_int("kv_cache_bit_width")):
        sources = (0, [3, cache], [4, cache], 0)
    if node.op_type == "MurmurHash3":
        sources = (ir.DataType.UINT32 if node.attributes.get_int("positive", 1) == 1 else ir.DataType.INT32,)
    inputs = {index: value.dtype for index, value in enumerate(node.inputs) if value is not None}
    for value, source in zip(node.outputs, sources, strict=False):
        choices = source if isinstance(source, list) else [source]
        types = (
            each if isinstance(each, ir.DataType) else inputs[each]
            for each in choices
            if isinstance(each, ir.DataType) or each in inputs
        )
        if (dtype := next(types, None)) and value.type is None:
            value.dtype = dtype


def _infer_standard(node: ir.Node, model: PreparedGraph) -> None:
    """Sets a node's missing output types with ONNX's own inference."""
    typed = [value for value in node.inputs if value is not None and isinstance(value.type, ir.TensorType)]
    known = {value: inference.tensor_type(value.dtype or 0, declared_shape(value)) for value in typed}
    inference.infer_outputs(node, model.onnx.opset_imports, known, model.constants)
    for value in node.outputs:
        if value.type is None and value in known:
            value.type = ir.serde.deserialize_type_proto_for_type(known[value])
            value.shape = ir.serde.deserialize_type_proto_for_shape(known[value])
