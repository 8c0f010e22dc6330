"""Matmul primitives, with plain or block-quantized weights."""

from typing import Any

import numpy as np

from gpurt import dims, dtypes
from gpurt.dims import Dim
from gpurt.dtypes import FLOAT32, DType, NDArray
from gpurt.prims.checks import broadcast_shapes, common_type, expect, expect_type
from gpurt.prims.conversions import convert, reinterpret
from gpurt.prims.generic import gather
from gpurt.prims.pointwise import cast, elementwise, where, widen
from gpurt.prims.tape import apply, literal, record
from gpurt.prims.tensor import Primitive, Tensor
from gpurt.prims.views import narrow, reshape, swap_axes, unsqueeze


def _matmul_reference(a: NDArray, b: NDArray, *, widens: bool = False) -> Any:
    """Multiplies arrays with float32 sums. With `widens`, set only by backends, the result stays float32."""
    wide = dtypes.widened(a.dtype)
    dtype = wide if widens else a.dtype
    a, b = a.astype(wide, copy=False), b.astype(wide, copy=False)
    if b.ndim > 2 or a.size == 0:
        return np.matmul(a, b).astype(dtype, copy=False)
    # One BLAS call for all rows; `np.matmul` would make one for each leading index.
    rows = a.reshape(-1, a.shape[-1]) @ b
    return rows.reshape(*a.shape[:-1], b.shape[1]).astype(dtype, copy=False)


def _matmul_in_float32(a: Tensor, b: Tensor, *, widens: bool = False) -> Tensor:
    sums = matmul(widen(a), widen(b))
    return sums if widens else cast(sums, a.dtype)


MATMUL = Primitive("matmul", _matmul_reference, decomposition=_matmul_in_float32)


def matmul_shape(a: Tensor, b: Tensor) -> dims.Shape:
    fits = a.rank >= 2 and b.rank >= 2 and a.shape[-1] == b.shape[-2]
    expect(fits, f"cannot multiply shapes {dims.show(a.shape)} and {dims.show(b.shape)}")
    return (*broadcast_shapes(a.shape[:-2], b.shape[:-2]), a.shape[-2], b.shape[-1])


def matmul(a: Tensor, b: Tensor) -> Tensor:
    """Multiplies [..., M, K] by [..., K, N]. Leading axes broadcast, and half precision sums in float32."""
    dtype = common_type([a, b])
    expect_type("an operand", a, dtypes.NUMBERS)
    return apply(MATMUL, [a, b], (dtype, matmul_shape(a, b)))


def unpack_bits(packed: Tensor, bits: int, count: Dim) -> Tensor:
    """Unpacks the first `count` values of `bits` bits along the last axis of uint8 data, low bits first."""
    if bits < 8:
        shifts = literal(np.arange(0, 8, bits), dtypes.UINT8)
        values = elementwise("shift_right", unsqueeze(packed, -1), shifts) & (2**bits - 1)
        packed = reshape(values, (*packed.shape[:-1], packed.shape[-1] * (8 // bits)))
    return narrow(packed, -1, 0, count)


def pack_nibbles(values: Tensor) -> Tensor:
    """Packs pairs of 4-bit values along the last axis of uint8 data into bytes, low nibble first."""
    count = values.shape[-1] // 2
    return narrow(values, -1, 0, count, 2) + narrow(values, -1, 1, count, 2) * 16


def dequantize_minifloats(
    packed: Tensor, stored: DType, scales: Tensor, column_scales: Tensor | None
) -> Tensor:
    """Expands the bytes of float8 or float4 values to float32, times both scales, which broadcast."""
    bits, scales = dtypes.bit_width(stored), convert(scales, FLOAT32)
    values = convert(reinterpret(unpack_bits(packed, bits, packed.shape[-1] * (8 // bits)), stored), FLOAT32)
    return values * (scales if column_scales is None else scales * column_scales)


def dequantize(
    packed: Tensor,
    scales: Tensor,
    zeros: Tensor | None,
    *,
    bits: int,
    k: Dim,
    block_of: Tensor | None = None,
    minifloat: DType | None = None,
) -> Tensor:
    """Expands the weights of `quantized_matmul` to float32 [N, K]. `block_of` maps each of K to its block."""
    columns, blocks, block_bytes = packed.shape
    block_size = block_bytes * (8 // bits)

    def flatten(x: Tensor) -> Tensor:
        return narrow(reshape(x, (columns, blocks * block_size)), 1, 0, k)

    if minifloat is not None:
        column_scales = None if zeros is None else unsqueeze(zeros, -1)
        return flatten(dequantize_minifloats(packed, minifloat, unsqueeze(scales, -1), column_scales))
    values = cast(unpack_bits(packed, bits, block_size), FLOAT32)
    if zeros is not None and zeros.dtype == dtypes.UINT8:
        zeros = unpack_bits(zeros, bits, blocks)

    def per_element(per_block: Tensor) -> Tensor:
        per_block = cast(per_block, FLOAT32)
        return unsqueeze(per_block, -1) if block_of is None else gather(per_block, block_of, 1)

    values = values if block_of is None else flatten(values)
    weights = (values - (2 ** (bits - 1) if zeros is None else per_element(zeros))) * per_element(scales)
    return flatten(weights) if block_of is None else weights


def _dequantized_matmul(
    x: Tensor, packed: Tensor, scales: Tensor, zeros: Tensor | None, *, widens: bool = False, **form: Any
) -> Tensor:
    weights = dequantize(packed, scales, zeros, k=x.shape[-1], **form)
    return cast(matmul(cast(x, FLOAT32), swap_axes(weights)), FLOAT32 if widens else x.dtype)


QUANTIZED_MATMUL = Primitive("quantized_matmul", None, decomposition=_dequantized_matmul)


def quantized_matmul(
    x: Tensor,
    packed: Tensor,
    scales: Tensor,
    zeros: Tensor | None,
    *,
    bits: int,
    minifloat: DType | None = None,
) -> Tensor:
    """Multiplies [..., M, K] by the transpose of block-quantized weights, `(value - zero) * scale`.

    `packed` is uint8 [N, blocks, bytes in a block], and `scales` is [N, blocks] in the dtype of `x`. `zeros`
    is like `scales`, or uint8 with each row packed like the weights, or None for the middle of the range.

    With `minifloat`, the values are of that float8 or float4 type, and `scales` of any float type. Floats
    have no zero points, so `zeros` is then None or a second scale for each column, float32 [N, 1].
    """
    result: tuple[DType, dims.Shape] = (x.dtype, (*x.shape[:-1], packed.shape[0]))
    return record(QUANTIZED_MATMUL, [x, packed, scales, zeros], [result], bits=bits, minifloat=minifloat)[0]


def _gather_and_dequantize(
    indices: Tensor, packed: Tensor, scales: Tensor, zeros: Tensor | None, *, bits: int
) -> Tensor:
    rows, blocks, block_bytes = packed.shape
    k, flat = blocks * block_bytes * (8 // bits), reshape(indices, (indices.size,))
    inside = (flat >= -rows) & (flat < rows)
    picks = where(inside, flat, 0)
    zeros = None if zeros is None else gather(zeros, picks)
    values = dequantize(gather(packed, picks), gather(scales, picks), zeros, bits=bits, k=k)
    return reshape(cast(where(unsqueeze(inside, -1), values, 0), scales.dtype), (*indices.shape, k))


QUANTIZED_GATHER = Primitive("quantized_gather", None, decomposition=_gather_and_dequantize)


def quantized_gather(
    indices: Tensor, packed: Tensor, scales: Tensor, zeros: Tensor | None, *, bits: int
) -> Tensor:
    """Gathers and dequantizes rows of [N, K] weights, packed in whole blocks as for `quantized_matmul`.

    A negative index counts from the end, and one that is out of range gives zeros.
    """
    _, blocks, block_bytes = packed.shape
    result = scales.dtype, (*indices.shape, blocks * block_bytes * (8 // bits))
    return record(QUANTIZED_GATHER, [indices, packed, scales, zeros], [result], bits=bits)[0]
