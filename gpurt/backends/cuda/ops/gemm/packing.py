"""Prepacks quantized weights at load time, in the layout that `kernels/gemm/packed_layout.cuh` defines."""

import numpy as np

from gpurt import dims
from gpurt.concurrency import parallel_map
from gpurt.dtypes import FLOAT8_E4M3, UINT8, DType, NDArray
from gpurt.prims import Primitive, Tensor
from gpurt.prims.tape import apply

# The units are described in weight_layout.cuh.
STRIP = 8
STEP_BITS = 512
CHUNK_BYTES = 16

_COLUMN_BYTES = STEP_BITS // 8  # of one column's values in a step
_CACHED_BYTES = 1 << 18  # of quantized values packed at once, so that they stay in the CPU's cache
# Each exchanges the two middle quarters of every field that is four times its width.
_EXCHANGES = {2: 0x0C0C0C0C, 4: 0x00F000F0, 8: 0x0000FF00}


def pack(
    values: Tensor,
    scales: Tensor,
    zeros: Tensor | None,
    shape: tuple[int, int, int],
    *,
    bits: int,
    minifloat: DType | None,
) -> Tensor:
    """Returns the packed weights as a lazy constant of bytes: [strips, steps, a `PackedStep`]."""
    return apply(_PACK, [values, scales, zeros], (UINT8, shape), bits=bits, shape=shape, minifloat=minifloat)


def step_bytes(block_bytes: int, block_extra: int, column_extra: int) -> int:
    """Returns the size of a `PackedStep`, given the bytes of scales and the like per block and per column."""
    column_bytes = _COLUMN_BYTES + dims.ceil_div(_COLUMN_BYTES, block_bytes) * block_extra + column_extra
    return dims.round_up(STRIP * column_bytes, CHUNK_BYTES)


def _pack(
    values: NDArray,
    scales: NDArray,
    zeros: NDArray | None,
    *,
    bits: int,
    shape: tuple[int, int, int],
    minifloat: DType | None,
) -> NDArray:
    """Packs the arrays on the host, a few strips per thread at a time."""
    packed, steps, block_bytes = np.zeros(shape, UINT8), shape[1], values.shape[2]
    strips_at_once = dims.ceil_div(_CACHED_BYTES, steps * STRIP * _COLUMN_BYTES)

    def fill(first: int) -> None:
        columns = np.s_[first * STRIP : (first + strips_at_once) * STRIP]
        own_scales = scales[columns]
        if minifloat is not None and minifloat == FLOAT8_E4M3:  # kernels do not look for its NaN
            own_scales = own_scales.copy()
            own_scales[(values[columns] & 0x7F == 0x7F).any(2)] = np.nan
        fields = [
            _interleave_values(values[columns], steps, bits),
            _per_step_blocks(own_scales, steps, block_bytes),
        ]
        if zeros is not None and minifloat is not None:  # a column's scale, whose block is all of K
            fields.append(_per_step_blocks(zeros[columns], steps, steps * _COLUMN_BYTES))
        elif zeros is not None:
            points = _unpack_to_bytes(zeros[columns], bits) if zeros.dtype == UINT8 else zeros[columns]
            fields.append(_per_step_blocks(points, steps, block_bytes))
        width = sum(field.shape[2] for field in fields)
        np.concatenate(fields, axis=2, out=packed[first : first + strips_at_once, :, :width])

    parallel_map(fill, range(0, shape[0], strips_at_once))
    return packed


_PACK = Primitive("pack_weights", _pack)


def _interleave_values(values: NDArray, steps: int, bits: int) -> NDArray:
    """Returns the values as [strips, steps, bytes], with each word's even values in its low half."""
    by_step = _split_into_strips(values.reshape(len(values), -1), steps, _COLUMN_BYTES).transpose(0, 2, 1, 3)
    words = by_step.reshape(-1, steps, STRIP * _COLUMN_BYTES).view(np.uint32)
    for width, mask in _EXCHANGES.items():  # until the even values fill the low half of each word
        if width >= bits:
            difference = words >> width
            difference ^= words
            difference &= mask
            difference *= 1 + (1 << width)  # to both quarters
            words ^= difference
    return words.view(UINT8)


def _per_step_blocks(array: NDArray, steps: int, block_bytes: int) -> NDArray:
    """Returns scales or zero points as [strips, steps, bytes]. A block longer than a step is repeated."""
    if block_bytes > _COLUMN_BYTES:
        array = array[:, np.arange(steps) * _COLUMN_BYTES // block_bytes]
    blocks_per_step = dims.ceil_div(_COLUMN_BYTES, block_bytes)
    by_step = _split_into_strips(array, steps, blocks_per_step).transpose(0, 2, 3, 1)
    return np.ascontiguousarray(by_step).reshape(len(by_step), steps, -1).view(UINT8)


def _split_into_strips(array: NDArray, steps: int, per_step: int) -> NDArray:
    """Returns a copy of [columns, any] as [strips, STRIP, steps, per_step], truncated or zero-padded."""
    whole = np.zeros((dims.round_up(len(array), STRIP), steps * per_step), array.dtype)
    whole[: len(array), : array.shape[1]] = array[:, : whole.shape[1]]
    return whole.reshape(-1, STRIP, steps, per_step)


def _unpack_to_bytes(packed: NDArray, bits: int) -> NDArray:
    """Expands sub-byte zero points to one per byte."""
    values: NDArray = packed[..., None] >> np.arange(0, 8, bits, dtype=UINT8) & 2**bits - 1
    return values.reshape(len(packed), -1)
