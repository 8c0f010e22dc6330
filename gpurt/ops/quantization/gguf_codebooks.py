"""GGUF's IQ1, IQ2 and IQ3 formats, in which an index names a vector of four or eight weights in a codebook.

A block has 256 weights, in groups of 32 or 16 that share a small integer scale. In IQ2 and IQ3 the vectors
hold magnitudes, and each eight weights have their signs apart.
"""

import functools

import numpy as np

from gpurt import prims as p
from gpurt.dtypes import FLOAT16, FLOAT32, INT32, UINT16, UINT32, NDArray
from gpurt.ops.quantization.block_bytes import BlockBytes, apply_scales, centered, flatten_blocks
from gpurt.prims import Tensor
from gpurt.prims.conversions import reinterpret


@functools.cache
def _codebook(name: str) -> NDArray:
    """Returns a codebook as [vectors, weights]. No rule generates ggml's tables, and onnx ships them."""
    from onnx.reference.ops._gguf_codebooks import CODEBOOKS  # slow to import

    width, levels, bits, digits = CODEBOOKS[f"{name}_grid"]
    indices = np.frombuffer(bytes.fromhex(digits), np.uint8)[:, None] >> np.arange(0, 8, bits) & 2**bits - 1
    weights: NDArray = np.array(levels, np.int8)[indices]
    return weights.reshape(-1, width)


def _look_up(table: NDArray, indices: Tensor) -> Tensor:
    return flatten_blocks(p.gather(p.literal(table, FLOAT32), p.cast(indices, INT32)))


def _fields(words: Tensor, bits: int, count: int) -> Tensor:
    """Splits the low end of each word into `count` fields of `bits` bits, lowest first."""
    shifts = p.literal(np.arange(count) * bits, words.dtype)
    return flatten_blocks(p.elementwise("shift_right", p.unsqueeze(words, -1), shifts) & (2**bits - 1))


def _wide_indices(low_bytes: Tensor, high_bits: Tensor) -> Tensor:
    return p.cast(low_bytes, INT32) + p.cast(high_bits, INT32) * 256


def _signs(bits: Tensor) -> Tensor:
    return 1 - 2 * centered(bits)


def _even_signs(seven_bits: Tensor) -> Tensor:
    """Returns eight signs for each field. The last is the one that makes the negative ones even in number."""
    stored = np.arange(128)[:, None] >> np.arange(7) & 1
    return _look_up(1 - 2 * np.column_stack([stored, stored.sum(1) % 2]), seven_bits)


def _iq2_scales(b: BlockBytes, codes: Tensor) -> Tensor:
    return b.float_at(0) * (centered(codes) + 0.5) * 0.25


def _odd_scales(block_scale: Tensor, codes: Tensor) -> Tensor:
    return block_scale * (2 * centered(codes) + 1)


def dequantize_iq2_xxs(b: BlockBytes) -> Tensor:
    indices, extras = (p.narrow(b.words(2, 16, UINT32), 1, first, 8, 2) for first in (0, 1))
    values = _look_up(_codebook("iq2xxs"), _fields(indices, 8, 4)) * _even_signs(_fields(extras, 7, 4))
    return apply_scales(values, _iq2_scales(b, extras / 2**28))


def dequantize_iq2_xs(b: BlockBytes) -> Tensor:
    words = b.words(2, 32, UINT16)
    values = _look_up(_codebook("iq2xs"), words & 511) * _even_signs(words / 512)
    return apply_scales(values, _iq2_scales(b, b.unpack(66, 8, 4)))


def dequantize_iq2_s(b: BlockBytes) -> Tensor:
    magnitudes = _look_up(_codebook("iq2s"), _wide_indices(b.bytes(2, 32), b.unpack(66, 8, 2)))
    return apply_scales(magnitudes * _signs(b.unpack(34, 32, 1)), _iq2_scales(b, b.unpack(74, 8, 4)))


def dequantize_iq3_xxs(b: BlockBytes) -> Tensor:
    extras = b.words(66, 8, UINT32)
    values = _look_up(_codebook("iq3xxs"), b.bytes(2, 64)) * _even_signs(_fields(extras, 7, 4))
    return apply_scales(values, b.float_at(0) * (centered(extras / 2**28) + 0.5) * 0.5)


def dequantize_iq3_s(b: BlockBytes) -> Tensor:
    magnitudes = _look_up(_codebook("iq3s"), _wide_indices(b.bytes(2, 64), b.unpack(66, 8, 1)))
    return apply_scales(
        magnitudes * _signs(b.unpack(74, 32, 1)), _odd_scales(b.float_at(0), b.unpack(106, 4, 4))
    )


def _shifted_ternary(indices: Tensor, shifts_down: Tensor) -> Tensor:
    """Returns IQ1's ternary vectors, with each equal share of a block moved an eighth up or down."""
    shares = shifts_down.shape[1]
    values = p.reshape(_look_up(_codebook("iq1s"), indices), (indices.shape[0], shares, 256 // shares))
    return flatten_blocks(values + p.unsqueeze(_signs(shifts_down), -1) / 8)


def dequantize_iq1_s(b: BlockBytes) -> Tensor:
    extras = b.words(34, 8, UINT16)
    values = _shifted_ternary(_wide_indices(b.bytes(2, 32), _fields(extras, 3, 4)), extras / 2**15)
    return apply_scales(values, _odd_scales(b.float_at(0), extras / 2**12 & 7))


def dequantize_iq1_m(b: BlockBytes) -> Tensor:
    """Dequantizes IQ1_M, whose float16 scale is spread over the top nibbles of its last four words."""
    extras, words = b.unpack(32, 16, 4), b.words(48, 4, UINT16)
    first, *others = (p.narrow(words, 1, i, 1) / 2**12 * 16**i for i in range(4))
    block_scale = p.cast(reinterpret(sum(others, first), FLOAT16), FLOAT32)
    values = _shifted_ternary(_wide_indices(b.bytes(0, 32), extras & 7), extras / 8)
    return apply_scales(values, _odd_scales(block_scale, _fields(words, 3, 4)))
