"""Adds up a model's weights by type, for `explain()`."""

import math
from collections import Counter
from collections.abc import Iterator
from typing import NamedTuple

import onnx_ir as ir

from gpurt import dtypes
from gpurt.graph import PreparedGraph
from gpurt.graph.nodes import is_constant

# The operators that pack integers into bytes: the inputs that hold them, and the attribute with their width.
_PACKED = {
    "MatMulNBits": ((1,), "bits"),
    "GatherBlockQuantized": ((0,), "bits"),
    "QMoE": ((2, 5, 8), "expert_weight_bits"),
}


class WeightTotal(NamedTuple):
    """The weights of one type, as the model stores them."""

    type: str
    elements: int
    bytes: int


def weight_totals(model: PreparedGraph) -> tuple[WeightTotal, ...]:
    """Returns the totals, the largest first. Packed integers count as the values that they hold."""
    elements, nbytes = Counter[str](), Counter[str]()
    for value, dtype, size in _weights(model):
        name, bits = dtype.name.lower(), 8 if dtype is ir.DataType.STRING else dtype.bitwidth
        name = {"float": "float32", "double": "float64"}.get(name, name)
        if dtype is ir.DataType.UINT8 and (packed := _packed_bits(value)):
            name, bits, size = f"int{packed}", packed, size * 8 // packed
        elements[name] += size
        nbytes[name] += math.ceil(size * bits / 8)
    return tuple(WeightTotal(name, elements[name], total) for name, total in nbytes.most_common())


def _weights(model: PreparedGraph) -> Iterator[tuple[ir.Value, ir.DataType, int]]:
    """Yields each constant of the graph and its subgraphs, with its type and its number of elements."""
    for value, array in model.constants.items():
        yield value, ir.DataType(dtypes.to_onnx(array.dtype)), array.size
    for graph in model.onnx.graph.subgraphs():
        tensors = {value: value.const_value for value in graph.initializers.values()}
        tensors |= {
            node.outputs[0]: node.attributes.get_tensor("value") for node in graph if is_constant(node)
        }
        yield from ((value, x.dtype, x.size) for value, x in tensors.items() if x is not None)


def _packed_bits(value: ir.Value) -> int | None:
    for node, index in value.uses():
        inputs, attribute = _PACKED.get(node.op_type, ((), ""))
        if index in inputs and (bits := node.attributes.get_int(attribute, 4)) in range(1, 9):
            return bits
    return None
