"""Packs quantized weights, once, in the layout that `kernels/gemm/quantized_weights.cuh` reads."""

import numpy as np

from gpurt import dims
from gpurt.concurrency import parallel_map
from gpurt.dtypes import UINT8, DType, NDArray
from gpurt.prims import Primitive, Tensor
from gpurt.prims.tape import apply

# The units are described in weight_layout.cuh.
STRIP = 8
STEP_BITS = 512
CHUNK_BYTES = 16

_COLUMN_BYTES = STEP_BITS // 8  # of one column's values in a step
_CACHED_BYTES = 1 << 18  # of values that go through all the passes together
# Each exchanges the two middle quarters of every field that is four times its width.
_EXCHANGES = {2: 0x0C0C0C0C, 4: 0x00F000F0, 8: 0x0000FF00}


def pack(values: Tensor, scales: Tensor, zeros: Tensor | None, *, bits: int, k: int) -> Tensor:
    """Bytes [strips, steps, a `PackedStep`], from the constants that `quantized_matmul` takes."""
    columns, _, block_bytes = map(int, values.shape)
    shape = (
        dims.ceil_div(columns, STRIP),
        dims.ceil_div(k * bits, STEP_BITS),
        step_bytes(block_bytes, scales.dtype, None if zeros is None else zeros.dtype),
    )
    return apply(_PACK, [values, scales, zeros], (UINT8, shape), bits=bits, shape=shape)


def step_bytes(block_bytes: int, scale_type: DType, zero_type: DType | None) -> int:
    per_block = scale_type.itemsize + (0 if zero_type is None else zero_type.itemsize)
    column_bytes = _COLUMN_BYTES + dims.ceil_div(_COLUMN_BYTES, block_bytes) * per_block
    return dims.round_up(STRIP * column_bytes, CHUNK_BYTES)


def _pack(
    values: NDArray, scales: NDArray, zeros: NDArray | None, *, bits: int, shape: tuple[int, int, int]
) -> NDArray:
    packed, steps, block_bytes = np.zeros(shape, UINT8), shape[1], values.shape[2]
    strips_at_once = dims.ceil_div(_CACHED_BYTES, steps * STRIP * _COLUMN_BYTES)

    def fill(first: int) -> None:
        columns = np.s_[first * STRIP : (first + strips_at_once) * STRIP]
        fields = [_chunks(values[columns], steps, bits), _by_block(scales[columns], steps, block_bytes)]
        if zeros is not None:
            points = _one_to_a_byte(zeros[columns], bits) if zeros.dtype == UINT8 else zeros[columns]
            fields.append(_by_block(points, steps, block_bytes))
        width = sum(field.shape[2] for field in fields)
        np.concatenate(fields, axis=2, out=packed[first : first + strips_at_once, :, :width])

    parallel_map(fill, range(0, shape[0], strips_at_once))
    return packed


_PACK = Primitive("pack_weights", _pack)


def _chunks(values: NDArray, steps: int, bits: int) -> NDArray:
    by_step = _in_strips(values.reshape(len(values), -1), steps, _COLUMN_BYTES).transpose(0, 2, 1, 3)
    words = by_step.reshape(-1, steps, STRIP * _COLUMN_BYTES).view(np.uint32)
    for width, mask in _EXCHANGES.items():  # until the even values fill the low half of each word
        if width >= bits:
            difference = words >> width
            difference ^= words
            difference &= mask
            difference *= 1 + (1 << width)  # to both quarters
            words ^= difference
    return words.view(UINT8)


def _by_block(array: NDArray, steps: int, block_bytes: int) -> NDArray:
    if block_bytes > _COLUMN_BYTES:
        array = array[:, np.arange(steps) * _COLUMN_BYTES // block_bytes]
    by_step = _in_strips(array, steps, dims.ceil_div(_COLUMN_BYTES, block_bytes)).transpose(0, 2, 3, 1)
    return np.ascontiguousarray(by_step).reshape(len(by_step), steps, -1).view(UINT8)


def _in_strips(array: NDArray, steps: int, per_step: int) -> NDArray:
    """A copy of [columns, any] as [strips, STRIP, steps, per_step], cut short or filled with zeros."""
    whole = np.zeros((dims.round_up(len(array), STRIP), steps * per_step), array.dtype)
    whole[: len(array), : array.shape[1]] = array[:, : whole.shape[1]]
    return whole.reshape(-1, STRIP, steps, per_step)


def _one_to_a_byte(packed: NDArray, bits: int) -> NDArray:
    values: NDArray = packed[..., None] >> np.arange(0, 8, bits, dtype=UINT8) & 2**bits - 1
    return values.reshape(len(packed), -1)
