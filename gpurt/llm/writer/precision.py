"""The number formats that a model can be written in, and conversion to them."""

from dataclasses import dataclass
from typing import Any, NamedTuple, Self

import ml_dtypes
import numpy as np
from numpy.typing import NDArray

Array = NDArray[Any]

FLOAT_TYPES: dict[str, np.dtype[Any]] = {
    "float32": np.dtype(np.float32),
    "float16": np.dtype(np.float16),
    "bfloat16": np.dtype(ml_dtypes.bfloat16),
}
PRECISIONS = (*FLOAT_TYPES, "int4")
BLOCK_SIZE = 32
_ROWS_AT_ONCE = 128  # keeps temporaries in the processor's cache


@dataclass(frozen=True)
class Precision:
    """The type of activations and caches, and whether matrices are 4-bit rather than of that type."""

    dtype: np.dtype[Any]
    int4: bool = False

    @classmethod
    def named(cls, name: str, device: str) -> Self:
        """Parses a precision's name. int4 has float16 activations on CUDA and float32 on the CPU."""
        if device not in ("cpu", "cuda"):
            raise ValueError(f"device must be 'cpu' or 'cuda', not {device!r}")
        if name not in PRECISIONS:
            raise ValueError(f"precision must be one of {', '.join(PRECISIONS)}, not {name!r}")
        if name == "int4":
            return cls(FLOAT_TYPES["float16" if device == "cuda" else "float32"], int4=True)
        return cls(FLOAT_TYPES[name])

    def __str__(self) -> str:
        return f"int4-{self.dtype.name}" if self.int4 else self.dtype.name


class Int4Matrix(NamedTuple):
    """A matrix as MatMulNBits holds it: each weight is `(code - 8) * scale`."""

    codes: NDArray[np.uint8]
    """[rows, blocks, BLOCK_SIZE / 2], the earlier code of a pair in the low nibble."""
    scales: Array
    """[rows, blocks]"""


def cast(array: Array, dtype: np.dtype[Any]) -> Array:
    """Casts an array, and raises FloatingPointError for a value that would overflow."""
    if array.dtype == dtype:
        return array
    with np.errstate(over="raise"):  # ml_dtypes' casts do not report overflow; those from float32 do
        return array.astype(np.float32, copy=False).astype(dtype, copy=False)


def transposed(matrix: Array, dtype: np.dtype[Any]) -> Array:
    """A contiguous `matrix.T` of the given type, several times faster than numpy's own copy."""
    if matrix.dtype == dtype and matrix.T.flags.c_contiguous:
        return matrix.T
    result = np.empty(matrix.shape[::-1], dtype)
    for start in range(0, len(matrix), _ROWS_AT_ONCE):
        rows = slice(start, start + _ROWS_AT_ONCE)
        result[:, rows] = cast(matrix[rows], dtype).T
    return result


def block_count(columns: int) -> int:
    return -(-columns // BLOCK_SIZE)


def quantize(matrix: Array, dtype: np.dtype[Any]) -> Int4Matrix:
    """Rounds each block of a row to the nearest of 16 levels, with scales of type `dtype`."""
    blocks = block_count(matrix.shape[1])
    codes = np.empty((len(matrix), blocks, BLOCK_SIZE // 2), np.uint8)
    scales = np.empty((len(matrix), blocks), dtype)
    padding = ((0, 0), (0, blocks * BLOCK_SIZE - matrix.shape[1]))
    for start in range(0, len(matrix), _ROWS_AT_ONCE):
        rows = slice(start, start + _ROWS_AT_ONCE)
        values = np.pad(matrix[rows].astype(np.float32), padding).reshape(-1, blocks, BLOCK_SIZE)
        # Levels run from -8 to 7. A signed scale puts the block's extreme on -8, so all 16 are used.
        extreme = np.take_along_axis(values, np.abs(values).argmax(-1, keepdims=True), -1)
        scales[rows] = cast(extreme[..., 0] / -8, dtype)
        steps = scales[rows, :, None].astype(np.float32)
        levels = np.rint(values / np.where(steps == 0, 1, steps))
        nibbles = (levels.clip(-8, 7) + 8).astype(np.uint8)
        codes[rows] = nibbles[..., 0::2] | nibbles[..., 1::2] << 4
    return Int4Matrix(codes, scales)
