"""Weights in float8 or packed float4, with a scale for each block of a row."""

from gpurt import dtypes
from gpurt.dtypes import FLOAT32, UINT8, DType
from gpurt.prims.conversions import convert, reinterpret
from gpurt.prims.gemm import unpack_bits
from gpurt.prims.generic import gather, iota
from gpurt.prims.pointwise import cast
from gpurt.prims.tape import record
from gpurt.prims.tensor import Primitive, Tensor
from gpurt.prims.views import broadcast, unsqueeze


def _unpack_and_scale(
    packed: Tensor, scales: Tensor, row_scales: Tensor, *, stored: DType, block_size: int, dtype: DType
) -> Tensor:
    bits = dtypes.bit_width(stored)
    k = packed.shape[1] * (8 // bits)
    values = convert(reinterpret(unpack_bits(packed, bits, k), stored), FLOAT32)
    return cast(
        values * gather(convert(scales, FLOAT32) * unsqueeze(row_scales, 1), iota(k) / block_size, 1), dtype
    )


DEQUANTIZE_MINIFLOATS = Primitive("dequantize_minifloats", None, decomposition=_unpack_and_scale)


def dequantize_minifloats(
    packed: Tensor, scales: Tensor, row_scales: Tensor, *, stored: DType, block_size: int, dtype: DType
) -> Tensor:
    """Returns the [N, K] weights `value * scale * row_scale`, rounded to `dtype`.

    The bytes of `packed` are values of the type `stored`, with the low nibble first for float4. `scales` is
    [N, blocks] in any float type, and `row_scales` is a float32 scalar or [N]. A backend with a kernel for it
    keeps the weights narrow, and expands them on each run.
    """
    result = dtype, (packed.shape[0], packed.shape[1] * (8 // dtypes.bit_width(stored)))
    inputs = [reinterpret(packed, UINT8), scales, broadcast(row_scales, packed.shape[:1])]
    return record(DEQUANTIZE_MINIFLOATS, inputs, [result], stored=stored, block_size=block_size, dtype=dtype)[
        0
    ]
