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
from gpurt.prims import convolutions, products
from gpurt.prims.core import BROADCAST, CAST, CONCAT, GATHER, MAP, PERMUTE, RESHAPE, SLICE
from gpurt.prims.generic import concat
from gpurt.prims.maps import cast
from gpurt.prims.notes import Note, NoteKind
from gpurt.prims.pools import POOL
from gpurt.prims.quantization import BYTES, integer_convolve, integer_matmul, to_quantized
from gpurt.prims.tape import apply, current_tape, known_value
from gpurt.prims.tensor import Node, Tensor
from gpurt.prims.views import permute, reshape, unpermuted
from gpurt.prims.windows import Window

_MAX_EXACT_K = 2**31 // 255**2
_SAFE_SCALES = (2.0**-100, 2.0**100)  # no 8-bit multiple of these overflows or is subnormal


class _Quantized(NamedTuple):
    """`(values - zero) * scale`. All three have one rank."""

    values: Tensor
    scale: Tensor
    zero: Tensor | None

    def is_uniform_along(self, axes: Collection[int]) -> bool:
        return all(part is None or dims.same(part.shape[axis], 1) for part in self[1:] for axis in axes)


def matmul(a: Tensor, b: Tensor) -> Tensor:
    left, right = _quantized(a), _quantized(b)
    if left is None or right is None:
        return products.matmul(a, b)
    is_uniform = left.is_uniform_along([-1]) and right.is_uniform_along([-2])
    if not _sums_exactly(left, right, is_uniform, a.shape[-1]):
        return products.matmul(a, b)
    sums = integer_matmul(left.values, right.values, left.zero, right.zero)
    return cast(sums, FLOAT32) * (left.scale * right.scale)


def convolve(x: Tensor, weights: Tensor, bias: Tensor | None, window: Window[Dim], groups: int) -> Tensor:
    left, right = _quantized(x), _quantized(weights)
    if left is None or right is None:
        return convolutions.convolve(x, weights, bias, window, groups=groups)
    is_uniform = left.is_uniform_along(range(x.rank)) and right.is_uniform_along(range(1, x.rank))
    if not _sums_exactly(left, right, is_uniform, weights.shape[1] * math.prod(window.kernel)):
        return convolutions.convolve(x, weights, bias, window, groups=groups)

    def by_channel(parameter: Tensor) -> Tensor:
        return reshape(parameter, (parameter.size, *[1] * window.rank))

    sums = integer_convolve(left.values, right.values, left.zero, right.zero, window, groups)
    y = cast(sums, FLOAT32) * (by_channel(left.scale) * by_channel(right.scale))
    return y if bias is None else y + by_channel(bias)


def requantized(x: Tensor, scale: Tensor, zero: Tensor | None, dtype: DType) -> Tensor | None:
    """`x` quantized with one scale and zero point, if it only rearranges or picks dequantized values.

    Quantization is monotonic, so it can come first. If it undoes the dequantization, neither is computed.
    """
    if dtype not in BYTES or x.dtype != FLOAT32 or scale.dtype != FLOAT32 or not _is_dequantized(x):
        return None
    wanted = _constant_parameters(scale, zero)
    if wanted is None or not _SAFE_SCALES[0] < wanted[0] < _SAFE_SCALES[1]:
        return None

    def quantize(x: Tensor) -> Tensor:
        node = _rearranging(x)
        if node is None:
            source = _quantized(x)
            assert source is not None
            is_undone = source.values.dtype == dtype and _constant_parameters(*source[1:]) == wanted
            return source.values if is_undone else to_quantized(x / scale, zero, dtype)
        if node.primitive is CONCAT:
            return concat(list(map(quantize, node.operands)), node.attributes["axis"])
        first, *indices = node.operands
        if node.primitive is PERMUTE:
            return permute(quantize(first), node.attributes["axes"])
        return apply(node.primitive, [quantize(first), *indices], (dtype, x.shape), **node.attributes)

    return quantize(x)


def _sums_exactly(left: _Quantized, right: _Quantized, is_uniform: bool, k: Dim) -> bool:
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
    tape.notes.append(
        Note.of(
            NoteKind.KEPT_IN_FLOAT32,
            f"{tape.origin}: its operands are dequantized to float32, because {reason}",
        )
    )
    return False


def _constant_parameters(scale: Tensor, zero: Tensor | None) -> tuple[float, int] | None:
    if any(part is not None and (part.constant is None or part.size != 1) for part in (scale, zero)):
        return None
    return known_value(scale).item(), 0 if zero is None else known_value(zero).item()


def _rearranging(x: Tensor) -> Node | None:
    """The node that made `x`, if each of its elements is one of an operand's."""
    node = x.node
    if node is None or (node.primitive is POOL and node.attributes["op"] != "max"):
        return None
    return node if node.primitive in (RESHAPE, PERMUTE, SLICE, BROADCAST, GATHER, CONCAT, POOL) else None


def _is_dequantized(x: Tensor, levels: int = 4) -> bool:
    """Quantizers bracket nearly every operator, so a few levels are enough."""
    node = _rearranging(x)
    if node is None:
        return _quantized(x) is not None
    sources = node.operands if node.primitive is CONCAT else node.operands[:1]
    return levels > 0 and all(_is_dequantized(each, levels - 1) for each in sources)


def _quantized(tensor: Tensor) -> _Quantized | None:
    """What `from_quantized` made the tensor from, if that was bytes."""
    x, axes = unpermuted(tensor)
    scaled = _operands(x, "multiply")
    if scaled is None or x.dtype != FLOAT32:
        return None
    steps, scale = scaled
    real_values, real_zero = _operands(steps, "subtract") or (steps, None)
    values, zero = _bytes_of(real_values), None if real_zero is None else _bytes_of(real_zero)
    if values is None or not dims.same_shape(values.shape, x.shape):
        return None
    if real_zero is not None and (zero is None or zero.dtype != values.dtype):
        return None

    def oriented(part: Tensor) -> Tensor:
        return permute(reshape(part, (*[1] * (x.rank - part.rank), *part.shape)), axes)

    return _Quantized(oriented(values), oriented(scale), None if zero is None else oriented(zero))


def _operands(x: Tensor, op: str) -> tuple[Tensor, ...] | None:
    maker = x.node or x.constant
    if maker is None or maker.primitive is not MAP or maker.attributes["op"] != op:
        return None
    return tuple(each for each in maker.inputs if each is not None)


def _bytes_of(x: Tensor) -> Tensor | None:
    casting = x.made_by(CAST)
    return casting[0] if casting and casting[0].dtype in BYTES else None
