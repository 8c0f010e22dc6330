"""Says where a NaN or an infinity first arose, and why."""

import re
from dataclasses import dataclass
from typing import Any

import ml_dtypes
import numpy as np
import onnx

from gpurt.cli.check.mask_fills import is_float_tensor
from gpurt.cli.check.model_graph import ModelGraph, Values, describe
from gpurt.dtypes import FLOAT32, NDArray

_WITH_A_DOMAIN = ("Log", "Sqrt", "Pow", "Acos", "Asin", "Acosh", "Atanh", "ReduceLogSum")
_DIVISORS = {"Div": 1, "Mod": 1, "Reciprocal": 0}
_LOWERED_BY_USE_FLOAT16 = re.compile("MatMul|Gemm|Einsum|Conv|Attention")


@dataclass(frozen=True)
class NonFiniteOrigin:
    source: str  # "input", "weight" or "node"
    tensor: str
    value: str  # "NaN" or "infinity"
    summary: str
    name: str | None = None  # of the node that makes the tensor, or first reads it
    op_type: str | None = None
    position: int = -1  # of that node, in execution order


def origin_at_input(name: str, value: NDArray) -> NonFiniteOrigin:
    return NonFiniteOrigin("input", name, _kind_of(value), f"The input {name!r} holds {_count(value)}")


def origin_at_node(
    graph: ModelGraph, at: int, name: str, result: NDArray, fills: Values, others: Values, uses_float16: bool
) -> NonFiniteOrigin:
    """Explains a result whose computed operands are finite, but for the `fills` of masks."""
    node = graph.nodes[at]
    for operand, value in others.items():
        if is_float_tensor(value) and not np.isfinite(value).all():
            summary = f"The weight {operand!r} holds {_count(value)}, and {describe(node)} reads it"
            return NonFiniteOrigin("weight", operand, _kind_of(value), summary, node.name, node.op_type, at)
    cause = _cause(node, result, fills, others, uses_float16)
    summary = f"{describe(node)} is the first to give {_count(result)}: {cause}"
    return NonFiniteOrigin("node", name, _kind_of(result), summary, node.name, node.op_type, at)


def _cause(node: onnx.NodeProto, result: NDArray, fills: Values, others: Values, uses_float16: bool) -> str:
    operands = fills | others
    if infinite := [name for name, value in fills.items() if np.isinf(value).any()]:
        if "Softmax" in node.op_type or "Attention" in node.op_type:
            return "a row is masked whole with -inf, for which a finite fill is safe"
        return f"it computes with the infinity in {infinite[0]!r}"
    if node.op_type in _DIVISORS and not operands[divisor := node.input[_DIVISORS[node.op_type]]].all():
        return f"it divides by a zero in {divisor!r}"
    ranges = " and ".join(_range(name, x) for name, x in operands.items() if is_float_tensor(x) and x.size)
    is_nan = np.isnan(result).any()
    if node.op_type in _WITH_A_DOMAIN and (is_nan or node.op_type != "Pow"):
        return f"it is not defined for all of {ranges}"
    if uses_float16 and result.dtype == FLOAT32 and _LOWERED_BY_USE_FLOAT16.search(node.op_type):
        return (
            f"use_float16 limits its operands and result to 65,504, and it reads {ranges}. "
            "Pass use_tf32=1 instead, which keeps float32's range"
        )
    limit = f"{result.dtype.name} ends at {float(ml_dtypes.finfo(result.dtype).max):,.6g}"
    cause = "its operands are finite" if is_nan else f"it overflows, as {limit}"
    return f"{cause}; it reads {ranges}" if ranges else cause


def _range(name: str, value: Any) -> str:
    return f"{name!r} ({float(value.min()):.5g} to {float(value.max()):.5g})"


def _kind_of(value: NDArray) -> str:
    return "NaN" if np.isnan(value).any() else "infinity"


def _count(value: NDArray) -> str:
    count = np.count_nonzero(np.isnan(value)) or np.count_nonzero(np.isinf(value))
    return f"{_kind_of(value)} ({count:,} of {value.size:,} elements)"
