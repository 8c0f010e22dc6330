"""Runs the float operators of a QDQ model on the 8-bit values that their operands were dequantized from.

These look at how an operand was traced. A dequantization that no other reader needs then drops out of the
plan, so weights are never expanded.
"""

import math
from collections.abc import Collection
from typing import NamedTuple

import numpy as np

from gpurt import dims
from gpurt.dims import Dim
from gpurt.dtypes import FLOAT32, DType
from gpurt.prims import convolutions, gemm
from gpurt.prims.core import BROADCAST, CAST, CONCAT, GATHER, MAP, PERMUTE, RESHAPE, SLICE
from gpurt.prims.generic import concat
from gpurt.prims.notes import Note, NoteKind
from gpurt.prims.pointwise import cast
from gpurt.prims.pools import POOL
from gpurt.prims.quantization import INT8_TYPES, integer_convolve, integer_matmul, to_quantized
from gpurt.prims.sliding_window import SlidingWindow
from gpurt.prims.tape import apply, current_tape, known_value
from gpurt.prims.tensor import Node, Tensor
from gpurt.prims.views import permute, reshape, unpermuted

_MAX_EXACT_K = 2**31 // 255**2
_SAFE_SCALES = (2.0**-100, 2.0**100)  # no 8-bit multiple of these overflows or is subnormal


class _QuantizedOperand(NamedTuple):
    """The 8-bit source of a float tensor, `(values - zero) * scale`. All three have one rank."""

    values: Tensor
    scale: Tensor
    zero: Tensor | None

    def is_uniform_along(self, axes: Collection[int]) -> bool:
        """Whether one scale and one zero point serve the whole of each of these axes."""
        return all(part is None or dims.same(part.shape[axis], 1) for part in self[1:] for axis in axes)


def matmul(a: Tensor, b: Tensor) -> Tensor:
    """Multiplies in integers if both operands were dequantized from 8 bits, and otherwise in floats."""
    left, right = _match_dequantize(a), _match_dequantize(b)
    if left is None or right is None:
        return gemm.matmul(a, b)
    is_uniform = left.is_uniform_along([-1]) and right.is_uniform_along([-2])
    if not _can_sum_in_int32(left, right, is_uniform, a.shape[-1]):
        return gemm.matmul(a, b)
    sums = integer_matmul(left.values, right.values, left.zero, right.zero)
    return cast(sums, FLOAT32) * (left.scale * right.scale)


def convolve(
    x: Tensor, weights: Tensor, bias: Tensor | None, window: SlidingWindow[Dim], groups: int
) -> Tensor:
    """Convolves in integers if both operands were dequantized from 8 bits, and otherwise in floats."""
    left, right = _match_dequantize(x), _match_dequantize(weights)
    if left is None or right is None:
        return convolutions.convolve(x, weights, bias, window, groups=groups)
    is_uniform = left.is_uniform_along(range(x.rank)) and right.is_uniform_along(range(1, x.rank))
    if not _can_sum_in_int32(left, right, is_uniform, weights.shape[1] * math.prod(window.kernel)):
        return convolutions.convolve(x, weights, bias, window, groups=groups)

    def by_channel(parameter: Tensor) -> Tensor:
        return reshape(parameter, (parameter.size, *[1] * window.rank))

    sums = integer_convolve(left.values, right.values, left.zero, right.zero, window, groups)
    y = cast(sums, FLOAT32) * (by_channel(left.scale) * by_channel(right.scale))
    return y if bias is None else y + by_channel(bias)


def try_requantize(x: Tensor, scale: Tensor, zero: Tensor | None, dtype: DType) -> Tensor | None:
    """Quantizes `x` per tensor if it only rearranges or selects dequantized values. Otherwise returns None.

    Quantization is monotonic, so it can come first. If it undoes the dequantization, neither is computed.
    """
    if dtype not in INT8_TYPES or x.dtype != FLOAT32 or scale.dtype != FLOAT32 or not _is_dequantized(x):
        return None
    wanted = _per_tensor_parameters(scale, zero)
    if wanted is None or not _SAFE_SCALES[0] < wanted[0] < _SAFE_SCALES[1]:
        return None

    def quantize(x: Tensor) -> Tensor:
        node = _rearranging_node(x)
        if node is None:
            source = _match_dequantize(x)
            assert source is not None
            is_undone = source.values.dtype == dtype and _per_tensor_parameters(*source[1:]) == wanted
            return source.values if is_undone else to_quantized(x / scale, zero, dtype)
        if node.primitive is CONCAT:
            return concat(list(map(quantize, node.operands)), node.attributes["axis"])
        first, *indices = node.operands
        if node.primitive is PERMUTE:
            return permute(quantize(first), node.attributes["axes"])
        return apply(node.primitive, [quantize(first), *indices], (dtype, x.shape), **node.attributes)

    return quantize(x)


def _can_sum_in_int32(left: _QuantizedOperand, right: _QuantizedOperand, is_uniform: bool, k: Dim) -> bool:
    """Whether an integer GEMM of these operands is exact. If not, it notes the reason for `explain()`."""
    known = (known_value(each.scale) for each in (left, right) if each.scale.constant is not None)
    if not is_uniform:
        reason = "a scale or a zero point varies within a sum"
    elif dims.upper_bound(k) > _MAX_EXACT_K:
        reason = "an int32 sum could overflow"
    elif not math.prod(float(np.abs(scales).max(initial=0)) for scales in known) < _SAFE_SCALES[1]:
        reason = "the product of their scales could overflow"
    else:
        return True
    tape = current_tape()
    text = f"{tape.origin}: its operands are dequantized to float32, because {reason}"
    tape.notes.append(Note.of(NoteKind.KEPT_IN_FLOAT32, text))
    return False


def _per_tensor_parameters(scale: Tensor, zero: Tensor | None) -> tuple[float, int] | None:
    """Returns the scale and the zero point as numbers, or None unless both are constant scalars."""
    if any(part is not None and (part.constant is None or part.size != 1) for part in (scale, zero)):
        return None
    return known_value(scale).item(), 0 if zero is None else known_value(zero).item()


def _rearranging_node(x: Tensor) -> Node | None:
    """Returns the node that produced `x`, if it only moves or selects elements of its operands."""
    node = x.node
    if node is None or (node.primitive is POOL and node.attributes["op"] != "max"):
        return None
    return node if node.primitive in (RESHAPE, PERMUTE, SLICE, BROADCAST, GATHER, CONCAT, POOL) else None


def _is_dequantized(x: Tensor, levels: int = 4) -> bool:
    """Whether `x` is dequantized 8-bit values, through at most `levels` nodes that rearrange them."""
    node = _rearranging_node(x)
    if node is None:
        return _match_dequantize(x) is not None
    sources = node.operands if node.primitive is CONCAT else node.operands[:1]
    return levels > 0 and all(_is_dequantized(each, levels - 1) for each in sources)


def _match_dequantize(tensor: Tensor) -> _QuantizedOperand | None:
    """Returns the 8-bit operands that `from_quantized` made the tensor from, or None."""
    x, axes = unpermuted(tensor)
    scaled = _match_elementwise(x, "multiply")
    if scaled is None or x.dtype != FLOAT32:
        return None
    steps, scale = scaled
    real_values, real_zero = _match_elementwise(steps, "subtract") or (steps, None)
    values, zero = _int8_before_cast(real_values), None if real_zero is None else _int8_before_cast(real_zero)
    if values is None or not dims.same_shape(values.shape, x.shape):
        return None
    if real_zero is not None and (zero is None or zero.dtype != values.dtype):
        return None

    def align_axes(part: Tensor) -> Tensor:
        return permute(reshape(part, (*[1] * (x.rank - part.rank), *part.shape)), axes)

    return _QuantizedOperand(
        align_axes(values), align_axes(scale), None if zero is None else align_axes(zero)
    )


def _match_elementwise(x: Tensor, op: str) -> tuple[Tensor, ...] | None:
    """Returns the operands of `x` if it is the result of the elementwise `op`, folded or not."""
    maker = x.node or x.constant
    if maker is None or maker.primitive is not MAP or maker.attributes["op"] != op:
        return None
    return tuple(each for each in maker.inputs if each is not None)


def _int8_before_cast(x: Tensor) -> Tensor | None:
    casting = x.made_by(CAST)
    return casting[0] if casting and casting[0].dtype in INT8_TYPES else None
