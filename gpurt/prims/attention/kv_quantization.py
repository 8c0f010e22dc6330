"""Quantizes and dequantizes a KV cache, on arrays and on traced tensors.

The cache's dtype gives the format: int8, float8e4m3fn, or uint8 for two 4-bit values, each stored plus 8,
with the even channel in the low bits. A real value is the quantized one times its scale. A scale of 0
quantizes as 1 does. With no scales, the cache holds the real values.
"""

from typing import Any

import numpy as np

from gpurt.dtypes import FLOAT8_E4M3, FLOAT32, INT8, UINT8, DType, NDArray
from gpurt.prims.gemm import unpack_bits
from gpurt.prims.half_casts import cast_array
from gpurt.prims.pointwise import cast, clip, elementwise, equal, where, widen
from gpurt.prims.tensor import Tensor
from gpurt.prims.views import narrow

_RANGES = {INT8: (-128, 127), UINT8: (-8, 7), FLOAT8_E4M3: (-448, 448)}


def quantize_kv_array(values: NDArray, scales: NDArray, dtype: DType) -> Any:
    quantized = np.clip(values.astype(FLOAT32) / np.where(scales == 0, 1, scales), *_RANGES[dtype])
    if dtype == FLOAT8_E4M3:
        return quantized.astype(dtype)
    quantized = np.rint(np.nan_to_num(quantized))
    return (quantized if dtype == INT8 else quantized[..., ::2] + 16 * quantized[..., 1::2] + 0x88).astype(
        dtype
    )


def dequantize_kv_array(quantized: NDArray, scales: NDArray | None) -> Any:
    """Returns the cache's values in float32, whether or not it is quantized."""
    if quantized.dtype == UINT8:
        pairs = np.stack([quantized & 15, quantized >> 4], -1).view(INT8) - 8
        quantized = pairs.reshape(*quantized.shape[:-1], 2 * quantized.shape[-1])
    values = quantized if quantized.dtype == FLOAT32 else cast_array(quantized, FLOAT32)
    return values if scales is None else values * scales


def quantize_kv(values: Tensor, scales: Tensor | None, dtype: DType) -> Tensor:
    if scales is None:
        return values
    quantized = clip(widen(values) / where(equal(scales, 0), 1, scales), *_RANGES[dtype])
    if dtype == FLOAT8_E4M3:
        return cast(quantized, dtype)
    quantized = elementwise("round", where(equal(quantized, quantized), quantized, 0))
    if dtype == UINT8:
        even, odd = (narrow(quantized, -1, first, quantized.shape[-1] // 2, 2) for first in range(2))
        quantized = even + 16 * odd + 0x88
    return cast(quantized, dtype)


def dequantize_kv(quantized: Tensor, scales: Tensor | None) -> Tensor:
    """Returns the cache's values in float32, whether or not it is quantized."""
    if scales is None:
        return widen(quantized)
    if quantized.dtype == UINT8:
        return (cast(unpack_bits(quantized, 4, scales.shape[-1]), FLOAT32) - 8) * scales
    return cast(quantized, FLOAT32) * scales
