"""DequantizePacked and GatherPacked: the block formats of GGUF files.

Each format is a function from its blocks' bytes to their float32 values, with a row for each block.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from gpurt import dtypes
from gpurt import prims as p
from gpurt.dtypes import (
    BFLOAT16,
    FLOAT4,
    FLOAT8_E4M3,
    FLOAT8_E8M0,
    FLOAT16,
    FLOAT32,
    INT32,
    UINT8,
    DType,
)
from gpurt.ops.quantization import gguf_codebooks
from gpurt.ops.quantization.block_bytes import BlockBytes, apply_scales, centered, flatten_blocks
from gpurt.ops.registry import MICROSOFT, operator
from gpurt.prims import Tensor
from gpurt.prims.conversions import reinterpret

_IQ4_LEVELS = (-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113)


def _unpack_five_bits(b: BlockBytes, start: int) -> Tensor:
    return b.unpack(start, 4, 1) * 16 + b.unpack(start + 4, 16, 4, run=16)


def _iq4_levels(quants: Tensor) -> Tensor:
    return p.gather(p.literal(_IQ4_LEVELS, FLOAT32), p.cast(quants, INT32))


def _dequantize_q2_k(b: BlockBytes) -> Tensor:
    pairs = centered(b.unpack(0, 16, 4, run=16))
    scales, minimums = p.narrow(pairs, 1, 0, 16), p.narrow(pairs, 1, 16, 16)
    return apply_scales(b.unpack(16, 64, 2, run=32), b.float_at(80) * scales, b.float_at(82) * minimums)


def _dequantize_q3_k(b: BlockBytes) -> Tensor:
    quants = b.unpack(0, 32, 1, run=32) * 4 + b.unpack(32, 64, 2, run=32)
    scales = b.unpack(104, 4, 2, run=4) * 16 + b.unpack(96, 8, 4, run=8)
    return apply_scales(centered(quants, 4), b.float_at(108) * centered(scales, 32))


def _with_six_bit_scales(b: BlockBytes, quants: Tensor) -> Tensor:
    """Dequantizes Q4_K or Q5_K values with the eight 6-bit scales and minimums in bytes 4 to 15.

    The last four of each take their top bits from the bytes of the first four.
    """

    def unpack_eight(start: int, low_bits: Tensor) -> Tensor:
        first = b.bytes(start, 4)
        return centered(p.concat([first & 63, first / 64 * 16 + low_bits], 1))

    last = b.bytes(12, 4)
    return apply_scales(
        quants, b.float_at(0) * unpack_eight(4, last & 15), b.float_at(2) * unpack_eight(8, last / 16)
    )


def _dequantize_q6_k(b: BlockBytes) -> Tensor:
    quants = b.unpack(128, 64, 2, run=32) * 16 + b.unpack(0, 128, 4, run=64)
    return apply_scales(centered(quants, 32), b.float_at(208) * centered(b.int8s(192, 16)))


def _dequantize_iq4_xs(b: BlockBytes) -> Tensor:
    scales = b.unpack(2, 2, 2) * 16 + b.unpack(4, 4, 4)
    return apply_scales(_iq4_levels(b.unpack(8, 128, 4, run=16)), b.float_at(0) * centered(scales, 32))


def _dequantize_tq1_0(b: BlockBytes) -> Tensor:
    """Dequantizes ternary weights: a byte is a fraction of 256, whose digits in base 3 are the values."""

    def digits(start: int, count: int, places: int) -> Tensor:
        rests = p.unsqueeze(b.bytes(start, count), 1) * p.literal(3 ** np.arange(places)[:, None], UINT8)
        return flatten_blocks(p.cast(rests, INT32) * 3 / 256)

    return b.float_at(52) * centered(p.concat([digits(0, 32, 5), digits(32, 16, 5), digits(48, 4, 4)], 1), 1)


def _bits_as_float(quants: Tensor, dtype: DType) -> Tensor:
    return p.cast(reinterpret(quants, dtype), FLOAT32)


def _dequantize_mxfp4(b: BlockBytes) -> Tensor:
    """Dequantizes MXFP4. Its highest exponent is not a NaN here, but 2 to the 128th."""
    exponent, values = b.bytes(0, 1), _bits_as_float(b.unpack(1, 16, 4, run=16), FLOAT4)
    return p.where(exponent > 254, values * 2, values) * _bits_as_float(p.minimum(exponent, 254), FLOAT8_E8M0)


def _dequantize_nvfp4(b: BlockBytes) -> Tensor:
    """Dequantizes NVFP4. Its e4m3 scales have no sign and no NaN: 0x7F means 0, and 0xFF 480."""
    quants = b.bytes(0, 4)
    scales = p.where(
        p.equal(quants, 127), 0, p.where(quants > 254, 480, _bits_as_float(quants & 127, FLOAT8_E4M3))
    )
    return apply_scales(_bits_as_float(b.unpack(4, 32, 4, run=8), FLOAT4), scales)


@dataclass(frozen=True)
class _GgufFormat:
    elements: int
    bytes: int
    decode: Callable[[BlockBytes], Tensor]


FORMATS = {
    "gguf:q1_0": _GgufFormat(128, 18, lambda b: b.float_at(0) * centered(b.unpack(2, 16, 1) * 2, 1)),
    "gguf:q2_0": _GgufFormat(64, 18, lambda b: b.float_at(0) * centered(b.unpack(2, 16, 2), 1)),
    "gguf:q4_0": _GgufFormat(32, 18, lambda b: b.float_at(0) * centered(b.unpack(2, 16, 4, run=16), 8)),
    "gguf:q4_1": _GgufFormat(
        32, 20, lambda b: b.float_at(0) * centered(b.unpack(4, 16, 4, run=16)) + b.float_at(2)
    ),
    "gguf:q5_0": _GgufFormat(32, 22, lambda b: b.float_at(0) * centered(_unpack_five_bits(b, 2), 16)),
    "gguf:q5_1": _GgufFormat(
        32, 24, lambda b: b.float_at(0) * centered(_unpack_five_bits(b, 4)) + b.float_at(2)
    ),
    "gguf:q8_0": _GgufFormat(32, 34, lambda b: b.float_at(0) * centered(b.int8s(2, 32))),
    "gguf:q8_1": _GgufFormat(32, 36, lambda b: b.float_at(0) * centered(b.int8s(4, 32))),
    "gguf:q2_k": _GgufFormat(256, 84, _dequantize_q2_k),
    "gguf:q3_k": _GgufFormat(256, 110, _dequantize_q3_k),
    "gguf:q4_k": _GgufFormat(256, 144, lambda b: _with_six_bit_scales(b, b.unpack(16, 128, 4, run=32))),
    "gguf:q5_k": _GgufFormat(
        256,
        176,
        lambda b: _with_six_bit_scales(b, b.unpack(16, 32, 1, run=32) * 16 + b.unpack(48, 128, 4, run=32)),
    ),
    "gguf:q6_k": _GgufFormat(256, 210, _dequantize_q6_k),
    "gguf:q8_k": _GgufFormat(256, 292, lambda b: b.float_at(0, FLOAT32) * centered(b.int8s(4, 256))),
    "gguf:iq1_s": _GgufFormat(256, 50, gguf_codebooks.dequantize_iq1_s),
    "gguf:iq1_m": _GgufFormat(256, 56, gguf_codebooks.dequantize_iq1_m),
    "gguf:iq2_xxs": _GgufFormat(256, 66, gguf_codebooks.dequantize_iq2_xxs),
    "gguf:iq2_xs": _GgufFormat(256, 74, gguf_codebooks.dequantize_iq2_xs),
    "gguf:iq2_s": _GgufFormat(256, 82, gguf_codebooks.dequantize_iq2_s),
    "gguf:iq3_xxs": _GgufFormat(256, 98, gguf_codebooks.dequantize_iq3_xxs),
    "gguf:iq3_s": _GgufFormat(256, 110, gguf_codebooks.dequantize_iq3_s),
    "gguf:iq4_nl": _GgufFormat(32, 18, lambda b: b.float_at(0) * _iq4_levels(b.unpack(2, 16, 4, run=16))),
    "gguf:iq4_xs": _GgufFormat(256, 136, _dequantize_iq4_xs),
    "gguf:tq1_0": _GgufFormat(256, 54, _dequantize_tq1_0),
    "gguf:tq2_0": _GgufFormat(256, 66, lambda b: b.float_at(64) * centered(b.unpack(0, 64, 2, run=32), 1)),
    "gguf:mxfp4": _GgufFormat(32, 17, _dequantize_mxfp4),
    "gguf:nvfp4": _GgufFormat(64, 36, _dequantize_nvfp4),
}

# GatherPacked names formats by ggml's numbers, which also cover plain floats.
_GGML_FLOATS = {0: FLOAT32, 1: FLOAT16, 30: BFLOAT16}
_GGML_BLOCKS = {
    2: "q4_0", 6: "q5_0", 8: "q8_0", 13: "q5_k", 14: "q6_k", 16: "iq2_xxs", 17: "iq2_xs", 18: "iq3_xxs",
    20: "iq4_nl", 22: "iq2_s", 23: "iq4_xs", 42: "q2_0",
}  # fmt: skip


def _named_format(name: str) -> _GgufFormat:
    p.expect(name in FORMATS, f"{name!r} is not a format")
    return FORMATS[name]


def _numbered_format(number: int) -> _GgufFormat:
    if number in _GGML_FLOATS:
        return _GgufFormat(1, _GGML_FLOATS[number].itemsize, lambda b: b.float_at(0, _GGML_FLOATS[number]))
    p.expect(number in _GGML_BLOCKS, f"packed_type {number} is not a format")
    return _named_format(f"gguf:{_GGML_BLOCKS[number]}")


def _float_type(output_dtype: int) -> DType:
    dtype = dtypes.from_onnx(output_dtype)
    p.expect(dtype in dtypes.FLOATS, f"cannot dequantize to {dtypes.type_name(dtype)}")
    return dtype


@operator("DequantizePacked", since=29)
def dequantize_packed(
    x: Tensor, *, format: str, shape: Sequence[int], output_dtype: int = dtypes.to_onnx(FLOAT32)
) -> Tensor:
    form, dtype = _named_format(format), _float_type(output_dtype)
    p.expect(
        shape and min(shape) >= 0 and shape[-1] % form.elements == 0,
        f"the shape {list(shape)} is not made of rows of whole blocks of {form.elements}",
    )
    blocks = math.prod(shape) // form.elements
    p.expect_type("x", x, UINT8)
    p.expect_shape("x", x, (blocks * form.bytes,))
    return p.reshape(p.cast(form.decode(BlockBytes(p.reshape(x, (blocks, form.bytes)))), dtype), shape)


@operator("GatherPacked", domain=MICROSOFT)
def gather_packed(
    data: Tensor, indices: Tensor, *, K: int, packed_type: int, output_dtype: int = dtypes.to_onnx(BFLOAT16)
) -> Tensor:
    """Gathers rows of a packed table and dequantizes only those. An index out of range takes row 0."""
    form, dtype = _numbered_format(packed_type), _float_type(output_dtype)
    p.expect(K > 0 and K % form.elements == 0, f"K is {K}, which is not whole blocks of {form.elements}")
    p.expect_type("data", data, UINT8)
    p.expect_rank("data", data, 2)
    p.expect_type("the indices", indices, dtypes.INDICES)
    rows, blocks = data.shape[0], K // form.elements
    p.expect_shape("data", data, (rows, blocks * form.bytes))
    found = p.gather(data, p.where((indices >= 0) & (indices < rows), indices, 0))
    values = form.decode(BlockBytes(p.reshape(found, (indices.size * blocks, form.bytes))))
    return p.reshape(p.cast(values, dtype), (*indices.shape, K))
