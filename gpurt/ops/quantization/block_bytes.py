"""Reads the fields of fixed-size blocks of quantized weights, as GGUF files lay them out."""

import math
from dataclasses import dataclass

import numpy as np

from gpurt import prims as p
from gpurt.dtypes import FLOAT16, FLOAT32, INT8, UINT8, DType
from gpurt.prims import Tensor
from gpurt.prims.conversions import reinterpret


@dataclass(frozen=True)
class BlockBytes:
    """Reads the fields of a GGUF format's blocks, by byte offset, for all blocks at once."""

    data: Tensor  # uint8 [blocks, bytes]

    def bytes(self, start: int, count: int) -> Tensor:
        return p.narrow(self.data, 1, start, count)

    def int8s(self, start: int, count: int) -> Tensor:
        return reinterpret(self.bytes(start, count), INT8)

    def words(self, start: int, count: int, dtype: DType) -> Tensor:
        """Returns `count` little-endian integers of an unsigned `dtype`."""
        size: int = dtype.itemsize
        first, *others = (
            p.cast(p.narrow(self.data, 1, start + i, count, size), dtype) * (1 << 8 * i) for i in range(size)
        )
        return sum(others, first)

    def float_at(self, start: int, dtype: DType = FLOAT16) -> Tensor:
        """Returns the little-endian float at byte `start` of each block, as float32 [blocks, 1]."""
        bits = np.dtype(f"u{dtype.itemsize}")
        return p.cast(reinterpret(self.words(start, 1, bits), dtype), FLOAT32)

    def unpack(self, start: int, count: int, bits: int, run: int = 1) -> Tensor:
        """Unpacks `bits`-bit values from `count` bytes. Each `run` of bytes holds its lowest fields first."""
        runs = p.reshape(self.bytes(start, count), (self.data.shape[0], count // run, 1, run))
        shifts = p.literal(np.arange(0, 8, bits)[:, None], UINT8)
        return flatten_blocks(p.elementwise("shift_right", runs, shifts) & (2**bits - 1))


def flatten_blocks(x: Tensor) -> Tensor:
    return p.reshape(x, (x.shape[0], math.prod(map(int, x.shape[1:]))))


def centered(quants: Tensor, middle: int = 0) -> Tensor:
    """Returns quantized values as float32, minus their zero point `middle`."""
    return p.cast(quants, FLOAT32) - middle


def apply_scales(quants: Tensor, scales: Tensor, minimums: Tensor | None = None) -> Tensor:
    """Dequantizes equal sub-blocks of each block, each with its own scale and optional minimum."""
    blocks, shares = scales.shape
    values = p.reshape(p.cast(quants, FLOAT32), (blocks, shares, quants.shape[1] // shares))
    values = values * p.unsqueeze(scales, -1)
    return values if minimums is None else values - p.unsqueeze(minimums, -1)
